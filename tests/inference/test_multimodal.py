"""`sample` runs a multimodal folder on text, and gives what transformers' own class gives."""

import copy
import sys
from unittest.mock import Mock

import pytest
import torch
import transformers

import streamconv
from streamconv.errors import MismatchError, SourceError, UsageError
from tests.support.adapters import adapt
from tests.support.classes import TOKENS
from tests.support.multimodal import MODELS, MROPE, QWEN_VISION, STACK, TEXT, VISION, randomized
from tests.support.plain import document, refusal, write
from tests.support.sampling import letters_tokenizer

PROMPT, SCORED = "Acat", "Thevillageliesatthe"  # Qwen's tokenizer class would drop this vocabulary's spaces
PARTS = {name: {"text_config": text, "vision_config": vision} for name, (text, vision, _) in MODELS.items()} | {
    "qwen3_vl": {"text_config": TEXT | MROPE, "vision_config": QWEN_VISION | {"deepstack_visual_indexes": []}},
    "qwen2_5_vl": {"text_config": TEXT | MROPE, "vision_config": QWEN_VISION},
    "llava": {"text_config": TEXT, "vision_config": VISION},
    "mistral3": {"text_config": TEXT, "vision_config": VISION},
    "paligemma": {"text_config": TEXT, "vision_config": VISION, "projection_dim": 32},
    "smolvlm": {"text_config": TEXT, "vision_config": VISION},
    "qwen2_audio": {"text_config": TEXT, "audio_config": {"d_model": 20, "encoder_layers": 1, "encoder_ffn_dim": 8}},
    "blip-2": {"text_config": TEXT | {"ffn_dim": 8}, "vision_config": VISION, "qformer_config": STACK},
}


def saved(model_type):
    parts = copy.deepcopy(PARTS[model_type])
    parts["text_config"] |= {"max_position_embeddings": 400, "vocab_size": 100}
    if model_type == "gemma4":
        parts["text_config"]["vocab_size_per_layer_input"] = 100
    model = transformers.AutoModelForMultimodalLM.from_config(transformers.AutoConfig.for_model(model_type, **parts))
    randomized(model).save_pretrained("hf")
    return model


@torch.no_grad()
def assert_runs_as(model, **options):
    """The oracle scores and writes one token at a time, so it cannot see a later one."""
    found = streamconv.sample("hf", PROMPT, tokens=5, text="text.txt", **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained("hf")

    def following(ids):
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(0)

    ids = tokenizer(SCORED).input_ids
    losses = torch.stack([-following(ids[:end])[ids[end]] for end in range(1, len(ids))])
    assert found.perplexity == pytest.approx(losses.mean().exp().item(), rel=1e-3)
    ids = tokenizer(PROMPT).input_ids
    prompt = tokenizer.decode(ids, skip_special_tokens=True)
    for _ in range(5):
        if ids[-1] != TEXT["eos_token_id"]:
            ids.append(int(following(ids).argmax()))
    assert prompt + found.continuation == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.fixture(autouse=True)
def text_and_tokenizer():
    write("hf/tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    letters_tokenizer("hf/tokenizer.json")
    write("text.txt", SCORED)


@pytest.mark.parametrize("model_type", [name for name in PARTS if name not in ("blip-2", "paligemma")])
@torch.no_grad()
def test_its_text_its_perplexity_and_a_reference(model_type):
    model = saved(model_type)
    assert_runs_as(model)
    output = model(input_ids=TOKENS, output_hidden_states=True)
    reference = {"ids": TOKENS, "logits": output.logits, "hidden_states": list(output.hidden_states)}
    torch.save(reference, "reference.pt")
    assert streamconv.sample("hf", reference="reference.pt").passed
    torch.save(reference | {"logits": 1.01 * output.logits}, "reference.pt")
    assert not streamconv.sample("hf", reference="reference.pt").passed


@pytest.mark.parametrize("model_type", ["qwen3_vl", "llama4"])
def test_with_an_adapter(model_type):
    assert_runs_as(adapt(saved(model_type), target_modules=r".*language_model.*\.q_proj"), lora="adapter")


@torch.no_grad()
def test_paligemma_does_not_see_the_tokens_that_it_is_scored_on():
    model = saved("paligemma")
    ids = transformers.AutoTokenizer.from_pretrained("hf")(SCORED, return_tensors="pt").input_ids
    loss = model(input_ids=ids, token_type_ids=torch.ones_like(ids), labels=ids).loss
    assert streamconv.sample("hf", text="text.txt").perplexity == pytest.approx(loss.exp().item(), rel=1e-3)


def saved_omni(**values):
    thinker = copy.deepcopy(PARTS["qwen2_5_vl"]) | {
        "audio_config": PARTS["qwen2_audio"]["audio_config"] | {"output_dim": 32}
    }
    thinker["text_config"]["vocab_size"] = 100
    config = transformers.Qwen2_5OmniConfig(thinker_config=thinker | values, enable_audio_output=False)
    model = randomized(transformers.Qwen2_5OmniForConditionalGeneration(config))
    model.talker = torch.nn.Linear(2, 2)
    model.save_pretrained("hf")
    return model


def test_an_omni_model_runs_its_thinker():
    assert_runs_as(saved_omni(vision_start_token_id=90).thinker)


def test_a_model_that_fails_only_as_it_generates_is_refused():
    saved_omni()
    with refusal(SourceError, "transformers"):
        streamconv.sample("hf", tokens=2)


def test_a_failure_to_show_the_text_is_not_blamed_on_the_model():
    saved("llava")
    with pytest.raises(ZeroDivisionError):
        streamconv.sample("hf", tokens=2, show=Mock(side_effect=ZeroDivisionError))


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_a_config_that_names_no_class(model_type):
    model = saved(model_type)
    write("hf/config.json", document("hf/config.json") | {"architectures": None})
    assert_runs_as(model)


def test_a_value_head_can_be_dropped():
    model = saved("qwen3_vl")
    model.v_head = torch.nn.Linear(32, 1, bias=False)
    model.save_pretrained("hf")
    with pytest.raises(MismatchError) as refusal:
        streamconv.sample("hf")
    assert refusal.value.arguments == ["--drop", "v_head.weight"]
    assert_runs_as(model, drop=["v_head.weight"])


def test_a_class_that_needs_an_image_is_refused():
    saved("blip-2")
    with refusal(SourceError, "transformers", "pixel_values"):
        streamconv.sample("hf")


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "gemma3"])
def test_a_language_model_that_numpy_knows_needs_no_transformers(model_type, monkeypatch):
    saved(model_type)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert streamconv.sample("hf", text="text.txt", tokens=1).perplexity > 1
    with refusal(UsageError, "--text-only"):
        streamconv.sample("hf", diagnose=True)
