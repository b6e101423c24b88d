"""`diff` tells the config values that change a model's outputs from those that do not."""

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.errors import ConfigError
from tests.support.diffs import assert_same, edited, mattering, saved
from tests.support.models import HEADS, LinearGpt2, nanogpt_state
from tests.support.outputs import logits
from tests.support.plain import refusal, write
from tests.support.sources import hf_folder, llmc_gpt2


def test_tensors_without_a_config_are_not_shown_to_be_the_model():
    torch.save(saved("GemmaForCausalLM").state_dict(), "b.pt")
    found = streamconv.diff("a", "b.pt")
    assert not found.same
    assert "--b-config" in found.verdict
    assert_same("a", "b.pt", tensors_only=True)


def test_a_head_count_that_only_one_side_gives():
    model = LinearGpt2()
    torch.save(model.state_dict(), "a.pt")
    llmc_gpt2("b.bin", nanogpt_state(model))
    assert mattering(streamconv.diff("a.pt", "b.bin")) == {"n_head"}
    assert_same("a.pt", "b.bin", set={"n_head": HEADS})


def test_a_trainers_config_counts_where_both_have_it():
    weights = {"w": torch.ones(2)}
    for name, config in {"a": {"heads": 2, "lr": 1}, "b": {"heads": 2, "lr": 2}, "c": {"heads": 4}}.items():
        torch.save({"model": weights, "config": config}, f"{name}.pt")
    save_file(weights, "d.safetensors")
    assert [streamconv.diff("a.pt", other).same for other in ("b.pt", "c.pt", "d.safetensors")] == [True, False, True]
    with refusal(ConfigError, "a.pt", "--config"):
        streamconv.diff("a.pt", "c.pt", set={"heads": 4})


ROPE = {"without": ["rope_parameters"]}


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GraniteForCausalLM"])
@pytest.mark.parametrize(
    ("changes", "keys"),
    [
        ({"transformers_version": "4.40.0", "_name_or_path": "x", "use_cache": False, "attention_dropout": 0.5}, set()),
        ({"torch_dtype": "float32", "eos_token_id": [2, 3], "without": ["dtype", "mlp_bias"]}, set()),
        ({"rope_theta": 10000, "rope_scaling": None, "hidden_act": "swish", **ROPE}, set()),
        ({"rope_theta": 10001, **ROPE}, {"rope_theta"}),
        ({"rms_norm_eps": 0.01}, {"rms_norm_eps"}),
        ({"hidden_act": "gelu"}, {"hidden_act"}),
        (
            {"rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 2.0}, **ROPE},
            {"rope_scaling.rope_type", "rope_scaling.factor"},
        ),
    ],
)
def test_a_config_value_matters_exactly_when_the_logits_change(name, changes, keys):
    saved(name)
    found = streamconv.diff("a", edited("a", **changes))
    assert mattering(found) - {"rope_scaling"} == keys
    assert found.same == (not keys) == torch.equal(logits("a"), logits("b"))
    assert_same("a", "b", ignore_key=[key.partition(".")[0] for key in keys])
    assert_same("a", "b", tensors_only=True)


@pytest.mark.parametrize(
    ("old", "keys"),
    [
        ({"rotary_emb_base": 10000, "rotary_pct": 0.5}, set()),
        ({"rotary_emb_base": 10000, "rope_theta": 10000, "rotary_pct": 0.5, "partial_rotary_factor": 0.5}, set()),
        ({"rotary_emb_base": 500, "rope_theta": 10000, "rotary_pct": 0.5}, {"rope_theta"}),
        ({"rotary_emb_base": 10000, "rotary_pct": 1.0}, {"partial_rotary_factor"}),
    ],
)
def test_gpt_neoxs_own_names_for_ropes_settings(old, keys):
    saved("GPTNeoXForCausalLM", "saved")
    edited("saved", "a", rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5})
    assert mattering(streamconv.diff("a", edited("a", **old, **ROPE))) == keys
    assert torch.equal(logits("a"), logits("b")) == (not keys)


@pytest.mark.parametrize(("local", "factor", "same"), [(1e4, 8.0, True), (10, 8.0, False), (1e4, 2.0, False)])
def test_gemmas_classic_keys_and_its_table_for_each_type_of_layer(local, factor, same):
    full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    tables = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    saved("Gemma3ForCausalLM", "saved")
    edited("saved", "a", rope_parameters=tables, layer_types=list(tables))
    scaling = {"rope_type": "linear", "factor": factor}
    edited("a", rope_theta=1e6, rope_local_base_freq=local, rope_scaling=scaling, **ROPE)
    assert streamconv.diff("a", "b").same == torch.equal(logits("a"), logits("b")) == same


def test_a_key_that_the_architecture_lacks_matters_by_its_words():
    hf_folder("llama")
    assert mattering(streamconv.diff("hf", edited("hf", logit_scale=2, my_note="x"))) == {"logit_scale"}


@pytest.mark.parametrize(
    ("key", "values", "context"),
    [
        ("token_dropout", (True, False), {}),
        ("_remove_final_layer_norm", (True, False), {}),
        ("pretraining_tp", (1, 2), {"slow_but_exact": True}),
    ],
)
def test_keys_that_only_look_like_bookkeeping(key, values, context):
    """ESM's, OPT's and BLOOM's."""
    saved("GraniteForCausalLM")
    folders = [edited("a", name, **context, **{key: value}) for name, value in zip("bc", values, strict=True)]
    assert mattering(streamconv.diff(*folders)) == {key}


def test_null_may_turn_off_what_an_absent_key_leaves_on():
    saved("Gemma2ForCausalLM")
    key = "final_logit_softcapping"
    assert mattering(streamconv.diff(edited("a", "b", without=[key]), edited("a", "c", **{key: None}))) == {key}


def test_an_absent_key_has_its_classs_default():
    saved("BartForConditionalGeneration")
    assert_same("a", edited("a", without=["activation_function", "scale_embedding"], num_hidden_layers=2))
    edited("a", "c", activation_function="relu")
    found = streamconv.diff("b", "c")
    assert (found.same, mattering(found)) == (False, {"activation_function"})


def test_the_contexts_length_matters_only_where_rope_reads_it():
    hf_folder("llama")
    assert_same("hf", edited("hf", max_position_embeddings=8))
    hf_folder("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert not streamconv.diff("hf", edited("hf", max_position_embeddings=8)).same


def test_relatives_are_the_same_if_they_compute_the_same():
    hf_folder("llama")
    as_mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    assert_same("hf", edited("hf", sliding_window=None, **as_mistral))
    assert mattering(streamconv.diff("hf", edited("hf", **as_mistral))) == {"sliding_window"}
    assert not streamconv.diff("hf", edited("hf", model_type="granite", architectures=["GraniteForCausalLM"])).same


def test_a_models_own_code_is_compared():
    hf_folder("llama", auto_map={"AutoModelForCausalLM": "mine.Model"})
    write("hf/mine.py", "SCALE = 1")
    assert_same("hf", edited("hf"))
    write("b/mine.py", "SCALE = 2")
    assert mattering(streamconv.diff("hf", "b")) == {"mine.py:sha256"}


def test_a_credential_is_neither_compared_nor_shown():
    saved("GemmaForCausalLM")
    assert assert_same("a", edited("a", hub_token="dummy-value")).config == {}


def test_sentence_transformers_modules_count_where_both_have_them():
    saved("BertModel")
    edited("a")
    modules = [{"path": "", "type": "models.Transformer"}, {"path": "1_Pooling", "type": "models.Pooling"}]
    write("b/modules.json", modules)
    write("b/1_Pooling/config.json", {"pooling_mode_cls_token": True})
    assert [note.kind for note in assert_same("a", "b").notes] == ["config"]
    edited("b", "c", file="1_Pooling/config.json", pooling_mode_cls_token=False)
    assert mattering(streamconv.diff("b", "c")) == {"1_Pooling/config.json:pooling_mode_cls_token"}


def test_a_timm_folder_and_transformers_wrapper():
    write("a/config.json", {"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": {"num_classes": 2}})
    save_file({"fc.weight": torch.ones(2, 4)}, "a/model.safetensors")
    wrapper = {"model_type": "timm_wrapper", "architectures": ["TimmWrapperForImageClassification"], "do_pooling": True}
    assert_same("a", edited("a", label_names=["x", "y"], **wrapper))
    assert mattering(streamconv.diff(edited("a", "c", architecture="resnet18d"), "b")) == {"architecture"}
    assert_same("c", "b", set={"architecture": "resnet18"})


def test_a_file_that_only_one_folder_has_can_be_ignored_by_its_name():
    saved("Phi3ForCausalLM", "new")
    for folder in "ab":
        edited("new", folder, auto_map={"AutoConfig": "own.Config"})
    write("a/own.py", "")
    assert mattering(streamconv.diff("a", "b")) == {"own.py:*"}
    assert_same("a", "b", ignore_key=["own.py"])
