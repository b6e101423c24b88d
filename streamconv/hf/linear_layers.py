"""Weights that a quantizer holds as linear layers, (out, in), and that their class holds the other way round."""

import re
from typing import NamedTuple

from streamconv.core.files import Place
from streamconv.hf.custom_code import code_files
from streamconv.hf.quirks import Quirk
from streamconv.support.text import MiB

CONV1D_NAME = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc2?)\.weight$")  # other classes have linear layers so named
_NEW_CONV1D = re.compile(rb"\bself\.(\w+)\s*=\s*(?:\w+\.)*Conv1D\(")
_UNSLOTH_EXPERT = re.compile(r"(?P<stack>.+\.experts\.(gate_up|down)_proj)s\.(?P<number>[0-9]{1,9})")


class StackedExpert(NamedTuple):
    """One matrix of a stack that is (experts, in, out)."""

    stack: str
    number: int


def is_conv1d(name: str, quirks: frozenset[Quirk]) -> bool:
    """Whether this is the weight of a Conv1D, in a model with these quirks."""
    return Quirk.CONV1D in quirks and bool(CONV1D_NAME.search(name))


def conv1d_in_code(auto_map: object, *folders: Place) -> tuple[str, ...] | None:
    """How the names of Conv1D weights end in a model's own code, which is read as text. None if that code is absent."""
    files = code_files(auto_map, *folders)
    if not any(files.values()):
        return None
    modules = (module for file in files.values() if file for module in _NEW_CONV1D.findall(file.read(0, MiB)))
    return tuple(f".{module.decode()}.weight" for module in modules)


def unsloth_expert(module: str, quirks: frozenset[Quirk]) -> StackedExpert | None:
    """What a module such as `experts.gate_up_projs.3` stands for. Unsloth's gpt-oss has one for each matrix."""
    found = _UNSLOTH_EXPERT.fullmatch(module) if Quirk.INTERLEAVES_GATE_AND_UP in quirks else None
    return StackedExpert(found["stack"], int(found["number"])) if found else None
