"""A summary fits one screen, begins with its verdict, says what it leaves out, and is also what Python prints."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

import streamconv
from streamconv.cli.error_lines import error_lines
from streamconv.summaries.screen import SCREEN, Section, on_one_screen
from streamconv.support.wrapping import wrapped
from tests.support.numpy_models import arrays, bare_tokenizer, edit_model, random_llama, random_llmc
from tests.support.plain import command, mentions, write

WORDS = [a + b for a in "abcdefghijklmnopqrst" for b in "abcdefghijklmno"]  # names that do not fold, as numbers would


@pytest.fixture(autouse=True)
def columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


@pytest.fixture
def sprawling():
    """The result of each verb, on a model with hundreds of tensors, shards, config keys and files."""
    for folder, scale in (("a", 1), ("b", 2)):
        write(f"{folder}/config.json", {"model_type": "mine"} | dict.fromkeys(WORDS, scale))
        weights = {f"{kind}.{word}": np.full(4, scale, np.float32) for word in WORDS for kind in ("kept", "head")}
        save_file(weights | {f"nan.{word}": np.full(1, np.nan) for word in WORDS}, f"{folder}/model.safetensors")
    for word in WORDS:
        write(f"a/{word}.py", "")
    options = {"drop": "head.*", "max_shard_size": 32}
    return [
        streamconv.inspect("a"),
        streamconv.plan("a", "out", **options),
        streamconv.convert("a", "out", **options),
        streamconv.verify("a", "out", **options),
        streamconv.diff("out", "b"),
    ]


def test_every_summary_fits_a_screen_and_says_that_it_is_cut(sprawling):
    for result in sprawling:
        lines = str(result).splitlines()
        assert len(lines) <= SCREEN and max(map(len, lines)) <= 100
        assert lines[0].split()[0] in ("Result", "Verified")
        assert "-v" in str(result) and "-v shows" not in result.summary(verbose=True)
        assert all(f"nan.{word}" in result.summary(verbose=True) for word in WORDS)
        assert len(repr(result)) < 200
    plan = sprawling[1]
    assert mentions(plan, "300 tensors", "--drop head.*")
    assert max(len(repr(each)) for each in (plan.report, plan.files[0], plan.side_files[0])) < 200


def test_python_and_a_notebook_print_what_the_command_does():
    plan = streamconv.plan(random_llmc(), dtype="bf16")
    for flags, text in (([], str(plan)), (["-v"], plan.summary(verbose=True))):
        printed = command("plan", "model.bin", "--dtype", "bf16", *flags).stdout
        assert re.sub("(Disk|Memory) .*", "", printed) == re.sub("(Disk|Memory) .*", "", f"{text}\n")
    shown = []
    plan._repr_pretty_(SimpleNamespace(text=shown.append), cycle=False)
    assert shown == [str(plan)]


def test_a_sample_prints_its_text_and_its_perplexity():
    bare_tokenizer(random_llama(scale=0.1) / "tokenizer.json")
    result = streamconv.sample("hf", "a cat", tokens=3)
    assert mentions(result, f"{result.perplexity:,.1f}", f"a cat{result.continuation}".strip())
    assert len(repr(result)) < 200


def test_only_real_assumptions_and_layouts_are_shown():
    stock = streamconv.plan(random_llama())
    assert not any(mentions(stock, word) for word in ("Assumed", "layout", "elements"))
    assert "rope_scaling = null" in stock.summary(verbose=True)
    llmc = streamconv.convert(random_llmc(), "out")
    assert mentions(llmc, "Assumed", "gelu_new", "layout llmc-gpt2") and not mentions(llmc, "pdrop")


def test_a_trainers_flags_are_whole_and_each_is_with_its_value(monkeypatch):
    plan = streamconv.plan(random_llama(), "out", to="megatron", format="dcp")
    monkeypatch.setenv("COLUMNS", "60")
    assert all(mentions(plan, setting) for setting in plan.settings)
    assert all(pair in str(plan) for pair in re.findall(r"--\S+ \d\S*", " ".join(plan.settings)))


def test_essential_sections_outgrow_the_screen_only_so_far():
    notes = [f"note {word}" for word in WORDS]
    lines = list(on_one_screen([Section("Extra", notes, essential=False), *[Section("Notes", notes)] * 3], 100))
    assert [len(lines), sum("note aj" in line for line in lines)] == [2 + 3 * 11, 3]
    assert mentions(lines[-1], 290, "-v")
    assert len(list(on_one_screen([Section("Notes", ["long " * 5000])], 100))) <= 6


@pytest.mark.parametrize(
    "whole", ["--set 'a=b c'", "--drop x", "`streamconv layouts meta > x.toml`", "/my folder/a-b c", "[4096, 128]"]
)
def test_what_a_reader_may_copy_is_never_wrapped(whole):
    for before in range(40):
        text = f"{'x' * before} then {whole} and so on until the line is full"
        lines = wrapped(text.strip(), 40, "", "  ", paths=["/my folder/a-b c"])
        assert any(whole in line for line in lines)
        assert " ".join(lines).split() == text.split()
        assert max(map(len, lines)) <= 40 and all(line.startswith("  ") for line in lines[1:])


def test_an_error_is_wrapped_and_cut_unless_verbose():
    edit_model(random_llama(), arrays("hf") | {f"extra.{word}": np.ones(1, np.float32) for word in WORDS})
    short, long = (command("plan", "hf", "--to", "meta", *flags).stderr for flags in ([], ["-v"]))
    assert short.count("unexpected") == 12 and mentions(short, 288, "-v")
    assert all(f"extra.{word}" in long for word in WORDS)
    error = streamconv.SourceError("a file", "cause " * 40, "advice " * 40, arguments=["--key", "ema"])
    *text, whole_command = error_lines(error, ["plan", "x" * 200], verbose=False)
    assert max(map(len, text)) <= 100
    assert whole_command.split() == ["streamconv", "plan", "x" * 200, "--key", "ema"]


@pytest.mark.parametrize("verb", [streamconv.inspect, streamconv.plan])
def test_unknown_names_point_to_a_draft_if_they_could_be_a_language_model(verb):
    weights = arrays(random_llama())
    save_file(dict(zip(WORDS, weights.values(), strict=False)), "mine.safetensors")
    assert "streamconv layouts --draft mine.safetensors > mine.toml" in str(verb("mine.safetensors"))
    convolutions = {f"conv.{word}": np.ones((8, 8, 3, 3), np.float32) for word in WORDS[:9]}
    save_file(convolutions | {"fc": np.ones((10, 8), np.float32)}, "resnet.safetensors")
    assert "--draft" not in f"{verb('resnet.safetensors')}{verb('hf')}"
