"""Ops that the package does not ship, and a way to run them through the engine. They need no torch."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from msgspec.structs import replace

from streamconv.core.dtypes import BY_NAME, F16, F32, DType
from streamconv.core.ops.elementwise import Affine
from streamconv.core.plans import Budget, WeightsFile
from streamconv.core.tensors import Computed, Need, Op, Recipe, Tensor, copy_of, dense
from streamconv.engine.file_writer import write_weights
from streamconv.engine.pool import Engine
from streamconv.storage.local import LocalFile
from streamconv.transforms import pipeline, table
from tests.support.plain import write


class Mean(Op, frozen=True):
    """Adds tensors in float32."""

    tensors: tuple[Tensor | Recipe, ...]

    verb = "average"

    def needs(self, box, dtype):
        return [Need(tensor, box, F32) for tensor in self.tensors]

    def fill(self, out, box, inputs, context):
        total = inputs[0].view("f4")
        for other in inputs[1:]:
            total += other.view("f4")
        total /= len(inputs)
        context.round_into(out, total)


class RowScales(Op, frozen=True):
    """Each row's largest magnitude over the largest code."""

    matrix: Tensor
    largest_code: float

    def fixed_dtype(self):
        return F16

    def needs(self, box, dtype):
        return [Need(self.matrix, (box[0], (0, self.matrix.shape[1])), F32)]

    def fill(self, out, box, inputs, context):
        values = inputs[0].view("f4")
        context.round_into(out, np.abs(values, out=values).max(axis=1, keepdims=True) / self.largest_code)


class RowCodes(Op, frozen=True):
    """A matrix over its rows' scales, as those are stored."""

    matrix: Tensor
    scales: Tensor
    largest_code: float
    dtype: DType

    def fixed_dtype(self):
        return self.dtype

    def needs(self, box, dtype):
        return [Need(self.matrix, box, F32), Need(self.scales, (box[0], (0, 1)), F32)]

    def fill(self, out, box, inputs, context):
        values = inputs[0].view("f4")
        values /= inputs[1].view("f4")
        context.round_into(out, values.clip(-self.largest_code, self.largest_code, out=values))


def quantized(matrix, dtype, largest_code):
    scales = Computed((matrix.shape[0], 1), RowScales(matrix, largest_code))
    return Computed(matrix.shape, RowCodes(matrix, scales, largest_code, dtype)), scales


class Round(Op, frozen=True):
    tensor: Tensor
    dtype: DType
    holds: int = 0

    def fixed_dtype(self):
        return self.dtype

    def scratch(self):
        return self.holds

    def needs(self, box, dtype):
        return [Need(self.tensor, box, F32)]

    def fill(self, out, box, inputs, context):
        context.round_into(out, inputs[0].view("f4"))


def rounded(tensor, name, holds=0):
    return Computed(tensor.shape, Round(tensor, BY_NAME[name], holds))


def stored(name, values, dtype=None):
    write(name, values.tobytes())
    return dense(LocalFile(name), 0, dtype or BY_NAME[values.dtype.name], values.shape)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def budget(tile=2000, window=700, workers=3, **others):
    return Budget(limit=0, peak=0, workers=workers, tile=tile, window=window, mmap=True, **others)


def written(*tensors, ledger=None, **sizes):
    """The bytes that the engine writes for these tensors or recipes."""
    recipes = tuple(each if isinstance(each, Recipe) else copy_of(f"t{n}", each) for n, each in enumerate(tensors))
    with Engine(budget(**sizes), Path("spool"), ledger=ledger) as engine:
        write_weights(engine, WeightsFile("out", b"", recipes), Path("out"), [], record=id, advance=id)
    return Path("out").read_bytes()


def scale_every_tensor(monkeypatch, factor):
    """Make every source tensor a computed one, with its input in a tuple."""

    def scaled(tensor):
        return Computed(tensor.shape, Mean((Computed(tensor.shape, Affine(tensor, factor)),)))

    def scale(source, context):
        return replace(source, tensors={name: scaled(tensor) for name, tensor in source.tensors.items()})

    with_transform(monkeypatch, scale, before_resolve=True)


Q8_0 = DType("Q8_0", "q8_0", bits=34 * 8, block=32)


class ToQ8(Op, frozen=True):
    tensor: Tensor

    def fixed_dtype(self):
        return Q8_0

    def needs(self, box, dtype):
        *rows, (start, stop) = box
        return [Need(self.tensor, (*rows, (start * Q8_0.block, stop * Q8_0.block)), F32)]

    def fill(self, out, box, inputs, context):
        values = inputs[0].view("f4").reshape(*out.shape, Q8_0.block)
        blocks = out.view([("scale", "<f2"), ("codes", "i1", Q8_0.block)])
        blocks["scale"] = scales = np.abs(values).max(axis=-1) / 127
        blocks["codes"] = np.rint(values / scales[..., None])


def q8_bytes(values):
    data = b""
    for block in values.reshape(-1, 32):
        scale = np.abs(block).max() / np.float32(127)
        data += scale.astype("<f2").tobytes() + np.rint(block / scale).astype(np.int8).tobytes()
    return data


def with_transform(monkeypatch, function, *, before_the_cast=True, **row):
    """Give a transform a module and a row in the table, for one test. A second call replaces it."""
    monkeypatch.setitem(sys.modules, "streamconv.transforms.trial", SimpleNamespace(run=function))
    rows = [each for each in table.TRANSFORMS if each.function != "trial:run"]
    place = [each.function for each in rows].index("cast:cast") + (not before_the_cast)
    rows.insert(place, table.Transform("trial:run", **row))
    for module in (table, pipeline):
        monkeypatch.setattr(module, "TRANSFORMS", rows)
