"""Adapters that were trained on one part of a multimodal model, and layers or experts that loading treats specially."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import streamconv
from streamconv.errors import ConfigError, DataError, MismatchError
from tests.support import outputs
from tests.support.adapters import adapt, rewrite_tensors, write_adapter
from tests.support.classes import TOKENS, VOCAB, WIDTH, tiny
from tests.support.multimodal import MODELS, MROPE, QWEN_VISION, STACK, TEXT, VISION, randomized
from tests.support.numpy_models import bare_tokenizer
from tests.support.plain import document, refusal, write

ATTENTION = ["q_proj", "k_proj", "v_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def saved(model_type, tied=False, **text):
    own, vision, _ = MODELS[model_type]
    tie = {"tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=own | text | tie, vision_config=dict(vision), **tie
    )
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained("base")
    return model


def language_model(model_type):
    if MODELS[model_type][2]:
        return transformers.AutoModelForCausalLM.from_pretrained("base")
    config = transformers.AutoConfig.from_pretrained("base").text_config
    whole = transformers.AutoModelForImageTextToText.from_pretrained("base")
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.model, model.lm_head = whole.model.language_model, whole.lm_head
    return model


@torch.no_grad()
def assert_merges(adapted, loader=transformers.AutoModelForImageTextToText, **options):
    result = streamconv.convert("base", "out", lora="adapter", **options)
    merged, info = loader.from_pretrained("out", output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["mismatched_keys"]
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits, atol=5e-4, rtol=5e-4)
    return result


def changed():
    before, after = outputs.tensors("base"), outputs.tensors()
    return [name for name, tensor in before.items() if not torch.equal(tensor, after[name])]


@pytest.mark.parametrize(
    ("model_type", "tied", "settings"),
    [
        ("qwen3_5", False, {"target_modules": "all-linear"}),
        ("qwen3_5", True, {"target_modules": ["q_proj", "lm_head", "embed_tokens"]}),
        (
            "qwen3_5",
            True,
            {"modules_to_save": ["embed_tokens", "norm"], "rows": VOCAB + 2, "saving": {"save_embedding_layers": True}},
        ),
        ("qwen3_5", True, {"trainable_token_indices": [14, 3]}),
        ("qwen3_5", False, {"alpha_pattern": {"^model.layers.1.self_attn.q_proj": 20}}),
        ("qwen3_5_moe", False, {"target_parameters": EXPERTS}),
        ("llama4", False, {"target_parameters": EXPERTS, "modules_to_save": ["lm_head"]}),
        ("llama4", True, {"target_modules": ["q_proj", "lm_head"]}),
        ("llama4", False, {"target_modules": ["q_proj"]}),
        ("mllama", False, {"target_modules": [*ATTENTION, "lm_head"], "modules_to_save": ["embed_tokens"]}),
        ("gemma3", True, {"target_modules": ["q_proj", "embed_tokens"]}),
        ("gemma4", True, {"target_modules": [*ATTENTION, "embed_tokens", "embed_tokens_per_layer"]}),
    ],
)
def test_an_adapter_of_the_language_model_leaves_the_vision_tower_alone(model_type, tied, settings):
    saved(model_type, tied)
    adapted = adapt(language_model(model_type), **{"target_modules": ATTENTION, "task_type": "CAUSAL_LM"} | settings)
    assert_merges(adapted)
    assert not [name for name in changed() if "vis" in name]
    if MODELS[model_type][2]:
        merged = transformers.AutoModelForCausalLM.from_pretrained("out")
        torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits, atol=5e-4, rtol=5e-4)


def test_trained_rows_need_the_tie_on_which_the_configs_disagree():
    model = saved("qwen3_5", tied=True)
    write("base/config.json", document("base/config.json") | {"tie_word_embeddings": False})
    save_file({name: t.clone() for name, t in model.state_dict().items()}, "base/model.safetensors", {"format": "pt"})
    adapted = adapt(language_model("qwen3_5"), target_modules=["q_proj"], trainable_token_indices=[14, 3])
    with refusal(ConfigError, "tie_word_embeddings"):
        streamconv.plan("base", lora="adapter")
    assert_merges(adapted, set={"tie_word_embeddings": True})


def with_a_head_that_only_seems_tied():
    """As transformers 4 saves Mistral 3: the whole is tied by default, and the language model is not."""
    parts = {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": VISION | {"model_type": "pixtral"}}
    config = transformers.Mistral3Config(**parts, tie_word_embeddings=False)
    randomized(transformers.Mistral3ForConditionalGeneration(config)).save_pretrained("base")
    write("base/config.json", {key: value for key, value in document("base/config.json").items() if "tie_" not in key})
    model = transformers.AutoModelForImageTextToText.from_pretrained("base")
    assert model.config.tie_word_embeddings
    assert not torch.equal(model.lm_head.weight, model.get_input_embeddings().weight)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"trainable_token_indices": [14, 3]},
        {"trainable_token_indices": [14, 3], "saving": {"save_embedding_layers": True}},
        {"trainable_token_indices": [VOCAB, 3], "rows": VOCAB + 2, "saving": {"save_embedding_layers": True}},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
    ],
)
def test_a_head_that_only_seems_tied_keeps_its_own_values(settings):
    assert_merges(adapt(with_a_head_that_only_seems_tied(), **{"target_modules": ["q_proj"]} | settings))


def test_unsaved_resizing_may_have_replaced_such_a_head():
    tokens = {"trainable_token_indices": [VOCAB], "rows": VOCAB + 1, "saving": {"save_embedding_layers": False}}
    adapt(with_a_head_that_only_seems_tied(), target_modules=["q_proj"], **tokens)
    for kind, settings in ((DataError, {}), (MismatchError, {"tie_word_embeddings": False})):
        with refusal(kind, "lm_head"):
            streamconv.convert("base", "out", lora="adapter", set=settings)


@pytest.mark.parametrize("rows", [VOCAB + 2, VOCAB + 8, VOCAB + 12])
def test_mllamas_resized_embedding_gets_its_spare_rows_back(rows):
    saved("mllama")
    both = ["embed_tokens", "lm_head"]
    adapted = adapt(language_model("mllama"), target_modules=["q_proj"], modules_to_save=both, rows=rows)
    assert_merges(adapted)
    merged = transformers.AutoModelForCausalLM.from_pretrained("out")
    last = torch.tensor([[3, rows - 1]])
    torch.testing.assert_close(merged(last).logits, adapted(last).logits, atol=5e-4, rtol=5e-4)


def test_a_trained_embedding_that_does_not_fit_is_not_taken_for_a_part_to_drop():
    saved("mllama")
    adapt(language_model("mllama"), target_modules=["q_proj"], modules_to_save=["embed_tokens"], rows=VOCAB + 12)
    rewrite_tensors(lambda tensors: {key: tensor for key, tensor in tensors.items() if "lm_head" not in key})
    with refusal(MismatchError, "lm_head") as caught:
        streamconv.plan("base", lora="adapter")
    assert "--drop" not in str(caught.value)


def test_targets_are_checked_under_the_adapters_own_names():
    saved("llama4")
    adapt(language_model("llama4"), target_modules=r"model\.layers\.\d+\.self_attn\.q_proj")
    rewrite_tensors(lambda tensors: {key: tensor for key, tensor in tensors.items() if "layers.0." in key})
    with refusal(MismatchError, "language_model.model.layers.1.self_attn.q_proj"):
        streamconv.plan("base", lora="adapter")


def test_an_adapter_that_fits_only_the_vision_tower_is_refused():
    saved("llama4", hidden_size=16)
    adapt(tiny("LlamaForCausalLM"), target_modules=["q_proj"])
    with refusal(MismatchError, "wrong shape", "[3, 32]", "[3, 16]"):
        streamconv.plan("base", lora="adapter")


def test_a_decoder_is_no_language_model_inside_another():
    tiny("OPTForCausalLM").save_pretrained("base")
    adapt(tiny("LlamaForCausalLM"), target_modules=["q_proj"])
    with refusal(MismatchError, "unexpected", "q_proj.lora_A.weight"):
        streamconv.plan("base", lora="adapter")


def test_an_adapters_tokenizer_may_not_outgrow_a_multimodal_model():
    saved("qwen3_5")
    adapt(language_model("qwen3_5"), target_modules=ATTENTION)
    tokenizer = bare_tokenizer("base/tokenizer.json", VOCAB)
    tokenizer.add_special_tokens(["<tool>"])
    tokenizer.save("adapter/tokenizer.json")
    with refusal(ConfigError, "<tool>"):
        streamconv.plan("base", lora="adapter")


def omni(talker_width):
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8, "d_model": 8, "output_dim": WIDTH}
    thinker = {"text_config": TEXT | MROPE, "vision_config": dict(QWEN_VISION), "audio_config": audio}
    talker = TEXT | MROPE | {"hidden_size": talker_width, "embedding_size": WIDTH}
    dit = STACK | {"head_dim": 8, "emb_dim": 8, "num_embeds": 8, "enc_channels": [8] * 4 + [24], "enc_res2net_scale": 2}
    speech = {"dit_config": dit, "bigvgan_config": {"upsample_initial_channel": 64}}
    config = transformers.Qwen2_5OmniConfig(thinker_config=thinker, talker_config=talker, token2wav_config=speech)
    randomized(transformers.Qwen2_5OmniForConditionalGeneration(config)).save_pretrained("base")
    return transformers.Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained("base")


def as_transformers_4_names_them(tensors):
    old = {key.replace("model.language_model.", "model."): tensor for key, tensor in tensors.items()}
    return {key.replace("model.model.visual.", "model.visual."): tensor for key, tensor in old.items()}


@pytest.mark.parametrize("spelled", [dict, as_transformers_4_names_them])
def test_an_adapter_of_omnis_thinker(spelled):
    adapted = adapt(omni(talker_width=16), target_modules=["q_proj", "attn.q", "lm_head"], exclude_modules=".*audio.*")
    rewrite_tensors(spelled)
    assert_merges(adapted, transformers.Qwen2_5OmniThinkerForConditionalGeneration)
    assert all(name.startswith("thinker.") for name in changed())


def test_an_adapter_that_resized_omnis_thinker():
    saving = {"save_embedding_layers": True}
    adapted = adapt(omni(talker_width=16), target_modules=["q_proj"], rows=VOCAB + 2, saving=saving)
    assert_merges(adapted, transformers.Qwen2_5OmniThinkerForConditionalGeneration)


def test_an_adapter_that_fits_two_language_models_is_refused():
    adapted = adapt(omni(talker_width=WIDTH), target_modules=r".*language_model.*q_proj")
    assert_merges(adapted, transformers.Qwen2_5OmniThinkerForConditionalGeneration)
    rewrite_tensors(as_transformers_4_names_them)
    with refusal(MismatchError, "talker", "thinker"):
        streamconv.plan("base", lora="adapter")


BORROWED = [f"model.language_model.layers.{layer}.self_attn.{kind}_proj" for layer in (2, 3) for kind in "kv"]


def test_gemma_4s_adapter_has_nothing_for_the_keys_and_values_that_layers_borrow():
    adapted = adapt(saved("gemma4", tied=True), target_modules=r".*language_model.*\.[qkv]_proj")
    published = load_file("base/model.safetensors") | {f"{name}.weight": torch.ones(16, WIDTH) for name in BORROWED}
    published |= {name.replace("k_proj", "k_norm.weight"): torch.ones(8) for name in BORROWED if "k_proj" in name}
    save_file(published, "base/model.safetensors", {"format": "pt"})
    assert_merges(adapted)
    rewrite_tensors(lambda tensors: {key: t for key, t in tensors.items() if "layers.1.self_attn.k_proj" not in key})
    with refusal(MismatchError, "layers.1.self_attn.k_proj"):
        streamconv.plan("base", lora="adapter")


def test_an_older_adapter_of_borrowed_keys_fits_a_base_that_was_saved_without_them():
    adapted = adapt(saved("gemma4", tied=True), target_modules=r".*language_model.*\.[qkv]_proj")
    shapes = {"A": (3, WIDTH), "B": (16, 3)}
    unused = {f"base_model.model.{name}.lora_{x}.weight": torch.ones(shapes[x]) for name in BORROWED for x in "AB"}
    rewrite_tensors(lambda tensors: tensors | unused)
    assert assert_merges(adapted).plan.report.dropped.keys() == unused.keys()


def with_published_stacks(inner):
    """Qwen3-VL-MoE with its experts as (in, out), as transformers then loads it."""
    model = saved("qwen3_vl_moe", moe_intermediate_size=inner)
    stored = {name: (t.mT if ".experts." in name else t).contiguous() for name, t in model.state_dict().items()}
    save_file(stored, "base/model.safetensors", {"format": "pt"})
    return transformers.AutoModelForImageTextToText.from_pretrained("base")


@pytest.mark.parametrize("inner", [12, WIDTH // 2, WIDTH], ids=["oblong", "square gate_up", "square down"])
@pytest.mark.parametrize("settings", [{"target_parameters": EXPERTS}, {"modules_to_save": ["experts"]}])
def test_experts_that_are_stored_transposed(inner, settings):
    assert_merges(adapt(with_published_stacks(inner), target_modules=["q_proj"], **settings))
    assert len([name for name in changed() if ".experts." in name]) == 4


def test_the_same_experts_as_transformers_5_holds_them():
    model = saved("qwen3_vl_moe")
    save_file(model.state_dict(), "base/model.safetensors", {"format": "pt"})
    assert_merges(adapt(model, target_modules=["q_proj"], target_parameters=EXPERTS))


@pytest.mark.parametrize("inner", [12, WIDTH])
def test_transposed_experts_that_transformers_4_trained_as_they_are_stored(inner):
    with_published_stacks(inner)
    experts = "model.language_model.layers.0.mlp.experts"
    a, b = torch.randn(4 * 2, inner), torch.randn(WIDTH, 2 * 4)
    factors = {f"{experts}.lora_A.weight": a, f"{experts}.lora_B.weight": b}
    write_adapter(factors, r=2, lora_alpha=2, target_parameters=["0.mlp.experts.down_proj"], peft_version="0.18.1")
    streamconv.convert("base", "out", lora="adapter")
    product = torch.einsum("ore,eri->eio", b.view(WIDTH, 2, 4), a.view(4, 2, inner))
    name = f"{experts}.down_proj"
    torch.testing.assert_close(outputs.tensors()[name], outputs.tensors("base")[name] + product)
