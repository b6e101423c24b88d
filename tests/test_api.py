"""The Python names: their types, and what they make of wrong arguments."""

import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import streamconv
from streamconv.options import options_of
from tests.support.numpy_models import random_llama
from tests.support.plain import refusal, write

PROGRAM = """
import streamconv

result: streamconv.Conversion = streamconv.convert("a", "b", dtype="bf16", config={"n_head": 2}, drop=["x"])
streamconv.plan("a", dtpye="bf16")
streamconv.verify("a", "b", workers="two")
result.plan.budget.peek
"""


@pytest.mark.slow
def test_mypy_knows_the_keywords_and_the_results(monkeypatch):
    monkeypatch.setenv("MYPYPATH", str(Path(streamconv.__file__).parents[1]))
    write("mypy.ini", "[mypy]\nfollow_imports = skip\n[mypy-streamconv.*,msgspec.*]\nfollow_imports = silent")
    done = subprocess.run([sys.executable, "-m", "mypy", write("program.py", PROGRAM)], capture_output=True, text=True)
    assert [line.split(":")[1] for line in done.stdout.splitlines() if "error:" in line] == ["5", "6", "7"]


def test_every_exported_name_exists():
    assert all(getattr(streamconv, name).__name__ == name for name in streamconv.__all__)


@pytest.mark.parametrize("source", [None, 3, b"model.bin", {"w": 1}, "a\0b"])
def test_a_source_of_the_wrong_type(source):
    with refusal(streamconv.UsageError, "source", type(source).__name__):
        streamconv.convert(source, "out")


def test_a_config_that_json_cannot_hold():
    with refusal(streamconv.UsageError, "config", "JSON"):
        streamconv.plan("model.bin", config={"a": object()})


@pytest.mark.parametrize("name", ["inspect", "plan", "convert", "verify", "diff", "sample", "open", "load_into"])
def test_a_docstring_has_every_keyword_and_an_example_that_fits_the_signature(name):
    verb = getattr(streamconv, name)
    parameters, text = inspect.signature(verb).parameters, inspect.getdoc(verb)
    keywords = getattr(streamconv, re.search(r"\w+Options", parameters["options"].annotation)[0])
    listed = set(re.findall(r"(?m)^    (\w+)=", text))
    assert listed == {option.name for option in options_of(keywords)}
    assert listed >= keywords.__annotations__.keys()
    own = [each.name for each in parameters.values() if each.kind is each.KEYWORD_ONLY]
    assert [each for each in own if f"`{each}" not in text] == []
    example = re.search(rf"Example:.*?streamconv\.{name}\((.*)", text, re.DOTALL)[1].partition("\n")[0]
    assert set(re.findall(r"(\w+)=", example)) <= listed | parameters.keys()


def test_an_errors_keywords_get_past_it():
    streamconv.convert(random_llama(), "out", dtype="bf16", layers=[1])
    with refusal(streamconv.VerificationError, "dtype='bfloat16'", "layers='1'") as caught:
        streamconv.verify("hf", "out")
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error) == str(caught.value)
    assert streamconv.verify("hf", "out", **error.keywords).plan.destination == "out"


def test_an_error_spells_its_flags_as_keywords():
    with refusal(streamconv.UsageError, "public=True", "push_to_hub="):
        streamconv.plan("hf", public=True)
