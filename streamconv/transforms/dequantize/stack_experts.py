"""Experts that a quantizer took apart, stacked again.

These classes hold a layer's experts in one tensor, [experts, inputs, outputs], with gate and up side by side. To
quantize them, llm-compressor gives each expert three linear modules, which transformers reads only while the config
says that they are quantized. Unsloth gives each of gpt-oss's experts two, and wraps its router's weights in a third.
"""

import re
from typing import NamedTuple

from streamconv.core.ops.structural import Assemble
from streamconv.core.tensors import Computed, Part, Recipe, Tensor
from streamconv.core.views import Pair, View, whole
from streamconv.hf.linear_layers import unsloth_expert
from streamconv.hf.quirks import Quirk

_APART = re.compile(
    r"(?P<experts>.+\.experts)\.(?P<number>\d{1,9})\.(?P<role>gate|up|down)_proj\.(?P<leaf>weight|bias)"
)
_UNSLOTH_ROUTER = re.compile(r"(?<=\.router\.)linear\.(?=(weight|bias)$)")


class _ExpertPiece(NamedTuple):
    number: int
    side: int  # 1 for up
    name: str
    sides: int  # 2 if gate and up are apart


def stacked(tensors: dict[str, Tensor], quirks: frozenset[Quirk]) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors as their class has them, and the names that are gone. An incomplete stack stays apart."""
    if Quirk.STACKS_QUANTIZED_EXPERTS not in quirks:
        return tensors, []
    stacks: dict[str, list[_ExpertPiece]] = {}
    for name in tensors:
        if found := _piece(name, quirks):
            stack, piece = found
            stacks.setdefault(stack + ("_bias" if name.endswith(".bias") else ""), []).append(piece)
    interleaves = Quirk.INTERLEAVES_GATE_AND_UP in quirks
    result, gone = dict(tensors), []
    for name, pieces in stacks.items():
        if name not in tensors and (recipe := _stack(name, sorted(pieces), tensors, interleaves)):
            result[name] = Computed(recipe.shape, Assemble(recipe), recipe.dtype)
            gone += [piece.name for piece in pieces]
    for name in filter(_UNSLOTH_ROUTER.search, tensors):
        if (plain := _UNSLOTH_ROUTER.sub("", name)) not in tensors:
            result[plain] = tensors[name]
            gone.append(name)
    for name in gone:
        del result[name]
    return result, gone


def _piece(name: str, quirks: frozenset[Quirk]) -> tuple[str, _ExpertPiece] | None:
    """The stack of weights of which this is an expert's weight or bias, and its place in that."""
    if found := _APART.fullmatch(name):
        stack, sides = ("down_proj", 1) if found["role"] == "down" else ("gate_up_proj", 2)
        return f"{found['experts']}.{stack}", _ExpertPiece(
            int(found["number"]), int(found["role"] == "up"), name, sides
        )
    module, _, leaf = name.rpartition(".")
    if leaf in ("weight", "bias") and (expert := unsloth_expert(module, quirks)):
        return expert.stack, _ExpertPiece(expert.number, 0, name, sides=1)
    return None


def _stack(name: str, pieces: list[_ExpertPiece], tensors: dict[str, Tensor], interleaves: bool) -> Recipe | None:
    sides, first = pieces[0].sides, tensors[pieces[0].name]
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
