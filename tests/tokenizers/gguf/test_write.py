"""The rows, the stop tokens and the added tokens in a GGUF file."""

from tokenizers import AddedToken

from streamconv.errors import ConfigError
from tests.support.gguf_files import keys_of
from tests.support.gguf_tokenizers import GENERIC, NAMED, TEXTS, byte_level, edit_json, in_libllama, saved, to_gguf
from tests.support.plain import noted, refusal, write
from tests.support.tokenizer_oracle import describe


def stops():
    return in_libllama("in.gguf", texts=[])[0]["stops"]


def test_a_gap_among_the_ids_and_the_spare_rows_get_placeholders():
    saved(byte_level(special=[]), settings=GENERIC)
    edit_json("in/tokenizer.json", lambda content: content["model"]["vocab"].update({"a": 410, "[PAD405]": 411}))
    to_gguf()
    tokens = keys_of("in.gguf")["tokenizer.ggml.tokens"]
    assert (tokens[64], tokens[405], tokens[410], tokens[-1]) == ("[PAD64]", "[PAD405]_", "a", "[PAD419]")
    assert in_libllama("in.gguf")[0]["ids"] == describe("in", TEXTS)["ids"]


def test_it_stops_where_the_generation_config_does():
    saved(byte_level(special=["<|begin|>", "<|stop|>", "<|a|>", "<|im_end|>", "<|b|>", "<|c|>"]))
    write("in/generation_config.json", {"eos_token_id": [401, 402, 403, 7]})
    assert not noted(to_gguf(), "tokenizer", "stop")
    assert stops() == [7, 401, 402, 403]
    write("in/generation_config.json", {"eos_token_id": [402, 404, 405]})
    assert noted(to_gguf(), "tokenizer", "stop", "<|c|>")
    to_gguf(set={"eos_token_id": 9})
    assert stops() == [9, 403]


def test_a_configs_default_id_does_not_stop_it_at_an_ordinary_token():
    tokenizer = byte_level(special=[])
    saved(tokenizer, settings=GENERIC, eos_token_id=2)
    write("in/generation_config.json", {"eos_token_id": 2})
    to_gguf()
    assert stops() == [tokenizer.token_to_id("ÿ")]  # the byte 0xFF


def test_a_token_that_strips_is_refused_if_prompts_have_it():
    tokenizer = byte_level()
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    assert noted(to_gguf(saved(tokenizer)), "tokenizer", "spaces", "<mask>")
    saved(tokenizer, settings=NAMED | {"chat_template": "{{ '<mask>' }}"})
    with refusal(ConfigError, "lstrip", "<mask>"):
        to_gguf()


def test_an_ordinary_token_that_llama_cpp_stops_at_gets_a_note():
    saved(byte_level(special=[]), settings=GENERIC | {"eos_token": None})
    edit_json("in/tokenizer.json", lambda content: content["model"]["vocab"].update({"</s>": 400}))
    assert noted(to_gguf(), "tokenizer", "stop", "</s>")
