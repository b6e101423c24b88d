"""The four kinds of source, and what each is refused for."""

import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import streamconv
from streamconv.errors import ConfigError, DataError, MismatchError, ReadOptionError
from tests.support.models import TOKENS, fused_state
from tests.support.outputs import assert_logits, assert_same_bits, tensors
from tests.support.plain import command, document, mentions, refusal, write
from tests.support.sources import fused, hf_folder, hf_model


def logits_of(model):
    return model(TOKENS).logits[0].detach()


def joined(model, state=None, prefix=""):
    model.config.save_pretrained("in")
    torch.save({prefix + name: tensor for name, tensor in (state or model.state_dict()).items()}, "in/model.pt")
    return "in"


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3"])
@pytest.mark.parametrize("name", ["model.safetensors", "last.safetensors"])
def test_wrappers_and_prefixes_go_from_safetensors_too(architecture, name):
    model = hf_model(architecture)
    model.config.save_pretrained("in")
    state = {f"net._orig_mod.{n}": tensor.clone() for n, tensor in model.state_dict().items()}
    save_file({n.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): t for n, t in state.items()}, f"in/{name}")
    streamconv.convert("in", "out")
    assert_logits(logits_of(model))


@pytest.mark.parametrize("architecture", ["gemma", "granite", "mistral", "llama"])
@pytest.mark.parametrize("stale", [False, True])
def test_a_pickled_configs_class_decides(architecture, stale):
    model = hf_model(architecture, head_dim=8, sliding_window=3, embedding_multiplier=3.0)
    state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    os.mkdir("in")
    torch.save({"state_dict": state, "hyper_parameters": {"lr": 0.1, "config": model.config}}, "in/last.ckpt")
    if stale:
        hf_model("qwen2").config.save_pretrained("in")
    streamconv.convert("in", "out")
    assert document("out/config.json")["architectures"] == [type(model).__name__]
    assert_logits(logits_of(model))


def test_a_given_config_may_not_contradict_the_pickled_class():
    model = hf_model("gemma", head_dim=8)
    torch.save({"model": model.state_dict(), "config": model.config}, "ckpt.pt")
    with refusal(ConfigError, "llama", "gemma"):
        streamconv.convert("ckpt.pt", "out", config=hf_model("llama").config.to_dict())


def test_two_configs_of_one_class_must_agree():
    model = hf_model("qwen2", rms_norm_eps=1e-3)
    hf_model("qwen2").config.save_pretrained("in")
    torch.save({"model": model.state_dict(), "config": model.config}, "in/ckpt.pt")
    with refusal(ConfigError, "rms_norm_eps", "0.001", "1e-06"):
        streamconv.convert("in", "out")


def test_numbers_as_people_type_them():
    model = hf_model("qwen2", rms_norm_eps=0.01)
    torch.save(model.state_dict(), "model.pt")
    typed = {"hidden_size": "48", "num_hidden_layers": 2.0, "rms_norm_eps": "1e-2", "eos_token_id": "2"}
    streamconv.convert("model.pt", "out", config=write("typed.json", model.config.to_dict() | typed))
    assert_logits(logits_of(model))


def test_a_config_may_be_a_mapping():
    model = hf_model("qwen2")
    torch.save(model.state_dict(), "model.pt")
    assert streamconv.convert("model.pt", "out", config=model.config.to_dict()).plan.kind == "joined weights"
    assert_logits(logits_of(model))


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
@pytest.mark.parametrize(
    ("spoil", "names"),
    [
        (lambda state: {n: t for n, t in state.items() if "layers.1." not in n}, ["num_hidden_layers", "missing"]),
        (lambda state: {n.replace("down_proj", "w2"): t for n, t in state.items()}, ["missing", "down_proj"]),
        (lambda state: {n: torch.empty(0) if t.dim() > 1 else t for n, t in state.items()}, ["ZeRO-3"]),
        (lambda state: {n: t[:90] if len(t) == 100 else t for n, t in state.items()}, ["--set vocab_size"]),
    ],
)
def test_weights_that_are_not_the_classes_are_refused(architecture, spoil, names):
    model = hf_model(architecture)
    joined(model, spoil(model.state_dict()))
    with refusal(MismatchError, *names) as caught:
        streamconv.convert("in", "out")
    assert "--drop" not in str(caught.value)


def test_a_peft_models_whole_state_is_refused():
    import peft

    model = hf_model("llama")
    joined(model, peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).state_dict())
    with refusal(MismatchError, "merge_and_unload"):
        streamconv.convert("in", "out")


def test_drop_is_advised_only_where_the_rest_is_the_model():
    model = hf_model("qwen2")
    joined(model, model.state_dict() | {"v_head.summary.weight": torch.ones(1, 48)})
    with refusal(MismatchError, "--drop 'v_head.*'"):
        streamconv.convert("in", "out")
    streamconv.convert("in", "out", drop="v_head.*")
    assert_logits(logits_of(model))
    fused(fused_state() | {f"layers.{i}.attn.q_norm.weight": torch.ones(8) for i in range(2)})
    with refusal(MismatchError, "unexpected", "--from") as caught:
        streamconv.convert("checkpoint", "other")
    assert "--drop" not in str(caught.value)


def test_from_none_never_joins_a_config_to_foreign_names():
    model = hf_model("qwen2")
    joined(model, prefix="net.")
    assert streamconv.convert("in", "out", from_="none").plan.kind == "plain tensors"
    assert sorted(os.listdir("out")) == ["model.safetensors", "model.safetensors.index.json"]
    assert_same_bits(tensors(), {f"net.{name}": tensor for name, tensor in model.state_dict().items()})


def test_with_no_config_the_summary_says_plain_tensors():
    torch.save(hf_model("qwen2").state_dict(), "model.pt")
    assert streamconv.plan("model.pt").kind == "plain tensors"
    assert mentions(command("convert", "model.pt", "out").stdout, "plain tensors", "transformers", "--config")


@pytest.mark.parametrize("config", [{"model_type": "mine"}, {"model_type": "llama", "auto_map": {"AutoModel": "m.M"}}])
@pytest.mark.parametrize(
    "save", [lambda s: save_file(s, "in/model.safetensors"), lambda s: torch.save(s, "in/pytorch_model.bin")]
)
def test_own_code_is_unchecked_and_keeps_its_own_modules(config, save):
    write("in/config.json", config | {"architectures": ["Mine"]})
    save({"_orig_mod.block.module.weight": torch.ones(2)})
    assert mentions(streamconv.convert("in", "out").plan.result[0], "Mine", "unchecked")
    assert list(tensors()) == ["block.module.weight"]


def test_an_unchecked_language_model_loses_the_prefix_before_its_head():
    write("in/config.json", {"model_type": "mine"})
    torch.save({"net.model.embed.weight": torch.ones(2), "net.lm_head.weight": torch.ones(2)}, "in/model.pt")
    streamconv.convert("in", "out")
    assert tensors().keys() == {"model.embed.weight", "lm_head.weight"}


@pytest.mark.parametrize("attribute", ["net", "model"])
def test_an_unchecked_class_is_not_written_behind_what_may_be_a_trainers_attribute(attribute):
    write("in/config.json", {"model_type": "mine", "architectures": ["Mine"], "auto_map": {"AutoModel": "code.Mine"}})
    write("in/code.py", "class Mine:\n    def __init__(self):\n        self.embed = Embedding()")
    state = {f"{attribute}.{name}": torch.ones(2) for name in ("embed.weight", "norm.weight")}
    torch.save(state, "in/last.ckpt")
    with refusal(ReadOptionError, f"`{attribute}.`", "--from none") as caught:
        streamconv.convert("in", "out")
    write("strip.toml", "[tensors]\n" + re.search(r'"\S+" = "\S+"', caught.value.advice)[0])
    assert streamconv.convert("in", "out", from_="strip.toml").plan.kind == "joined weights"
    assert tensors().keys() == {"embed.weight", "norm.weight"}
    assert streamconv.convert("in", "kept", from_="none").plan.kind == "joined weights"
    write("in/code.py", f"class Mine:\n    def __init__(self):\n        self.{attribute} = Inner()")
    streamconv.convert("in", "own")
    assert tensors("own").keys() == tensors("kept").keys() == state.keys()


@pytest.mark.parametrize("name", ["model-00001-of-00002.safetensors", "train_state.pt"])
def test_what_is_no_whole_model_gets_no_config(name):
    write("in/config.json", {"model_type": "mine"})
    (torch.save if name.endswith(".pt") else save_file)({"counts": torch.ones(5)}, f"in/{name}")
    assert streamconv.plan(f"in/{name}").kind == "plain tensors"


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_a_tied_weight_is_stored_under_the_embeddings_name(architecture):
    state = tensors(hf_folder(architecture, tie_word_embeddings=True))
    head_only = {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in state.items()}
    save_file(head_only, "hf/model.safetensors")
    streamconv.convert("hf", "out")
    assert_same_bits(tensors(), state)


def test_joined_copies_of_a_tied_weight_must_be_equal():
    model = hf_model("qwen2", tie_word_embeddings=True)
    joined(model, model.state_dict() | {"lm_head.weight": torch.ones(100, 48)})
    with refusal(DataError, "lm_head.weight", "tied", "model.embed_tokens.weight"):
        streamconv.convert("in", "out")


def test_set_is_written_into_a_carried_config():
    scaling = {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}
    hf_folder("qwen2", rope_parameters=scaling)
    streamconv.convert("hf", "out", set={"rms_norm_eps": 0.5, "rope_parameters.factor": 4.0})
    torch.manual_seed(0)
    assert_logits(logits_of(hf_model("qwen2", rms_norm_eps=0.5, rope_parameters=scaling | {"factor": 4.0})))
    assert not Path("out/streamconv.json").exists()


@pytest.mark.parametrize("kind", ["t5", "mt5"])
def test_a_t5_keeps_a_head_of_its_own_though_its_config_says_tied(kind):
    sizes = {"vocab_size": 100, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=False, **sizes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    model.lm_head.weight = torch.nn.Parameter(torch.randn(100, 16))
    torch.save({"model": model.state_dict(), "config": model.config}, "ckpt.pt")
    streamconv.convert("ckpt.pt", "out")
    assert document("out/config.json")["tie_word_embeddings"] is False
    inputs = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    torch.testing.assert_close(type(model).from_pretrained("out")(**inputs).logits, model(**inputs).logits)


def test_a_key_that_is_set_by_its_file_is_checked_too():
    hf_folder("llama", rms_norm_eps=1e-5)
    with refusal(MismatchError, "num_hidden_layers"):
        streamconv.plan("hf", set={"config.json:num_hidden_layers": 3})
    with refusal(ConfigError, "--set", "params.json"):
        streamconv.plan("hf", to="meta", set={"params.json:n_heads": 3})


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_weights_need_a_config_that_says_so(dtype):
    model, name = hf_model("qwen2"), "model.layers.0.mlp.up_proj.weight"
    state = model.state_dict()
    joined(model, state | {name: state[name].to(dtype), f"{name}_scale": torch.ones(1)})
    with refusal(MismatchError, "quantization_config", "up_proj.weight"):
        streamconv.convert("in", "out")


@pytest.mark.parametrize(
    "settings", [lambda config: vars(config), lambda _: {"model_name": "google/gemma-2b", "num_attention_heads": 6}]
)
def test_a_config_that_has_lost_its_class_makes_no_llama(settings):
    model = hf_model("gemma", head_dim=8)
    torch.save({"model": model.state_dict(), "config": settings(model.config)}, "ckpt.pt")
    assert streamconv.plan("ckpt.pt").kind == "plain tensors"


def test_the_model_type_must_be_the_classes():
    hf_folder("llama")
    with refusal(MismatchError, "model_type", "gemma"):
        streamconv.plan("hf", set={"model_type": "gemma"})


def classifier():
    return transformers.AutoModelForSequenceClassification.from_pretrained(hf_folder("qwen2"))


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: torch.compile(model, backend="eager")])
def test_a_pickled_model_is_of_its_own_class_and_not_its_bases(wrap):
    model = classifier()
    torch.save(wrap(model), "model.pt")
    streamconv.convert("model.pt", "out")
    assert document("out/config.json")["architectures"] == ["Qwen2ForSequenceClassification"]
    assert_same_bits(tensors(), model.state_dict())


def test_a_trained_head_is_never_advised_away():
    joined(classifier())
    with refusal(MismatchError, "Qwen2ForSequenceClassification", "--set 'architectures=") as caught:
        streamconv.convert("in", "out")
    assert "--drop" not in str(caught.value)


def test_a_pickled_model_keeps_its_stop_tokens_and_is_not_rounded():
    model = hf_model("qwen2", dtype="bfloat16").float()
    model.generation_config.eos_token_id = [2, 9]
    torch.save(model, "model.pt")
    streamconv.convert("model.pt", "out")
    loaded = type(model).from_pretrained("out")
    assert (loaded.generation_config.eos_token_id, loaded.dtype) == ([2, 9], torch.float32)


def test_two_models_side_by_side_must_be_chosen_between():
    model, average = hf_model("qwen2"), hf_model("qwen2")
    joined(model, torch.nn.ModuleDict({"net": model, "ema": average}).state_dict())
    with refusal(MismatchError, "--drop 'ema.*'"):
        streamconv.convert("in", "out")
    streamconv.convert("in", "out", drop="ema.*")
    assert_logits(logits_of(model))


def test_a_folder_with_its_own_code_keeps_a_prefix_that_a_trainers_state_loses():
    model = hf_model("qwen2", auto_map={"AutoModel": "mine.Mine"})
    joined(model, prefix="net.")
    assert {tensor.name for tensor in streamconv.plan("in").tensors} == model.state_dict().keys()
    os.rename("in/model.pt", "in/pytorch_model.bin")
    assert all(tensor.name.startswith("net.") for tensor in streamconv.plan("in").tensors)


@pytest.mark.parametrize("block", ["basic", "bottleneck"])
def test_a_resnet_may_have_either_kind_of_block(block):
    config = transformers.ResNetConfig(layer_type=block, depths=[2, 2], hidden_sizes=[8, 16], embedding_size=8)
    transformers.ResNetForImageClassification(config).save_pretrained("in")
    streamconv.convert("in", "out")
    assert_same_bits(tensors(), tensors("in"))
    with refusal(MismatchError, "missing", "layer.0.convolution"):
        streamconv.convert("in", "other", drop="*.layer.0.*")


def test_module_inside_a_name_goes_only_where_the_class_shows_that_it_is_a_wrapper():
    model = hf_model("llama")
    state = {name.replace("model.", "model.module.", 1): tensor for name, tensor in model.state_dict().items()}
    streamconv.convert(joined(model, state), "out")
    assert_logits(logits_of(model))
    plain = {"encoder.module.weight": torch.ones(2), "head.weight": torch.zeros(2)}
    torch.save(plain, "plain.pt")
    streamconv.convert("plain.pt", "plain")
    assert_same_bits(tensors("plain"), plain)


def test_a_complete_model_is_validated_against_its_config():
    hf_folder("llama")
    state = tensors("hf")
    save_file(state | {"v_head.weight": torch.ones(2)}, "hf/model.safetensors")
    streamconv.convert("hf", "out")
    assert "v_head.weight" in tensors()
    del state["model.layers.1.mlp.up_proj.weight"]
    save_file(state, "hf/model.safetensors")
    with refusal(MismatchError, "missing", "model.layers.1.mlp.up_proj.weight"):
        streamconv.convert("hf", "other")
