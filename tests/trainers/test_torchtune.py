"""torchtune's state dicts, whose RoPE differs between its Llama and its Qwens."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml

import streamconv
from streamconv.core.config import MissingValuesError
from streamconv.errors import ConfigError, LayoutError
from tests.support.models import (
    HEAD,
    HEADS,
    KV,
    LAYERS,
    MLP,
    TOKENS,
    VOCAB,
    WIDTH,
    angles,
    attend,
    random_state,
    rms_norm,
    rotate_halves,
    rotate_pairs,
    under,
)
from tests.support.outputs import assert_logits, assert_same_bits, tensors
from tests.support.plain import document, refusal, write

ARGUMENTS = {"num_heads": HEADS, "norm_eps": 1e-2, "rope_base": 5e4}


def random_model(family, tied=False):
    layer = {"sa_norm.scale": (WIDTH,), "mlp_norm.scale": (WIDTH,), "attn.output_proj.weight": (WIDTH, WIDTH)}
    layer |= {"mlp.w1.weight": (MLP, WIDTH), "mlp.w3.weight": (MLP, WIDTH), "mlp.w2.weight": (WIDTH, MLP)}
    for name, width in {"q": WIDTH, "k": KV, "v": KV}.items():
        layer[f"attn.{name}_proj.weight"] = (width, WIDTH)
        if family == "qwen2":
            layer[f"attn.{name}_proj.bias"] = (width,)
    if family == "qwen3":
        layer |= {"attn.q_norm.scale": (HEAD,), "attn.k_norm.scale": (HEAD,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"tok_embeddings.weight": (VOCAB, WIDTH), "norm.scale": (WIDTH,)}
    return random_state(shapes if tied else shapes | {"output.weight": (VOCAB, WIDTH)})


def forward(state, family, factor=1):
    def linear(x, w, name):
        return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    eps, rotate = ARGUMENTS["norm_eps"], rotate_halves if "qwen" in family else rotate_pairs
    turns = angles(TOKENS.shape[1], ARGUMENTS["rope_base"], scaled=True, factor=factor)
    x = state["tok_embeddings.weight"][TOKENS[0]]
    for w in (under(f"layers.{i}.", state) for i in range(LAYERS)):
        h = rms_norm(x, w["sa_norm.scale"], eps)
        q, k, v = (linear(h, w, f"attn.{name}_proj").unflatten(1, (-1, HEAD)) for name in "qkv")
        if family == "qwen3":
            q, k = rms_norm(q, w["attn.q_norm.scale"], eps), rms_norm(k, w["attn.k_norm.scale"], eps)
        x = x + linear(attend(rotate(q, turns), rotate(k, turns), v), w, "attn.output_proj")
        h = rms_norm(x, w["mlp_norm.scale"], eps)
        x = x + linear(F.silu(linear(h, w, "mlp.w1")) * linear(h, w, "mlp.w3"), w, "mlp.w2")
    return rms_norm(x, state["norm.scale"], eps) @ state.get("output.weight", state["tok_embeddings.weight"]).T


def save_run(state, family, **arguments):
    model = {"_component_": f"torchtune.models.{family}.{family}"} | arguments
    write("run/torchtune_config.yaml", yaml.safe_dump({"model": model, "enable_activation_checkpointing": True}))
    Path("run/epoch_0").mkdir()
    torch.save(state, "run/epoch_0/model-00001-of-00001.bin")


@pytest.mark.parametrize(
    ("family", "arguments", "factor"),
    [
        ("llama3", {}, 1),
        ("llama3_1", {}, 8),
        ("llama3_2", {}, 32),
        ("llama3_2", {"scale_factor": 2}, 2),
        ("qwen2", {}, 1),
        ("qwen3", {"q_norm": True, "k_norm": True}, 1),
    ],
)
def test_the_logits_are_torchtunes(family, arguments, factor):
    state = random_model(family, tied=family == "llama3_2")
    save_run(state, family, **ARGUMENTS, **arguments)
    streamconv.convert("run", "out")
    assert_logits(forward(state, family, factor))
    assert (document("out/config.json")["rope_scaling"] or {"factor": 1})["factor"] == factor
    streamconv.convert("out", "back", to="torchtune")
    assert_same_bits(tensors("back"), state)


def test_a_named_model_gets_its_values_from_the_config_json_that_torchtune_copies():
    state = random_model("qwen2")
    save_run(state, "qwen2")
    config = {"model_type": "qwen2", "num_attention_heads": HEADS, "num_key_value_heads": 2}
    write("run/epoch_0/config.json", config | {"rms_norm_eps": 1e-2, "rope_theta": 5e4})
    streamconv.convert("run", "out")
    assert_logits(forward(state, "qwen2"))


@pytest.mark.parametrize("given", [{"set": ARGUMENTS}, {"config": ARGUMENTS}])
def test_a_bare_state_dicts_scaling_is_asked_for(given):
    state = random_model("llama")
    torch.save(state, "model.pt")
    with refusal(MissingValuesError, "--set scale_factor=8"):
        streamconv.convert("model.pt", "out", from_="torchtune", **given)
    given = {key: values | {"scale_factor": 32} for key, values in given.items()}
    streamconv.convert("model.pt", "out", from_="torchtune", **given)
    assert_logits(forward(state, "llama", 32))


@pytest.mark.parametrize("given", ["set", "config"])
def test_a_bare_state_dict_is_not_taken_for_a_llama(given):
    torch.save(random_model("gemma", tied=True), "model.pt")
    with refusal(LayoutError, "Gemma", "Phi", "--from torchtune-llama"):
        streamconv.plan("model.pt", **{given: ARGUMENTS | {"rope_scaling": None}})


def test_a_llamas_config_json_says_what_it_is():
    state = random_model("llama")
    torch.save(state, "model.pt")
    config = {"model_type": "llama", "num_attention_heads": HEADS, "num_key_value_heads": 2}
    streamconv.convert("model.pt", "out", config=config | {"rms_norm_eps": 1e-2, "rope_theta": 5e4})
    assert_logits(forward(state, "llama"))


@pytest.mark.parametrize("family", ["gemma", "phi3"])
def test_another_model_with_these_names_is_refused(family):
    save_run(random_model(family), family, **ARGUMENTS)
    with refusal(ConfigError, f"torchtune.models.{family}"):
        streamconv.convert("run", "out")
