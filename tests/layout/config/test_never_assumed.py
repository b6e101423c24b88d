"""Values that change the outputs, and that no shape shows, are asked for or refused."""

from pathlib import Path

import pytest
import torch

import streamconv
from tests.support import frontier
from tests.support.megatron_frontier import Model
from tests.support.megatron_runs import train
from tests.support.models import VOCAB
from tests.support.outputs import assert_logits
from tests.support.plain import document, refusal, write
from tests.support.sources import fused

MINUS_ONE = "layernorm_zero_centered_gamma"


def test_zero_centred_norms_are_asked_for_where_megatron_recorded_no_arguments():
    expected = train(**{MINUS_ONE: True})
    streamconv.convert("run", "reference")
    streamconv.convert("run", "stored", from_="none")
    for path in Path("stored").glob("*.json"):
        path.unlink()
    options = {"config": "reference/config.json", "set": {"rotary_interleaved": False}}
    with refusal(streamconv.ConfigError, f"--set {MINUS_ONE}"):
        streamconv.convert("stored", "out", **options)
    options["set"][MINUS_ONE] = True
    streamconv.convert("stored", "out", **options)
    assert_logits(expected[:, :VOCAB])


@pytest.mark.parametrize("model_type", ["gemma3_text", "gpt_oss"])
def test_a_users_layout_is_asked_which_layers_have_the_window(model_type):
    types = ["full_attention", "sliding_attention", "sliding_attention"]
    model = frontier.tiny(model_type, layer_types=types)
    model.save_pretrained("hf")
    torch.save({name.replace("model.norm", "last_norm"): t for name, t in model.state_dict().items()}, "own.pt")
    write("own.toml", streamconv.layouts(f"hf-{model_type}").replace('\n"model.norm', '\n"last_norm'))
    known = streamconv.plan("hf", to="hf-" + model_type).config
    values = {key: each.value for key, each in known.items() if key in document("hf/config.json") or "rope" in key}
    del values["layer_types"]
    with refusal(streamconv.ConfigError, "--set layer_types"):
        streamconv.convert("own.pt", "out", from_="own.toml", set=values)
    streamconv.convert("own.pt", "out", from_="own.toml", set=values | {"layer_types": types})
    torch.testing.assert_close(frontier.loaded_logits("out"), frontier.logits_of(model))


def test_a_rope_type_that_transformers_cannot_load_is_refused():
    fused()
    with refusal(streamconv.ConfigError, "ntk", "rope_type", "yarn"):
        streamconv.convert("checkpoint", "out", set={"rope_scaling": {"rope_type": "ntk", "factor": 2.0}})


def test_a_gemma_whose_epsilon_is_far_from_bridges_fixed_one_is_refused():
    Model("gemma3_text", layernorm_epsilon=1e-3).save("gemma.gemma3_provider.Gemma3ModelProvider")
    with refusal(streamconv.ConfigError, "--ignore-key layernorm_epsilon"):
        streamconv.convert("run", "out")
    assert streamconv.plan("run", ignore_key=["layernorm_epsilon"]).config["rms_norm_eps"].value == 1e-3
