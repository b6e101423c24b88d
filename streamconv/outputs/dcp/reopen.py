"""Find a written checkpoint's tensors for `verify`, and check every other byte of its files.

Its chunks may be cut and packed in any way, so the rest is compared with what would be written around those chunks.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from os.path import basename, join

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.compact import Generated, blocks_of
from streamconv.core.file_names import BESIDE_A_DCP, DCP_SUFFIX, is_weights_file
from streamconv.core.files import File
from streamconv.core.plans import Plan
from streamconv.core.tensors import Recipe, Stored
from streamconv.errors import SourceError
from streamconv.formats.distributed.dcp import DcpReader
from streamconv.formats.distributed.dcp.save import PlacedChunk, chunks_file_name, metadata_pickle
from streamconv.formats.torch.save import frame_of_one
from streamconv.formats.torch.state_dicts import WHOLE
from streamconv.outputs.dcp.files import ChunksFile
from streamconv.outputs.writer import CONVERT_AGAIN, Reopened
from streamconv.storage.local import LocalPlace


def reopen(plan: Plan, path: str) -> Reopened:
    """The tensors under their stored names."""
    first = plan.files[0]
    assert isinstance(first, ChunksFile)
    folder = LocalPlace(join(path, plan.subfolder))
    if not folder.is_folder():
        raise SourceError(path, f"this folder has no {plan.subfolder or 'checkpoint'}", CONVERT_AGAIN)
    found = [plan.subfolder + name for name in BESIDE_A_DCP if folder.has(name)]
    found += filter(is_weights_file, LocalPlace(path).names() if plan.subfolder else [])
    if strays := [name for name in found if name not in plan.names]:
        cause = "this folder has files that convert did not write, and that a loader would read:"
        raise SourceError(path, cause, CONVERT_AGAIN, strays)
    reader = DcpReader(folder, key=WHOLE)
    stored = reader.checkpoint()
    stored = replace(stored, tensors={stored.wrapped.get(name, name): each for name, each in stored.tensors.items()})
    planned = {tensor.name: (tensor.dtype, tensor.shape) for tensor in plan.tensors}
    if planned == {name: (each.dtype, each.shape) for name, each in stored.tensors.items()}:  # or `verify` says how not
        _check_chunks_files(stored, first)
        placed = partial(_placed, plan.tensors, stored)
        metadata = Generated(partial(metadata_pickle, placed, first.objects), length=reader.file.size)
        _require(reader.file, 0, metadata, to_the_end=True)
    return {first.among: stored}


def _placed(tensors: list[Recipe], stored: Checkpoint) -> Iterator[tuple[Recipe, Iterable[PlacedChunk]]]:
    def places(tensor: Stored) -> Iterator[PlacedChunk]:
        for chunk in tensor.chunks:
            frame = frame_of_one(tensor.dtype, chunk.shape)
            yield PlacedChunk(
                chunk.origin, chunk.shape, basename(str(chunk.file)), chunk.offset - frame.start, frame.end
            )

    return ((tensor, places(stored.tensors[tensor.name])) for tensor in tensors)


def _check_chunks_files(stored: Checkpoint, first: ChunksFile) -> None:
    """The objects, the records around each chunk, and that there is nothing else."""
    folder, sizes = stored.folder, Counter({chunks_file_name(0): len(first.header)})
    _require((folder / chunks_file_name(0)).open(), 0, first.header)
    for tensor in stored.tensors.values():
        for chunk in tensor.chunks:
            frame = frame_of_one(tensor.dtype, chunk.shape)
            frame = frame._replace(offset=max(chunk.offset - frame.start, 0))
            _require(chunk.file, frame.offset, frame.before)
            _require(chunk.file, frame.stop, frame.after(frame.crc_in(chunk.file.read(frame.stop, frame.size_after))))
            sizes[basename(str(chunk.file))] += frame.end - frame.offset
    for name in folder.names():
        if name.endswith(DCP_SUFFIX) and (size := (folder / name).open().size) != sizes[name]:
            cause = f"the file has {size:,} bytes, but the checkpoint uses {sizes[name]:,}"
            raise SourceError(folder / name, cause, CONVERT_AGAIN)


def _require(file: File, offset: int, content: bytes | Generated, *, to_the_end: bool = False) -> None:
    if (at := file.first_difference(offset, blocks_of(content), to_the_end=to_the_end)) is not None:
        raise SourceError(file, f"the file differs from the expected output at byte {at:,}", CONVERT_AGAIN)
