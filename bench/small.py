"""Each verb on a small published model, where starting up counts: by the command line, and by a call from Python.

`python -m bench.small VERB PATHS OPTIONS` times the second such call in one process. Its last two arguments are JSON.
"""

import json
import sys
import time
from pathlib import Path
from statistics import median

from bench.harness import STREAMCONV, module, remove, run
from bench.sampling import FETCH, PUBLISHED

# The verb, its destination if it has one, and its options. `verify` and `diff` read what the row before them wrote.
CALLS = (
    ("inspect", None, {}),
    ("plan", None, {}),
    ("convert", "out", {}),
    ("convert", "out", {"dtype": "fp16"}),
    ("verify", "out", {"dtype": "fp16"}),
    ("convert", "out", {"dtype": "fp32"}),
    ("diff", "out", {}),
    ("convert", "out.pt", {}),
    ("convert", "out.gguf", {}),
    ("convert", "out.gguf", {"quantize": "q4_k_m"}),
    ("verify", "out.gguf", {"quantize": "q4_k_m"}),
    ("convert", "out", {"quantize": "fp8"}),
    ("convert", "out", {"to": "megatron", "format": "dcp"}),
    ("sample", None, {"tokens": 10}),
)


def features(space):
    source, folder = run(sys.executable, "-c", FETCH, PUBLISHED[1]).output.strip(), space.folder / "small"
    for verb, destination, options in CALLS:
        paths = [source, str(folder / destination)] if destination else [source]
        flags = [word for key, value in options.items() for word in (f"--{key}", str(value))]
        pairs = []
        for _ in range(space.pairs):
            if verb == "convert":
                remove(folder)
                folder.mkdir()
            command = run(*STREAMCONV, verb, *paths, *flags).seconds
            pairs.append((command, module("small", verb, json.dumps(paths), json.dumps(options)).json))
        command, call = map(median, zip(*pairs, strict=True))
        yield {"job": " ".join([verb, destination or "", *flags]), "command's seconds": command, "call's seconds": call}
    remove(folder)


def second_call(verb, paths, options):
    import streamconv

    for _ in range(2):
        if verb == "convert":
            remove(Path(paths[1]))
        started = time.perf_counter()
        getattr(streamconv, verb)(*paths, **options)
    return time.perf_counter() - started


if __name__ == "__main__":
    print(second_call(sys.argv[1], *map(json.loads, sys.argv[2:])))
