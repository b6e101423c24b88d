"""Which tokenizer goes into a GGUF file, and what the options change in it."""

import random
import shutil
import string

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import streamconv
from streamconv.errors import ConfigError
from tests.support.gguf_files import keys_of, rewritten
from tests.support.gguf_tokenizers import NAMED, ROWS, TEXTS, byte_level, in_libllama, saved, tiny_model, to_gguf
from tests.support.numpy_models import random_adapter
from tests.support.plain import noted, refusal, write
from tests.support.tokenizer_oracle import describe

TEMPLATE = "tokenizer.chat_template"
SECRET = "hf_" + "".join(random.Random(0).choices(string.ascii_letters, k=34))


def tokenizer_keys(path):
    return {key: value for key, value in keys_of(path).items() if key.startswith("tokenizer.")}


def adapter():
    random_adapter(["model.layers.0.self_attn.q_proj"], width=32)
    return "adapter"


def test_a_model_without_a_tokenizer_is_refused():
    tiny_model()
    with refusal(ConfigError, "--tokenizer"):
        to_gguf()
    saved(byte_level())
    with refusal(ConfigError, "tokenizer", "none"):
        to_gguf(tokenizer="none")


def test_a_plan_says_that_it_lacks_a_tokenizer_that_is_still_to_be_fetched():
    plan = streamconv.plan(tiny_model(), "out.gguf", tokenizer="nobody/not-in-the-cache")
    assert noted(plan.notes, "tokenizer", "size")
    with refusal(ConfigError, "tokenizer", "nobody/not-in-the-cache"):
        streamconv.verify("in", "out.gguf", tokenizer="nobody/not-in-the-cache")


def test_a_template_that_was_saved_on_windows_has_its_usual_text():
    saved(byte_level())
    write("in/chat_template.jinja", b"\xef\xbb\xbfone\r\ntwo")
    to_gguf()
    assert keys_of("in.gguf")["tokenizer.chat_template"] == "one\ntwo"


def test_set_applies_or_is_refused():
    saved(byte_level(), settings=NAMED | {"chat_template": "old"})
    write("in/chat_template.jinja", "own")
    to_gguf(set={"tokenizer_config.json:chat_template": "new", "tokenizer_config.json:eos_token": "<|turn|>"})
    assert {TEMPLATE: "new", "tokenizer.ggml.eos_token_id": 402}.items() <= keys_of("in.gguf").items()
    to_gguf(set={"tokenizer_config.json:chat_template": None})
    assert TEMPLATE not in keys_of("in.gguf")
    for key, value, named in [
        ("tokenizer_config.json:padding_side", "left", "padding_side"),
        ("tokenizer_config.json:add_bos_token", "maybe", "add_bos_token"),
        ("tokenizer_config.json:eos_token", "<|typo|>", "<|typo|>"),
        ("tokenizer.json:normalizer", None, "tokenizer.json"),
    ]:
        with refusal(ConfigError, "--set", named):
            to_gguf(set={key: value})


def test_a_credential_in_a_template_is_refused():
    to_gguf(saved(byte_level()))
    rewritten("in.gguf", "leaky.gguf", {TEMPLATE: f"{{# {SECRET} #}}"})
    saved(byte_level(), settings=NAMED | {"chat_template": f"one\n{{# {SECRET} #}}"})
    for source in ("in", "leaky.gguf"):
        with refusal(ConfigError, "chat template", "credential") as caught:
            streamconv.convert(source, "out.gguf")
        assert SECRET not in str(caught.value)


def test_an_adapter_brings_its_template_its_stops_or_its_tokenizer():
    saved(byte_level(), settings=NAMED | {"chat_template": "base"})
    write(f"{adapter()}/chat_template.jinja", "tuned")
    write("adapter/generation_config.json", {"eos_token_id": [401, 402]})
    to_gguf(lora="adapter")
    assert {TEMPLATE: "tuned", "tokenizer.ggml.eot_token_id": 402}.items() <= keys_of("in.gguf").items()
    write("adapter/tokenizer.json", byte_level(special=["<|new|>", "<|endoftext|>"]).to_str())
    to_gguf(lora="adapter")
    assert keys_of("in.gguf")["tokenizer.ggml.tokens"][400] == "<|new|>"


def test_an_adapter_that_grew_the_vocabulary_needs_its_tokenizer():
    saved(byte_level())
    path = f"{adapter()}/adapter_model.safetensors"
    grown = np.ones((ROWS + 2, 32), np.float32)
    names = ("base_model.model.model.embed_tokens.weight", "base_model.model.lm_head.weight")
    save_file(load_file(path) | dict.fromkeys(names, grown), path)
    with refusal(ConfigError, "2 rows", "--tokenizer"):
        to_gguf(lora="adapter")
    to_gguf(lora="adapter", tokenizer="in")
    assert len(keys_of("in.gguf")["tokenizer.ggml.tokens"]) == ROWS + 2


def test_a_gguf_sources_keys_pass_through_unless_an_option_changes_them():
    to_gguf(saved(byte_level()))
    rewritten("in.gguf", "rare.gguf", {"tokenizer.ggml.pre": "falcon", "tokenizer.ggml.fim_pre_token_id": 402})
    streamconv.convert("rare.gguf", "out.gguf")
    assert tokenizer_keys("out.gguf") == tokenizer_keys("rare.gguf")
    write("generation_config.json", {"eos_token_id": 402})  # which is another model's
    streamconv.convert("in.gguf", "set.gguf", set={"tokenizer_config.json:chat_template": "new"})
    assert tokenizer_keys("set.gguf") == tokenizer_keys("in.gguf") | {TEMPLATE: "new"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repo", "rows"), [("openai-community/gpt2", 50257), ("HuggingFaceTB/SmolLM2-135M-Instruct", 49152)]
)
def test_real_tokenizers(hub, repo, rows):
    """By the generic class, since transformers 5's GPT2Tokenizer drops SmolLM2's splitting of digits."""
    shutil.copy(f"{hub(repo)}/tokenizer.json", tiny_model(rows=rows))
    write("in/tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    assert not noted(to_gguf(), "tokenizer", "llama.cpp")
    streamconv.convert("in.gguf", "back")
    assert in_libllama("in.gguf")[0]["ids"] == describe("in", TEXTS)["ids"] == describe("back", TEXTS)["ids"]
