"""The tokenizer in a GGUF file loads in transformers 4 and 5 with llama.cpp's ids, or is left out by name."""

import os
import shutil

import pytest
import sentencepiece

import streamconv
from streamconv.errors import ConfigError
from tests.support.gguf_files import keys_of, rewritten
from tests.support.gguf_tokenizers import (
    LLAMA3,
    NAMED,
    ROWS,
    TEXTS,
    byte_level,
    in_libllama,
    saved,
    splitting,
    tiny_model,
    to_gguf,
    with_pieces,
)
from tests.support.plain import noted, refusal
from tests.support.tokenizer_oracle import describe, in_both_versions

KEY = "tokenizer.ggml."


def changed(**keys):
    return rewritten("in.gguf", "changed.gguf", {KEY + key: value for key, value in keys.items()})


def notes_of(source, **options):
    return streamconv.convert(source, "out", overwrite=True, **options).plan.notes


def test_transformers_4_and_5_give_llama_cpps_ids():
    tokenizer = byte_level(splitting(LLAMA3), framing="<|begin|> $A", ignore_merges=True)
    tokenizer.add_tokens(["<sep>"])
    folders = [
        saved(tokenizer, "bytes"),
        with_pieces("pieces", user_defined_symbols=["<sep>"]),
        with_pieces("unspaced", add_dummy_prefix=False),
    ]
    for folder in folders:
        to_gguf(folder)
        streamconv.convert(f"{folder}.gguf", f"{folder}-back")
    texts = [*TEXTS, "a</s>b <s> c"]
    described = in_both_versions([f"{folder}-back" for folder in folders], texts)
    answers = in_libllama(*(f"{folder}.gguf" for folder in folders), texts=texts)
    assert [each["ids"] for each in described] == [each["ids"] for each in answers]
    assert {"size": 404, "bos": 400, "eos": 401, "pad": None}.items() <= described[0].items()


def test_an_alias_and_llama_cpps_default_for_bos():
    to_gguf(saved(byte_level()))
    notes_of(changed(pre="llama3", add_bos_token=None))
    assert describe("out", TEXTS)["ids"] == in_libllama("changed.gguf")[0]["ids"]


def test_runs_of_spaces_with_one_score_as_in_mistral():
    to_gguf(with_pieces())
    keys = keys_of("in.gguf")
    tokens, scores, types = (keys[KEY + name] for name in ("tokens", "scores", "token_type"))
    for number, token in enumerate(tokens):
        if len(token) > 1 and "▁▁" in token:
            tokens[number] = f"unused{number}"
            types[number] = 5
    for number, length in enumerate([2, 4, 8, 5, 16, 6, 12, 13, 10, 14, 3, 9, 7, 11], ROWS - 14):
        tokens[number], scores[number], types[number] = "▁" * length, -1e9, 1
    notes_of(changed(tokens=tokens, scores=scores, token_type=types))
    texts = [f"a{' ' * length}{end}" for length in range(70) for end in ("", "the")]
    assert describe("out", texts)["ids"] == in_libllama("changed.gguf", texts=texts)[0]["ids"]


def test_scores_that_llama_cpps_converter_lost_come_from_the_ids():
    to_gguf(with_pieces())
    assert noted(notes_of(changed(scores=[-1000.0] * ROWS)), "tokenizer", "score")
    pieces = sentencepiece.SentencePieceProcessor("in/tokenizer.model")
    assert describe("out", TEXTS)["ids"] == pieces.encode(TEXTS, add_bos=True)


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"pre": "falcon"}, ["ggml.pre", "falcon"]),
        ({"pre": None}, ["ggml.pre", "default"]),
        ({"model": "t5"}, ["ggml.model", "t5"]),
        ({"model": "rwkv"}, ["ggml.model", "rwkv", "characters"]),
    ],
)
def test_one_that_cannot_be_rebuilt_is_left_out_or_refused(keys, names):
    to_gguf(saved(byte_level()))
    assert noted(notes_of(changed(**keys)), "tokenizer", *names)
    assert not [name for name in os.listdir("out") if "token" in name]
    with refusal(ConfigError, *names):
        streamconv.sample("changed.gguf")
    with refusal(ConfigError, *names):
        streamconv.convert("in", "other", tokenizer="changed.gguf")


def test_files_in_its_folder_are_never_taken():
    to_gguf(saved(byte_level()))
    shutil.copy("in.gguf", with_pieces("elsewhere"))
    rewritten("in.gguf", "elsewhere/bare.gguf", {key: None for key in keys_of("in.gguf") if key.startswith(KEY)})
    for name in ("config.json", "model.safetensors"):
        os.remove(f"elsewhere/{name}")
    notes_of("elsewhere/in.gguf")
    assert describe("out", TEXTS)["ids"] == describe("in", TEXTS)["ids"]
    assert noted(notes_of("elsewhere/bare.gguf"), "tokenizer", "bare.gguf", "--tokenizer")
    with refusal(ConfigError, "bare.gguf", "--tokenizer"):
        streamconv.sample("elsewhere/bare.gguf")


def test_sample_runs_it_and_another_model_can_name_it():
    to_gguf(saved(byte_level()))
    assert streamconv.sample("in.gguf", tokens=1).perplexity == pytest.approx(
        streamconv.sample("in", tokens=1).perplexity, rel=1e-4
    )
    notes_of(tiny_model("bare"), tokenizer="in.gguf")
    assert describe("out", TEXTS)["ids"] == describe("in", TEXTS)["ids"]


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"tokens": [1] * ROWS}, ["ggml.tokens", "array"]),
        ({"tokens": ["a"] * ROWS}, ["'a'", "twice"]),
        ({"token_type": [1, 1]}, ["token_type", "2", "420"]),
        ({"merges": None}, ["ggml.merges"]),
        ({"merges": ["no such"]}, ["'no'", "'such'"]),
        ({"merges": ["a"]}, ["'a'", "''"]),
        ({"pre": 3}, ["ggml.pre", "string"]),
        ({"add_bos_token": "yes"}, ["ggml.add_bos_token"]),
        ({"add_bos_token": True, "bos_token_id": 9999}, ["ggml.bos_token_id"]),
        ({"model": "llama"}, ["ggml.scores"]),
        ({"model": "llama", "scores": [float("nan")] * ROWS}, ["score", "finite"]),
    ],
)
def test_damaged_keys_are_named(keys, names):
    to_gguf(saved(byte_level()))
    changed(**keys)
    with refusal(ConfigError, *names):
        notes_of("changed.gguf")
    notes_of("changed.gguf", tokenizer="in")


def test_a_templates_name_cannot_leave_the_folder():
    to_gguf(saved(byte_level(), settings=NAMED))
    rewritten("in.gguf", "changed.gguf", {"tokenizer.chat_template.../../x": "text"})
    with refusal(ConfigError, "../../x", "chat template"):
        notes_of("changed.gguf")
