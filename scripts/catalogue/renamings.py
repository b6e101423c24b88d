"""Turns transformers' weight transforms into the catalogue's rules."""

import contextlib
import re
from typing import Any

from transformers import core_model_loading as loading

from streamconv.hf.catalogue.entries import Fusion, Replacement, Rule

_AS_DATA = (loading.WeightRenaming, loading.GroupWeightRename, loading.PrefixChange, loading.WeightConverter)


def scopes_of(scope: str | None, base_prefix: str) -> tuple[str, ...]:
    if scope is None:
        return ("",)
    bare = f"{scope}." if scope else ""
    return (f"{base_prefix}.{bare}", bare) if base_prefix else (bare,)


def unreadable_pattern(transform: Any) -> str | None:
    """What names a transform acts on, if a rule cannot say what it does."""
    if type(transform) in _AS_DATA:
        return None
    return transform.pattern.pattern if hasattr(transform, "pattern") else _replacements(transform)[0].pattern


def rule_of(transform: Any, *, saves: bool = True) -> Rule:
    saving = ()
    if saves:
        with contextlib.suppress(NotImplementedError, ValueError):
            saving = _replacements(transform.reverse_transform())
    return Rule(
        loading=_replacements(transform),
        saving=saving,
        scopes=scopes_of(transform.scope_prefix, transform.base_model_prefix),
        guarded=isinstance(transform, loading.GroupWeightRename),
        fusion=_fusion(transform) if isinstance(transform, loading.WeightConverter) else None,
    )


def _replacements(transform: Any) -> tuple[Replacement, ...]:
    paired = isinstance(transform, loading.GroupWeightRename)
    replacements = []
    for place, source in enumerate(transform.source_patterns):
        pattern = source.replace("*.", r".*\.")
        if re.search(r"[a-zA-Z0-9]$", pattern):
            pattern += r"(?!\w)"
        replacements.append(Replacement(pattern, transform.target_patterns[place if paired else 0]))
    return tuple(replacements)


def _fusion(converter: Any) -> Fusion:
    steps = list(converter.operations)
    targets = tuple(converter.target_patterns)
    stacks = any("*" in source for source in converter.source_patterns)
    harmless = all(getattr(step, "check_dims", False) for step in steps)
    if type(steps[0]) is loading.MergeModulelist and steps[0].dim == 0:
        steps = steps[1:]
    elif stacks:
        return Fusion(targets, stacks=True)
    if not steps:
        return Fusion(targets, plain=True, stacks=stacks)
    if len(steps) == 1 and type(steps[0]) in (loading.Concatenate, loading.Chunk) and steps[0].dim >= 0:
        return Fusion(targets, plain=True, stacks=stacks, axis=steps[0].dim)
    return Fusion(targets, stacks=stacks, harmless=harmless)
