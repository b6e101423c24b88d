"""A value that no key of the layout gives is read under trainers' common spellings."""

import pytest
import torch

import streamconv
from tests.support.models import HEADS, meta_logits, meta_state
from tests.support.outputs import assert_logits
from tests.support.plain import document, write
from tests.support.sources import FUSED_CONFIG, PARAMS, fused, hf_folder, meta

THETA = "rope_theta: 500000.0\n"


@pytest.mark.parametrize(
    ("lines", "key", "value"),
    [
        ("max_seqlen: 96", "max_position_embeddings", 96),
        ("seq_len: 32\ncontextLength: 96", "max_position_embeddings", 96),
        ("block_size: [128, 128]", "max_position_embeddings", 2048),
        ("data: {seq_len: 32}", "max_position_embeddings", 2048),
        ("layer-norm-epsilon: 1e-3", "rms_norm_eps", 1e-3),
        ("normalization: {rms_norm_eps: 1e-3}", "rms_norm_eps", 1e-3),
        ("teacher: {max_seq_len: 32}", "max_position_embeddings", 2048),
        ("theta: 2e4", "rope_theta", 2e4),
        ("rope: {theta: 2e4}", "rope_theta", 2e4),
        ("position_emb_theta: 2e4", "rope_theta", 2e4),
        ("model: {model_config: {rope_theta: 2e4}}", "rope_theta", 2e4),
        ("rope_seq_len_interpolation_factor: 4", "rope_scaling", {"rope_type": "linear", "factor": 4}),
        ("rope_seq_len_interpolation_factor: 1", "rope_scaling", None),
    ],
)
def test_a_common_spelling_is_read(lines, key, value):
    fused(config=FUSED_CONFIG.replace(THETA, "") + lines)
    assert streamconv.plan("checkpoint").config[key].value == value


def test_a_tie_and_a_head_count_under_other_keys_give_the_trainers_logits():
    state = meta_state()
    state["output.weight"] = state["tok_embeddings.weight"]
    params = {key: value for key, value in PARAMS.items() if key != "n_heads"}
    meta(state, params=params | {"tie_embeddings": True, "attention": {"num_heads": HEADS}})
    torch.save(
        {name: each for name, each in state.items() if name != "output.weight"}, "checkpoint/consolidated.00.pth"
    )
    streamconv.convert("checkpoint", "out")
    assert_logits(meta_logits(state))


@pytest.mark.parametrize("ignored", ["rope_base", "model.rope_base", "rope_*"])
def test_an_ignored_key_is_not_read(ignored):
    fused(config=FUSED_CONFIG.replace(THETA, "model: {rope_base: 7}"))
    assert streamconv.plan("checkpoint", ignore_key=ignored).config["rope_theta"].value == 1e4


def test_a_config_json_is_read_as_transformers_reads_it():
    hf_folder("llama")
    config = {key: value for key, value in document("hf/config.json").items() if key != "tie_word_embeddings"}
    write("hf/config.json", config | {"tie_embeddings": True})
    assert streamconv.plan("hf", to="meta").config["tie_word_embeddings"].value is False
