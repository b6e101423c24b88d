"""ggml's tensor types as dtypes, with the numbers by which a GGUF file names them."""

from streamconv.core.dtypes import BF16, BY_CODE, F16, F32, F64, DType


def _blocks(code: str, values: int, size: int) -> DType:
    return DType(code, code.lower(), bits=8 * size, block=values)


Q4_0 = _blocks("Q4_0", 32, 18)
Q4_1 = _blocks("Q4_1", 32, 20)
Q5_0 = _blocks("Q5_0", 32, 22)
Q5_1 = _blocks("Q5_1", 32, 24)
Q8_0 = _blocks("Q8_0", 32, 34)
Q2_K = _blocks("Q2_K", 256, 84)
Q3_K = _blocks("Q3_K", 256, 110)
Q4_K = _blocks("Q4_K", 256, 144)
Q5_K = _blocks("Q5_K", 256, 176)
Q6_K = _blocks("Q6_K", 256, 210)
MXFP4 = _blocks("MXFP4", 32, 17)
# Of any other, only the size is known.
DEQUANTIZED = (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, MXFP4)

BY_NUMBER = {
    0: F32,
    1: F16,
    2: Q4_0,
    3: Q4_1,
    6: Q5_0,
    7: Q5_1,
    8: Q8_0,
    10: Q2_K,
    11: Q3_K,
    12: Q4_K,
    13: Q5_K,
    14: Q6_K,
    16: _blocks("IQ2_XXS", 256, 66),
    17: _blocks("IQ2_XS", 256, 74),
    18: _blocks("IQ3_XXS", 256, 98),
    19: _blocks("IQ1_S", 256, 50),
    20: _blocks("IQ4_NL", 32, 18),
    21: _blocks("IQ3_S", 256, 110),
    22: _blocks("IQ2_S", 256, 82),
    23: _blocks("IQ4_XS", 256, 136),
    24: BY_CODE["I8"],
    25: BY_CODE["I16"],
    26: BY_CODE["I32"],
    27: BY_CODE["I64"],
    28: F64,
    29: _blocks("IQ1_M", 256, 56),
    30: BF16,
    34: _blocks("TQ1_0", 256, 54),
    35: _blocks("TQ2_0", 256, 66),
    39: MXFP4,
    40: _blocks("NVFP4", 64, 36),
    41: _blocks("Q1_0", 128, 18),
}
NUMBERS = {dtype: number for number, dtype in BY_NUMBER.items()}
