"""Kill conversions at random moments, run each again, and compare what they leave with an undisturbed run's."""

import hashlib
import random
import signal
import subprocess

from bench.harness import STREAMCONV, remove, run


def digest(folder):
    total = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        total.update(path.name.encode())
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                total.update(block)
    return total.hexdigest()


def kills(space, count=100, seed=0):
    """Every other run replaces an old model, which is the longer way to publish."""
    command = [*STREAMCONV, "convert", space.input("llmc-0.25"), space.out, "--max-shard-size", "50MB", "--overwrite"]
    command, moments = [*map(str, command), "--tokenizer", "none", "--json"], random.Random(seed)
    seconds, expected = run(*command).seconds, digest(space.out)
    killed = identical = resumed = 0
    while killed < count:
        if killed % 2:
            run(*command, "--dtype", "float16")
        else:
            remove(space.out)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
            try:
                child.wait(moments.uniform(0, seconds))
            except subprocess.TimeoutExpired:
                child.kill()
        if child.returncode == -signal.SIGKILL:  # one that finished first does not count
            killed += 1
            resumed += bool(run(*command).json["bytes_resumed"])
            identical += digest(space.out) == expected
    remove(space.out)
    yield {
        "job": "kill -9, then run again",
        "kills": killed,
        "resumed": resumed,
        "identical": identical,
        "holds": identical == killed,
    }
