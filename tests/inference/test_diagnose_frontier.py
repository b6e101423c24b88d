"""--diagnose, on the traps of DeepSeek-V3, GLM-4.5, Qwen3-Next, Qwen3.5, gpt-oss and Gemma 3."""

import json

import pytest
import torch

import streamconv
from tests.support.frontier import loaded_logits, logits_of, tiny
from tests.support.mistakes import each, in_rope, save_mistaken, stating, swapped
from tests.support.models import VOCAB
from tests.support.plain import mentions, write
from tests.support.sampling import blocks_of, loaded, network_logits, save_reference, with_fix

IDS = torch.randint(VOCAB, (1, 16), generator=torch.Generator().manual_seed(0))
SLIDING, FULL = "sliding_attention", "full_attention"


def ungrouped(ending, groups, sizes):
    """Each group's share of several weights, to each weight whole."""
    return each(ending, lambda t: torch.cat([x.flatten(0, 1) for x in t.unflatten(0, (groups, -1)).split(sizes, 1)]))


def in_pairs(heads):
    """The leading half of each head of 16 is rotated."""
    order = [0, 4, 1, 5, 2, 6, 3, 7, *range(8, 16)]
    return heads.unflatten(0, (-1, 16))[:, order].flatten(0, 1)


def saved(model_type, *mistakes, **settings):
    model = tiny(model_type, **settings)
    save_reference(model, blocks_of(model), IDS)
    save_mistaken(model, *mistakes)
    return model


def assert_fixed(model, count, **options):
    diagnosis = streamconv.sample("hf", reference="reference.pt", diagnose=True, **options).diagnosis
    assert (diagnosis.verdict, len(diagnosis.mistakes)) == ("mistaken", count), diagnosis.mistakes
    streamconv.convert("hf", "out", **with_fix(diagnosis, **options))
    torch.testing.assert_close(loaded_logits("out", IDS), logits_of(model, IDS), atol=1e-4, rtol=0)


ROTATED = tuple(f"{x}_{rest}" for x in "qk" for rest in ("proj.weight", "proj.bias", "norm.weight"))
GPT_OSS_HALVES = each(("gate_up_proj", "gate_up_proj_bias"), lambda t: torch.cat([t[..., ::2], t[..., 1::2]], -1))
WHOLE_QKVZ = ungrouped("qkvz.weight", 2, [8, 8, 30, 30])
GATE_FIRST = each("q_proj.weight", lambda t: t.unflatten(0, (4, 2, -1)).flip(1).flatten(0, 2))
ONE_KEY_HEAD = stating(linear_num_key_heads=1, linear_key_head_dim=16)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "mscale": 1.0}
# For each model: its settings, and the names in each trap's fix with the mistake that it undoes. All are made at once.
TRAPS = {
    "deepseek_v3": (
        {"rope_scaling": YARN | {"mscale_all_dim": 1.0}},
        {
            ("rope_interleave = true",): stating(rope_interleave=False),
            ("n_group = 4", "topk_group = 2"): stating(n_group=1, topk_group=1),
            ("routed_scaling_factor = 2.5",): stating(routed_scaling_factor=1.0),
            ("yarn", 4, "mscale_all_dim 1"): in_rope(mscale_all_dim=0.0),
            ("norms", "1 + weight"): each("norm.weight", lambda t: t - 1),
            ("swapped", "shared_experts"): swapped("experts.gate_", "experts.up_"),
        },
    ),
    "glm4_moe": (
        {},
        {
            ("RoPE", "interleaved"): each(ROTATED, in_pairs),
            ("partial_rotary_factor = 0.5",): in_rope(partial_rotary_factor=1.0),
            ("norm_topk_prob = true",): stating(norm_topk_prob=False),
        },
    ),
    "qwen3_next": (
        {},
        {
            ("delta net", "projections", "not grouped"): WHOLE_QKVZ,
            ("beta", "not grouped"): ungrouped("_ba.weight", 2, [3, 3]),
            ("query", "gate", "not grouped"): ungrouped("q_proj.weight", 4, 16),
            ("delta net", "norms", "1 + weight"): each("linear_attn.norm.weight", lambda t: t - 1),
        },
    ),
    "qwen3_5_text": (
        {},
        {
            ("beta", "swapped"): swapped("in_proj_b", "in_proj_a"),
            ("query", "gate", "swapped"): GATE_FIRST,
            ("linear_num_key_heads = 2", "linear_key_head_dim = 8"): ONE_KEY_HEAD,
        },
    ),
    "gpt_oss": (
        {"intermediate_size": 32},
        {
            ("gate", "up", "after"): GPT_OSS_HALVES,
            ("experts.down_proj", "transposed"): each("down_proj", lambda t: t.mT),
            ("sliding_window = 4",): stating(sliding_window=3),
            ("yarn", 4, "truncate false"): in_rope(truncate=True),
        },
    ),
    "gemma3_text": (
        {"query_pre_attn_scalar": 8},
        {
            ("norms", "attention", "before", "MLP", "swapped"): swapped("post_attention_", "pre_feedforward_"),
            ("norms", "not minus one"): each("norm.weight", lambda t: t + 1),
            ("query_pre_attn_scalar = 8",): stating(query_pre_attn_scalar=16),
            ("layer_types = 1 sliding_attention", "1 full_attention"): stating(layer_types=[FULL] * 3),
        },
    ),
}


@pytest.mark.parametrize("model_type", TRAPS)
def test_each_trap_has_a_fix(model_type):
    settings, traps = TRAPS[model_type]
    model = saved(model_type, *traps.values(), **settings)
    subject = loaded("hf")
    candidates = subject.changes(with_fine=True)
    fixes = [fix for fix in candidates if any(mentions(fix.description, *names) for names in traps)]
    assert len(fixes) == len(traps), [fix.description for fix in fixes]
    torch.testing.assert_close(network_logits(subject.changed(fixes), IDS), logits_of(model, IDS), atol=1e-4, rtol=0)


def test_a_printed_fix_takes_apart_what_hugging_face_has_fused():
    settings = {"num_hidden_layers": 1, "layer_types": [SLIDING], "num_local_experts": 2}
    assert_fixed(saved("gpt_oss", GPT_OSS_HALVES, **settings), 1)


@pytest.mark.parametrize("gates_follow", [True, False])
def test_the_gates_in_a_users_fused_qkv(gates_follow):
    """Each group has two queries and their gates, and the layout has them in the other order."""

    def fuse(state, config):
        q, k, v = (state.pop(f"model.layers.0.self_attn.{x}_proj.weight").unflatten(0, (2, -1)) for x in "qkv")
        q = q.unflatten(1, (2, 2, 16)).transpose(1, 2).flatten(1, 3) if gates_follow else q
        state["0.qkv"] = torch.cat([q, k, v], 1).flatten(0, 1)

    model = saved("qwen3_5_text", fuse, num_hidden_layers=2, layer_types=[FULL, "linear_attention"])
    modules = ["q_proj", "k_proj", "v_proj"] if gates_follow else ["query", "output_gate", "k_proj", "v_proj"]
    pieces = json.dumps([f"model.layers.{{i}}.self_attn.{module}.weight" for module in modules])
    rule = f'"{{i}}.qkv" = {{ concat = {pieces}, groups = "num_key_value_heads" }}\n'
    assert_fixed(model, 1, from_=write("mine.toml", streamconv.layouts("hf-qwen3_5_text") + rule))
