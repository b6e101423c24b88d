"""The built-in layouts: one way by logits, since a round trip hides a wrong mapping, and then every way by bits."""

import io
import itertools
import os
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import save_file

import streamconv
from streamconv.core.config import MissingValuesError
from streamconv.errors import ConfigError, DataError, LayoutError, MismatchError, SourceError
from streamconv.model.resolve import NoLayoutError
from tests.support import sources
from tests.support.models import (
    HEADS,
    KV,
    LAYERS,
    WIDTH,
    LinearGpt2,
    fused_logits,
    fused_state,
    meta_logits,
    meta_state,
    nanogpt_state,
)
from tests.support.outputs import assert_logits, assert_same_bits, logits, tensors
from tests.support.plain import contents, document, mentions, refusal
from tests.support.sources import FUSED_CONFIG, PARAMS, fused, hf_folder, meta


def separate_qkv(state):
    for name in [name for name in state if "qkv" in name]:
        state |= {name.replace("qkv", x): t for x, t in zip("qkv", state.pop(name).split([WIDTH, KV, KV]), strict=True)}
    return state


def transformer_engine(state):
    for at in (f"layers.{i}.ffn" for i in range(LAYERS)):
        state[f"{at}.layer_norm_weight"] = state.pop(f"{at}_norm.weight")
        for kind in (kind for kind in ("weight", "bias") if f"{at}.up_proj.{kind}" in state):
            state[f"{at}.fc1_{kind}"] = torch.cat([state.pop(f"{at}.{name}_proj.{kind}") for name in ("gate", "up")])
            state[f"{at}.fc2_{kind}"] = state.pop(f"{at}.down_proj.{kind}")
        state |= {f"{at}._extra_state": io.BytesIO(b"x"), f"{at[:-3]}attn.qkv_proj._extra_state": torch.ones(0)}
    return state


def lightning(state):
    return {"state_dict": {f"net.{name}": tensor for name, tensor in state.items()}, "epoch": 3}


@pytest.mark.parametrize("variant", [dict, separate_qkv, transformer_engine, lightning])
@pytest.mark.parametrize(("bias", "tied"), [(False, True), (True, False)])
def test_llama_fused(variant, bias, tied):
    state = fused_state(bias, tied)
    streamconv.convert(fused(variant(dict(state))), "out")
    assert_logits(fused_logits(state))
    assert ("lm_head.weight" in tensors()) != tied


@pytest.mark.parametrize(("ranks", "embedding_axis"), [(1, 0), (2, 0), (2, 1)])
def test_meta(ranks, embedding_axis, tiny_tiles):
    state = meta_state()
    streamconv.convert(meta(state, ranks, PARAMS | {"rope_theta": 5e5, "use_scaled_rope": True}, embedding_axis), "out")
    assert_logits(meta_logits(state, 5e5, scaled=True))


def test_meta_with_more_ranks_than_kv_heads():
    state = {name: t[:8] if name.endswith(("wk.weight", "wv.weight")) else t for name, t in meta_state().items()}
    streamconv.convert(meta(state, 2, PARAMS | {"n_kv_heads": 1}), "out")
    assert_logits(meta_logits(state))
    os.rename("checkpoint/params.json", "elsewhere.json")
    streamconv.convert("checkpoint", "again", config="elsewhere.json")
    assert contents("again") == contents()


def test_meta_needs_all_the_ranks_of_one_model(tmp_path):
    meta(meta_state(), 2)
    (meta(meta_state(), 2, folder="other") / "consolidated.01.pth").replace("checkpoint/consolidated.01.pth")
    with refusal(DataError, "norm.weight", "consolidated.01.pth", "consolidated.00.pth"):
        streamconv.convert("checkpoint", "out")
    with refusal(SourceError, "missing", "wq.weight", "[24, 48]"):
        streamconv.convert("other", "out")


def test_llama2c_checkpoint():
    state = meta_state(tied=True)
    torch.save({"model": state, "model_args": PARAMS | {"n_kv_heads": None, "max_seq_len": 32}}, "ckpt.pt")
    streamconv.convert("ckpt.pt", "out")
    assert_logits(meta_logits(state))
    assert document("out/config.json")["max_position_embeddings"] == 32


def save_nanogpt(state, bias):
    torch.save(
        {"model": {f"_orig_mod.{n}": t for n, t in state.items()}, "model_args": {"n_head": HEADS, "bias": bias}},
        "ckpt.pt",
    )


@pytest.mark.parametrize("bias", [True, False])
def test_nanogpt(bias):
    model = LinearGpt2(gelu="none")
    state = nanogpt_state(model)
    for name in [name for name in state if name.endswith("bias") and not bias]:
        state.pop(name).zero_()
    save_nanogpt(state | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()}, bias)
    streamconv.convert("ckpt.pt", "out")
    assert_logits(model())
    assert document("out/config.json")["activation_function"] == "gelu"


def test_nanogpts_biases_are_all_there_or_all_absent():
    state = nanogpt_state(LinearGpt2())
    save_nanogpt({name: tensor for name, tensor in state.items() if not name.endswith("c_fc.bias")}, True)
    with refusal(MismatchError, "missing", "transformer.h.{0-1}.mlp.c_fc.bias"):
        streamconv.convert("ckpt.pt", "out")
    save_nanogpt({name: tensor for name, tensor in state.items() if not name.endswith("bias")}, True)
    with refusal(MismatchError, "bias", "True", "model_args"):
        streamconv.convert("ckpt.pt", "out")


def test_gpt2_linear_asks_for_the_head_count_only_where_it_is_used():
    model = LinearGpt2()
    torch.save(model.state_dict(), "model.pt")
    with refusal(MissingValuesError, "--set n_head="):
        streamconv.convert("model.pt", "hf")
    streamconv.convert("model.pt", "hf", set={"n_head": HEADS})
    assert_logits(model(), "hf")
    save_file({name.removeprefix("transformer."): t for name, t in tensors("hf").items()}, "lone.safetensors")
    streamconv.convert("lone.safetensors", "out", to="gpt2-linear")
    assert_same_bits(tensors(), model.state_dict())


def test_every_problem_is_listed_at_once_with_layers_folded():
    state = fused_state() | {f"layers.{i}.extra": torch.ones(2) for i in range(LAYERS)}
    state["layers.0.attn.out_proj.weight"] = torch.ones(WIDTH, 7)
    del state["layers.1.ffn.up_proj.weight"]
    fused(state, FUSED_CONFIG + "d_ffn: 96\n")
    with refusal(MismatchError, "intermediate_size", "96", "80") as caught:
        streamconv.convert("checkpoint", "out")
    report, details = caught.value.report, caught.value.details
    assert list(report.missing) == ["layers.1.ffn.up_proj.weight"]
    assert list(report.unexpected) == ["layers.0.extra", "layers.1.extra"]
    assert mentions(report.wrong_shape["layers.0.attn.out_proj.weight"], "[48, 7]", "[48, 48]")
    assert len(details) == 4
    assert "layers.{0-1}.extra" in details[2]


def test_extras_can_be_dropped_on_purpose():
    fused(fused_state() | {"value_head.weight": torch.ones(2)})
    assert streamconv.plan("checkpoint", drop=["value_head.*"]).report.dropped == {
        "value_head.weight": "--drop value_head.*"
    }
    with refusal(SourceError, "valuehead.*", "value_head.weight"):
        streamconv.plan("checkpoint", drop=["valuehead.*"])


def test_a_head_tied_by_the_config_must_equal_the_embedding():
    state = fused_state()
    fused(state | {"lm_head.weight": state["lm_head.weight"].clone()})
    assert streamconv.convert("checkpoint", "out", set={"tie_word_embeddings": True}).plan.report.tied
    assert "lm_head.weight" not in tensors()
    fused(fused_state(tied=False))
    with refusal(DataError, "lm_head.weight", "embedding.weight", "tied"):
        streamconv.convert("checkpoint", "other", set={"tie_word_embeddings": True})
    del state["lm_head.weight"]
    fused(state)
    with refusal(MismatchError, "missing", "lm_head.weight"):
        streamconv.convert("checkpoint", "other")


@pytest.mark.parametrize(
    "config",
    [
        "\ufeff" + FUSED_CONFIG.replace("\n", "\r\n"),
        FUSED_CONFIG.replace("500000.0", "5e5").replace(f"{HEADS}", f"'{HEADS}'") + "d_ffn: null\nnote: [1, 2]\n",
        "train:\n  n_heads: 1\nmodel:\n  " + FUSED_CONFIG.replace("\n", "\n  "),
        "!!python/object:train.Config\n" + FUSED_CONFIG + "out: !!python/object/apply:pathlib.PosixPath [runs]\n",
        FUSED_CONFIG.encode("utf-16"),
    ],
)
def test_configs_as_people_save_them(config):
    state = fused_state()
    streamconv.convert(fused(state, folder="clean"), "expected")
    streamconv.convert(fused(state, config), "out")
    assert contents() == contents("expected")


@pytest.mark.parametrize(
    ("config", "changes", "kind", "names"),
    [
        ("d_model: 48", {}, MissingValuesError, ["num_attention_heads", "n_heads"]),
        ("note: 1", {"num_attention_heads": 6}, MissingValuesError, ["--set rope_theta="]),
        (FUSED_CONFIG, {"num_attention_heads": 5}, MismatchError, ["num_attention_heads", "5"]),
        (FUSED_CONFIG, {"num_attention_heads": 12}, MismatchError, ["num_key_value_heads", "2", "4"]),
        (FUSED_CONFIG, {"num_hidden_layers": 3}, MismatchError, ["num_hidden_layers", "3"]),
        (FUSED_CONFIG, {"rope_thetta": 1}, ConfigError, ["rope_thetta", "rope_theta"]),
        (FUSED_CONFIG, {"rms_norm_eps": "tiny"}, ConfigError, ["rms_norm_eps", "tiny"]),
        (FUSED_CONFIG + "bias: true", {}, MismatchError, ["attention_bias", "True"]),
        (FUSED_CONFIG + "n_heads: 3", {}, ConfigError, ["YAML", "n_heads"]),
        ("a: [", {}, ConfigError, ["config.yaml", "YAML"]),
    ],
)
def test_config_values_are_never_guessed(config, changes, kind, names):
    fused(config=config)
    with refusal(kind, *names):
        streamconv.convert("checkpoint", "out", set=changes)


def test_the_plan_gives_each_values_origin():
    config = streamconv.plan(fused(), set={"max_position_embeddings": 64}).config
    origins = [
        config[key].origin for key in ("num_attention_heads", "vocab_size", "rms_norm_eps", "max_position_embeddings")
    ]
    expected = [["checkpoint/config.yaml", "n_heads"], ["tensor"], ["llama-fused"], ["--set"]]
    assert all(mentions(origin, *names) for origin, names in zip(origins, expected, strict=True)), origins


def test_written_layouts_run_in_their_own_terms():
    hf_folder("llama", rms_norm_eps=1e-6, rope_theta=5e5, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    streamconv.convert("hf", "out", to="llama-fused")
    assert_logits(fused_logits(tensors()), "hf")
    with open("out/config.yaml") as file:
        assert yaml.safe_load(file).items() >= (yaml.safe_load(FUSED_CONFIG) | {"bias": True}).items()
    hf_folder("llama", rms_norm_eps=1e-5)
    streamconv.convert("hf", "out", to="meta", overwrite=True)
    assert_logits(meta_logits(tensors()), "hf")
    with refusal(LayoutError, "--set rms_norm_eps=1e-06"):
        streamconv.convert("hf", "other", to="llama-fused")


def random_model(architecture, rng):
    heads, size = rng.choice([2, 4, 6]), rng.choice([2, 8, 20])
    if architecture == "gpt2":
        config = {"n_head": heads, "n_embd": heads * size, "n_layer": rng.randint(1, 3)}
    else:
        config = {
            "num_attention_heads": heads,
            "num_key_value_heads": rng.choice([1, 2, heads]),
            "hidden_size": heads * size,
        }
        config |= {
            "intermediate_size": rng.randint(2, 90),
            "tie_word_embeddings": rng.random() < 0.5,
            "rms_norm_eps": 1e-6,
        }
    model = sources.hf_model(architecture, vocab_size=rng.randint(100, 260), **config)
    model.to(rng.choice([torch.float32, torch.bfloat16])).save_pretrained("hf")


FAMILIES = {"gpt2": ["hf", "llmc", "nanogpt", "gpt2-linear"], "llama": ["hf", "llmc", "llama-fused", "meta"]}


@pytest.mark.parametrize(
    ("architecture", "first", "second"),
    [(name, *pair) for name, layouts in FAMILIES.items() for pair in itertools.product(layouts, repeat=2)],
)
def test_every_pair_of_layouts_and_back(architecture, first, second, tiny_tiles):
    random_model(architecture, Random(first + second))
    tiny_tiles(9000, 6000)
    for source, destination, layout in (("hf", "a", first), ("a", "b", second), ("b", "out", "hf")):
        accepted = {"rms_norm_eps": 1e-5 if layout == "llmc" else 1e-6}
        if architecture == "gpt2":
            accepted = {"activation_function": "gelu" if layout == "nanogpt" else "gelu_new"}
        streamconv.convert(source, destination, to=layout, set=accepted, max_shard_size="30KB")
        streamconv.verify(source, destination, to=layout, set=accepted)
    assert_same_bits(tensors(), tensors("hf"))
    assert_logits(logits("hf"))


@pytest.mark.parametrize("config", [lambda c: c, lambda c: c.to_diff_dict(), lambda c: c.to_dict()])
def test_a_model_that_only_shares_llamas_names_is_never_called_a_llama(config):
    model = sources.hf_model("gemma", head_dim=8)
    torch.save({"model": model.state_dict(), "config": config(model.config)}, "ckpt.pt")
    plan = streamconv.convert("ckpt.pt", "out").plan
    assert (plan.architecture, plan.from_layout) == ("gemma", "none")
    with refusal(NoLayoutError, "gemma"):
        streamconv.convert("ckpt.pt", "other", to="meta")


def test_a_config_of_another_model_beside_a_known_layout_is_ambiguous():
    sources.write(meta(meta_state()) / "config.json", {"model_type": "granite"})
    with refusal(LayoutError, "granite", "--from meta", "--from none"):
        streamconv.convert("checkpoint", "out")
    assert streamconv.plan(fused(config=FUSED_CONFIG + "model_type: mine", folder="b")).from_layout == "llama-fused"


@pytest.mark.parametrize(
    ("saved", "beside", "names"),
    [
        ({"rope_theta": np.full(2, 5e5)}, "n_heads: 6", ["rope_theta", "--set rope_theta"]),
        ({}, "n_heads: 6\nrope_max_theta: 5e5", ["rope_max_theta", "5e5", "--set rope_theta"]),
        ({"rope_base": 1e4}, "n_heads: 6\nrope_base: 5e5", ["500000.0", "10000.0", "--set rope_theta"]),
        ({"rope_theta": 1e4}, FUSED_CONFIG, ["500000.0", "10000.0", "--set rope_theta"]),
    ],
)
def test_a_default_never_stands_in_for_a_stated_value(saved, beside, names):
    state = fused_state()
    fused({"model": state, "config": saved}, beside + "\ngrad_norm_log_steps: 5")
    with refusal(ConfigError, *names):
        streamconv.convert("checkpoint", "out")
    streamconv.convert("checkpoint", "out", set={"rope_theta": 5e5})
    assert_logits(fused_logits(state))


@pytest.mark.parametrize("name", streamconv.layouts())
def test_each_passes_the_checks_on_a_users_layout(name):
    Path("copy.toml").write_text(streamconv.layouts(name))
    assert streamconv.layouts("copy.toml") == streamconv.layouts(name)
