"""Coverage-guided fuzzing, outside CI: `python -m tests.fuzz PARSER [libFuzzer options]`. It needs atheris."""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["streamconv"]):
    for module in pkgutil.walk_packages(import_module("streamconv").__path__, "streamconv."):
        if not module.name.startswith(("streamconv.__main__", "streamconv.storage.remote")):
            import_module(module.name)


def main(parser, *options):
    from tests.support.hostile import survive

    root, findings = Path(__file__).resolve().parents[1], Path.cwd()
    os.chdir(tempfile.mkdtemp(prefix="fuzz-"))
    os.fsync = lambda descriptor: None
    # The seeds need torch, which would slow every run and hide large allocations, so another process writes them.
    script = "from tests.support import hostile; import json; print(json.dumps(hostile.seeds()))"
    seeds = json.loads(
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(root)})
    )
    if parser not in seeds:
        raise SystemExit(f"choose from {', '.join(seeds)}")
    source, file, settings, header = seeds[parser]
    original = Path(file).read_bytes()
    os.mkdir("corpus")
    Path("corpus/seed").write_bytes(original[:header])

    def attempt(data):
        Path(file).write_bytes(data + (original[header:] if header else b""))
        survive(source, settings)

    limits = ["-timeout=10", "-rss_limit_mb=512", f"-artifact_prefix={findings}/{parser}-"]
    atheris.Setup([sys.argv[0], "corpus", *limits, *options], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
