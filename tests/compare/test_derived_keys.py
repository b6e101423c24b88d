"""`diff` works out the config values that transformers derives on loading. transformers' own classes are the oracle."""

import copy
import json
from contextlib import suppress

import pytest
import torch
import transformers
from msgspec import UNSET

import streamconv
from streamconv.hf.config import HfConfig
from streamconv.hf.config_diff import flattened, in_one_spelling
from streamconv.hf.derived_keys import DERIVATIONS, OWN_ROPE, as_loaded, value_of
from tests.support import classes
from tests.support.diffs import assert_same, edited, mattering, resaved, saved
from tests.support.plain import document, write

# Each is given to the classes that declare its keys.
VARIANTS = [
    {},
    {"num_hidden_layers": 13, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 5},
    {"feed_forward_proj": "gated-gelu"},
    {"feed_forward_proj": "gated-silu"},
    {"multi_query": False},
    {"new_decoder_architecture": True, "num_kv_heads": 1},
    {"no_rope_layer_interval": 3, "interleave_moe_layer_step": 2},
]
ROPE_DEFAULTS = ("rope_theta", "partial_rotary_factor")
NEEDED = {
    "levit": {"down_ops": [["Subsample", 8, 2, 4, 2, 2]] * 2},
    "lfm2": {"full_attn_idxs": [1, 4]},
    "deberta": {"pos_att_type": "c2p|p2c"},
    "deberta-v2": {"pos_att_type": "P2C|c2p"},
    "timm_wrapper": {"pretrained_cfg": {"num_classes": 2}},
}


@pytest.mark.parametrize(
    "row", [row for row in DERIVATIONS if not row.key.endswith(ROPE_DEFAULTS)], ids=lambda row: row.key
)
def test_each_derivation_is_the_classs_own(row):
    usual = {"qk_head_dim": "deepseek_v3", "head_dim": "llama mistral cohere2", "out_indices": "swin"}
    needed = NEEDED | {"swin": {"out_features": ["stage2", "stage3"]}}
    for model_type in usual.get(row.key, "qwen2").split() if row.model_types == "*" else row.model_types.split():
        config_class = transformers.CONFIG_MAPPING[model_type]
        for variant in (each for each in VARIANTS if each.keys() <= config_class.__dataclass_fields__.keys()):
            stated = {"model_type": model_type} | needed.get(model_type, {}) | variant
            if row.key.startswith("rope_scaling"):
                stated["rope_scaling"] = {"rope_type": "yarn", "factor": 2.0}
            if row.key.startswith("text_config"):
                stated["text_config"] = {"model_type": "gemma"}
            loaded = json.loads(config_class(**copy.deepcopy(stated)).to_json_string(use_diff=False))
            held = in_one_spelling(row.key, dict(flattened(as_loaded(HfConfig(loaded))))[row.key])
            derived = in_one_spelling(row.key, value_of(as_loaded(HfConfig(stated)), row.key))
            assert (derived or None) == (held or None), (model_type, variant)


def ways_to_omit_rope():
    """For every config class: no table, a table without a base, and each part with only its model type."""
    for model_type, config_class in transformers.CONFIG_MAPPING.items():
        stated = {"model_type": model_type}
        if "rope_parameters" in config_class.__dataclass_fields__:
            yield stated
            yield stated | {"rope_parameters": {"rope_type": "default"}}
        for key in config_class.sub_configs:
            with suppress(Exception):  # some classes have no default for a part
                part = getattr(config_class(), key)
                if "rope_parameters" in part.__dataclass_fields__:
                    yield stated | {key: {"model_type": part.model_type}}


def test_ropes_defaults_are_each_classs_own():
    wrong, known = [], 0
    for stated in ways_to_omit_rope():
        try:
            loaded = transformers.CONFIG_MAPPING[stated["model_type"]](**copy.deepcopy(stated))
        except Exception:  # such a config does not load
            continue
        ours, theirs = as_loaded(HfConfig(stated)), HfConfig(json.loads(loaded.to_json_string(use_diff=False)))
        (path, part), *_ = reversed(list(ours.walk()))
        if part.get("rope_scaling") == OWN_ROPE:
            continue
        for key, held in flattened(as_loaded(theirs)):
            if key.startswith(
                (f"{path}rope_theta", f"{path}rope_scaling.", f"{path}rope_parameters.", f"{path}partial_rot")
            ):
                derived = value_of(ours, key)
                known += derived == held
                is_needed = "rope_parameters" not in stated and not path and "partial" not in key
                if held is not None and derived != held and (derived is not UNSET or is_needed):
                    wrong.append((stated, key, derived, held))
    assert wrong == []
    assert known > 500


def test_a_class_with_a_scaling_of_its_own_is_not_taken_for_unscaled():
    saved("GptOssForCausalLM", "new")
    plain = {"rope_type": "default", "rope_theta": 150000.0}
    pair = edited("new", "a", without=["rope_parameters"]), edited("new", "b", rope_parameters=plain)
    assert not torch.equal(*(outputs("GptOssForCausalLM", folder) for folder in pair))
    assert not streamconv.diff(*pair).same


def outputs(name, folder):
    return classes.logits(getattr(transformers, name).from_pretrained(folder))


T5 = "T5ForConditionalGeneration"
T5_DERIVED = ["dense_act_fn", "is_gated_act", "scale_decoder_outputs", "num_decoder_layers"]
PUBLISHED = {
    "flan-t5": (T5, T5_DERIVED, {"tie_word_embeddings": False, "temperature": 0.7}),
    "t5": (T5, [*T5_DERIVED, "tie_word_embeddings"], {}),
    "vit": ("ViTForImageClassification", ["pooler_output_size", "pooler_act"], {}),
    "swin": ("SwinModel", ["hidden_size", "num_layers", "out_features", "out_indices", "stage_names"], {}),
    "falcon": ("FalconForCausalLM", ["ffn_hidden_size", "num_key_value_heads", "rope_parameters"], {}),
    "gemma3": (
        "Gemma3ForCausalLM",
        ["layer_types", "rope_parameters"],
        {"sliding_window_pattern": 2, "sliding_window": 3},
    ),
    "modernbert": ("ModernBertForMaskedLM", ["layer_types"], {"global_attn_every_n_layers": 2, "local_attention": 4}),
    "granite": ("GraniteForCausalLM", ["rope_parameters"], {}),
    "mamba": ("MambaForCausalLM", ["intermediate_size"], {"time_step_rank": "auto"}),
    "deberta": ("DebertaV2ForQuestionAnswering", ["pooler_hidden_size"], {"pos_att_type": "p2c|c2p"}),
}


def published(label):
    """The class's name, after writing a folder as an earlier release would have, and its re-save."""
    name, without, values = PUBLISHED[label]
    state = saved(name, "new").state_dict()
    if label == "flan-t5":
        state |= {"lm_head.weight": torch.randn_like(state["lm_head.weight"])}
    edited("new", "a", weights=state if label == "flan-t5" else None, without=without, **values)
    resaved("a", "b")
    return name


@pytest.mark.parametrize("label", PUBLISHED)
def test_a_folder_and_its_resave(label):
    name = published(label)
    assert torch.equal(outputs(name, "a"), outputs(name, "b"))
    assert assert_same("a", "b").config
    assert_same("b", "a")


@pytest.mark.parametrize(
    ("label", "side", "changes"),
    [
        ("flan-t5", "b", {"scale_decoder_outputs": True}),
        ("flan-t5", "b", {"dense_act_fn": "relu"}),
        ("flan-t5", "a", {"tie_word_embeddings": True}),
        ("flan-t5", "a", {"feed_forward_proj": "gated-silu"}),
        ("t5", "b", {"scale_decoder_outputs": False}),
        ("falcon", "a", {"rope_theta": 50.0}),
        ("falcon", "b", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        ("granite", "a", {"rope_theta": 50.0}),
        ("gemma3", "a", {"sliding_window_pattern": 1}),
        ("gemma3", "a", {"rope_local_base_freq": 50.0}),
        ("gemma3", "b", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("modernbert", "b", {"layer_types": ["full_attention"] * 2}),
    ],
)
def test_a_change_to_a_derived_value_is_found(label, side, changes):
    name = published(label)
    changed = edited(side, "c", **changes)
    for original in "ab":
        assert not torch.equal(outputs(name, original), outputs(name, changed))
        for pair in ((original, changed), (changed, original)):
            found = streamconv.diff(*pair)
            assert not found.same
            assert not all(each.is_doubtful for each in found.config.values() if each.matters)


def test_a_part_of_a_config_that_describes_no_model():
    config = transformers.MptConfig(d_model=16, n_heads=2, n_layers=1, vocab_size=20)
    transformers.MptForCausalLM(config).save_pretrained("new")
    attention = document("new/config.json")["attn_config"]
    del attention["is_encoder_decoder"]  # which transformers 4 did not save
    assert_same(edited("new", "a", attn_config=attention), resaved("a", "b"))


def test_a_model_type_that_transformers_4_spelled_otherwise():
    assert as_loaded(HfConfig(model_type="lfm2-vl")).model_type == transformers.Lfm2VlConfig.model_type


def test_a_key_of_unknown_effect_is_doubtful():
    saved("GraniteForCausalLM")
    found = streamconv.diff("a", edited("a", router_config={"top_k": 3}))
    assert not found.same
    assert found.config["router_config.top_k"].is_doubtful


def test_qwen2_vls_flat_config():
    rope = {"type": "mrope", "mrope_section": [1, 1, 2]}
    flat = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
    flat |= {"num_key_value_heads": 2, "vocab_size": 96, "rope_theta": 1e6, "rope_scaling": rope, "sliding_window": 99}
    flat |= {"vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}}
    transformers.Qwen2VLForConditionalGeneration(transformers.Qwen2VLConfig(**copy.deepcopy(flat))).save_pretrained("a")
    write(
        "a/config.json", flat | {"model_type": "qwen2_vl", "architectures": document("a/config.json")["architectures"]}
    )
    assert_same("a", resaved("a", "b"))
    found = streamconv.diff(edited("a", "c", rope_scaling=rope | {"mrope_section": [2, 1, 1]}), "b")
    assert mattering(found) == {"text_config.rope_scaling.mrope_section"}
