"""FP8 as torch computes it, and a check that transformers reads a folder's FP8 as that."""

import torch
from safetensors.torch import load_file

from tests.support.quantizers import grid, spread


def torch_fp8(weight, block, scale_dtype):
    """The codes and the scales."""
    rows, columns = grid(weight.shape, block)
    padded = torch.zeros(rows * block[0], columns * block[1])
    padded[: weight.shape[0], : weight.shape[1]] = weight.float().abs()
    largest = padded.view(rows, block[0], columns, block[1]).amax((1, 3))
    scales = torch.where(largest == 0, 1, largest / 448).to(scale_dtype)
    divisors = spread(scales.float(), weight.shape, block)
    return (weight.float() / divisors).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def quantized_names(folder="out"):
    state = load_file(f"{folder}/model.safetensors")
    return {name.removesuffix(".weight") for name, tensor in state.items() if tensor.dtype == torch.float8_e4m3fn}


def rounded(weight, form):
    """The values that a float32 matrix has after quantizing, or each matrix of a stack."""
    if weight.ndim == 3:
        return torch.stack([rounded(matrix, form) for matrix in weight])
    block = (1, weight.shape[1]) if form == "fp8" else (128, 128)
    codes, scales = torch_fp8(weight, block, torch.float32)
    return codes.float() * spread(scales, weight.shape, block)


@torch.no_grad()
def first_output(loader, folder, inputs):
    """With activations left unquantized, so that only the weights differ. Loading must find every scale."""
    model, info = loader.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not any("_scale" in key for key in info["unexpected_keys"]), info
    model(**inputs)  # compressed-tensors dequantizes on the first pass
    for module in model.modules():
        module.quantization_enabled = False
    return model(**inputs)[0]
