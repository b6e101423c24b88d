"""Values that are hard to quantize, and two oracles for ggml's blocks: the gguf package and ggml's own library."""

import ctypes

import gguf
import numpy as np

from streamconv.core.ggml.table import BLOCK_TYPES
from streamconv.core.ggml.types import NUMBERS
from tests.support.llama_cpp import library


def distributions(rows=256, seed=0):
    """Matrices of float32 with 256 columns, by the name of their distribution."""
    random, shape = np.random.default_rng(seed), (rows, 256)
    normal = random.standard_normal(shape)
    scales = np.random.default_rng(seed).uniform(0.01, 0.02, (rows, 8)).repeat(32, axis=1)
    matrices = {
        "normal": 0.02 * normal,
        "uniform": random.uniform(-1, 1, shape),
        "heavy-tailed": random.standard_t(3, shape),
        "outliers": normal * np.where(random.random(shape) < 0.004, 50, 1),
        "uneven": normal * np.exp(random.standard_normal((rows, 8))).repeat(32, axis=1),
        "offset": normal + 2,
        "far above zero": normal + 10,
        "nearly constant": 1 + 0.01 * normal,
        "positive": np.abs(normal),
        "negative": -np.abs(normal),
        "far below zero": normal - 10,
        "sparse": normal * (random.random(shape) < 0.1),
        "very sparse": normal * (random.random(shape) < 0.01),
        "small": 1e-4 * normal,
        "very small": 3e-6 * normal,
        "large": 1e5 * normal,
        "ternary": np.rint(normal).clip(-1, 1) * scales,
        "int4": np.rint(3 * normal).clip(-8, 7) * scales,
        "symmetric int4": np.rint(3 * normal).clip(-7, 7) * scales,
        "fp4": np.copysign(random.choice([0, 0.5, 1, 1.5, 2, 3, 4, 6], shape), normal) * scales,
    }
    return {name: matrix.astype(np.float32) for name, matrix in matrices.items()}


def corner_cases():
    """Rows of 256 float32 with zeros of both signs, ties, opposite peaks, constants and denormals."""
    random = np.random.default_rng(1)
    rows = [np.zeros((1, 256)), -np.zeros((1, 256)), np.ones((1, 256)), -np.ones((1, 256))]
    rows += [random.choice(few, (8, 256)) for few in ([0.0, -0.0], [0.0, -0.0, 1], [0.0, -0.0, -1], [3, -3, 1.5])]
    for peak in (127, -127, 8, -8, 16, 15, 31):
        ties = random.integers(-2 * abs(peak) * (peak not in (15, 31)), 2 * abs(peak) + 1, (8, 256)).astype("f4") / 2
        ties[:, 5::32], ties[:, 9::32] = peak, 0
        rows += [ties, np.nextafter(ties, np.float32(0)) * (np.abs(ties) < abs(peak)) + ties * (ties == peak)]
    rows.append(random.standard_normal((170, 256)) * 2.0 ** np.arange(-156, 14)[:, None])
    return np.concatenate(rows).astype(np.float32)


def to_bfloat(values):
    """The high halves of float32 values, and the float32 values that those stand for."""
    words = values.view(np.uint32)
    return (words >> 16).astype(np.uint16), (words & 0xFFFF0000).view(np.float32)


def encoded(values, dtype):
    block_type = BLOCK_TYPES[dtype]
    blocks = np.empty(values.size // dtype.block, block_type.layout)
    with np.errstate(all="ignore"):
        block_type.encode(values.reshape(-1, dtype.block), blocks)
    return blocks.tobytes()


def random_blocks(dtype, *shape):
    """Random bytes with finite scales, in an array with one more axis than `shape`."""
    layout = BLOCK_TYPES[dtype].layout
    data = np.random.default_rng(2).integers(0, 256, (*shape, dtype.size), np.uint8)
    for field in (name for name in layout.names if layout[name] == np.float16):
        scales = data.view(layout)[field].view(np.uint16)
        scales[scales & 0x7C00 == 0x7C00] &= 0x8000
    if "e" in layout.names:
        data.view(layout)["e"] %= 253
    return data


def package_values(data, dtype):
    return gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType(NUMBERS[dtype]))


def ggml_bytes(values, dtype):
    quantize, out = ctypes.CDLL(library("libggml-base.so")).ggml_quantize_chunk, np.empty(values.nbytes, np.uint8)
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    quantize.restype = ctypes.c_size_t
    return out[: quantize(NUMBERS[dtype], values.ctypes.data, out.ctypes.data, 0, 1, values.size, None)].tobytes()


def ggml_values(data, dtype):
    name = dtype.name.replace("_k", "_K")
    dequantize = getattr(ctypes.CDLL(library("libggml-base.so")), f"dequantize_row_{name}")
    dequantize.argtypes, dequantize.restype = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64], None
    values = np.empty(len(data) // dtype.size * dtype.block, np.float32)
    dequantize(data, values.ctypes.data, values.size)
    return values


def rms_error(values, data, dtype):
    return np.sqrt(np.mean(np.square(package_values(data, dtype) - values.reshape(-1), dtype=np.float64)))
