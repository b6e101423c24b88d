"""Weights that a quantizer holds as linear layers, (out, in), and that their class holds the other way round."""

import re
from typing import NamedTuple

from streamconv.hf.quirks import Quirk

CONV1D_NAME = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc2?)\.weight$")  # other classes have linear layers so named
_UNSLOTH_EXPERT = re.compile(r"(?P<stack>.+\.experts\.(gate_up|down)_proj)s\.(?P<number>[0-9]{1,9})")


class StackedExpert(NamedTuple):
    """One matrix of a stack that is (experts, in, out)."""

    stack: str
    number: int


def is_conv1d(name: str, quirks: frozenset[Quirk]) -> bool:
    """Whether this is the weight of a Conv1D, in a model with these quirks."""
    return Quirk.CONV1D in quirks and bool(CONV1D_NAME.search(name))


def unsloth_expert(module: str, quirks: frozenset[Quirk]) -> StackedExpert | None:
    """What a module such as `experts.gate_up_projs.3` stands for. Unsloth's gpt-oss has one for each matrix."""
    found = _UNSLOTH_EXPERT.fullmatch(module) if Quirk.INTERLEAVES_GATE_AND_UP in quirks else None
    return StackedExpert(found["stack"], int(found["number"])) if found else None
