"""What transformers makes of a tokenizer's other files is what llama.cpp gets."""

import pytest
from tokenizers import processors

from streamconv.errors import ConfigError
from streamconv.tokenizers import search
from streamconv.tokenizers.gguf.loaded import LoadedTokenizer
from streamconv.tokenizers.write import TokenizedModel, plan_output
from tests.support.gguf_files import keys_of
from tests.support.gguf_tokenizers import (
    NAMED,
    ROWS,
    TEXTS,
    byte_level,
    edit_json,
    in_libllama,
    saved,
    to_gguf,
    with_pieces,
)
from tests.support.plain import noted, refusal, write
from tests.support.tokenizer_oracle import describe, in_both_versions

WITH_ADDED = [*TEXTS[:20], "a<tool>b <|more|> the<|turn|>", "<|begin|><|stop|> [PAD]"]


def test_the_post_processor_decides_on_bos_and_eos():
    roberta = byte_level()
    roberta.post_processor = processors.RobertaProcessing(("<|stop|>", 401), ("<|begin|>", 400))
    folders = [
        saved(byte_level(), "flag", NAMED | {"add_bos_token": True}),
        saved(byte_level(framing="<|begin|> $A"), "bos", NAMED | {"add_bos_token": False}),
        saved(byte_level(framing="<|turn|> $A <|stop|>"), "both"),
        saved(roberta, "roberta"),
    ]
    for folder in folders:
        to_gguf(folder)
    answers = in_libllama(*(f"{folder}.gguf" for folder in folders))
    assert [each["ids"] for each in answers] == [each["ids"] for each in in_both_versions(folders, TEXTS)]


def test_a_flag_that_only_transformers_4_follows_gets_a_note_whose_option_works():
    saved(byte_level(), settings=NAMED | {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True})
    assert noted(to_gguf(), "tokenizer", "--set tokenizer_config.json:add_bos_token=true")
    assert not noted(to_gguf(set={"tokenizer_config.json:add_bos_token": True}), "tokenizer", "add_bos_token")
    assert in_libllama("in.gguf", texts=[""])[0]["ids"] == [[400]]


def test_two_tokens_before_a_text_are_refused():
    saved(byte_level(framing="<|begin|> <|turn|> $A"))
    with refusal(ConfigError, "post-processor"):
        to_gguf()


def test_added_tokens_in_each_of_their_homes():
    decoder = {"403": {"content": "<tool>", "special": False}, "404": {"content": "<|more|>", "special": True}}
    saved(byte_level(), "decoder", NAMED | {"added_tokens_decoder": decoder})
    write(saved(byte_level(), "file") + "/added_tokens.json", {"<|more|>": 404, "<tool>": 403})
    saved(byte_level(), "roles", NAMED | {"pad_token": "[PAD]", "additional_special_tokens": ["<|more|>", "the"]})
    saved(byte_level(), "gap")
    edit_json("gap/tokenizer.json", lambda content: content["added_tokens"][-1].update(id=410))
    for folder in ("decoder", "file", "roles", "gap"):
        assert bool(noted(to_gguf(folder), "tokenizer", "ids", "<|turn|>")) == (folder == "gap")
        assert in_libllama(f"{folder}.gguf", texts=WITH_ADDED)[0]["ids"] == describe(folder, WITH_ADDED)["ids"], folder
    assert keys_of("decoder.gguf")["tokenizer.ggml.token_type"][399:406] == [1, 3, 3, 3, 4, 3, 5]


def test_a_token_that_only_the_config_renames_is_refused():
    saved(byte_level(), settings=NAMED | {"added_tokens_decoder": {"402": {"content": "<|new|>"}}}, rows=403)
    with refusal(ConfigError, "<|new|>", "402", "403"):
        to_gguf()


def test_a_pad_token_past_the_embedding_is_left_out():
    assert noted(
        to_gguf(saved(byte_level(), settings=NAMED | {"pad_token": "<|turn|>"}, rows=402)), "tokenizer", "<|turn|>"
    )
    keys = keys_of("in.gguf")
    assert len(keys["tokenizer.ggml.tokens"]) == 402
    assert "tokenizer.ggml.padding_token_id" not in keys


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"x": 1}}),
        ("tokenizer_config.json", {"eos_token": 5}),
        ("tokenizer_config.json", {"additional_special_tokens": [[1]]}),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Sequence", "pretokenizers": 3}}),
        ("tokenizer.json", {"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": ["a b"]}}),
        ("tokenizer.json", {"model": {"type": "BPE", "vocab": {"a": 0, "b": 0}, "merges": []}}),
    ],
)
def test_malformed_files_are_refused(name, change):
    edit_json(f"{saved(byte_level())}/{name}", lambda content: content.update(change))
    with refusal(ConfigError, "in/tokenizer"):
        to_gguf()


def test_the_tokens_that_megatron_appends_are_there():
    model = TokenizedModel(model_type="llama", stated={}, rows=ROWS, appended=("<CLS>", "<EOD>"))
    output = plan_output(search.named(with_pieces(), online=False), model, rewrite=True)
    loaded = LoadedTokenizer(output.runnable, {}, ROWS)
    assert loaded.added[output.size - 1].content == "<EOD>"
    assert loaded.roles["eos"] == output.size - 1
