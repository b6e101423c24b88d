"""Experts that a quantizer took apart, stacked again.

These classes hold a layer's experts in one tensor, [experts, inputs, outputs], with gate and up side by side. To
quantize them, llm-compressor gives each expert three linear modules, which transformers reads only while the config
says that they are quantized.
"""

import re
from typing import NamedTuple

from streamconv.core.ops.structural import Assemble
from streamconv.core.tensors import Computed, Part, Recipe, Tensor
from streamconv.core.views import Pair, View, whole
from streamconv.hf.quirks import Quirk

_APART = re.compile(
    r"(?P<experts>.+\.experts)\.(?P<number>\d{1,9})\.(?P<role>gate|up|down)_proj\.(?P<leaf>weight|bias)"
)


class _ExpertPiece(NamedTuple):
    number: int
    side: int  # 1 for up
    name: str


def stacked(tensors: dict[str, Tensor], quirks: frozenset[Quirk]) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors as their class has them, and the names that went into stacks. An incomplete stack stays apart."""
    if Quirk.STACKS_QUANTIZED_EXPERTS not in quirks:
        return tensors, []
    stacks: dict[str, list[_ExpertPiece]] = {}
    for name in tensors:
        if found := _APART.fullmatch(name):
            stack = "down_proj" if found["role"] == "down" else "gate_up_proj"
            stack += "_bias" if found["leaf"] == "bias" else ""
            piece = _ExpertPiece(int(found["number"]), int(found["role"] == "up"), name)
            stacks.setdefault(f"{found['experts']}.{stack}", []).append(piece)
    interleaves = Quirk.INTERLEAVES_GATE_AND_UP in quirks
    result, gone = dict(tensors), []
    for name, pieces in stacks.items():
        if name not in tensors and (recipe := _stack(name, sorted(pieces), tensors, interleaves)):
            result[name] = Computed(recipe.shape, Assemble(recipe), recipe.dtype)
            gone += [piece.name for piece in pieces]
    for name in gone:
        del result[name]
    return result, gone


def _stack(name: str, pieces: list[_ExpertPiece], tensors: dict[str, Tensor], interleaves: bool) -> Recipe | None:
    sides = 2 if ".gate_up_proj" in name else 1
    first = tensors[pieces[0].name]
    is_whole = len(pieces) % sides == 0 and all(piece[:2] == divmod(n, sides) for n, piece in enumerate(pieces))
    if not is_whole or not first.shape or any(tensors[piece.name].shape != first.shape for piece in pieces):
        return None
    outputs, *inputs = first.shape
    shape = (len(pieces) // sides, *inputs, sides * outputs)
    source = whole(first.shape).permute(*range(1, len(first.shape)), 0)
    parts = []
    for piece in pieces:
        view = whole(shape[1:]).slice(len(inputs), piece.side * outputs, (piece.side + 1) * outputs)
        if interleaves:
            turns = view.axes[-1]._replace(step=sides)
            view = View((*view.start[:-1], piece.side), (*view.axes[:-1], turns))
        parts.append(Part(piece.name, tensors[piece.name], Pair(view.inside((piece.number,)), source)))
    return Recipe(name, first.dtype, shape, tuple(parts))
