"""--config FOLDER gives the config, and the tokenizer, generation config, processor and code that the source lacks."""

import shutil
from pathlib import Path

import gguf
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import save_file

import streamconv
from streamconv.errors import ConfigError, MismatchError, SourceError
from tests.support import classes, megatron_runs, sources
from tests.support.adapters import adapt
from tests.support.distributed import save_dcp
from tests.support.models import (
    TOKENS,
    VOCAB,
    LinearGpt2,
    fused_logits,
    fused_state,
    meta_logits,
    meta_state,
    nanogpt_state,
)
from tests.support.multimodal import TEXT, VISION, randomized
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import assert_logits, load
from tests.support.plain import contents, document, refusal, write
from tests.support.servers import DownloadHub, FileServer
from tests.support.zero import save_zero

TEMPLATE = "{% for message in messages %}<s>{{ message.content }}{% endfor %}"
CHAT = [{"role": "user", "content": "hi"}]
NEVER_COPIED = ["README.md", "adapter_config.json", "hf_quant_config.json", "optimizer.pt", "modules.json", ".env"]


def save_tokenizer(folder, size=VOCAB, template=TEMPLATE, eos="</s>"):
    backend = bare_tokenizer(f"{folder}/tokenizer.json", size)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=eos)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def edit(path, **values):
    write(path, document(path) | values)


def chat(folder="out"):
    return transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, tokenize=False)


def save_base(model):
    model.generation_config = transformers.GenerationConfig(eos_token_id=[2, 7], repetition_penalty=1.2)
    model.save_pretrained("base")
    save_tokenizer("base")


@pytest.fixture
def tuned():
    """A fine-tune of the model in base/, which has other weights. Its state dict is run/model.pt."""
    save_base(sources.hf_model("llama"))
    model = sources.hf_model("llama")
    torch.save(model.state_dict(), write("run/model.pt", ""))
    return model.requires_grad_(False)


def assert_complete(expected, folder="out"):
    assert_logits(expected, folder)
    assert load(folder).generation_config.eos_token_id == [2, 7]
    assert chat(folder) == "<s>hi"


def as_a_library(model, folder="run"):
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
    Path(folder, "generation_config.json").unlink()
    return folder


def as_dcp(model):
    save_dcp("dcp", model.state_dict(), ranks=2)
    return "dcp"


def as_zero(model):
    shutil.rmtree("run")
    save_zero(model.requires_grad_(), 3, dtype=torch.float32)
    model.requires_grad_(False)
    return "run"


@pytest.mark.parametrize("save", [lambda model: "run/model.pt", as_a_library, as_dcp, as_zero])
def test_it_supplies_what_any_source_lacks_and_nothing_else(tuned, save):
    source = save(tuned)
    for name in NEVER_COPIED:
        write(f"base/{name}", "{}")
    plan = streamconv.plan(source, "out", config="base")
    streamconv.convert(source, "out", config="base")
    assert_complete(tuned(TOKENS).logits[0])
    assert contents().keys().isdisjoint(NEVER_COPIED)
    statuses = {path.name: plan.input_files[str(path)].status for path in Path("base").iterdir()}
    assert {name for name, status in statuses.items() if status == "left out"} == {*NEVER_COPIED, "model.safetensors"}
    streamconv.verify(source, "out", config="base")


def test_a_trainers_model_gets_them_too():
    expected = megatron_runs.train()
    streamconv.convert("run", "reference")
    save_base(load("reference"))
    streamconv.convert("run", "out", config="base")
    assert_complete(expected[:, : load().config.vocab_size])


def test_a_trainers_own_config_comes_first():
    state = fused_state()
    sources.fused(state)
    save_base(sources.hf_model("llama", rms_norm_eps=1e-5, tie_word_embeddings=True))
    streamconv.convert("checkpoint", "out", config="base")
    assert_complete(fused_logits(state))


def test_a_folder_may_have_only_a_trainers_config():
    state = fused_state()
    sources.fused(state)
    save_tokenizer("release")
    shutil.move("checkpoint/config.yaml", "release")
    streamconv.convert("checkpoint", "out", config="release")
    assert_logits(fused_logits(state))
    assert chat() == "<s>hi"


@pytest.mark.parametrize("has_params", [True, False])
def test_metas_ranks_are_joined_by_either_config(has_params):
    state = meta_state()
    sources.meta(state, ranks=2)
    save_base(sources.hf_model("llama", rms_norm_eps=1e-5))
    if not has_params:
        Path("checkpoint/params.json").unlink()
    streamconv.convert("checkpoint", "out", config="base")
    assert_complete(meta_logits(state))


def test_nanogpt_keeps_its_own_activation():
    model = LinearGpt2(gelu="none")
    base = sources.hf_model("gpt2")
    save_base(base)
    arguments = {"n_head": base.config.n_head, "block_size": base.config.n_positions, "bias": True}
    arguments |= {"n_layer": base.config.n_layer, "n_embd": base.config.n_embd, "vocab_size": VOCAB}
    torch.save({"model": nanogpt_state(model), "model_args": arguments}, "ckpt.pt")
    streamconv.convert("ckpt.pt", "out", config="base")
    assert_complete(model())
    assert load().config.activation_function == "gelu"


def test_the_other_verbs_take_it(tuned):
    tuned.save_pretrained("whole")
    save_tokenizer("whole")
    assert streamconv.diff("whole", "run/model.pt", b_options={"config": "base"}).same
    sampled = streamconv.sample("run/model.pt", config="base", tokens=1)
    assert sampled.perplexity == streamconv.sample("whole", tokens=1).perplexity
    module = sources.hf_model("llama")
    streamconv.load_into(module, "run/model.pt", config="base")
    assert torch.equal(module(TOKENS).logits, tuned(TOKENS).logits)


def test_files_take_what_they_have_a_place_for(tuned):
    streamconv.convert("run/model.pt", "one/out.safetensors", config="base")
    assert contents("one").keys() == {"out.safetensors"}
    streamconv.convert("one/out.safetensors", "out", config="base")
    assert_complete(tuned(TOKENS).logits[0])

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([], special_tokens=["<pad>", "<s>", "</s>"])
    backend.save("base/tokenizer.json")
    tuned = sources.hf_model("llama", vocab_size=backend.get_vocab_size()).requires_grad_(False)
    tuned.config.save_pretrained("base")
    torch.save(tuned.state_dict(), "run/model.pt")
    streamconv.convert("run/model.pt", "out.gguf", config="base")
    assert gguf.GGUFReader("out.gguf").get_field("tokenizer.chat_template").contents() == TEMPLATE
    streamconv.convert("out.gguf", "back", config="base")
    assert_complete(tuned(TOKENS).logits[0], "back")


def test_the_sources_tokenizer_wins_whole_and_the_option_over_both(tuned):
    write("base/special_tokens_map.json", {"pad_token": "<pad>"})
    save_tokenizer("run", size=VOCAB - 1, template=None, eos="<unk>")
    streamconv.convert("run/model.pt", "out", config="base")
    assert contents()["tokenizer.json"] == contents("run")["tokenizer.json"]
    assert contents().keys().isdisjoint(["special_tokens_map.json", "chat_template.jinja"])
    assert load().generation_config.eos_token_id == [2, 7, 3]

    save_tokenizer("words", size=VOCAB - 2, template="other")
    streamconv.convert("run/model.pt", "named", config="base", tokenizer="words")
    assert (chat("named"), len(transformers.AutoTokenizer.from_pretrained("named"))) == ("other", VOCAB - 2)


def test_without_a_vocabulary_only_the_sources_template_is_kept(tuned):
    as_a_library(tuned)
    write("run/chat_template.jinja", "mine")
    write("run/added_tokens.json", {"stale": VOCAB})
    streamconv.convert("run", "out", config="base")
    assert chat() == "mine"
    assert "added_tokens.json" not in contents()


def test_the_sources_config_and_generation_config_win(tuned):
    tuned.config.max_position_embeddings *= 2
    tuned.config.eos_token_id = 9
    streamconv.convert(as_a_library(tuned), "out", config="base")
    assert load().config.max_position_embeddings == tuned.config.max_position_embeddings
    assert load().generation_config.eos_token_id == [2, 7, 9]
    write("run/generation_config.json", {"eos_token_id": 5})
    streamconv.convert("run", "own", config="base")
    assert document("own/generation_config.json") == {"eos_token_id": 5}


def test_the_folders_other_values_are_noted_and_another_model_is_refused(tuned):
    as_a_library(tuned)
    config = document("base/config.json")
    del config["rope_parameters"]
    for theta, count in ((1e4, 0), (5e5, 1)):
        write("base/config.json", config | {"rope_theta": theta})
        assert [note.kind for note in streamconv.plan("run", config="base").notes].count("config") == count
    streamconv.convert("run", "out", config="base")
    assert_complete(tuned(TOKENS).logits[0])

    edit("base/config.json", model_type="gemma")
    with pytest.raises(ConfigError):
        streamconv.plan("run", config="base")


@pytest.mark.parametrize("config", ["base", "base/config.json"])
@pytest.mark.parametrize("method", [{"quant_method": "fp8"}, {"quant_method": "bitsandbytes", "load_in_4bit": True}])
def test_a_quantized_bases_config_is_fitted_to_plain_weights(tuned, config, method):
    edit("base/config.json", quantization_config=method, dtype="float16")
    streamconv.convert("run/model.pt", "out", config=config)
    assert "quantization_config" not in document("out/config.json")
    assert transformers.AutoModelForCausalLM.from_pretrained("out").dtype == torch.float32
    assert_logits(tuned(TOKENS).logits[0])


def test_a_grown_vocabulary_needs_its_own_tokenizer(tuned):
    tuned.resize_token_embeddings(VOCAB + 2, mean_resizing=False)
    torch.save(tuned.state_dict(), "run/model.pt")
    with pytest.raises(MismatchError):
        streamconv.plan("run/model.pt", config="base")
    for destination in ("out", "out.gguf"):
        with pytest.raises(ConfigError):
            streamconv.plan("run/model.pt", destination, config="base", set={"vocab_size": VOCAB + 2})
    with pytest.raises(ConfigError):
        streamconv.plan(as_a_library(tuned), config="base")
    streamconv.convert("run", "out", config="base", tokenizer="base")
    assert_complete(tuned(TOKENS).logits[0].detach())


def test_a_tokenizer_that_outgrows_the_embedding_is_refused(tuned):
    save_tokenizer("base", size=VOCAB + 5)
    with pytest.raises(ConfigError):
        streamconv.plan(as_a_library(tuned), config="base")


def test_an_adapters_files_come_before_the_folders(tuned):
    expected = adapt(tuned, target_modules=["q_proj"])(TOKENS).logits[0].detach()
    streamconv.convert("run/model.pt", "out", config="base", lora="adapter")
    assert_complete(expected)
    save_tokenizer("adapter", template="tuned")
    streamconv.convert("run/model.pt", "own", config="base", lora="adapter")
    assert chat("own") == "tuned"


def test_its_code_is_supplied_and_the_sources_own_modules_win(tuned):
    classes = {"AutoConfig": "settings.OwnConfig", "AutoModelForCausalLM": "modeling.OwnModel"}
    edit("base/config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)
    write("base/settings.py", "import transformers\nclass OwnConfig(transformers.LlamaConfig):\n model_type = 'own'")
    code = "import transformers\nfrom .settings import OwnConfig\nclass OwnModel(transformers.LlamaForCausalLM):\n"
    write("base/modeling.py", code + " config_class, whose = OwnConfig, 'base'")
    write("run/modeling.py", code + " config_class, whose = OwnConfig, 'run'")
    write("base/train.py", "")
    streamconv.convert("run/model.pt", "out", config="base")
    assert {name for name in contents() if name.endswith(".py")} == {"modeling.py", "settings.py"}
    assert contents()["modeling.py"] == contents("run")["modeling.py"]
    Path("base/train.py").unlink()
    assert streamconv.diff("out", "run/model.pt", b_options={"config": "base"}).same


def test_credentials_are_kept_out(tuned):
    secret = "hf_" + "aB3" * 11 + "x"
    edit("base/config.json", token=secret)
    edit("base/tokenizer_config.json", use_auth_token=secret)
    write("base/preprocessor_config.json", {"size": 1, "token": secret})
    streamconv.convert("run/model.pt", "out", config="base")
    assert document("out/preprocessor_config.json") == {"size": 1}
    assert not any(secret.encode() in path.read_bytes() for path in Path("out").iterdir())


def test_it_may_be_remote(tuned, monkeypatch):
    expected = tuned(TOKENS).logits[0]
    with FileServer(".") as server:
        streamconv.convert("run/model.pt", "out", config=f"{server.url}/base/")
        assert_complete(expected)
        streamconv.convert("run/model.pt", "file", config=f"{server.url}/base/config.json")
        assert "tokenizer.json" not in contents("file")
        streamconv.convert("file", "named", tokenizer=f"{server.url}/base/")
        assert chat("named") == "<s>hi"
    with DownloadHub("base") as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for number, config in enumerate(["hf://owner/name", "owner/name", "owner/name@main"]):
            streamconv.convert("run/model.pt", f"hub{number}", config=config)
            assert contents(f"hub{number}") == contents()
        assert "model.safetensors" not in hub.resolved()


def test_a_folder_without_a_config_and_a_missing_path_are_refused(tuned):
    save_tokenizer("words")
    with refusal(ConfigError, "words", "config.json"):
        streamconv.plan("run/model.pt", config="words")
    for path in ("base/other", "nowhere/config.yaml"):
        with refusal(SourceError, path):
            streamconv.plan("run/model.pt", config=path)


@pytest.fixture
def multimodal():
    """base/ is a Gemma 3 whose chat template only its processor has, as transformers 4 saved it."""
    config = transformers.Gemma3Config(text_config=TEXT | {"vocab_size": VOCAB}, vision_config=VISION)
    model = randomized(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained("base")
    save_tokenizer("base", template=None)
    edit("base/tokenizer_config.json", processor_class="Gemma3Processor")
    write("base/chat_template.json", {"chat_template": TEMPLATE})
    write("base/preprocessor_config.json", {"image_processor_type": "Gemma3ImageProcessor"})
    write("base/processor_config.json", {"processor_class": "Gemma3Processor"})
    Path("run").mkdir()
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, "run/weights.safetensors")
    return model.requires_grad_(False)


def test_a_processor_comes_whole_from_one_place_and_brings_its_template(multimodal):
    save_tokenizer("run", template=None)
    streamconv.convert("run", "out", config="base")
    assert {"preprocessor_config.json", "processor_config.json", "chat_template.json"} <= contents().keys()
    write("run/processor_config.json", {"image_processor": {"size": 3}})
    streamconv.convert("run", "own", config="base")
    assert document("own/processor_config.json") == {"image_processor": {"size": 3}}
    assert "preprocessor_config.json" not in contents("own")


@pytest.mark.parametrize(("source", "config"), [("base", None), ("base/model.safetensors", None), ("run", "base")])
def test_text_only_has_no_processor_and_keeps_the_template(multimodal, source, config):
    plan = streamconv.plan(source, "out", config=config, text_only=True)
    assert plan.input_files[str(Path("base/preprocessor_config.json"))].status == "left out"
    streamconv.convert(source, "out", config=config, text_only=True)
    assert not [name for name in contents() if "processor" in name or name == "chat_template.json"]
    assert "vision_config" not in document("out/config.json")
    assert_logits(multimodal(TOKENS).logits[0])
    assert transformers.AutoProcessor.from_pretrained("out").apply_chat_template(CHAT, tokenize=False) == "<s>hi"
    assert transformers.pipeline("text-generation", "out")(CHAT, max_new_tokens=1)


def test_a_classifier_with_its_bases_config_is_told_what_to_set():
    model = classes.tiny("LlamaForSequenceClassification")
    classes.tiny("LlamaForCausalLM").config.save_pretrained("base")
    values = {"architectures": ["LlamaForCausalLM"], "attention_bias": False}
    write("base/config.json", document("base/config.json") | values)
    torch.save(model.state_dict(), "model.pt")
    with refusal(MismatchError, "LlamaForSequenceClassification", "num_labels=3"):
        streamconv.convert("model.pt", "out", config="base")
    streamconv.convert("model.pt", "out", config="base", set={"architectures": [type(model).__name__], "num_labels": 3})
    torch.testing.assert_close(classes.logits(classes.reloaded(type(model).__name__, "out")), classes.logits(model))
