"""Megatron's run folders: which step is read, how long the vocabulary is, and what is refused."""

import shutil
from pathlib import Path

import pytest
import torch

import streamconv
from streamconv.errors import ConfigError, DataError, LayoutError
from streamconv.formats.discovery.run_table import RunError
from tests.support import megatron
from tests.support.megatron import PADDED
from tests.support.megatron_files import save_legacy, save_torch_dist
from tests.support.megatron_runs import FROM_A_FILE, train
from tests.support.models import VOCAB
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import assert_logits, tensors
from tests.support.plain import document, refusal, write

in_both_forms = pytest.mark.parametrize("save", [save_torch_dist, save_legacy])
GRID = {f"{kind}_model_parallel_size": 2 for kind in ("tensor", "pipeline", "expert")}


@in_both_forms
def test_the_tracker_outranks_a_newer_step_and_the_option_outranks_it(save):
    expected = {step: train(save, step=step)[:, :VOCAB] for step in (90, 1000, 500)}
    streamconv.convert("run", "tracked")
    assert_logits(expected[500], "tracked")
    streamconv.convert("run", "chosen", step=90)
    assert_logits(expected[90], "chosen")
    streamconv.convert("run/iter_0001000", "named")
    assert_logits(expected[1000], "named")
    with refusal(RunError, "700"):
        streamconv.convert("run", "out", step=700)


@in_both_forms
def test_the_tracker_may_name_a_release(save):
    train(save, step=500)
    expected = train(save, step="release")
    streamconv.convert("run", "out")
    assert_logits(expected[:, :VOCAB])


def test_a_tracker_that_names_a_missing_step_is_refused():
    train(step=500)
    write("run/latest_checkpointed_iteration.txt", "600\n")
    with refusal(RunError, "600"):
        streamconv.convert("run", "out")


@pytest.mark.parametrize(
    ("changes", "size"),
    [
        ({}, VOCAB),
        ({"release": 16}, VOCAB + 1),  # its null tokenizer puts the end of a document after the other ids
        ({"release": 16, "tokenizer_type": "TikTokenizer"}, VOCAB),
        (FROM_A_FILE, PADDED),
        (FROM_A_FILE | {"vocab_size": 64}, PADDED),  # Megatron records that argument, and takes the file's size
    ],
)
def test_padding_is_cut_only_where_the_args_tell_the_true_size(changes, size):
    expected = train(**changes)
    streamconv.convert("run", "out")
    assert_logits(expected[:, :size])


@in_both_forms
@pytest.mark.parametrize("untied", [True, False])
def test_a_given_tokenizer_cuts_the_padding(save, untied):
    expected = train(save, untie_embeddings_and_output_weights=untied, tensor_model_parallel_size=2, **FROM_A_FILE)
    bare_tokenizer("words/tokenizer.json", VOCAB + 3)
    streamconv.convert("run", "out", tokenizer="words")
    assert_logits(expected[:, : VOCAB + 3])
    assert document("out/config.json")["tie_word_embeddings"] is not untied


def test_a_tokenizer_beyond_the_padding_is_refused():
    train(**FROM_A_FILE)
    bare_tokenizer("words/tokenizer.json", PADDED + 1)
    with refusal(ConfigError, str(PADDED)):
        streamconv.convert("run", "out", tokenizer="words")


INEXPRESSIBLE = [
    ("llama", "normalization", "LayerNorm"),
    ("llama", "swiglu", False),
    ("llama", "position_embedding_type", "learned_absolute"),
    ("llama", "rotary_percent", 0.5),
    ("llama", "custom_model_provider_path", "my_fork.models.provider"),
    ("llama", "no_rope_freq", 2),
    ("llama", "qk_l2_norm", True),
    ("llama", "attn_logit_softcapping", 30.0),
    ("llama", "softmax_type", "off-by-one"),
    ("llama", "use_mup", True),
    ("llama", "apply_residual_connection_post_layernorm", True),
    ("llama", "activation_func_clamp_value", 7.0),
    ("llama", "activation_func_tanh_clamp_scale", 7.0),
    ("llama", "glu_linear_offset", 1.0),
    ("llama", "spec", ["my_fork.layers", "spec"]),
    ("mistral", "window_size", (3, 3)),
    ("mistral", "window_attn_skip_freq", 2),
    ("mistral", "add_bias_linear", True),
    ("qwen3", "add_bias_linear", True),
    ("mixtral", "add_qkv_bias", True),
    ("mixtral", "moe_layer_freq", 2),
    ("mixtral", "moe_router_pre_softmax", True),
    ("mixtral", "moe_router_score_function", "sigmoid"),
    ("mixtral", "moe_router_load_balancing_type", "sinkhorn"),
    ("qwen3_moe", "moe_router_load_balancing_type", ["aux_loss", "sinkhorn"]),
    ("qwen3_moe", "moe_router_enable_expert_bias", True),
    ("qwen3_moe", "moe_router_topk_scaling_factor", 2.5),
    ("qwen3_moe", "moe_router_num_groups", 2),
    ("qwen3_moe", "moe_apply_probs_on_input", True),
    ("qwen3_moe", "moe_expert_capacity_factor", 1.0),
    ("qwen3_moe", "moe_mlp_glu_interleave_size", 4),
]


@pytest.mark.parametrize(("member", "argument", "value"), INEXPRESSIBLE)
def test_an_argument_that_no_class_expresses_is_refused_by_name(member, argument, value):
    train(member=member, num_layers=2, **{argument: value})
    with refusal(ConfigError, argument) as caught:
        streamconv.convert("run", "out")
    assert "--ignore-key" not in str(caught.value)


def test_a_dense_model_ignores_the_routers_arguments():
    expected = train(moe_router_score_function="sigmoid", moe_router_pre_softmax=True, moe_ffn_hidden_size=8)
    streamconv.convert("run", "out")
    assert_logits(expected[:, :VOCAB])


@pytest.mark.parametrize(
    "scaling", [{"use_rope_scaling": True, "rope_scaling_factor": 2.0}, {"rotary_seq_len_interpolation_factor": 2}]
)
def test_a_rope_factor_must_be_confirmed_only_if_its_release_may_have_ignored_it(scaling):
    expected = train(**scaling)
    streamconv.convert("run", "new")
    assert_logits(expected[:, :VOCAB], "new")
    expected = train(release=19, run="old", **scaling)
    with refusal(ConfigError, [*scaling][-1]) as caught:
        streamconv.convert("old", "out")
    assert caught.value.arguments == ["--set", "rope_scaling.factor=VALUE"]
    streamconv.convert("old", "out", set={"rope_scaling.factor": 2.0})
    assert_logits(expected[:, :VOCAB])


def test_only_the_factor_answers_that_question_and_ignoring_it_means_8():
    train(release=19, use_rope_scaling=True, rope_scaling_factor=2.0)
    with refusal(ConfigError, "rope_scaling_factor"):
        streamconv.plan("run", set={"rope_scaling.low_freq_factor": 2})
    assert streamconv.plan("run", ignore_key="rope_scaling_factor").config["rope_scaling"].value["factor"] == 8


def test_a_forks_window_is_answered_by_setting_it():
    train(sliding_window=4)
    with refusal(ConfigError, "sliding_window") as caught:
        streamconv.plan("run")
    assert caught.value.arguments == ["--set", "sliding_window=4"]
    assert streamconv.plan("run", set={"sliding_window": 4}).architecture == "mistral"


def test_two_rope_scalings_at_once_are_refused():
    train(use_rope_scaling=True, rotary_seq_len_interpolation_factor=2)
    with refusal(ConfigError, "rotary_seq_len_interpolation_factor"):
        streamconv.convert("run", "out")


@pytest.mark.parametrize("member", ["llama", "qwen3_moe"])
def test_the_arguments_of_rl_trainers_and_forks_pass_unless_they_concern_the_model(member):
    of_slime = {"eps_clip": 0.2, "rewards_normalization": True, "sglang_swa_full_tokens_ratio": 0.8}
    of_slime |= {"router_cb_window_duration_secs": 120, "router_retry_backoff_multiplier": 1.5}
    expected = train(member=member, attn_layernorm=True, mlp_layernorm=True, mem_efficient_ln=True, **of_slime)
    streamconv.convert("run", "out")
    assert_logits(expected[:, :VOCAB])
    train(member=member, run="fork", post_layer_norm=True)
    with refusal(ConfigError, "post_layer_norm"):
        streamconv.convert("fork", "other")


@pytest.mark.parametrize("rank", ["mp_rank_00_000_000", "mp_rank_01_001_001"])
def test_a_missing_rank_is_named(rank):
    train(save_legacy, "mixtral", **GRID)
    shutil.rmtree(f"run/iter_0000500/{rank}")
    with refusal(RunError, rank):
        streamconv.convert("run", "out")


@pytest.mark.parametrize(
    ("step", "kind", "names"),
    [(600, RunError, ["iteration", "600", "500"]), (500, DataError, ["final_layernorm.weight", "mp_rank_01"])],
)
def test_a_rank_of_another_save_is_refused(step, kind, names):
    train(save_legacy, tensor_model_parallel_size=2)
    train(save_legacy, run="other", step=step, tensor_model_parallel_size=2)
    shutil.copy(next(Path("other").glob("*/mp_rank_01/*.pt")), "run/iter_0000500/mp_rank_01")
    with refusal(kind, *names):
        streamconv.convert("run", "out")


@in_both_forms
def test_bfloat16_experts_keep_their_bits_and_verify(save):
    args = megatron.arguments("qwen3_moe", params_dtype=torch.bfloat16, **GRID)
    state = {name: tensor.bfloat16() for name, tensor in megatron.random_state(args).items()}
    streamconv.convert(save(args, state), "out")
    up = tensors()["model.layers.3.mlp.experts.2.up_proj.weight"]
    assert up.dtype == torch.bfloat16
    assert torch.equal(up, state["decoder.layers.3.mlp.experts.experts.linear_fc1.weight"][2].chunk(2)[1])
    streamconv.verify("run", "out")


@pytest.mark.parametrize(
    ("member", "lost"),
    [("mistral", "sliding_window"), ("qwen2", "q_proj.bias"), ("qwen3", "q_norm"), ("mixtral", "experts")],
)
def test_what_is_no_llama_does_not_become_one(member, lost):
    train(member=member, kv_channels=8)
    with refusal(LayoutError, lost):
        streamconv.convert("run", "out.bin", to="llmc")
