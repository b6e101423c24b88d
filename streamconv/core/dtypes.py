"""Element types, under safetensors' and torch's names."""

from msgspec import Struct


class DType(Struct, frozen=True):
    code: str
    name: str
    bits: int
    floating: bool = False

    @property
    def size(self) -> int:
        """Bytes in an element. Types narrower than a byte travel as the bytes they are packed in."""
        return self.bits // 8 or 1

    @property
    def is_integer(self) -> bool:
        return self.name.startswith(("int", "uint"))


F64 = DType("F64", "float64", 64, True)
F32 = DType("F32", "float32", 32, True)
F16 = DType("F16", "float16", 16, True)
BF16 = DType("BF16", "bfloat16", 16, True)
F8_E4M3 = DType("F8_E4M3", "float8_e4m3fn", 8, True)
F8_E8M0 = DType("F8_E8M0", "float8_e8m0fnu", 8, True)
_ALL = (
    F64,
    F32,
    F16,
    BF16,
    F8_E4M3,
    DType("F8_E5M2", "float8_e5m2", 8, True),
    DType("F8_E4M3FNUZ", "float8_e4m3fnuz", 8, True),
    DType("F8_E5M2FNUZ", "float8_e5m2fnuz", 8, True),
    F8_E8M0,
    DType("F6_E2M3", "float6_e2m3", 6),
    DType("F6_E3M2", "float6_e3m2", 6),
    DType("F4", "float4_e2m1fn_x2", 4),
    DType("C64", "complex64", 64),
    DType("BOOL", "bool", 8),
    *(DType(f"I{bits}", f"int{bits}", bits) for bits in (8, 16, 32, 64)),
    *(DType(f"U{bits}", f"uint{bits}", bits) for bits in (8, 16, 32, 64)),
)
BY_CODE = {dtype.code: dtype for dtype in _ALL}
BY_NAME = {dtype.name: dtype for dtype in _ALL}
CAST_TARGETS = {"bfloat16": BF16, "bf16": BF16, "float16": F16, "fp16": F16, "float32": F32, "fp32": F32}
