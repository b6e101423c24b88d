"""`--help`, and the shell's completion."""

import re
import shlex

import pytest
from click.testing import CliRunner

from streamconv.cli.commands import streamconv
from streamconv.core.dtypes import CAST_TARGETS
from streamconv.core.ggml.mixes import MIXES
from tests.support.plain import command


@pytest.mark.parametrize("name", streamconv.commands)
def test_help_lists_every_option_and_its_examples_parse(name):
    verb, text = streamconv.commands[name], CliRunner().invoke(streamconv, [name, "--help"]).output
    flags = {flag for parameter in verb.params for flag in parameter.opts if re.match("--(?!b-)", flag)}
    assert set(re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", text)) == flags | {"--help"}
    examples = text.partition("\nExamples:\n")[2].splitlines()
    assert examples
    for example in examples:
        program, command_name, *arguments = shlex.split(example.partition(">")[0])
        assert (program, command_name) == ("streamconv", name)
        verb.make_context(name, arguments)


def completed(line):
    words = {"COMP_WORDS": f"streamconv {line}", "COMP_CWORD": str(line.count(" ") + 1)}
    return command(env=words | {"_STREAMCONV_COMPLETE": "bash_complete"}).stdout.split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("con", ["plain,convert"]),
        ("convert mod", ["file,mod"]),
        ("convert a b --lora ad", ["file,ad"]),
        ("convert a b --format d", ["plain,dcp"]),
        ("convert a b --to nanog", ["plain,nanogpt"]),
        ("convert a b --from non", ["plain,none"]),
        ("convert a b --from mine", ["file,mine"]),
        ("diff a b --b-ste", ["plain,--b-step"]),
        ("layouts llmc", ["plain,llmc", "plain,llmc-gpt2", "plain,llmc-llama"]),
    ],
)
def test_completion(line, expected):
    assert completed(line) == expected


def test_the_choices_are_those_that_work():
    assert {f"plain,{name}" for name in MIXES} == set(completed("plan a --quantize q"))
    assert {CAST_TARGETS[each.removeprefix("plain,")] for each in completed("plan a --dtype ")} == {
        *CAST_TARGETS.values()
    }
