"""Config keys are accounted for, and a default that code bases disagree on is told apart or asked for."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.core.checkpoint import ConfigSource
from streamconv.core.config import MissingValuesError
from streamconv.errors import ConfigError, LayoutError
from streamconv.model.meta_releases import with_release_values
from tests.support.hollow import hollow_safetensors
from tests.support.models import (
    HEADS,
    LAYERS,
    MLP,
    POSITIONS,
    VOCAB,
    WIDTH,
    LinearGpt2,
    meta_logits,
    meta_state,
    nanogpt_state,
)
from tests.support.outputs import assert_logits
from tests.support.plain import command, document, mentions, refusal, write
from tests.support.sources import FUSED_CONFIG, PARAMS, fused, hf_folder, llmc_gpt2, meta

SIZES = {"block_size": POSITIONS, "vocab_size": VOCAB, "n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH}


KNOWN_TO_CHANGE_IT = [
    "zero_centered_gamma: true",
    "apply_layernorm_1p: true",
    "attn_logit_softcapping: 50",
    "embeddingMultiplier: 12",
    "rotary_pct: 0.25",
    "rotary_pct: 0.0",
    f"rotary_dim: {WIDTH}",
    "rope_interleaved: true",
    "use_rope: false",
    "causal: false",
    "norm_type: layernorm",
    "qk_norm: true",
    "parallel_block: true",
    "model: {use_alibi: true}",
    "pos_emb: none",
    "final_norm: false",
    "softmax_scale: 1.0",
    "mlp_type: geglu",
    "logit_cap: 30",
    "query_pre_attn_scalar: 256",
    "no_rope_layer_interval: 4",
    "norm_zero_centered_weight: true",
    "moe_model: {logit_softcap: 30}",
    "init_method: {use_mup: true}",
    "rope: {enabled: false}",
]
LIKE_A_FIELD = {
    "yarn: {factor: 8}": "rope_scaling=VALUE",
    "rope_scaling_factor: 2": "rope_scaling=VALUE",
    "rope_freq: {factor: 32}": "rope_scaling=VALUE",
    "use_scaled_rope: true": "rope_scaling=VALUE",
    "rope_type: llama3": "rope_scaling=VALUE",
    "_sliding_window: [4, null]": "sliding_window=VALUE",
    f"attention: {{window_size: {WIDTH}}}": "sliding_window=VALUE",
    "sliding_window: 4": "sliding_window=4",
    "activation: gelu": "hidden_act=gelu",
    "activation: geglu": "hidden_act=VALUE",
    "train_config: {model: {activation: gelu}}": "hidden_act=gelu",
    "trainer: {init: {model: {activation: gelu}}}": "hidden_act=gelu",
    "eps: 1e-5": "rms_norm_eps=VALUE",
    "train: {model_cfg: {rope_theta: 100}}": "rope_theta=VALUE",
    "training: {norm_eps: 1e-3}": "rms_norm_eps=1e-3",
    "teacher: {rope_theta: 100}": "rope_theta=VALUE",  # beside the layout's own key, which may be the right one
}
SUSPECT = [
    "attention: {type: linear}",
    "block_type: parallel",
    "attention_layer_norm: true",
    "activation_hidden_dim: 7",
    "use_gating: false\nscale: 2",
    "enabled: false\nscale: 2",
]


def refusal_of(lines):
    fused(config=FUSED_CONFIG + lines)
    with refusal(ConfigError, lines.splitlines()[-1].partition(":")[0].strip()) as caught:
        streamconv.plan("checkpoint")
    return caught.value


@pytest.mark.parametrize("line", KNOWN_TO_CHANGE_IT)
def test_ignoring_a_key_that_is_known_to_change_the_model_is_possible_but_never_advised(line):
    error = refusal_of(line)
    assert "--ignore-key" not in str(error)
    assert not error.arguments
    assert streamconv.plan("checkpoint", ignore_key=[f"{line.partition(':')[0]}*"]).kind == "known model"


@pytest.mark.parametrize("line", LIKE_A_FIELD)
def test_a_key_that_resembles_a_field_is_answered_by_setting_that(line):
    assert refusal_of(line).arguments == ["--set", LIKE_A_FIELD[line]]


@pytest.mark.parametrize("lines", SUSPECT)
def test_a_key_that_only_its_words_make_suspect_may_be_ignored(lines):
    flag, key = refusal_of(lines).arguments
    assert flag == "--ignore-key"
    assert streamconv.plan("checkpoint", ignore_key=key).kind == "known model"


FREE = """
lr: 3e-4
weight_decay: 0.1
adam_eps: 1e-8
max_grad_norm: 1.0
activation_checkpointing: true
loss_scale: 1024
dropout: 0.1
init_scale: 0.02
use_flash_attn: true
ffn_dim_multiplier: 1.3
tensor_parallel_size: 1
optimizer: {eps: 1e-8, scale: 2}
data: {window: 5}
attention: {type: flash}
training: {rope_theta: 5e5, eps: 1e-8}
sliding_window: null
qk_norm: false
activation: SwiGLU
norm_type: RMSNorm
rope_base: 5e5
partial_rotary_factor: 1.0
use_rope: true
use_fused_rope: true
attn_type: flash
attention_type: GQA
use_causal_mask: true
context_window: 2048
T_mult: 2
ddp_bucket_cap_mb: 25
early_stopping: {window: 3}
run_name: gelu
eps_clip: 0.2
no_position_embedding: true
trainer: {model: {max_position_embeddings: 64}}
mlp_class: glu
optim: {config: {eps: 1e-8}, init_args: {eps: 1e-8}}
use_rotary_position_embeddings: true
"""
SHOWN_BY_THE_TENSORS = f"""
activation_hidden_dim: {MLP}
rotary_dim: {WIDTH // HEADS}
residual_width: {WIDTH}
layer_norm_with_affine: true
attn_layernorm: true
attn_scale: {(WIDTH // HEADS) ** -0.5}
"""
OF_OTHER_PARTS = """
norm_topk_prob: true
routed_scaling_factor: 2.5
moe: {score_activation: sigmoid}
qk_rope_head_dim: 64
vision_config: {hidden_act: gelu, norm_eps: 1e-3}
alibi: false
alibi_bias_max: 8.0
use_yarn: false
yarn_factor: 4
local_attention: {enabled: false, window: 4}
rope_scaling: {enabled: false, type: linear, factor: 4}
rope: {enabled: true}
"""


@pytest.mark.parametrize("keys", [FREE, SHOWN_BY_THE_TENSORS, OF_OTHER_PARTS])
def test_keys_that_cannot_change_the_model_are_free(keys):
    expected = streamconv.plan(fused()).config
    assert streamconv.plan(fused(config=FUSED_CONFIG + keys)).config == expected


@pytest.mark.parametrize(("window", "model_type"), [(4, "mistral"), (None, "llama")])
def test_setting_the_window_answers_a_key_like_it(window, model_type):
    fused(config=FUSED_CONFIG + "window_size: 4")
    assert streamconv.plan("checkpoint", set={"sliding_window": window}).architecture == model_type


def test_a_routers_key_counts_in_a_model_that_has_experts():
    hf_folder("mixtral", routed_scaling_factor=2.5)
    with refusal(ConfigError, "routed_scaling_factor"):
        streamconv.plan("hf", to="mistral")


def test_a_layout_that_interleaves_agrees_with_a_key_that_says_so():
    state = meta_state()
    streamconv.convert(meta(state, params=PARAMS | {"rope_traditional": True}), "out")
    assert_logits(meta_logits(state))


def test_setting_the_value_that_a_key_stands_for_answers_it():
    fused(config=FUSED_CONFIG + "activation: relu\neps: 1e-5")
    with refusal(ConfigError, "--set hidden_act=", "--set rms_norm_eps="):
        streamconv.plan("checkpoint")
    streamconv.convert("checkpoint", "out", set={"hidden_act": "relu", "rms_norm_eps": 1e-5})
    assert document("out/config.json").items() >= {"hidden_act": "relu", "rms_norm_eps": 1e-5}.items()


def test_a_layout_can_name_the_keys_that_it_ignores():
    fused(config=FUSED_CONFIG + "window_title: hello")
    write("mine.toml", 'ignore = ["window_*"]\n' + streamconv.layouts("llama-fused"))
    assert streamconv.plan("checkpoint", from_="mine.toml").from_layout == "mine.toml"


def test_a_hugging_face_config_is_accounted_for_when_its_layout_changes():
    hf_folder("llama", sliding_window=4, rms_norm_eps=1e-5)
    assert streamconv.plan("hf").kind == "library folder"
    with refusal(ConfigError, "sliding_window", "4"):
        streamconv.plan("hf", to="meta")
    assert streamconv.plan("hf", to="meta", set={"sliding_window": None}).kind == "known model"


def test_build_nanogpt_has_the_tanh_form():
    model = LinearGpt2(gelu="tanh")
    torch.save({"model": nanogpt_state(model), "config": SimpleNamespace(**SIZES), "step": 5}, "model_00005.pt")
    streamconv.convert("model_00005.pt", "out")
    assert document("out/config.json")["activation_function"] == "gelu_new"
    assert_logits(model())


def test_mingpt_has_the_tanh_form_and_a_head_of_its_own():
    model = LinearGpt2(gelu="tanh")
    model.lm_head.weight = torch.nn.Parameter(torch.randn(VOCAB, WIDTH))
    dropouts = dict.fromkeys(("embd_pdrop", "resid_pdrop", "attn_pdrop"), 0.1)
    write("in/config.json", {"model": SIZES | dropouts | {"model_type": None, "vocab_size": None, "block_size": None}})
    torch.save(nanogpt_state(model), "in/model.pt")
    streamconv.convert("in", "out")
    assert document("out/config.json")["activation_function"] == "gelu_new"
    assert_logits(model())


@pytest.mark.parametrize("to", ["hf", "llmc"])
def test_nanogpts_names_alone_do_not_tell_the_activation(to):
    torch.save(nanogpt_state(LinearGpt2()), "model.pt")
    with refusal(MissingValuesError, "--set activation_function="):
        streamconv.plan("model.pt", config=SIZES, to=to)


def test_mistrals_theta_is_asked_for():
    meta(meta_state(), params=PARAMS | {"head_dim": 8, "hidden_dim": 80})
    with refusal(MissingValuesError, "--set rope_theta="):
        streamconv.plan("checkpoint")


def test_params_json_may_state_the_rope_factor():
    state = meta_state()
    meta(state, params=PARAMS | {"use_scaled_rope": True, "rope_scaling_factor": 1.0})
    assert streamconv.convert("checkpoint", "out").plan.config["rope_scaling"].value["factor"] == 1
    assert_logits(meta_logits(state))


LLAMA_3 = {"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 128256, "multiple_of": 1024}
LLAMA_3 |= {"ffn_dim_multiplier": 1.3, "norm_eps": 1e-05, "rope_theta": 500000.0}
SEVENTY_B = {"dim": 8192, "n_layers": 80, "n_heads": 64, "n_kv_heads": 8, "multiple_of": 4096}
SEVENTY_B |= {"ffn_dim_multiplier": 1.3, "norm_eps": 1e-05, "vocab_size": 32016}
LLAMA_3_2 = LLAMA_3 | {
    "dim": 2048,
    "n_layers": 16,
    "multiple_of": 256,
    "ffn_dim_multiplier": 1.5,
    "use_scaled_rope": True,
}


@pytest.mark.parametrize(
    ("params", "context", "factor"),
    [
        (
            {"dim": 4096, "multiple_of": 256, "n_heads": 32, "n_layers": 32, "norm_eps": 1e-05, "vocab_size": -1},
            4096,
            None,
        ),
        (SEVENTY_B | {"rope_theta": 1000000}, 16384, None),
        (SEVENTY_B | {"rope_theta": 10000}, 4096, None),
        (LLAMA_3, 8192, None),
        (LLAMA_3 | {"use_scaled_rope": True}, 131072, 8),
        (LLAMA_3_2, 131072, 32),
        (LLAMA_3_2 | {"n_layers": 15}, None, None),
    ],
)
def test_only_metas_releases_get_their_context_and_factor(params, context, factor):
    values = with_release_values(ConfigSource("params.json", params)).values
    assert (values.get("max_position_embeddings"), values.get("rope_scaling", {}).get("factor")) == (context, factor)


def test_a_release_is_planned_with_its_values():
    width, kv, mlp = 2048, 512, 8192
    layer = {"attention_norm": [width], "ffn_norm": [width], "attention.wq": [width, width]}
    layer |= {"attention.wk": [kv, width], "attention.wv": [kv, width], "attention.wo": [width, width]}
    layer |= {"feed_forward.w1": [mlp, width], "feed_forward.w2": [width, mlp], "feed_forward.w3": [mlp, width]}
    shapes = {f"layers.{i}.{name}": shape for i in range(16) for name, shape in layer.items()}
    shapes |= {"tok_embeddings": [128256, width], "output": [128256, width], "norm": [width]}
    hollow_safetensors("in/consolidated.safetensors", {f"{name}.weight": shape for name, shape in shapes.items()})
    write("in/params.json", LLAMA_3_2)
    config = streamconv.plan("in").config
    assert (config["rope_scaling"].value["factor"], config["max_position_embeddings"].value) == (32, 131072)


def test_the_summary_shows_what_was_assumed():
    meta(meta_state())
    summary = command("convert", "checkpoint", "out").stdout
    assert mentions(summary, "rope_theta = 10000.0", "max_position_embeddings = 2048", 'hidden_act = "silu"')
    assert "rms_norm_eps" not in summary


def test_an_index_in_drop_is_a_number():
    save_file({"h.0.bias": torch.ones(1), "h.0.mlp.fc.bias": torch.ones(1)}, "w.safetensors")
    write("mine.toml", 'drop = ["h.{i}.bias"]')
    assert list(streamconv.plan("w.safetensors", from_="mine.toml").report.dropped) == ["h.0.bias"]


def test_from_hf_is_refused_for_another_layout():
    llmc_gpt2()
    with refusal(LayoutError, "llmc-gpt2", "--from"):
        streamconv.convert("model.bin", "out", from_="hf")


def test_a_yarn_that_scales_by_one_is_refused_by_a_layout_with_another_kind_of_scaling():
    streamconv.convert(meta(meta_state()), "hf")
    yarn = {"rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": POSITIONS}
    write("hf/config.json", document("hf/config.json") | {"rope_scaling": yarn})
    with refusal(LayoutError, "rope_scaling"):
        streamconv.plan("hf", to="torchtune-llama")
