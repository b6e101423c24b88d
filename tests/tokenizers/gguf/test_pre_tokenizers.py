"""Each of llama.cpp's pre-tokenizers is recognized by its structure, and splits as the tokenizers package does."""

import pytest
from tokenizers import pre_tokenizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence

import streamconv
from streamconv.errors import ConfigError
from streamconv.tokenizers.gguf.pre_tokenizers import PRE_TOKENIZERS
from tests.support.gguf_files import keys_of
from tests.support.gguf_tokenizers import LLAMA3, QWEN2, TEXTS, byte_level, in_libllama, saved, splitting, to_gguf
from tests.support.plain import noted, refusal
from tests.support.tokenizer_oracle import describe

PRE = "tokenizer.ggml.pre"
CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)


def test_llama_cpp_splits_as_each_row_says_and_the_file_reads_back():
    written = [pre for pre in PRE_TOKENIZERS if pre.name != "glm4"]  # which is written as llama-bpe
    for pre in written:
        notes = to_gguf(saved(byte_level(splitting(*pre.patterns), ignore_merges=pre.ignores_merges), pre.name))
        assert keys_of(f"{pre.name}.gguf")[PRE] == pre.name
        assert bool(noted(notes, "tokenizer", "combining marks")) == pre.guesses_case
        streamconv.convert(f"{pre.name}.gguf", f"{pre.name}-back")
    for pre, answer in zip(written, in_libllama(*(f"{pre.name}.gguf" for pre in written)), strict=True):
        expected = describe(pre.name, TEXTS)["ids"]
        assert describe(f"{pre.name}-back", TEXTS)["ids"] == expected
        differing = [text for text, one, other in zip(TEXTS, answer["ids"], expected, strict=True) if one != other]
        assert not [text for text in differing if text.isascii() or not pre.guesses_case], pre.name


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        (ByteLevel(add_prefix_space=False), "gpt-2"),
        (Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)]), "smollm"),
        (splitting(LLAMA3), "dbrx"),
        (splitting(CL100K), "dbrx"),
        (splitting(LLAMA3, behavior="removed", invert=True), "dbrx"),
        (splitting(QWEN2.replace(r"\r\n", "\r\n")), "qwen2"),
    ],
)
def test_other_spellings(steps, name):
    to_gguf(saved(byte_level(steps)))
    assert keys_of("in.gguf")[PRE] == name
    assert in_libllama("in.gguf")[0]["ids"] == describe("in", TEXTS)["ids"]


@pytest.mark.parametrize(
    ("steps", "names"),
    [
        (splitting(LLAMA3.replace("{1,3}", "{1,2}")), ["{1,2}"]),
        (splitting(), ["pre-tokenizer", "nothing"]),
        (splitting(LLAMA3, behavior="merged_with_next"), ["MergedWithNext"]),
        (Sequence([Digits(), ByteLevel(add_prefix_space=False)]), ["Digits"]),
        (Sequence([ByteLevel(add_prefix_space=False), pre_tokenizers.Punctuation()]), ["Punctuation"]),
        (pre_tokenizers.Whitespace(), ["Whitespace"]),
    ],
)
def test_one_that_llama_cpp_lacks_is_refused(steps, names):
    saved(byte_level(steps))
    with refusal(ConfigError, *names):
        to_gguf()
