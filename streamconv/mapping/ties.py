"""A tensor that is stored twice, and written once."""

from typing import NamedTuple

from streamconv.core.config import TIED
from streamconv.core.report import Fate
from streamconv.core.tensors import Check, Recipe

UNTIE = f"If the head was trained separately, give --set {TIED}=false"


class Copy(NamedTuple):
    name: str
    fate: tuple[Fate, str]
    check: Check | None = None  # where only the values can show that it is one


def tie(copy: Recipe, original: Recipe, advice: str) -> Copy:
    if copy.shape != original.shape:
        return Copy(copy.name, (Fate.WRONG_SHAPE, f"is {list(copy.shape)}, and should be {list(original.shape)}"))
    if same_storage(copy, original):
        return Copy(copy.name, (Fate.TIED, original.name))
    check = Check("equal", copy, original, f"is tied to {original.name}, but they differ", advice)
    return Copy(copy.name, (Fate.TIED, original.name), check)


def same_storage(one: Recipe, other: Recipe) -> bool:
    return [(part.tensor, part.pair) for part in one.parts] == [(part.tensor, part.pair) for part in other.parts]
