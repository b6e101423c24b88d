"""GGUF output against llama.cpp, whose folder is $LLAMA_CPP, or else the one that has llama-quantize on PATH.

`python -m bench.ggml FOLDER` prints each block type's speed and error on a model's weights, in a process of its own.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

from bench.conversions import Job, memory
from bench.harness import MiB, medians, module, remove, run, set_cached
from bench.sampling import FETCH, PUBLISHED


def llama_quantize_path():
    path = shutil.which("llama-quantize", path=(folder := os.environ.get("LLAMA_CPP")) and f"{folder}/bin")
    if not path:
        raise SystemExit("llama-quantize is not installed: set LLAMA_CPP to the folder that has llama.cpp's bin/")
    return path


def llama_quantize(space):
    """llama-quantize starts from our unquantized file, and its time has neither making that nor flushing its own."""
    job, program, cores = Job("llama3-1b", "--quantize q4_k_m"), llama_quantize_path(), len(os.sched_getaffinity(0))
    source, results, pairs = space.input(job.input), [], []
    with space.writing(".gguf"):
        space.convert(source, keep=True)
        space.out.rename(space.reference)
        for _ in range(space.pairs):
            ours = space.convert(source, *job.arguments(source))
            set_cached(space.reference, True)
            peer = run("sh", "-c", 'exec "$@" 2>&1', "sh", program, space.reference, space.out, "Q4_K_M", cores)
            remove(space.out)
            pair = {"seconds": ours.seconds, "CPU seconds": ours.cpu_seconds, "peer seconds": peer.seconds}
            pair |= {"peer CPU seconds": peer.cpu_seconds, "peer MiB": peer.rss / MiB}
            pairs.append(pair | {"times as fast": peer.seconds / ours.seconds})
            results.append(ours)
    remove(space.reference)
    ratios = sorted(round(pair["times as fast"], 2) for pair in pairs)
    yield memory(space, "q4_k_m, to llama-quantize", job, results) | medians(pairs) | {"ratios": ratios, "target": 3}


def block_types(space):
    llama_quantize_path()
    for repo_id in PUBLISHED:
        for row in module("ggml", run(sys.executable, "-c", FETCH, repo_id).output.strip()).json:
            yield row | {"job": f"{row['job']}, {repo_id}", "passed": row["worst error"] <= 1.01}


def measure_blocks(folder):
    """On one thread, with 524,288 bfloat16 values from every fourth large matrix. Times are CPU seconds a GB."""
    import numpy as np
    import torch
    from safetensors.torch import load_file

    from streamconv.core.ggml import types
    from streamconv.core.ggml.table import BLOCK_TYPES
    from streamconv.memory import costs, process
    from tests.support.ggml_blocks import encoded, ggml_bytes, rms_error, to_bfloat

    def timed(function, *arguments):
        started = time.thread_time()
        return function(*arguments), (time.thread_time() - started) / (2 * count / 1e9)

    process.reuse_freed_memory(costs.QUANTIZING)  # as the op does
    count, state = 1 << 19, load_file(Path(folder, "model.safetensors"))
    matrices = [(matrix.T if ".c_" in name else matrix) for name, matrix in state.items() if matrix.ndim == 2]
    pieces = [to_bfloat(each.flatten()[:count].to(torch.float32).numpy()) for each in matrices if each.numel() >= count]
    for dtype in (types.Q8_0, types.Q4_0, types.Q5_0, types.Q5_1, types.Q4_K, types.Q5_K, types.Q6_K):
        rows, block_type = [], BLOCK_TYPES[dtype]
        for bfloats, values in pieces[::4]:
            (ours, seconds), (theirs, peer) = timed(encoded, bfloats, dtype), timed(ggml_bytes, values, dtype)
            _, decoding = timed(block_type.decode, np.frombuffer(ours, block_type.layout), np.empty_like(values))
            error = float(rms_error(values, ours, dtype) / rms_error(values, theirs, dtype))
            rows.append({"s / GB": seconds, "ggml's": peer, "decoding": decoding, "error to ggml's": error})
        errors = [row["error to ggml's"] for row in rows]
        yield {"job": dtype.code, **medians(rows), "worst error": max(errors)}


if __name__ == "__main__":
    print(json.dumps(list(measure_blocks(sys.argv[1]))))
