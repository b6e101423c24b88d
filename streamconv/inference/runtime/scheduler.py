"""Drive forward passes side by side, so that a matrix is read once for all of them.

A forward pass is a generator. It yields each `MatMul` that it needs, and resumes when the result has been delivered.
"""

from collections.abc import Callable, Generator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core.casts import widen
from streamconv.core.dtypes import BF16, F16, F32, DType
from streamconv.core.ops.structural import Slice, Transpose, unwrapped
from streamconv.core.plans import is_transposed
from streamconv.core.tensors import Array, Computed, Part, Recipe, Stored
from streamconv.engine.tiles import Patch, divide_up, even_cuts
from streamconv.engine.worker import Worker
from streamconv.inference.runtime.network import Network, is_routed
from streamconv.inference.runtime.thread_pool import BandThreadPool
from streamconv.support.progress import Progress

BLOCK = 1 << 16  # the most elements that are delivered at once
_WORTH_SHARING = 1 << 20  # multiplications

# Takes some output features, and their values for every token. Several threads call it at once, for other features.
Deliver = Callable[[slice, Array], None]


class MatMul(NamedTuple):
    """`inputs @ matrix.T`, or `inputs @ matrix` if the matrix is (in, out)."""

    name: str
    matrix: Recipe
    inputs: Array
    deliver: Deliver
    is_in_by_out: bool = False


Steps = Generator[MatMul, None, None]
_T = TypeVar("_T")


class Scheduler:
    """Runs several forward passes together, and computes the matrix products that they yield."""

    def __init__(self, pool: BandThreadPool, network: Network) -> None:
        self.pool, self.widest = pool, network.widest
        sizes = {name: recipe.nbytes for name, recipe in network.tensors.items() if name != HEAD}
        sizes[network.architecture.embedding] = 0  # only its rows are read
        sizes[HEAD] = network.head.nbytes
        self._bytes_through = dict(zip(sizes, accumulate(sizes.values()), strict=True))
        self._ranks: dict[str, int] = {}  # of the matrices that every pass uses, in the order of their first use

    def run(self, passes: Sequence[Generator[MatMul, None, _T]], progress: Progress | None = None) -> list[_T]:
        """Run the passes and return their results. The furthest behind go first, so all reach a matrix together."""
        waiting: dict[int, MatMul] = {}
        positions = [(0, 0)] * len(passes)
        results: dict[int, _T] = {}

        def advance(number: int) -> None:
            try:
                with np.errstate(all="ignore"):  # a wrong model overflows, and its score says so
                    waiting[number] = next(passes[number])
            except StopIteration as end:
                results[number] = end.value
            else:
                positions[number] = self._position(waiting[number].name, positions[number])

        served = list(range(len(passes)))
        while True:
            for number in served:
                advance(number)
            if not waiting:
                return [results[number] for number in range(len(passes))]
            name, matrix, *_ = waiting[min(waiting, key=positions.__getitem__)]
            if progress:
                progress(self._bytes_through[name], self._bytes_through[HEAD])
            served = [number for number, product in waiting.items() if product.matrix is matrix]
            self._multiply([waiting.pop(number) for number in served])

    def _position(self, name: str, last: tuple[int, int]) -> tuple[int, int]:
        """How far a pass has come. Passes choose different experts, so those are ranked after the last other matrix."""
        if is_routed(name):
            return last[0], self._bytes_through[name]
        return self._ranks.setdefault(name, len(self._ranks)), 0

    def _multiply(self, products: list[MatMul]) -> None:
        """Read the matrix along the rows in which it is stored, so that nothing is transposed."""
        parts = tuple(map(_untransposed, products[0].matrix.parts))
        if not parts:  # it is all zeros
            for product in products:
                count = product.matrix.shape[product.is_in_by_out]
                _deliver(product, slice(0, count), np.zeros((len(product.inputs), count), np.float32))
            return
        matrix = replace(products[0].matrix, dtype=_read_as(parts), parts=parts)
        is_in_by_out = products[0].is_in_by_out
        if is_transposed(matrix.parts[0]):
            matrix, is_in_by_out = matrix.transposed(), not is_in_by_out
        rows, columns = matrix.shape
        band, tokens = self.pool.budget.tile // matrix.dtype.size, [len(product.inputs) for product in products]
        shares = self.pool.budget.workers if rows * columns * sum(tokens) > _WORTH_SHARING else 1
        if is_in_by_out:
            jobs = even_cuts(columns, min(self.widest, divide_up(columns, shares)))
            self.pool.run(lambda worker, cut: _sum_of_bands(worker, matrix, cut, products, band), jobs)
        else:
            features = min(band // columns, 4 * BLOCK // max(tokens), divide_up(rows, shares))
            jobs = even_cuts(rows, max(1, features))
            self.pool.run(lambda worker, cut: _one_band(worker, matrix, cut, products), jobs)


def _read_as(parts: tuple[Part, ...]) -> DType:
    """Weights of 16 bits are read as they are, and widened afterwards, since that needs no map of their file."""
    dtype, *others = {part.tensor.dtype if isinstance(part.tensor, Stored) else F32 for part in parts}
    return dtype if dtype in (BF16, F16) and not others else F32


def _untransposed(part: Part) -> Part:
    """The same part, but read past an op that transposes a stack, as that of gpt-oss's dequantized experts does."""
    match part.tensor:
        case Computed(op=Slice(tensor=Computed(op=Transpose()))):
            return unwrapped(part)
    return part


def _one_band(worker: Worker, matrix: Recipe, features: slice, products: list[MatMul]) -> None:
    """A band of an (out, in) matrix gives its features at once."""
    band = _band(worker, matrix, features, slice(0, matrix.shape[1]))
    with np.errstate(all="ignore"):
        for product in products:
            _deliver(product, features, (band @ product.inputs.T).T)


def _sum_of_bands(worker: Worker, matrix: Recipe, features: slice, products: list[MatMul], most: int) -> None:
    """Each band of an (in, out) matrix adds to every feature."""
    count = features.stop - features.start
    sums = [np.zeros((len(product.inputs), count), np.float32) for product in products]
    with np.errstate(all="ignore"):
        for rows in even_cuts(matrix.shape[0], max(1, most // count)):
            band = _band(worker, matrix, rows, features)
            for product, total in zip(products, sums, strict=True):
                total += product.inputs[:, rows] @ band
        for product, total in zip(products, sums, strict=True):
            _deliver(product, features, total)


def _band(worker: Worker, matrix: Recipe, rows: slice, columns: slice) -> Array:
    patch = Patch(matrix, ((rows.start, rows.stop), (columns.start, columns.stop)))
    return widen(worker.fill(patch), matrix.dtype).reshape(patch.shape)


def _deliver(product: MatMul, features: slice, values: Array) -> None:
    """In blocks, since an activation or a softmax makes several temporaries of their size."""
    for cut in even_cuts(values.shape[1], max(1, BLOCK // len(values))):
        product.deliver(slice(features.start + cut.start, features.start + cut.stop), values[:, cut])
