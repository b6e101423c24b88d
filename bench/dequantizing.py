"""Dequantizing to 4 GB of bfloat16, and planning for Kimi K2. The inputs have the shapes of those models' experts.

Codes are random. Scales are spread as a real model's are, since the number of different ones decides the method.
"""

import json
import struct
from math import prod
from statistics import median

from bench.harness import STREAMCONV, MiB, run, size

SIZES = {"I64": 8, "I32": 4, "F32": 4, "BF16": 2, "U8": 1, "F8_E4M3": 1}
ROWS, COLUMNS = 2048, 7168
BLOCK = (1 << 22) + 7  # odd, so that no two rows or tensors are alike


def values(name, dtype):
    """A block of a tensor's values, to be repeated."""
    import numpy as np

    random = np.random.default_rng(0)
    if name.endswith("weight_shape"):
        return np.array([ROWS, COLUMNS])
    if dtype in ("BF16", "F32"):
        scales = (0.005 * random.lognormal(0, 0.5, BLOCK)).astype(np.float32)
        return scales if dtype == "F32" else (scales.view(np.uint32) >> 16).astype(np.uint16)
    if name.endswith("_scales"):
        return random.integers(115, 125, BLOCK, np.uint8)
    if dtype == "F8_E4M3":
        return random.integers(0x50, 0x7F, BLOCK, np.uint8)
    return np.frombuffer(random.bytes(BLOCK * SIZES[dtype]), f"u{SIZES[dtype]}")


def write_folder(path, shards, settings, sparse=False):
    path.mkdir()
    homes, blocks = {}, {}
    for n, tensors in enumerate(shards):
        header, end = {}, 0
        for name, (dtype, shape) in tensors.items():
            header[name] = {
                "dtype": dtype,
                "shape": shape,
                "data_offsets": [end, end := end + prod(shape) * SIZES[dtype]],
            }
        text, home = json.dumps(header).encode(), f"model-{n + 1:05d}-of-{len(shards):05d}.safetensors"
        text += b" " * (-len(text) % 8)
        with open(path / home, "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for name, (dtype, shape) in {} if sparse else tensors.items():
                leaf = name.rpartition(".")[2]
                if leaf not in blocks:
                    blocks[leaf] = values(leaf, dtype)
                for start in range(0, prod(shape), BLOCK):
                    file.write(blocks[leaf][: prod(shape) - start].data)
            file.truncate(8 + len(text) + end)
        homes |= dict.fromkeys(tensors, home)
    (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    (path / "config.json").write_text(json.dumps({"model_type": "experts", "quantization_config": settings}))


def experts(layers, count, leaves, roles=("up_proj",)):
    """A shard for each layer."""
    modules = [f"mlp.experts.{e}.{role}" for e in range(count) for role in roles]
    return [
        {f"model.layers.{i}.{module}.{leaf}": entry for module in modules for leaf, entry in leaves.items()}
        for i in range(layers)
    ]


def compressed(form, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


INT4 = {
    "weight_packed": ("I32", (ROWS, COLUMNS // 8)),
    "weight_scale": ("BF16", (ROWS, COLUMNS // 32)),
    "weight_shape": ("I64", (2,)),
}


def int4(path):
    write_folder(path, experts(2, 70, INT4), compressed("pack-quantized"))


def int4_zero_points(path):
    leaves = INT4 | {"weight_zero_point": ("I32", (ROWS // 8, COLUMNS // 32))}
    write_folder(path, experts(2, 70, leaves), compressed("pack-quantized", symmetric=False))


def nvfp4(path):
    leaves = {
        "weight": ("U8", (ROWS, COLUMNS // 2)),
        "weight_scale": ("F8_E4M3", (ROWS, COLUMNS // 16)),
        "weight_scale_2": ("F32", ()),
    }
    write_folder(path, experts(2, 70, leaves), {"quant_method": "modelopt", "quant_algo": "NVFP4"})


def mxfp4(path):
    """gpt-oss's experts, which are transposed too."""
    shards = [{} for _ in range(2)]
    for i, shard in enumerate(shards):
        for role, rows in (("gate_up_proj", 5760), ("down_proj", 2880)):
            shard[f"model.layers.{i}.mlp.experts.{role}_blocks"] = "U8", (41, rows, 90, 16)
            shard[f"model.layers.{i}.mlp.experts.{role}_scales"] = "U8", (41, rows, 90)
    write_folder(path, shards, {"quant_method": "mxfp4"})


def kimi_k2(path):
    shards = experts(60, 384, INT4, ("gate_proj", "up_proj", "down_proj"))
    write_folder(path, shards, compressed("pack-quantized"), sparse=True)


INPUTS = {"int4": int4, "int4-zero-points": int4_zero_points, "nvfp4": nvfp4, "mxfp4": mxfp4, "kimi-k2": kimi_k2}


def plan_kimi_k2(space):
    source = space.input("kimi-k2")
    for options in ([], ["--dtype", "bfloat16"]):
        results = [run(*STREAMCONV, "plan", source, *options) for _ in range(space.pairs)]
        row = {"job": " ".join(["plan, 207,360 tensors", *options]), "GB": size(source) / 1e9}
        yield row | {"seconds": median(r.seconds for r in results), "rss MiB": max(r.rss for r in results) / MiB}
