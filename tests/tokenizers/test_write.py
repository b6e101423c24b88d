import json
import socket
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoTokenizer

import streamconv
from streamconv.errors import ConfigError
from tests.support.models import LinearGpt2, nanogpt_state
from tests.support.numpy_models import bare_tokenizer
from tests.support.plain import command, document, mentions, refusal, slots, write
from tests.support.sources import fused, hf_folder, llmc_gpt2


@pytest.mark.parametrize("given", [None, "elsewhere/mine.json"])
def test_a_bare_tokenizer_gets_its_config_and_the_ids_agree(given):
    original = bare_tokenizer(given or "checkpoint/tokenizer.json")
    streamconv.convert(fused(), "out", tokenizer=given)
    loaded = AutoTokenizer.from_pretrained("out")
    assert dict(loaded("a cat")) == {"input_ids": original.encode("a cat").ids, "attention_mask": [1] * 6}
    assert (len(loaded), loaded.pad_token_id, loaded.bos_token_id, loaded.eos_token_id) == (100, 0, 1, 2)
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    assert document("out/generation_config.json") == ids
    assert document("out/config.json").items() >= ids.items()


def test_a_tokenizer_saved_by_transformers_5_becomes_portable():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, '"': 1, 'a"': 2}, [("a", '"')]))
    tokenizer.add_special_tokens(["<stop>"])
    write("checkpoint/tokenizer.json", tokenizer.to_str(pretty=True))
    settings = {
        "tokenizer_class": "TokenizersBackend",
        "eos_token": "<stop>",
        "unk_token": "<absent>",
    }
    write("checkpoint/tokenizer_config.json", settings | {"chat_template": "{{ messages }}"})
    streamconv.convert(fused(), "out")
    assert document("out/tokenizer.json")["model"]["merges"] == ['a "']
    loaded = AutoTokenizer.from_pretrained("out")
    assert (loaded.encode('a"a'), len(loaded), loaded.chat_template) == ([2, 0], 4, "{{ messages }}")
    assert document("out/config.json")["eos_token_id"] == 3
    assert document("out/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_a_tokenizer_larger_than_the_embedding_is_refused():
    bare_tokenizer(fused() / "tokenizer.json", size=101)
    with refusal(ConfigError, "101", "100"):
        streamconv.convert("checkpoint", "out")
    assert streamconv.convert("checkpoint", "out", tokenizer="none").plan.tokenizer is None


def test_a_mistyped_path_is_refused():
    fused()
    with refusal(ConfigError, "tokeniser.json"):
        streamconv.convert("checkpoint", "out", tokenizer="checkpoint/tokeniser.json")


def gpt2_sized():
    return llmc_gpt2(state=nanogpt_state(LinearGpt2(vocab=50257, width=6, layers=1)))


def test_offline_the_weights_are_still_written(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        done = command("convert", gpt2_sized(), "out", env=env)
    assert done.returncode == 0
    assert mentions(done.stdout, "hub", "reach", "--tokenizer")
    assert document("out/config.json")["eos_token_id"] == 50256
    assert command("verify", "model.bin", "out").returncode == 0


@pytest.mark.parametrize("given", [None, "openai-community/gpt2"])
@pytest.mark.slow
def test_gpt2s_tokenizer_is_fetched_into_an_empty_cache(hub, tmp_path, given):
    original = AutoTokenizer.from_pretrained(hub("openai-community/gpt2"))
    options = [gpt2_sized(), "out", *(["--tokenizer", given] if given else [])]
    env = {"HF_HUB_CACHE": str(tmp_path / "cache")}
    assert mentions(command("plan", *options, env=env).stdout, "openai-community/gpt2")
    assert not (tmp_path / "cache").exists()
    assert command("convert", *options, env=env).returncode == 0
    assert AutoTokenizer.from_pretrained("out").encode("Hello, world!") == original.encode("Hello, world!")


def test_llmcs_tokenizer_file_gives_the_hubs_merges(hub):
    import hashlib

    folder = hub("openai-community/gpt2")
    original = json.loads(Path(folder, "tokenizer.json").read_text("utf-8"))["model"]
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    tokens = [
        bytes(ord(c) if ord(c) < 256 else others[ord(c) - 256] for c in t)
        for t in sorted(original["vocab"], key=original["vocab"].get)
    ]
    content = slots(20240328, 2, 50257, 50256) + b"".join(bytes([len(token)]) + token for token in tokens)
    assert hashlib.sha256(content).hexdigest() == "6f3abc21e444e4e8300e225f4e03da48ea121cf17e30f67009b8dad7a66c2f13"
    write("gpt2_tokenizer.bin", content)
    assert streamconv.convert(gpt2_sized(), "out").plan.tokenizer == "gpt2_tokenizer.bin"
    rebuilt = document("out/tokenizer.json")["model"]
    assert (rebuilt["merges"], rebuilt["vocab"]) == (original["merges"], original["vocab"])
    text = "  It's 2026:\n\nnaïve 가중치 🙂<|endoftext|>"
    loaded = AutoTokenizer.from_pretrained("out")
    assert loaded.encode(text) == AutoTokenizer.from_pretrained(folder).encode(text)
    assert loaded.decode(loaded.encode(text)) == text
    write("gpt2_tokenizer.bin", content[:-3])
    with refusal(ConfigError, "truncated"):
        streamconv.convert("model.bin", "other")


@pytest.mark.parametrize(("stated", "stop"), [(3, "<|im_end|>"), (1, "</s>"), (50, "</s>")])
def test_a_configs_stop_token_holds_unless_its_spelling_says_otherwise(stated, stop):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    tokenizer.add_special_tokens(["<s>", "</s>", "<|im_end|>"])
    write(hf_folder("llama", eos_token_id=stated) / "tokenizer.json", tokenizer.to_str())
    weights = Path("hf/model.safetensors").rename("hf/state.safetensors")  # a library's own folder is only copied
    streamconv.convert(weights, "out")
    assert AutoTokenizer.from_pretrained("out").eos_token == stop
    for name in ("config", "generation_config"):
        assert document(f"out/{name}.json")["eos_token_id"] == tokenizer.token_to_id(stop)


def test_another_architectures_tokenizer_is_left_to_its_own_class():
    bare_tokenizer(hf_folder("qwen2") / "tokenizer.json")
    streamconv.convert("hf", "out")
    assert not Path("out/tokenizer_config.json").exists()


def test_vocab_json_is_checked_and_gives_its_ids():
    write("merges.txt", "#version: 0.2")
    write("vocab.json", {"a": 0, "<|endoftext|>": 99})
    streamconv.convert(llmc_gpt2(), "out")
    assert document("out/generation_config.json") == {"bos_token_id": 99, "eos_token_id": 99}
    write("vocab.json", {"a": 100})
    with refusal(ConfigError, "101", "100"):
        streamconv.convert("model.bin", "other")
