"""Write the benchmarks' inputs in bounded memory: `python -m bench.inputs NAME PATH`.

The weights are one block of normal random values, repeated. Nothing here uses streamconv. This runs in a child
process, since numpy and torch would raise the peak RSS of the process that measures.
"""

import json
import struct
from functools import cache
from math import prod

import numpy as np

BLOCK = (1 << 22) + 7  # odd, so that no two rows or tensors are alike
SIZES = {"I64": 8, "I32": 4, "F32": 4, "BF16": 2, "F16": 2, "U8": 1, "F8_E4M3": 1}


@cache
def block(dtype):
    values = np.random.default_rng(0).standard_normal(BLOCK, np.float32) * np.float32(0.02)
    bits = values.view(np.uint32)
    if dtype == "F8_E4M3":
        return (bits % 0x7F | (bits >> 24) & 0x80).astype(np.uint8)
    return {"F32": values, "F16": values.astype(np.float16), "BF16": (bits >> 16).astype(np.uint16)}[dtype]


def write_values(file, dtype, count, start=0):
    while count:
        piece = block(dtype)[start % BLOCK :][:count]
        file.write(piece.data)
        start, count = start + len(piece), count - len(piece)


def write_normal(file, name, dtype, count):
    write_values(file, dtype, count, file.tell())


def safetensors(path, tensors, sparse=False, write=write_normal):
    """Write a file of `{name: (dtype, shape)}`. In a sparse one, every tensor is a hole."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + prod(shape) * SIZES[dtype]]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, (dtype, shape) in () if sparse else tensors.items():
            write(file, name, dtype, prod(shape))
        file.truncate(8 + len(text) + end)


def sharded_folder(path, shards, config, sparse=False, write=write_normal):
    """Write a safetensors file for each shard, their index, and config.json."""
    path.mkdir()
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        safetensors(path / name, tensors, sparse, write)
        weight_map |= dict.fromkeys(tensors, name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (path / "config.json").write_text(json.dumps(config))
