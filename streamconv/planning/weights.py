"""Lay tensors out in files: safetensors shards with their index, or one llm.c file."""

from collections.abc import Iterable
from math import prod
from typing import Any

import msgspec

from streamconv.core.file_names import INDEX
from streamconv.core.plans import SideFile, WeightsFile
from streamconv.core.tensors import Recipe
from streamconv.errors import LayoutError
from streamconv.formats import safetensors
from streamconv.formats.llmc import gpt2 as llmc_gpt2
from streamconv.formats.llmc import llama as llmc_llama
from streamconv.mapping.rules import Layout, matching

_LLMC_FORMATS = {"gpt2": llmc_gpt2.lay_out, "llama": llmc_llama.lay_out}


def shards(tensors: Iterable[Recipe], limit: int, metadata: dict[str, str]) -> list[WeightsFile]:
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
    groups += [current] if current else []
    files = []
    for number, group in enumerate(groups, 1):
        group.sort(key=lambda tensor: -tensor.dtype.size)  # widest first, so that every tensor is aligned
        name = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if len(groups) > 1 else "model.safetensors"
        files.append(WeightsFile(name, safetensors.header(group, metadata), tuple(group)))
    return files


def index(files: list[WeightsFile]) -> SideFile:
    total = sum(file.size - len(file.header) for file in files)
    homes = dict(sorted((tensor.name, file.name) for file in files for tensor in file.tensors))
    return SideFile(
        INDEX,
        msgspec.json.format(msgspec.json.encode({"metadata": {"total_size": total}, "weight_map": homes})) + b"\n",
    )


def llmc_file(layout: Layout, settings: dict[str, Any], tensors: dict[str, Recipe]) -> WeightsFile:
    advice = f"Start again from `streamconv layouts llmc-{layout.model.name}`."
    try:
        header, table = _LLMC_FORMATS[layout.model.name](settings, tensors)
    except KeyError as key:
        raise LayoutError(layout.name, f"gives no {key}, which llm.c's file needs", advice) from None
    rest, ordered = dict(tensors), []
    for name, shape, dtype in table.expanded():
        zeros = Recipe(name, dtype, shape, (), prod(shape)) if matching(name, layout.zeros) else None
        recipe = rest.pop(name, zeros)
        if recipe is None or recipe.shape != shape:
            raise LayoutError(
                layout.name, f"gives no {name} of the shape {list(shape)}, which llm.c's file needs", advice
            )
        ordered.append(recipe)
    if rest:
        raise LayoutError(layout.name, f"gives {min(rest)}, which llm.c's file has no place for", advice)
    return WeightsFile("model.bin", header, tuple(ordered))
