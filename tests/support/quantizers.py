"""Quantized weights as each writer stores them, with their values. Nothing here uses streamconv.

Codes are random, and values are worked out from them in torch, a whole matrix at a time.
"""

from typing import NamedTuple

import torch
from safetensors.torch import save_file

from tests.support.plain import write

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Quantized(NamedTuple):
    stored: dict  # by what follows the module's name
    values: torch.Tensor  # float32
    settings: dict


def grid(shape, block):
    return [*shape[:-2], *(-(-size // (side or size)) for size, side in zip(shape[-2:], block, strict=True))]


def spread(scales, shape, block):
    rows, columns = (torch.arange(size) // (side or size) for size, side in zip(shape[-2:], block, strict=True))
    return scales.float()[..., rows, :][..., columns]


def random_scales(shape, block, dtype):
    """The scales as they are stored, and their values for each element."""
    if dtype in (torch.uint8, torch.float8_e8m0fnu):
        exponents = torch.randint(115, 126, grid(shape, block), dtype=torch.uint8)
        return exponents.view(dtype), spread(2.0 ** (exponents.float() - 127), shape, block)
    scales = (torch.rand(grid(shape, block)) * 0.02 + 0.02).to(dtype)
    return scales, spread(scales, shape, block)


def packed(codes, bits, dtype=torch.int32):
    """Unsigned codes, end to end along each row from the lowest bit."""
    stream = ((codes[..., None] >> torch.arange(bits)) & 1).flatten(-2)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % (8 * dtype.itemsize)))
    return (stream.unflatten(-1, (-1, 8)) << torch.arange(8)).sum(-1).to(torch.uint8).view(dtype)


def compressed(form, block, **weights):
    """The settings of compressed-tensors. In a `block`, None is a whole axis."""
    if block in ((None, None), (1, None)):
        weights["strategy"] = "channel" if block[0] else "tensor"
    elif block[0] == 1:
        weights = {"strategy": "group", "group_size": block[1]} | weights
    else:
        weights |= {"strategy": "block", "block_structure": block}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": f"{form}-quantized", "config_groups": groups}


def fp8(shape, block, settings, leaf="weight_scale", dtype=torch.float32, scales_shape=None):
    codes = torch.randn(shape).to(torch.float8_e4m3fn)
    scales, factors = random_scales(shape, block, dtype)
    stored = {"weight": codes, leaf: scales if scales_shape is None else scales.reshape(scales_shape)}
    return Quantized(stored, codes.float() * factors, settings)


def integers(shape, bits=4, block=(1, 32), *, zero_points=False, pack=True, shuffled=False):
    half = 1 << (bits - 1)
    codes, (scales, factors) = torch.randint(-half, half, shape), random_scales(shape, block, torch.bfloat16)
    zeros = torch.randint(-half, half, scales.shape) * zero_points
    offsets, stored = spread(zeros, shape, block), {"weight_scale": scales}
    if pack:
        stored |= {"weight_packed": packed(codes + half, bits), "weight_shape": torch.tensor(shape)}
    else:
        stored["weight"] = codes.to(torch.int8)
    if zero_points:
        stored["weight_zero_point"] = packed(zeros.mT + half, bits).mT.contiguous() if pack else zeros.to(torch.int8)
    if shuffled:
        order = torch.randperm(shape[-1])
        stored["weight_g_idx"], factors, offsets = (order // block[1]).int(), factors[..., order], offsets[..., order]
    settings = compressed("pack" if pack else "int", block, num_bits=bits, type="int", symmetric=not zero_points)
    return Quantized(stored, (codes - offsets) * factors, settings)


def mxfp4(shape, container="compressed-tensors"):
    codes, (scales, factors) = torch.randint(16, shape), random_scales(shape, (1, 32), torch.uint8)
    pairs, values = packed(codes, 4, torch.uint8), E2M1[codes] * factors
    if container == "gpt-oss":
        stored = {"weight_blocks": pairs.unflatten(-1, (-1, 16)), "weight_scales": scales}
        return Quantized(stored, values.mT.contiguous(), {"quant_method": "mxfp4"})
    if container == "deepseek":
        stored = {"weight": pairs.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}
        return Quantized(stored, values, {"quant_method": "fp8", "expert_dtype": "fp4"})
    settings = compressed("mxfp4-pack", (1, 32), num_bits=4, type="float")
    return Quantized({"weight_packed": pairs, "weight_scale": scales}, values, settings)


def nvfp4(shape, writer="compressed-tensors", *, transposed=False):
    codes, (scales, factors) = torch.randint(16, shape), random_scales(shape, (1, 16), torch.float8_e4m3fn)
    pairs, second = packed(codes, 4, torch.uint8), torch.rand(shape[:-2]) + 0.5
    if writer == "compressed-tensors":
        stored = {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": second[..., None]}
        settings = compressed("nvfp4-pack", (1, 16), num_bits=4, type="float", strategy="tensor_group")
        return Quantized(stored, E2M1[codes] * (factors / second[..., None, None]), settings)
    values = (E2M1[codes] + 0) * (factors * second[..., None, None])  # ModelOpt has no negative zero
    if transposed:
        pairs, scales, values = (each.mT.contiguous() for each in (pairs, scales, values))
    stored = {"weight": pairs, "weight_scale": scales, "weight_scale_2": second}
    return Quantized(stored, values, {"quant_method": "modelopt", "quant_algo": "NVFP4"})


def named(module, quantized):
    return {f"{module}.{leaf}": tensor for leaf, tensor in quantized.stored.items()}


def save_quantized(state, settings, folder="in", **config):
    """Every other tensor goes to a second shard, so that companions lie apart from their weights."""
    homes = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(sorted(state))}
    write(f"{folder}/model.safetensors.index.json", {"weight_map": homes})
    for home in set(homes.values()):
        save_file({name: state[name].clone() for name in state if homes[name] == home}, f"{folder}/{home}")
    write(f"{folder}/config.json", {"model_type": "mine", "quantization_config": settings} | config)


def fp8_folder(shape=(130, 300), block=(128, 64), **changes):
    weight = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = torch.rand([-(-size // side) for size, side in zip(shape, block, strict=True)])
    shards = {
        "a.safetensors": {"x.weight": weight, "norm": torch.ones(3)},
        "b.safetensors": {"x.weight_scale_inv": scales},
    }
    settings = {"quant_method": "fp8", "weight_block_size": block} | changes
    write("in/config.json", {"model_type": "deepseek_v3", "quantization_config": settings})
    write("in/model.safetensors.index.json", {"weight_map": {n: file for file in shards for n in shards[file]}})
    for file, shard in shards.items():
        save_file(shard, f"in/{file}")
    return weight.float() * scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
