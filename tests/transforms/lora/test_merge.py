"""Adapters that PEFT wrote, merged, against the logits of the unmerged adapter."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import streamconv
from streamconv.errors import ConfigError, DataError, MismatchError, UsageError
from tests.support import outputs
from tests.support.adapters import PREFIX, adapt, rewrite_tensors, set_in_config, write_adapter
from tests.support.classes import CLASSES, TOKENS, VOCAB, logits, reloaded, tiny
from tests.support.plain import document, noted, refusal, write

TIED = "Qwen2ForCausalLM"
BOTH = ["embed_tokens", "lm_head"]
EXPERTS = ["experts.down_proj", "experts.gate_up_proj"]
WHOLE, WITHOUT = {"save_embedding_layers": True}, {"save_embedding_layers": False}


def saved(name, **settings):
    model = tiny(name)
    model.save_pretrained("base")
    return adapt(model, **{"target_modules": ["q_proj"]} | settings)


def assert_merges(adapted, source="base", **options):
    result = streamconv.convert(source, "out", lora="adapter", **options)
    merged = reloaded(type(adapted).__name__, "out")
    torch.testing.assert_close(logits(merged), logits(adapted), atol=2e-4, rtol=2e-4)
    return result


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LlamaForCausalLM", {"target_modules": ["k_proj", "o_proj"], "bias": "all", "lora_bias": True}),
        ("LlamaForCausalLM", {"target_modules": ["o_proj", "down_proj", *BOTH], "use_dora": True}),
        (TIED, {"modules_to_save": ["v_proj", "norm"], "bias": "all"}),
        (TIED, {"target_modules": ["q_proj", "k_proj"], "use_rslora": True, "rank_pattern": {"proj": 9, "k_proj": 2}}),
        (TIED, {"alpha_pattern": {r"1\.self_attn\.q_proj": 20, "^model.layers.0.*": 1}}),
        (TIED, {"velora_config": {"num_groups": 4, "init_type": "random"}}),
        ("GPT2LMHeadModel", {"target_modules": ["c_proj", "lm_head"], "use_dora": True}),
        ("GPTBigCodeForCausalLM", {"target_modules": ["c_proj"]}),  # GPT-2's names, but plain linear layers
        ("GPTNeoXForCausalLM", {"target_modules": ["query_key_value", "lm_head", "embed_out"]}),
        ("Gemma3ForCausalLM", {"target_modules": ["q_proj", "embed_tokens"]}),
        ("MixtralForCausalLM", {"target_parameters": [*EXPERTS, "gate.weight"]}),
        ("Qwen3MoeForCausalLM", {"target_parameters": EXPERTS[1:], "rank_pattern": {"gate_up_proj": 2}}),
        ("MixtralForCausalLM", {"modules_to_save": ["experts"]}),
        ("GptOssForCausalLM", {"target_parameters": EXPERTS}),
        ("RobertaForSequenceClassification", {"target_modules": ["query", "dense"], "task_type": "SEQ_CLS"}),
        ("BertForMaskedLM", {"target_modules": ["word_embeddings"]}),
        ("T5ForConditionalGeneration", {"target_modules": ["q", "wo", "lm_head"]}),
        ("BartForConditionalGeneration", {"rows": VOCAB + 2, "saving": WHOLE}),
        ("WhisperForConditionalGeneration", {"target_modules": ["k_proj", "proj_out"]}),
        ("ResNetForImageClassification", {"target_modules": ["convolution"], "use_dora": True}),
        ("Dinov2Model", {"target_modules": ["projection", "up_proj"], "bias": "all"}),  # stored joined with its gate
        ("LlavaForConditionalGeneration", {"target_modules": ["q_proj", "head.attention", "lm_head"]}),
        ("VisionEncoderDecoderModel", {"target_modules": ["query"], "trainable_token_indices": [14, 3]}),
    ],
)
def test_it_computes_what_the_unmerged_adapter_does(name, settings):
    assert_merges(saved(name, **settings))
    streamconv.verify("base", "out", lora="adapter")


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": BOTH, "rows": VOCAB + 3}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "use_dora": True}, False),
        ({"modules_to_save": ["embed_tokens"], "rows": VOCAB + 3, "saving": WHOLE}, False),
        ({"modules_to_save": BOTH, "rows": VOCAB - 3}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True, "saving": WHOLE}, True),
        ({"rows": VOCAB + 3, "saving": WHOLE}, True),
        ({"trainable_token_indices": [97, 14, 15, 96], "rows": VOCAB + 2, "saving": WITHOUT}, True),
        ({"trainable_token_indices": {"lm_head": [14, 3], "embed_tokens": [14, 3]}}, True),
        ({"trainable_token_indices": {"lm_head": [14, 3], "embed_tokens": [15]}}, False),
        ({"trainable_token_indices": [14, 3], "target_modules": ["lm_head"]}, False),
    ],
)
def test_it_unties_exactly_when_the_adapter_separates_the_head(settings, stays_tied):
    assert_merges(saved(TIED, **settings))
    config = document("out/config.json")
    assert (config["tie_word_embeddings"], config["vocab_size"]) == (stays_tied, settings.get("rows", VOCAB))
    assert ("lm_head.weight" in outputs.tensors()) != stays_tied


def test_an_adapter_that_was_trained_untied_on_a_tied_base():
    model = tiny(TIED)
    model.save_pretrained("base")
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    adapted = adapt(model, target_modules=BOTH, rows=VOCAB + 3)
    with refusal(DataError, "lm_head.base_layer.weight", "--set tie_word_embeddings=false"):
        streamconv.convert("base", "out", lora="adapter")
    assert_merges(adapted, set={"tie_word_embeddings": False})


@pytest.mark.parametrize("tied", [False, True])
def test_a_stored_head_that_differs_takes_trained_rows_as_the_config_then_said(tied):
    model = tiny("GemmaForCausalLM")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained("base")
    model.config.tie_word_embeddings = tied
    adapted = adapt(model, target_modules=["q_proj"], trainable_token_indices=[3])
    with refusal(DataError, "lm_head.weight", "model.embed_tokens.weight"):
        streamconv.convert("base", "out", lora="adapter")
    assert_merges(adapted, set={"tie_word_embeddings": tied})


def test_a_heads_bias_is_the_same_under_both_of_its_names():
    assert_merges(saved("BertForMaskedLM", target_modules=["query"], modules_to_save=["decoder"]))
    written = outputs.tensors()
    assert torch.equal(written["cls.predictions.bias"], written["cls.predictions.decoder.bias"])


def test_it_unties_a_model_whose_text_part_has_the_key_too():
    text = CLASSES[TIED][0] | {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    model.save_pretrained("base")
    adapted = adapt(model, target_modules=["lm_head"])
    streamconv.convert("base", "out", lora="adapter")
    merged = reloaded("Qwen2_5_VLForConditionalGeneration", "out")
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits)


def test_a_vocabulary_whose_size_the_text_part_leaves_to_the_default():
    model = tiny("LlavaForConditionalGeneration")
    default = transformers.Qwen2Config().vocab_size
    model.resize_token_embeddings(default, mean_resizing=False)
    model.save_pretrained("base")
    config = document("base/config.json")
    config.pop("vocab_size", None)
    del config["text_config"]["vocab_size"]
    write("base/config.json", config)
    assert_merges(adapt(model, target_modules=["q_proj"], rows=VOCAB, saving=WHOLE))


def test_an_untied_head_gives_bare_names_their_prefix():
    model = tiny("GPT2LMHeadModel")
    model.config.architectures = ["GPT2LMHeadModel"]
    model.config.save_pretrained("base")
    save_file(model.transformer.state_dict(), "base/model.safetensors")
    assert_merges(adapt(model, target_modules=["lm_head"]))
    assert outputs.tensors().keys() == model.state_dict().keys()


def test_a_classifiers_adapter_on_a_language_model():
    tiny("LlamaForCausalLM").save_pretrained("base")
    model = transformers.LlamaForSequenceClassification.from_pretrained("base", num_labels=5)
    adapted = adapt(model, target_modules=["q_proj"], task_type="SEQ_CLS")
    with refusal(
        MismatchError, "unexpected", "score.weight", 'architectures=["LlamaForSequenceClassification"]'
    ) as caught:
        streamconv.convert("base", "out", lora="adapter")
    assert caught.value.arguments == ["--set", 'architectures=["LlamaForSequenceClassification"]']
    assert_merges(adapted, set={"architectures": ["LlamaForSequenceClassification"]})
    assert len(document("out/config.json")["id2label"]) == 5


@pytest.mark.parametrize("labels", [None, {"0": "no", "1": "yes", "2": "maybe"}, {"0": "no", "1": "yes"}])
def test_labels_are_counted_where_the_catalogue_cannot(labels):
    tiny("Phi3ForCausalLM").save_pretrained("base")
    model = transformers.Phi3ForSequenceClassification.from_pretrained("base", num_labels=3)
    adapt(model, target_modules=["o_proj"], task_type="SEQ_CLS")
    settings = {"architectures": ["Phi3ForSequenceClassification"]} | ({"id2label": labels} if labels else {})
    if labels and len(labels) != 3:
        with refusal(ConfigError, "3", "num_labels"):
            streamconv.convert("base", "out", lora="adapter", set=settings)
        return
    streamconv.convert("base", "out", lora="adapter", set=settings)
    assert reloaded("Phi3ForSequenceClassification", "out").config.label2id["maybe" if labels else "LABEL_2"] == 2


def test_an_adapter_that_resized_the_model_without_its_head():
    tiny("Qwen3ForCausalLM").save_pretrained("base")
    model = transformers.Qwen3Model.from_pretrained("base")
    adapted = adapt(model, target_modules=["q_proj"], rows=VOCAB + 2, saving=WHOLE)
    with refusal(MismatchError, "lm_head.weight", "Qwen3Model"):
        streamconv.convert("base", "out", lora="adapter")
    assert_merges(adapted, set={"architectures": ["Qwen3Model"]})


def test_a_head_that_began_at_random_and_was_not_saved_is_refused():
    tiny("BertForMaskedLM").save_pretrained("base")
    model = transformers.BertForSequenceClassification.from_pretrained("base")
    adapt(model, target_modules=["query"], task_type="SEQ_CLS")
    with refusal(MismatchError, "missing", "bert.pooler.dense.weight"):
        streamconv.convert("base", "out", lora="adapter", set={"architectures": ["BertForSequenceClassification"]})


def test_an_adapter_of_the_base_model_and_a_state_dict_joined_with_its_config():
    model = tiny("Phi3ForCausalLM")
    model.config.save_pretrained("base")
    torch.save({f"net.{name}": tensor for name, tensor in model.state_dict().items()}, "base/last.pt")
    model.model = adapt(model.model, target_modules=["qkv_proj"], saving={"safe_serialization": False})
    assert assert_merges(model).plan.kind == "joined weights"


def test_experts_that_transformers_4_stored_one_by_one():
    model = tiny("MixtralForCausalLM")
    model.save_pretrained("base")
    a, b = torch.randn(2, 32), torch.randn(40, 2)
    expert = "model.layers.1.block_sparse_moe.experts.2.w3"
    write_adapter({f"{expert}.lora_A.weight": a, f"{expert}.lora_B.weight": b}, r=2, lora_alpha=1)
    model.model.layers[1].mlp.experts.gate_up_proj.data[2, 40:] += b @ a / 2
    assert_merges(model)


@pytest.mark.parametrize("version", ["0.18.1", None])
def test_square_experts_of_an_older_peft_are_transposed(version):
    config = tiny("MixtralForCausalLM").config
    config.intermediate_size = config.hidden_size
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained("base")
    a, b = torch.randn(4 * 2, 32), torch.randn(32, 2 * 4)
    factors = {"model.layers.0.mlp.experts.lora_A.weight": a, "model.layers.0.mlp.experts.lora_B.weight": b}
    write_adapter(factors, r=2, lora_alpha=2, target_parameters=["0.mlp.experts.down_proj"], peft_version=version)
    model.model.layers[0].mlp.experts.down_proj.data += torch.einsum("ore,eri->eio", b.view(32, 2, 4), a.view(4, 2, 32))
    assert_merges(model.eval())


def test_names_with_a_trainers_wrappers():
    adapted = saved(TIED, modules_to_save=["norm"])
    rewrite_tensors(
        lambda tensors: {
            "_orig_mod." + key.replace(".self_attn", "._checkpoint_wrapped_module.self_attn"): tensor
            for key, tensor in tensors.items()
        }
    )
    assert_merges(adapted)


def test_a_class_with_code_of_its_own_shows_conv1d_by_its_shapes():
    adapted = saved("GPT2LMHeadModel", target_modules=["attn.c_proj"])
    set_in_config(fan_in_fan_out=False)
    config = document("base/config.json")
    own = {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}
    write("base/config.json", config | own)
    streamconv.convert("base", "out", lora="adapter")
    write("out/config.json", config)
    torch.testing.assert_close(outputs.logits(tokens=TOKENS), logits(adapted)[0], atol=2e-4, rtol=2e-4)

    adapt(tiny("GPT2LMHeadModel"), "embedding", target_modules=["wte"])
    with refusal(ConfigError, "transformer.wte.weight", "tie_word_embeddings"):
        streamconv.convert("base", "other", lora="embedding")


def test_it_loads_into_a_module_unless_that_ties_what_the_adapter_parts():
    adapted = saved(TIED, target_modules=["q_proj", "lm_head"])
    module = tiny(TIED)
    with refusal(DataError, "lm_head.weight", "model.embed_tokens.weight", "module"):
        streamconv.load_into(module, "base", lora="adapter")
    module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight.clone())
    streamconv.load_into(module, "base", lora="adapter")
    torch.testing.assert_close(logits(module), logits(adapted), atol=2e-4, rtol=2e-4)


def test_a_t5_module_that_would_scale_the_untied_head_again_is_refused():
    saved("T5ForConditionalGeneration", target_modules=["lm_head"])
    module = tiny("T5ForConditionalGeneration")
    module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight.clone())
    with refusal(UsageError, "module", "decoder", "scale"):
        streamconv.load_into(module, "base", lora="adapter")


def test_a_deeper_base_is_refused_unless_the_adapter_chose_its_layers():
    saved(TIED)
    rewrite_tensors(
        lambda tensors: {key: t for key, t in tensors.items() if key.startswith(f"{PREFIX}model.layers.0.")}
    )
    with refusal(MismatchError, "model.layers.1.self_attn.q_proj", "--ignore-key"):
        streamconv.plan("base", lora="adapter")
    set_in_config(layers_to_transform=0)
    assert not any("q_proj" in note for note in streamconv.plan("base", lora="adapter").notes)


def test_biases_that_peft_lost_on_saving_get_a_note():
    saved(TIED)
    assert not noted(streamconv.plan("base", lora="adapter").notes, "adapter", "bias")
    set_in_config(bias="lora_only")
    assert noted(streamconv.plan("base", lora="adapter").notes, "adapter", "bias")


def test_experts_of_only_the_layers_that_target_parameters_names():
    adapted = saved("MixtralForCausalLM", target_parameters=["0.mlp.experts.down_proj"])
    set_in_config(target_modules=["q_proj", "down_proj"])
    assert_merges(adapted)
