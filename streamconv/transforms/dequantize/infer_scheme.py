"""One weight and its companions, as the one form that fits their dtypes and shapes.

Say that the settings allow 4 bits in groups of 128, and 8 bits in groups of 32. Codes of I32 [N, 64] with scales of
[N, 4] can then only be the first, with 512 columns: 8 bits would make 256 columns, and so 8 groups.
"""

import struct
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.core.dtypes import F8_E8M0, DType
from streamconv.core.files import File
from streamconv.core.ops.dequantize import Coding, Dequantize, Unpack
from streamconv.core.ops.structural import transposed
from streamconv.core.report import TensorStatus
from streamconv.core.reshape import reshaped
from streamconv.core.tensors import Computed, Stored, Tensor
from streamconv.core.views import Shape
from streamconv.model.quant_configs import FLOAT8, INT8, WHOLE, QuantForm

FOLDED = TensorStatus.DROPPED, "already applied to the dequantized weights"
_PAGE = 1 << 16


class AuxTensor(NamedTuple):
    """A stored tensor of a quantized weight, such as its codes or its scales."""

    name: str
    tensor: Stored


class QuantizedWeight(NamedTuple):
    """A quantized weight's tensors."""

    name: str  # once it is dequantized
    codes: AuxTensor
    scales: AuxTensor
    zero_points: AuxTensor | None = None
    second_scale: AuxTensor | None = None
    groups: AuxTensor | None = None
    shape: AuxTensor | None = None


class SchemeError(Exception):
    """What is wrong with one of a weight's tensors."""

    def __init__(self, name: str, status: TensorStatus, remark: str = "") -> None:
        self.name, self.status, self.remark = name, status, remark


class _Fit(NamedTuple):
    """A way to read a weight."""

    coding: Coding
    shape: Shape
    block: Shape
    second_scale: str | None
    is_transposed: bool  # `shape` and `block` are then those of its transpose

    @property
    def grid(self) -> Shape:
        return tuple(-(-size // side) for size, side in zip(self.shape, self.block, strict=True))


class Fitter:
    """Fits the weights of one source. Thousands of experts are alike, so each set of shapes is fitted once."""

    def __init__(self, forms: tuple[QuantForm, ...]) -> None:
        self._forms = forms
        self._known: dict[object, dict[_Fit, bool]] = {}
        self._page: tuple[File | None, int, bytearray] = None, 0, bytearray()

    def dequantized(self, weight: QuantizedWeight) -> Computed:
        """Raises `SchemeError`."""
        codes, scales = weight.codes.tensor, weight.scales.tensor
        fits = self._fits(weight, None)
        if codes.dtype.code == "I32" and not _shows_its_width(fits):
            fits = self._fits(weight, self._stated_width(weight))
        if len(fits) > 1:  # two configs may give NVFP4 as each writer does, and then the second scale's name decides
            fits = {fit: needs for fit, needs in fits.items() if _has_second_scale(weight, fit)} or fits
        if len(fits) != 1:
            raise _misfit(weight, self._forms, ambiguous=bool(fits))
        [(fit, has_zero_points)] = fits.items()
        if has_zero_points and not weight.zero_points:
            raise SchemeError(f"{weight.name}_zero_point", TensorStatus.MISSING)
        if fit.is_transposed:
            codes, scales = transposed(codes), transposed(scales)
        if scales.dtype.code == "U8":
            scales = replace(scales, dtype=F8_E8M0)
        op = Dequantize(
            codes,
            fit.coding,
            with_shape(AuxTensor(weight.scales.name, scales), fit.grid),
            fit.block,
            zero_points=_zero_points(weight.zero_points, fit) if weight.zero_points else None,
            second_scale=_second_scale(weight, fit),
            divides=fit.second_scale == "_global_scale",
            groups=_groups(weight.groups, fit) if weight.groups else None,
            name=weight.scales.name,
        )
        return transposed(Computed(fit.shape, op)) if fit.is_transposed else Computed(fit.shape, op)

    def _fits(self, weight: QuantizedWeight, width: int | None) -> dict[_Fit, bool]:
        """Each way to read it, and whether that way needs zero points."""
        codes, scales = weight.codes.tensor, weight.scales.tensor
        is_gate_and_up = weight.name.endswith("gate_up_proj")
        key = codes.dtype.code, codes.shape, scales.dtype.code, scales.shape, width, is_gate_and_up
        if key not in self._known:
            fits: dict[_Fit, bool] = {}
            for form in self._forms:
                for fit in _fits_of(form, codes, scales, width):
                    fits[fit] = form.has_zero_points and fits.get(fit, True)
            if not fits and is_gate_and_up and any(form.coding == FLOAT8 for form in self._forms):
                fits = dict.fromkeys(_by_halves(codes, scales), False)
            self._known[key] = fits
        return self._known[key]

    def _stated_width(self, weight: QuantizedWeight) -> int:
        """The columns that `weight_shape` gives. These tensors lie side by side, so one read serves many."""
        if weight.shape is None:
            raise SchemeError(f"{weight.name}_shape", TensorStatus.MISSING)
        rank, tensor = len(weight.codes.tensor.shape), weight.shape.tensor
        code = {"I64": "q", "I32": "i"}.get(tensor.dtype.code)
        if code is None or tensor.shape != (rank,) or len(tensor.chunks) != 1 or tensor.chunks[0].strides != (1,):
            remark = f"is {described(tensor)}, expected {rank} integers"
            raise SchemeError(weight.shape.name, TensorStatus.WRONG_SHAPE, remark)
        chunk, (file, start, page) = tensor.chunks[0], self._page
        if file is not chunk.file or not start <= chunk.offset <= start + len(page) - tensor.nbytes:
            start = chunk.offset - chunk.offset % _PAGE
            page = chunk.file.read(start, min(_PAGE + tensor.nbytes, chunk.file.size - start))
            self._page = chunk.file, start, page
        *rows, width = stated = struct.unpack_from(f"<{rank}{code}", page, chunk.offset - start)
        if tuple(rows) != weight.codes.tensor.shape[:-1] or width < 1:
            remark = f"records the shape {list(stated)}, but the quantized weight is {described(weight.codes.tensor)}"
            raise SchemeError(weight.shape.name, TensorStatus.WRONG_SHAPE, remark)
        return int(width)


def _shows_its_width(fits: dict[_Fit, bool]) -> bool:
    """Whether headers are enough. A row's last word may be padded, but several groups are always whole ones."""
    return len(fits) == 1 and all(fit.grid[-1] > 1 and fit.shape[-1] % fit.block[-1] == 0 for fit in fits)


def _fits_of(form: QuantForm, codes: Stored, scales: Stored, width: int | None) -> Iterator[_Fit]:
    if codes.dtype.code not in form.containers or not _can_scale(form, scales.dtype):
        return
    fit = _as_form(form, codes, width, is_transposed=False)
    if fit and _is_grid(scales.shape, fit.grid):
        yield fit
    elif fit and (whole := _with_one_scale(fit, scales)):
        yield whole
    if not form.may_be_transposed or len(codes.shape) != 3:
        return
    if form.coding == FLOAT8:  # the codes are alike either way, but a scale for each column has no axis for the rows
        if fit and form.block == (WHOLE, 1) and scales.shape == (codes.shape[0], codes.shape[2]):
            yield fit
        return
    fit = _as_form(form, transposed(codes), width, is_transposed=True)
    if fit and transposed(scales).shape == fit.grid:
        yield fit


def _as_form(form: QuantForm, codes: Stored, width: int | None, *, is_transposed: bool) -> _Fit | None:
    """The codes in this form, with a scale for each block of each matrix; or None if they cannot be that wide."""
    *stack, rows, words = codes.shape
    width = width or words * 8 * codes.dtype.size // form.coding.bits
    if form.coding.words(width, codes.dtype) != words or not rows or not width or 0 in stack:
        return None
    # compressed-tensors once left the last bits of each word empty, where it now lets a code straddle two.
    if codes.dtype.code == "I32" and 32 % form.coding.bits and -(-width // (32 // form.coding.bits)) == words:
        return None
    sides = (min(side or size, size) for side, size in zip(form.block, (rows, width), strict=True))
    return _Fit(form.coding, (*stack, rows, width), (*[1] * len(stack), *sides), form.second_scale, is_transposed)


def _can_scale(form: QuantForm, dtype: DType) -> bool:
    """Plain bytes are exponents, but only for floats with one level of scales."""
    return dtype.floating or (dtype.code == "U8" and form.coding.kind in ("float8", "e2m1") and not form.second_scale)


def _is_grid(shape: Shape, grid: Shape) -> bool:
    """Whether scales of this shape are the grid. Writers leave out its last axes if those are 1, or add more."""
    if len(shape) == 2 * len(grid):  # ModelOpt's blocks are [rows, 1, columns, 1]
        return shape[::2] == grid and prod(shape) == prod(grid)
    return shape[: len(grid)] == grid[: len(shape)] and prod(shape) == prod(grid)


def _with_one_scale(fit: _Fit, scales: Stored) -> _Fit | None:
    """A stack whose matrices all share a scale."""
    is_whole = fit.block[-2:] == fit.shape[-2:]
    return fit._replace(block=fit.shape) if is_whole and prod(scales.shape) == 1 else None


def _by_halves(codes: Stored, scales: Stored) -> Iterator[_Fit]:
    """transformers fuses gate and up with a scale for each, even where one block would hold both."""
    if len(codes.shape) == 3 and codes.dtype.floating and scales.dtype.floating and 0 not in codes.shape:
        experts, rows, columns = codes.shape
        if scales.shape == (experts, 2, 1) and rows % 2 == 0:
            yield _Fit(FLOAT8, codes.shape, (1, rows // 2, columns), None, is_transposed=False)


def _misfit(weight: QuantizedWeight, forms: tuple[QuantForm, ...], *, ambiguous: bool) -> SchemeError:
    codes, scales = weight.codes.tensor, weight.scales.tensor
    if not any(codes.dtype.code in form.containers for form in forms):
        remark = f"has dtype {codes.dtype.name}, which the quantization config does not allow"
        return SchemeError(weight.codes.name, TensorStatus.UNEXPECTED, remark)
    how = "more than one" if ambiguous else "none"
    remark = (
        f"is {described(scales)}, which for a weight of {described(codes)} matches {how} of the schemes in the "
        "quantization config"
    )
    return SchemeError(weight.scales.name, TensorStatus.WRONG_SHAPE, remark)


def with_shape(companion: AuxTensor, shape: Shape) -> Stored:
    """The tensor reshaped. Raises `SchemeError`."""
    if tensor := reshaped(companion.tensor, shape):
        return tensor
    raise SchemeError(companion.name, TensorStatus.UNREADABLE, "is not stored as one contiguous, row-major tensor")


def _zero_points(companion: AuxTensor, fit: _Fit) -> Tensor:
    tensor, grid = companion.tensor, fit.grid
    if fit.coding.kind == "offset" and tensor.dtype.code == "I32":  # packed as the codes are, but down the rows
        if tensor.shape == (*grid[:-2], fit.coding.words(grid[-2], tensor.dtype), grid[-1]):
            return transposed(Computed((*grid[:-2], grid[-1], grid[-2]), Unpack(transposed(tensor), fit.coding)))
    elif _is_grid(tensor.shape, grid):
        if tensor.dtype.code == "I8":
            return Computed(grid, Unpack(with_shape(companion, grid), INT8))
        if tensor.dtype.floating:
            return with_shape(companion, grid)
    remark = f"is {described(tensor)}, which does not match scales of shape {list(grid)}"
    raise SchemeError(companion.name, TensorStatus.WRONG_SHAPE, remark)


def _has_second_scale(weight: QuantizedWeight, fit: _Fit) -> bool:
    return bool(fit.second_scale and weight.second_scale and weight.second_scale.name.endswith(fit.second_scale))


def _second_scale(weight: QuantizedWeight, fit: _Fit) -> Tensor | None:
    companion = weight.second_scale
    if fit.second_scale and not _has_second_scale(weight, fit):
        stem = weight.scales.name.removesuffix("_scale")
        raise SchemeError(stem + fit.second_scale, TensorStatus.MISSING)
    if companion is None:
        return None
    if not fit.second_scale:
        raise SchemeError(companion.name, TensorStatus.UNEXPECTED, "the quantization config has no second-level scale")
    for shape in ((1,) * len(fit.shape), (*fit.shape[:-2], 1, 1)):
        if _is_grid(companion.tensor.shape, shape) and companion.tensor.dtype.floating:
            return with_shape(companion, shape)
    remark = f"is {described(companion.tensor)}, expected one float per matrix"
    raise SchemeError(companion.name, TensorStatus.WRONG_SHAPE, remark)


def _groups(companion: AuxTensor, fit: _Fit) -> Stored:
    tensor = companion.tensor
    if tensor.shape != fit.shape[-1:] or tensor.dtype.code not in ("I16", "I32", "I64"):
        remark = f"is {described(tensor)}, expected {fit.shape[-1]} integers"
        raise SchemeError(companion.name, TensorStatus.WRONG_SHAPE, remark)
    return tensor


def described(tensor: Stored) -> str:
    """Its dtype and shape, for messages."""
    return f"{tensor.dtype.name} {list(tensor.shape)}"
