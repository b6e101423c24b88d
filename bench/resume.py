"""What resuming costs, and whether a run that is killed at a random moment resumes to the same bytes."""

import hashlib
import random
import signal
import subprocess
from statistics import median

from bench.harness import STREAMCONV, module, remove, run, set_cached


def resumable(space):
    source, ratios = space.input("llmc-1600"), []
    set_cached(source, True)
    for pair in range(3 * space.pairs):
        seconds = {}
        for flushing in ("yes", "no")[:: 1 if pair % 2 else -1]:
            seconds[flushing] = module("probes", "unresumable", source, space.out, flushing).json["seconds"]
            remove(space.out)
        ratios.append(seconds["yes"] / seconds["no"])
    yield {"job": "resumable, against not", "ratio": median(ratios), "ratios": sorted(round(r, 2) for r in ratios)}


def digest(folder):
    total = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        total.update(path.name.encode())
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                total.update(block)
    return total.hexdigest()


def damage(staging, chance):
    """Flip a bit in a staged shard, or delete it. Returns whether there was one."""
    shards = sorted(staging.glob("*/files/*.safetensors"))
    shards = [shard for shard in shards if shard.stat().st_size]
    if not shards:
        return False
    shard = chance.choice(shards)
    if chance.random() < 0.5:
        shard.unlink()
        return True
    with open(shard, "r+b") as file:
        at = file.seek(chance.randrange(shard.stat().st_size))
        (byte,) = file.read(1)
        file.seek(at)
        file.write(bytes([byte ^ 1]))
    return True


def kills(space, count=100, seed=0):
    """Every other run replaces an old model, which is the longer way to publish. Every third has a shard damaged."""
    options = ["--max-shard-size", "50MB", "--overwrite", "--tokenizer", "none", "--json"]
    command = [*STREAMCONV, "convert", str(space.input("llmc-0.25")), str(space.out), *options]
    staging = space.out.with_name(f".{space.out.name}.streamconv-partial")
    chance = random.Random(seed)
    seconds, expected = run(*command).seconds, digest(space.out)
    counts = dict.fromkeys(["kills", "damaged", "resumed", "identical"], 0)
    while counts["kills"] < count:
        if counts["kills"] % 2:
            run(*command, "--dtype", "float16")
        else:
            remove(space.out)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
            try:
                child.wait(chance.uniform(0, seconds))
            except subprocess.TimeoutExpired:
                child.kill()
        if child.returncode != -signal.SIGKILL:  # one that finished first does not count
            continue
        counts["kills"] += 1
        if counts["kills"] % 3 == 0 and damage(staging, chance):
            counts["damaged"] += 1
        if run(*command).json["bytes_resumed"]:
            counts["resumed"] += 1
        if digest(space.out) == expected:
            counts["identical"] += 1
    remove(space.out)
    yield {"job": "kill -9, then run again", **counts, "passed": counts["identical"] == counts["kills"]}
