"""Re-block a matrix on disk, so that transposing it reads its source once instead of once for every tile.

The matrix is read in bands, in the order in which it is stored, and each band is written transposed. A tile of output
is then one consecutive run from each band. The bands become the tensor's chunks, so nothing else need know.

The remote inputs of a computed matrix are only copied. They are packed, and small enough for the page cache.
"""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from streamconv.core.tensors import Chunk, Part, Recipe, Stored, Tensor, copy_of, dense
from streamconv.core.views import Pair, box_shape, whole
from streamconv.engine.tiles import boxes
from streamconv.storage.local import LocalFile


def bands(matrices: dict[str, Stored], size: int) -> Iterator[Recipe]:
    """Yield recipes of at most `size` bytes, each for the transpose of consecutive stored rows of a matrix."""
    for name, tensor in matrices.items():
        for chunk in tensor.chunks:
            slow, fast = (0, 1) if chunk.strides[0] > chunk.strides[1] else (1, 0)
            for box in boxes((chunk.shape[slow], chunk.shape[fast]), size // tensor.dtype.size):
                view = whole(tensor.shape)
                for axis, (start, stop) in zip((slow, fast), box, strict=True):
                    view = view.slice(axis, chunk.origin[axis] + start, chunk.origin[axis] + stop)
                view = view.permute(fast, slow)
                part = Part(name, tensor, Pair(target=whole(view.shape), source=view))
                yield Recipe(name, tensor.dtype, view.shape, parts=(part,))


def from_spool(recipe: Recipe, written: list[Recipe], path: Path) -> Recipe:
    """Return the same recipe, but reading the bands that were `written` end to end at `path`."""
    file, offset = LocalFile(str(path)), 0
    chunks: dict[str, list[Chunk]] = {}
    for band in written:
        view = band.parts[0].pair.source
        strides = (band.shape[1], 1) if view.axes[0].base == 0 else (1, band.shape[1])
        chunk = Chunk(file, offset, shape=box_shape(view.box), strides=strides, origin=view.start)
        chunks.setdefault(band.name, []).append(chunk)
        offset += band.nbytes
    parts = list(recipe.parts)
    for n, part in enumerate(parts):
        if part.name in chunks:
            parts[n] = replace(part, tensor=Stored(part.tensor.dtype, part.tensor.shape, tuple(chunks[part.name])))
    return replace(recipe, parts=tuple(parts))


def copies(inputs: list[Stored]) -> Iterator[Recipe]:
    """Yield, for each chunk of these tensors, a recipe that copies its range of its file."""
    for tensor in inputs:
        for chunk in tensor.chunks:
            yield copy_of("an input", dense(chunk.file, chunk.offset, tensor.dtype, (chunk.extent,)))


def from_copies(recipe: Recipe, inputs: list[Stored], path: Path, offset: int) -> Recipe:
    """Return the same recipe, with its ops reading the `copies` of these inputs at `offset` in `path`."""
    file, moved = LocalFile(str(path)), dict[Stored, Stored]()
    for tensor in inputs:
        chunks = []
        for chunk in tensor.chunks:
            chunks.append(replace(chunk, file=file, offset=offset))
            offset += chunk.extent * tensor.dtype.size
        moved[tensor] = Stored(tensor.dtype, tensor.shape, tuple(chunks))

    def in_recipe(recipe: Recipe) -> Recipe:
        return replace(recipe, parts=tuple(replace(part, tensor=in_tensor(part.tensor)) for part in recipe.parts))

    def in_tensor(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Stored):
            return moved.get(tensor, tensor)
        op = tensor.op.with_inputs(lambda each: in_recipe(each) if isinstance(each, Recipe) else in_tensor(each))
        return replace(tensor, op=op)

    return in_recipe(recipe)
