"""Element types, under safetensors' and torch's names."""

from msgspec import Struct

from streamconv.core.views import Shape


class DType(Struct, frozen=True):
    """An element type. Shapes, strides and boxes always count elements, and an element is a whole number of bytes.

    In a packed type, an element is not one value. A type of under 8 bits has a byte as its element. A block type has a
    block: Q8_0 is `DType("Q8_0", "q8_0", bits=34 * 8, block=32)`, and 10 x 64 values in it have the shape (10, 2). So
    no view, tile or window can cut a block.
    """

    code: str
    name: str
    bits: int  # of one value, or of one block
    floating: bool = False
    block: int = 1  # the values in a block, which are consecutive along the last axis

    @property
    def size(self) -> int:
        """The bytes in an element."""
        return self.bits // 8 or 1

    @property
    def unpacked_size(self) -> int:
        """The same, but for a block the bytes of its values in float32, which is what making one may have to read."""
        return 4 * self.block if self.block > 1 else self.size

    @property
    def is_integer(self) -> bool:
        return self.name.startswith(("int", "uint")) and not self.is_packed

    @property
    def is_packed(self) -> bool:
        """Whether an element is not one value. Such a tensor can be copied, but not cast or transposed."""
        return self.bits < 8 or self.block > 1

    def stored_shape(self, shape: Shape) -> Shape | None:
        """Return the shape in elements of a tensor with this shape in values. None if a row would end inside one."""
        if not self.is_packed:
            return shape
        if not shape or shape[-1] * self.bits % (8 * self.size * self.block):
            return None
        return (*shape[:-1], shape[-1] * self.bits // (8 * self.size * self.block))

    def logical_shape(self, shape: Shape) -> Shape:
        """Return the shape in values of a tensor with this shape in elements."""
        if not self.is_packed:
            return shape
        return (*shape[:-1], shape[-1] * 8 * self.size * self.block // self.bits)


F64 = DType("F64", "float64", 64, True)
F32 = DType("F32", "float32", 32, True)
F16 = DType("F16", "float16", 16, True)
BF16 = DType("BF16", "bfloat16", 16, True)
F8_E4M3 = DType("F8_E4M3", "float8_e4m3fn", 8, True)
F8_E8M0 = DType("F8_E8M0", "float8_e8m0fnu", 8, True)
U8 = DType("U8", "uint8", 8)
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
    U8,
    *(DType(f"U{bits}", f"uint{bits}", bits) for bits in (16, 32, 64)),
)
BY_CODE = {dtype.code: dtype for dtype in _ALL}
BY_NAME = {dtype.name: dtype for dtype in _ALL}
CAST_TARGETS = {"bfloat16": BF16, "bf16": BF16} | dict.fromkeys(("float16", "fp16", "f16"), F16)
CAST_TARGETS |= dict.fromkeys(("float32", "fp32", "f32"), F32)
