"""Quantized folders with the shapes of real models' experts. Most dequantize to 4 GB of bfloat16.

Codes are random. Scales are spread as a real model's are, since the number of different ones decides the method.
"""

from functools import cache, partial

import numpy as np

from bench.inputs import BLOCK, SIZES, sharded_folder

ROWS, COLUMNS = 2048, 7168
INT4 = {
    "weight_packed": ("I32", (ROWS, COLUMNS // 8)),
    "weight_scale": ("BF16", (ROWS, COLUMNS // 32)),
    "weight_shape": ("I64", (2,)),
}


@cache
def values(name, dtype):
    """A block of a tensor's values, to be repeated."""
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


def write_codes_or_scales(file, name, dtype, count):
    block = values(name.rpartition(".")[2], dtype)
    for start in range(0, count, BLOCK):
        file.write(block[: count - start].data)


def write_folder(path, shards, settings, sparse=False):
    config = {"model_type": "experts", "quantization_config": settings}
    sharded_folder(path, shards, config, sparse, write_codes_or_scales)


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


def fp8_folder(path, shards, count, shape, sparse=False):
    """DeepSeek-V3's form: FP8 with a scale for each block of 128 by 128, in `count` experts a shard."""
    leaves = {"weight": ("F8_E4M3", shape), "weight_scale_inv": ("F32", tuple(-(-size // 128) for size in shape))}
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"model_type": "deepseek_v3", "quantization_config": quantization}
    sharded_folder(path, experts(shards, count, leaves), config, sparse)


INPUTS = {
    "fp8": partial(fp8_folder, shards=2, count=70, shape=(2048, 7168)),
    "fp8-small-experts": partial(fp8_folder, shards=4, count=320, shape=(768, 2048)),
    "fp8-700gb": partial(fp8_folder, shards=160, count=282, shape=(2176, 7168), sparse=True),
    "int4": int4,
    "int4-zero-points": int4_zero_points,
    "nvfp4": nvfp4,
    "mxfp4": mxfp4,
    "kimi-k2": kimi_k2,
}
