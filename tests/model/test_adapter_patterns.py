"""Patterns are looked up by their words. PEFT tries each in turn, and must choose the same."""

import random
import re

import pytest
from peft.utils.other import get_pattern_key

from streamconv.model.adapter.patterns import ModulePatterns

LEAVES = ("self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj", "mlp.experts.1.up_proj", "mlp.gate_up_proj")
MODULES = [f"model.layers.{n}.{leaf}" for n in (1, 2, 12, 21) for leaf in LEAVES]
FORMS = (
    str,
    re.escape,
    "^{}".format,
    "{}$".format,
    ".*{}".format,
    lambda path: path.replace("_", "."),
    lambda path: path.replace(".", "_"),
    lambda path: rf"{re.escape(path)}(\.weight)?",
    lambda path: f"{path[: len(path) // 2]}.*",
    lambda path: f"{path.rpartition('.')[0]}.._proj",
    lambda path: re.sub(r"(\d)\..*", r"\1..*", path),
    lambda path: re.sub(r"\.(\d)", r".\1?", path),
    lambda path: f"{path}|k_proj",
)


@pytest.mark.parametrize("seed", range(100))
def test_the_first_to_match_is_pefts(seed):
    choices = random.Random(seed)
    endings = (choices.choice(MODULES).split(".", choices.randrange(5))[-1] for _ in range(8))
    patterns = [choices.choice(FORMS)(ending) for ending in endings]
    ours = ModulePatterns("rank_pattern", dict.fromkeys(patterns))
    for module in MODULES:
        assert (ours.first_at_the_end(module) or module) == get_pattern_key(patterns, module)


@pytest.mark.parametrize("form", [re.escape, lambda path: rf"{path}(\.weight)?"])
def test_a_module_is_matched_only_with_its_own_pattern(form, monkeypatch):
    modules = [f"model.layers.{n}.mlp.up_proj" for n in range(200)]
    tried, covers = [], ModulePatterns.covers
    monkeypatch.setattr(ModulePatterns, "covers", lambda *a, **k: tried.append(a) or covers(*a, **k))
    patterns = ModulePatterns("rank_pattern", map(form, modules))
    assert [patterns.first_at_the_end(module) for module in modules] == list(map(form, modules))
    assert len(tried) <= len(modules)
