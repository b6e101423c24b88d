"""transformers 5 loads any Qwen2's tokenizer as Qwen's, so another kind must not be written unnoticed."""

import re

import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import streamconv
from tests.support.gguf_tokenizers import ROWS, byte_level, splitting
from tests.support.megatron_runs import train
from tests.support.outputs import assert_logits
from tests.support.plain import noted, refusal, write
from tests.support.sources import hf_folder
from tests.support.tokenizer_oracle import corpus, train_sentencepiece

TEXT = "\n".join(corpus()[:200])


def trained(model_type="qwen2"):
    streamconv.convert(hf_folder(model_type, vocab_size=ROWS), "run", to="megatron")


def test_another_pre_tokenizer_is_refused_because_auto_tokenizer_would_give_other_ids():
    trained()
    own = byte_level(splitting())
    write("tokenizer.json", own.to_str())
    with refusal(streamconv.ConfigError, "Qwen2Tokenizer", "--ignore-key tokenizer_class"):
        streamconv.convert("run", "out", tokenizer="tokenizer.json")
    result = streamconv.convert("run", "out", tokenizer="tokenizer.json", ignore_key=["tokenizer_class"])
    assert noted(result.plan.notes, "tokenizer", "PreTrainedTokenizerFast")
    assert PreTrainedTokenizerFast.from_pretrained("out")(TEXT).input_ids == own.encode(TEXT).ids
    assert AutoTokenizer.from_pretrained("out")(TEXT).input_ids != own.encode(TEXT).ids


def test_verify_names_the_option_that_the_refusal_asks_for():
    trained()
    write("tokenizer.json", byte_level(splitting()).to_str())
    streamconv.convert("run", "out", tokenizer="tokenizer.json", ignore_key="tokenizer_class")
    with refusal(streamconv.ConfigError) as caught:
        streamconv.verify("run", "out", tokenizer="tokenizer.json")
    assert (caught.value.arguments, caught.value.replaces) == (["--ignore-key", "tokenizer_class"], [])


def test_the_advised_llama_has_the_same_logits_and_the_right_ids():
    expected = train(add_qkv_bias=True, vocab_size=ROWS, padded_vocab_size=512)
    own = byte_level(splitting())
    write("tokenizer.json", own.to_str())
    with refusal(streamconv.ConfigError, "--config llama.json") as caught:
        streamconv.convert("run", "out", tokenizer="tokenizer.json")
    write("llama.json", re.search(r"\{.*\}", caught.value.advice)[0])
    streamconv.convert("run", "out", tokenizer="tokenizer.json", config="llama.json")
    assert AutoTokenizer.from_pretrained("out")(TEXT).input_ids == own.encode(TEXT).ids
    assert_logits(expected[:, :ROWS])


def test_sentencepiece_is_refused():
    trained()
    write("tokenizer.model", train_sentencepiece())
    with refusal(streamconv.ConfigError, "tokenizer.model", "Qwen2Tokenizer"):
        streamconv.convert("run", "out", tokenizer="tokenizer.model")


@pytest.mark.parametrize(("model_type", "patterns"), [("qwen2", [PRETOKENIZE_REGEX]), ("qwen3", [])])
def test_what_auto_tokenizer_loads_rightly_is_accepted(model_type, patterns):
    trained(model_type)
    own = byte_level(splitting(*patterns))
    own.normalizer = normalizers.NFC()
    write("tokenizer.json", own.to_str())
    streamconv.convert("run", "out", tokenizer="tokenizer.json")
    assert AutoTokenizer.from_pretrained("out")(TEXT).input_ids == own.encode(TEXT).ids
