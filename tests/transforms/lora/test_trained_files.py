"""What a trainer saves in an adapter's folder besides the adapter: whole tensors, dense modules and a config."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import streamconv
from streamconv.errors import ConfigError, DataError, MismatchError, UsageError
from streamconv.model.unread_weights import UnreadWeightsError
from tests.support import sources
from tests.support.adapters import adapt
from tests.support.classes import tiny
from tests.support.models import TOKENS
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import assert_logits, load, tensors
from tests.support.plain import command, document, refusal, write


@pytest.fixture
def adapted():
    return adapt(load(sources.hf_folder("llama", "base")), target_modules=["q_proj"]).requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("non_lora_trainables.bin", "base_model.model."), ("trainable_params.bin", ""), ("non_lora_state_dict.bin", "")],
)
def test_whole_tensors_are_applied(adapted, name, prefix):
    trained = {key: each.add_(0.3) for key, each in adapted.named_parameters() if "norm" in key or "base_layer" in key}
    torch.save({prefix + key: each for key, each in trained.items()}, f"adapter/{name}")
    streamconv.convert("base", "out", lora="adapter")
    assert_logits(adapted(TOKENS).logits[0])
    torch.save({"model.mm_projector.weight": torch.ones(2, 2)}, f"adapter/{name}")
    with refusal(MismatchError, "mm_projector"):
        streamconv.convert("base", "other", lora="adapter")


def test_an_empty_file_and_the_runs_other_files_change_nothing(adapted):
    torch.save({}, "adapter/non_lora_trainables.bin")
    torch.save({"step": 3}, "adapter/progress.pt")
    torch.save(adapted.state_dict(), "adapter/everything.pt")
    torch.save(tensors("base"), "adapter/pytorch_model.bin")
    write("adapter/training_args.bin", "")
    plan = streamconv.convert("base", "out", lora="adapter").plan
    assert plan.input_files["adapter/non_lora_trainables.bin"].status == "used"
    assert_logits(adapted(TOKENS).logits[0])


@pytest.mark.parametrize("name", ["mm_projector.bin", "new_embeddings.safetensors", "pytorch_model.bin"])
def test_other_weights_are_refused(adapted, name):
    (torch.save if name.endswith(".bin") else save_file)({"embeddings": torch.ones(2, 32)}, f"adapter/{name}")
    for adapter in ("adapter", "adapter/adapter_model.safetensors"):
        with refusal(UnreadWeightsError, f"--ignore-file {name}"):
            streamconv.convert("base", "out", lora=adapter)
    with refusal(UnreadWeightsError, name):
        streamconv.load_into(load("base"), "base", lora="adapter")
    streamconv.convert("base", "out", lora="adapter", ignore_file=name)
    assert_logits(adapted(TOKENS).logits[0])


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
@pytest.mark.parametrize(
    "change",
    [
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}, "max_position_embeddings": 512},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rms_norm_eps": 0.1},
    ],
)
def test_a_config_that_would_give_different_outputs_is_refused_with_the_options_that_give_it(architecture, change):
    sources.hf_folder(architecture, "base")
    shutil.copytree("base", "trained")
    write("trained/config.json", document("base/config.json") | change)
    expected = adapt(load("trained"), target_modules=["q_proj"])(TOKENS).logits[0].detach()
    shutil.copy("trained/config.json", "adapter")
    with refusal(ConfigError, "adapter/config.json", "--ignore-file config.json") as caught:
        streamconv.convert("base", "out", lora="adapter")
    assert command("convert", "base", "out", "--lora", "adapter", *caught.value.arguments).returncode == 0
    assert_logits(expected)
    result = streamconv.plan("base", lora="adapter", ignore_file="config.json").result
    assert any("merged" in line for line in result)


@pytest.mark.parametrize("to", ["hf", "meta"])
def test_a_config_that_differs_only_in_bookkeeping_is_accepted(adapted, to):
    streamconv.convert("base", "source", to=to)
    saved = {key: value for key, value in document("base/config.json").items() if key != "rope_parameters"}
    theta = document("base/config.json")["rope_parameters"]["rope_theta"]
    quantized = {"quantization_config": {"quant_method": "bitsandbytes"}, "pad_token_id": 5, "unsloth_version": "1"}
    write("adapter/config.json", saved | quantized | {"rope_theta": theta, "rope_scaling": None, "use_cache": False})
    streamconv.convert("source", "out", lora="adapter", ignore_key="quantization_config")
    assert_logits(adapted(TOKENS).logits[0])


@pytest.mark.parametrize("base_has_modules", [True, False])
def test_sentence_transformers_dense_modules_come_from_the_adapters_folder(base_has_modules):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    sources.hf_folder("llama", "plain")
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=bare_tokenizer("words.json"))
    words.pad_token = words.convert_ids_to_tokens(0)
    words.save_pretrained("plain")
    SentenceTransformer(modules=[Transformer("plain"), Pooling(48, "mean"), Dense(48, 8)], device="cpu").save("base")
    model = SentenceTransformer(modules=[Transformer("base"), Pooling(48, "lasttoken"), Dense(48, 8)], device="cpu")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.save("adapter")
    if not base_has_modules:
        for name in ("1_Pooling", "2_Dense"):
            shutil.rmtree(f"base/{name}")
        shutil.move("base/modules.json", ".")
    streamconv.convert("base", "out", lora="adapter")
    streamconv.verify("base", "out", lora="adapter")
    merged = SentenceTransformer("out", device="cpu")
    torch.testing.assert_close(*(each.encode(["a cat sat"], convert_to_tensor=True) for each in (merged, model)))

    save_file(
        {name: each * torch.nan for name, each in model[2].state_dict().items()}, "adapter/2_Dense/model.safetensors"
    )
    with refusal(DataError, "NaN"):
        streamconv.convert("base", "diverged", lora="adapter")


def test_dense_modules_have_no_place_in_another_layout():
    sources.hf_folder("llama")
    write("hf/modules.json", [{"path": ""}, {"path": "2_Dense"}])
    write("hf/2_Dense/config.json", {})
    save_file({"linear.weight": torch.ones(8, 32)}, "hf/2_Dense/model.safetensors")
    with refusal(UnreadWeightsError, "--ignore-file 2_Dense"):
        streamconv.convert("hf", "out", to="meta")
    assert streamconv.plan("hf", to="meta", ignore_file="2_Dense").input_files["hf/2_Dense"].status == "left out"
    with refusal(UsageError, "modules.json", "2_Dense"):
        streamconv.convert("hf", "out", ignore_file="2_Dense")


def test_a_classifiers_labels_come_from_the_adapters_config():
    tiny("LlamaForCausalLM").save_pretrained("base")
    labels = {"id2label": {0: "no", 1: "maybe", 2: "yes"}, "pad_token_id": 7}
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base", **labels)
    adapt(model, task_type="SEQ_CLS", target_modules=["q_proj"])
    model.config.save_pretrained("adapter")
    streamconv.convert("base", "out", lora="adapter", set={"architectures": ["LlamaForSequenceClassification"]})
    written = transformers.AutoConfig.from_pretrained("out")
    assert {key: getattr(written, key) for key in labels} == labels
