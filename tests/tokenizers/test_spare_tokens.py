"""Tokens past the embedding: a model's own pass, and those that needed rows do not."""

import pytest
import torch

import streamconv
from streamconv.errors import ConfigError
from tests.support import sources
from tests.support.adapters import write_adapter
from tests.support.gguf_files import keys_of
from tests.support.gguf_tokenizers import NAMED, SPECIAL, byte_level, tiny_model, to_gguf
from tests.support.models import VOCAB, meta_state
from tests.support.numpy_models import bare_tokenizer
from tests.support.plain import contents, noted, refusal, write

ROWS = 403  # which the tokenizer fills without its spare token
SPARE = "<|image|>"


def tokenizer_in(folder, *added, **settings):
    write(f"{folder}/tokenizer.json", byte_level(special=[*SPECIAL, *added]).to_str())
    write(f"{folder}/tokenizer_config.json", NAMED | settings)


@pytest.fixture(autouse=True)
def base_and_adapter():
    tiny_model(rows=ROWS)
    q = "model.layers.0.self_attn.q_proj"
    write_adapter({f"{q}.lora_A.weight": torch.ones(8, 32), f"{q}.lora_B.weight": torch.ones(32, 8)})


@pytest.mark.parametrize(
    ("folders", "token", "options"),
    [
        (["in"], SPARE, {}),
        (["in", "adapter"], SPARE, {"lora": "adapter"}),
        (["in", "named"], SPARE, {"tokenizer": "named"}),
        (["named"], SPARE, {"tokenizer": "named"}),
        (["adapter"], "<image_soft_token>", {"lora": "adapter"}),
    ],
)
def test_the_models_own_tokenizer_passes(folders, token, options):
    for folder in folders:
        tokenizer_in(folder, token)
    streamconv.convert("in", "out", **options)
    assert contents("out/tokenizer.json") == contents(f"{folders[-1]}/tokenizer.json")
    assert noted(to_gguf(**options), "tokenizer", token)
    assert len(keys_of("in.gguf")["tokenizer.ggml.tokens"]) == ROWS


def test_a_token_that_only_the_bases_settings_name_is_its_own():
    tokenizer_in("in", additional_special_tokens=[SPARE])
    tokenizer_in("adapter", SPARE)
    assert noted(streamconv.plan("in", lora="adapter").notes, "tokenizer", SPARE)


@pytest.mark.parametrize("destination", ["out", "out.gguf"])
@pytest.mark.parametrize("options", [{}, {"tokenizer": "adapter"}])
def test_a_token_that_was_added_for_the_adapter_needs_its_row(destination, options):
    tokenizer_in("in", SPARE)
    tokenizer_in("adapter", SPARE, "<|tool|>")
    with refusal(ConfigError, "<|tool|>"):
        streamconv.convert("in", destination, lora="adapter", **options)


def test_nothing_vouches_for_an_adapters_token_if_the_base_has_no_tokenizer():
    tokenizer_in("adapter", SPARE)
    with refusal(ConfigError, "<|image|>"):
        streamconv.plan("in", lora="adapter")


@pytest.mark.parametrize("settings", [{"eos_token": SPARE}, {"chat_template": "{{ messages }}" + SPARE}])
def test_a_token_that_every_chat_has_is_not_spare(settings):
    tokenizer_in("named", SPARE, **settings)
    with refusal(ConfigError, "<|image|>"):
        streamconv.plan("in", tokenizer="named")


def test_a_token_whose_row_is_cut_as_padding_is_not_spare():
    source = sources.meta(meta_state())
    streamconv.convert(source, "padded", to="megatron")
    tokenizer = bare_tokenizer("named/tokenizer.json", VOCAB - 1)
    tokenizer.add_special_tokens([SPARE])
    tokenizer.save("named/tokenizer.json")
    with refusal(ConfigError, "<|image|>"):
        streamconv.plan("padded", tokenizer="named", set={"vocab_size": VOCAB - 1})
