"""A chat template in any of its homes gets into a GGUF file, and out of it again."""

import pytest
from transformers import AutoTokenizer

import streamconv
from streamconv.errors import ConfigError
from tests.support.gguf_files import keys_of
from tests.support.gguf_tokenizers import NAMED, byte_level, saved, to_gguf
from tests.support.plain import refusal, write

KEY = "tokenizer.chat_template"
LISTED = [{"name": "default", "template": "listed"}, {"name": "tool_use", "template": "tools"}]
TOOLS = "additional_chat_templates/tool_use.jinja"


@pytest.mark.parametrize(
    ("declared", "files", "expected"),
    [
        ("declared é", {}, {KEY: "declared é"}),
        (LISTED, {}, {KEY: "listed", f"{KEY}.tool_use": "tools", f"{KEY}s": ["tool_use"]}),
        (LISTED, {"chat_template.jinja": "own"}, {KEY: "own"}),
        (
            None,
            {"chat_template.jinja": "own", TOOLS: "x"},
            {KEY: "own", f"{KEY}.tool_use": "x", f"{KEY}s": ["tool_use"]},
        ),
        ("declared", {"chat_template.json": {"chat_template": "processor's"}}, {KEY: "declared"}),
        (None, {}, {}),
    ],
)
def test_the_templates_are_those_that_transformers_loads(declared, files, expected):
    saved(byte_level(), settings=NAMED | {"chat_template": declared})
    for name, content in files.items():
        write(f"in/{name}", content)
    to_gguf()
    assert {key: value for key, value in keys_of("in.gguf").items() if key.startswith(KEY)} == expected
    streamconv.convert("in.gguf", "back")
    assert AutoTokenizer.from_pretrained("back").chat_template == AutoTokenizer.from_pretrained("in").chat_template


def test_a_processors_template_serves_if_there_is_no_other():
    write(f"{saved(byte_level())}/chat_template.json", {"chat_template": "processor's"})
    to_gguf()
    assert keys_of("in.gguf")[KEY] == "processor's"


def test_a_malformed_one_is_refused():
    saved(byte_level(), settings=NAMED | {"chat_template": [{"name": "default"}]})
    with refusal(ConfigError, "chat_template", "`template`"):
        to_gguf()
    write("in/chat_template.jinja", b"\xff")
    with refusal(ConfigError, "chat_template.jinja", "utf-8"):
        to_gguf()
