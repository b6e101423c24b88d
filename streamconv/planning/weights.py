"""Lay tensors out in files: safetensors shards with their index, or the one file of a flat format."""

import heapq
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import repeat
from math import prod

import msgspec

from streamconv.core.compact import Generated
from streamconv.core.config import Config
from streamconv.core.file_names import WeightNames
from streamconv.core.names import covering
from streamconv.core.plans import SideFile, WeightsFile
from streamconv.core.tensors import Recipe
from streamconv.errors import LayoutError
from streamconv.formats import safetensors, table
from streamconv.mapping.expressing import config_document
from streamconv.mapping.rules import Layout

DEFAULT_SHARD_SIZE = 5 * 10**9


def shards(tensors: Iterable[Recipe], names: WeightNames, limit: float, metadata: dict[str, str]) -> list[WeightsFile]:
    """Split as huggingface_hub does: in order, with a tensor over the limit in a shard of its own."""
    groups: list[list[Recipe]] = []
    current: list[Recipe] = []
    size = 0
    for tensor in tensors:
        if tensor.name == safetensors.METADATA:
            raise LayoutError(tensor.name, "safetensors reserves this name", "Rename the tensor, or give --drop.")
        if tensor.nbytes > limit:
            groups.append([tensor])
            continue
        if size + tensor.nbytes > limit:
            groups.append(current)
            current, size = [], 0
        current.append(tensor)
        size += tensor.nbytes
    if current:
        groups.append(current)
    files = []
    for number, group in enumerate(groups, 1):
        ordered = tuple(sorted(group, key=lambda tensor: -tensor.dtype.size))  # so that every tensor is aligned
        header = safetensors.header(ordered, metadata)
        files.append(WeightsFile(names.shard(number, len(groups)), header, ordered, among=names))
    return files


def index(files: list[WeightsFile]) -> SideFile:
    """The index of one set of shards."""
    return SideFile(files[0].among.index, Generated(partial(_index_pieces, files)))


def _index_pieces(files: list[WeightsFile]) -> Iterator[bytes]:
    total = sum(file.size - len(file.header) for file in files)
    yield b'{\n  "metadata": {\n    "total_size": %d\n  },\n  "weight_map": {' % total
    separator = b""
    for name, home in heapq.merge(*map(_homes, files)):
        yield b"%s\n    %s: %s" % (separator, msgspec.json.encode(name), home)
        separator = b","
    yield b"\n  }\n}\n"


def _homes(file: WeightsFile) -> Iterator[tuple[str, bytes]]:
    """Its tensors' names in order, each with its own as JSON."""
    home = msgspec.json.encode(file.name.removeprefix(file.among.folder))
    return zip(sorted(tensor.name for tensor in file.tensors), repeat(home))


def flat_file(layout: Layout, config: Config, tensors: dict[str, Recipe]) -> WeightsFile:
    family = layout.architecture.family
    advice = f"Start again from `streamconv layouts {layout.format}-{family}`."
    try:
        header, rows = table.lay_out(layout.format, family, config_document(layout, config), tensors)
    except KeyError as key:
        raise LayoutError(layout.name, f"gives no {key}, which the file needs", advice) from None
    rest, ordered = dict(tensors), []
    for name, shape, dtype in rows.expanded():
        recipe = rest.pop(name, None)
        if recipe is None and covering(layout.zeros, name):
            recipe = Recipe(name, dtype, shape, parts=(), zeros=prod(shape))
        if recipe is None or recipe.shape != shape:
            raise LayoutError(layout.name, f"gives no {name} of the shape {list(shape)}, which the file needs", advice)
        ordered.append(recipe)
    if rest:
        raise LayoutError(layout.name, f"gives {min(rest)}, which the file has no place for", advice)
    return WeightsFile("model.bin", header, tuple(ordered))
