"""Ties that only one side's config makes, and that the comparison of the stored tensors does not settle."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamconv.compare.configs import is_ignored
from streamconv.compare.sides import Side, tied_copies
from streamconv.core.config import TIED
from streamconv.core.file_names import CONFIG
from streamconv.core.tensors import Recipe
from streamconv.hf.config import TEXT_CONFIG, HfConfig
from streamconv.hf.config_diff import Differences
from streamconv.hf.quirks import Quirk
from streamconv.model.model import Model

_WRITES_TEXT = re.compile(r"LM|Generation|Text2Text")  # transformers 4 may tie such a class's head where 5 has no tie


class DisputedTie(NamedTuple):
    """A tie that one side's config makes. It is harmless only if that side stores both tensors, and they are equal."""

    keys: list[str]  # in which the configs differ
    pair: tuple[Recipe, Recipe] | None  # the copy and its original
    remark: str  # for the report, if it is not harmless


def disputed_ties(a: Side, b: Side, found: Differences, untied: set[str]) -> Iterator[DisputedTie]:
    """The ties among the differences that seem harmless. In `untied` folders the tensors settle a tie."""
    harmless = [
        key for key, each in found.items() if key.endswith(TIED) and not (each.matters or is_ignored(key, a, b))
    ]
    for side, other in ((a, b), (b, a)):
        for folder in side.model.parts.keys() & other.model.parts.keys():
            ours, theirs = side.model.parts[folder], other.model.parts[folder]
            file = folder and f"{folder}{CONFIG}:"
            keys = [
                key for key in harmless if key.startswith(file) and _ties_alone(ours, theirs, key.removeprefix(file))
            ]
            if not keys:
                continue
            pairs = tied_copies(ours)
            for copy, original in pairs:
                stored = f"{side.label} ties {copy.name} to {original.name}, but stores different values for the two."
                yield DisputedTie(
                    keys,
                    (copy, original),
                    f"{stored} transformers 4 applies the tie, but transformers 5 uses the stored values.",
                )
            if (
                not pairs
                and folder not in untied
                and (ours.binding.ties or _WRITES_TEXT.search(ours.model_class or ""))
            ):
                yield DisputedTie(
                    keys,
                    None,
                    f"Only {side.label} ties its output head, and the stored tensors do not show that the two heads "
                    "are equal.",
                )


def _ties_alone(ours: Model, theirs: Model, key: str) -> bool:
    if ours.class_config is None or Quirk.SCALES_TIED_HEAD in ours.class_config.quirks:
        return False  # transformers 5 saves every T5 as tied
    inner = f"{TEXT_CONFIG}.{TIED}"
    if key == TIED and _says(ours, inner) and _says(theirs, inner):
        return False  # and it copies a language model's tie to the config around it
    if _says(ours, key) is not True:
        return False
    other = _says(theirs, key)  # where that is unknown, two stored tensors must still be equal
    return other is False or (other is None and bool(tied_copies(ours)))


def _says(model: Model, key: str) -> Any:
    """The stated value, or the default that the class declares. None if there is neither."""
    part = dict((model.class_config or HfConfig()).walk()).get(key.removesuffix(TIED), HfConfig())
    return (part.omitted | part).get(TIED)
