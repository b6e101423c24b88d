"""A layout's own keys: in --set, and in its file."""

import pytest

import streamconv
from streamconv.errors import ConfigError, LayoutError, MismatchError
from tests.support import litgpt
from tests.support.litgpt import LLAMA
from tests.support.models import meta_state
from tests.support.plain import refusal, write
from tests.support.sources import meta

LINEAR = {"rope_type": "linear", "factor": 4.0}


def values(source, **options):
    return {key: found.value for key, found in streamconv.plan(source, **options).config.items()}


def saved(**changes):
    return litgpt.save(LLAMA | changes, litgpt.random_model(LLAMA))


@pytest.mark.parametrize(
    ("given", "key", "value"),
    [
        ({"rope_base": 7}, "rope_theta", 7.0),
        ({"rope_base": 7, "rope_theta": 7}, "rope_theta", 7.0),
        ({"rope_adjustments": {"factor": 4.0}}, "rope_scaling", LINEAR),
        ({"rope_adjustments.factor": 4.0}, "rope_scaling", LINEAR),
        ({"rope_adjustments": None}, "rope_scaling", None),
    ],
)
def test_the_sources_key_stands_for_hugging_faces(given, key, value):
    assert values(saved(rope_adjustments={"factor": 2.0}), set=given)[key] == value


def test_a_flag_and_an_entry_make_a_table():
    scaling = values(meta(meta_state()), set={"use_scaled_rope": True, "rope_scale_factor": 32})["rope_scaling"]
    assert (scaling["rope_type"], scaling["factor"]) == ("llama3", 32)


@pytest.mark.parametrize(("stated", "given", "member"), [(None, 4, "mistral"), (4, None, "llama")])
def test_it_decides_the_member_of_the_family(stated, given, member):
    assert streamconv.plan(saved(sliding_window_size=stated), set={"sliding_window_size": given}).architecture == member


def test_the_targets_key_is_taken_too():
    assert values(meta(meta_state()), to="litgpt", set={"block_size": 512})["max_position_embeddings"] == 512


@pytest.mark.parametrize(
    ("given", "kind", "names"),
    [
        ({"rope_base": 7, "rope_theta": 8}, ConfigError, ["rope_base", "rope_theta"]),
        ({"rope_bass": 7}, ConfigError, ["rope_bass"]),
        ({"rope_adjustments": {"beta_fast": 32}}, ConfigError, ["rope_adjustments", "rope_scaling"]),
        ({"n_layer": 5}, MismatchError, ["num_hidden_layers", "5", "2"]),
    ],
)
def test_a_mistake_is_refused(given, kind, names):
    saved()
    with refusal(kind, *names):
        streamconv.plan("run", set=given)


@pytest.mark.parametrize(
    ("addition", "names"),
    [
        ("[requires]\nkind = { default = 2 }", ["kind", "`value`"]),
        ('[requires]\nkind = { value = 1, if_has = ["lm_head.weight"] }', ["kind", "if_has", "`then`"]),
        ('[requires]\nkind = { value = 1, if_has = ["head.weight"], then = 2 }', ["kind", "head.weight"]),
        ('[masks]\n"*.mask" = { ones = "seen" }', ["*.mask", "{i}"]),
        ('[masks]\n"h.{i}.mask" = { ones = "upper" }', ["h.{i}.mask", "upper"]),
        ('[config.bos_token_id]\nkey = "bos"\nleading = true', ["bos_token_id", "leading"]),
        ('[config.bos_token_id]\nkey = "bos"\nforms = [{ entries = {} }]', ["bos_token_id", "forms"]),
    ],
)
def test_a_mistake_in_a_layouts_own_keys_is_named(addition, names):
    write("mine.toml", f"{streamconv.layouts('meta')}\n{addition}\n")
    source = meta(meta_state())
    with refusal(LayoutError, *names):
        streamconv.plan(source, from_="mine.toml")
