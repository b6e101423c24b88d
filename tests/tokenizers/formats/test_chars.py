"""nanoGPT's meta.pkl."""

import os
import pickle
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import streamconv
from streamconv.errors import ConfigError
from tests.support.models import LinearGpt2, nanogpt_state
from tests.support.plain import document, noted, refusal, write

TEXT = 'The village lies at the foot of the mountains ,  where it\'s\n\tcalm . "Naïve" 山 🙂 '
CHARACTERS = sorted(set(TEXT))
META = "data/poems/meta.pkl"


def save_meta(path=META, tokens=CHARACTERS, protocol=4):
    meta = {"vocab_size": len(tokens), "itos": dict(enumerate(tokens)), "stoi": {c: n for n, c in enumerate(tokens)}}
    write(path, pickle.dumps(meta, protocol))


def save_run(folder="out-poems", rows=None, dataset="poems"):
    rows = rows or len(CHARACTERS)
    arguments = {"n_layer": 1, "n_head": 6, "n_embd": 6, "block_size": 16, "bias": True, "dropout": 0.0}
    state = nanogpt_state(LinearGpt2(vocab=rows, layers=1, width=6))
    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.save(
        {"model": state, "model_args": arguments, "config": arguments | {"dataset": dataset}}, f"{folder}/ckpt.pt"
    )
    return folder


def assert_ids(folder="out"):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(TEXT).input_ids
    assert ids == [CHARACTERS.index(character) for character in TEXT]
    assert (tokenizer.decode(ids), len(tokenizer)) == (TEXT, len(CHARACTERS))
    assert document(f"{folder}/config.json")["eos_token_id"] is None


@pytest.mark.parametrize(("run", "meta"), [("out-poems", META), ("runs/a/b", META), ("run", "run/meta.pkl")])
def test_it_is_found_where_nanogpt_keeps_it(run, meta):
    save_meta(meta)
    streamconv.convert(save_run(run), "out")
    assert_ids()
    assert "meta.pkl" not in os.listdir("out")


def test_it_is_found_from_inside_the_run(monkeypatch):
    save_meta()
    monkeypatch.chdir(save_run())
    assert streamconv.plan("ckpt.pt").tokenizer.endswith(META)


@pytest.mark.parametrize("named", ["elsewhere/chars.pkl", "elsewhere/meta.pkl"])
def test_it_may_be_named(named):
    save_meta(named, protocol=2)
    streamconv.convert(save_run(), "out", tokenizer=named.removesuffix("/meta.pkl"))
    assert_ids()


def test_sample_writes_in_its_characters():
    save_meta()
    result = streamconv.sample(save_run(), prompt="The", tokens=5)
    assert len(result.continuation) == 5
    assert set(result.continuation) <= set(CHARACTERS)


@pytest.mark.parametrize("rows", [len(CHARACTERS) - 1, len(CHARACTERS) + 1, 50257])
def test_one_of_another_size_is_left_out_and_gpt2s_does_not_replace_it(rows):
    save_meta()
    plan = streamconv.plan(save_run(rows=rows))
    assert plan.tokenizer is None
    assert noted(plan.notes, "tokenizer", "meta.pkl", len(CHARACTERS), f"{rows:,}")


@pytest.mark.parametrize("rows", [65, 50257])
def test_its_absence_is_said(rows):
    plan = streamconv.plan(save_run(rows=rows, dataset="shakespeare_char"))
    assert plan.tokenizer is None
    assert noted(plan.notes, "tokenizer", "data/shakespeare_char/meta.pkl")


def test_one_that_an_earlier_run_left_in_the_folder_does_not_win():
    save_meta()
    save_meta("out-poems/meta.pkl", CHARACTERS[1:])
    assert streamconv.plan(save_run()).tokenizer.endswith(META)
    save_meta("out-poems/meta.pkl", CHARACTERS[::-1])
    plan = streamconv.plan("out-poems")
    assert plan.tokenizer is None
    assert noted(plan.notes, "tokenizer", "out-poems/meta.pkl", META)


def test_one_that_gives_only_a_size_leaves_gpt2s():
    write(META, pickle.dumps({"vocab_size": 50304}))
    assert "gpt2" in streamconv.plan(save_run(rows=50304)).tokenizer


def test_a_checkpoint_cannot_point_outside_data():
    save_meta("private/meta.pkl")
    Path("data").mkdir()
    assert streamconv.plan(save_run(dataset="../private")).tokenizer is None


def table_that_sample_py_reads(root, run):
    dataset = torch.load(Path(root, run, "ckpt.pt"))["config"]["dataset"]
    return pickle.loads(Path(root, "data", dataset, "meta.pkl").read_bytes())


@pytest.mark.parametrize(("root", "run"), [("elsewhere", "out"), ("nanoGPT", "runs/a"), ("nanoGPT", ".")])
def test_nanogpt_gets_its_characters_back(root, run):
    save_meta()
    streamconv.convert(save_run(), "hf")
    AutoTokenizer.from_pretrained("hf").save_pretrained("hf")
    write("nanoGPT/sample.py", "")
    Path(root, "data").mkdir(parents=True)
    written = f"{root}/{run}/ckpt.pt"
    streamconv.convert("hf", written, to="nanogpt")
    streamconv.verify("hf", written, to="nanogpt")
    assert table_that_sample_py_reads(root, run) == pickle.loads(Path(META).read_bytes())
    streamconv.convert(written, "out")
    assert_ids()


def test_a_run_keeps_its_dataset():
    save_meta()
    streamconv.convert(save_run(), "out-poems/half.pt", to="nanogpt", dtype="float16")
    assert torch.load("out-poems/half.pt")["config"] == {"dataset": "poems"}
    assert sorted(os.listdir("out-poems")) == ["ckpt.pt", "half.pt"]


def test_named_characters_outrank_the_runs_dataset():
    save_meta()
    save_meta("right.pkl", CHARACTERS[::-1])
    streamconv.convert(save_run(), "out/ckpt.pt", to="nanogpt", tokenizer="right.pkl")
    assert table_that_sample_py_reads(".", "out")["itos"][0] == CHARACTERS[-1]


def test_words_are_not_taken_for_characters():
    save_meta(tokens=[*CHARACTERS[:-1], "the"])
    assert streamconv.plan(save_run()).tokenizer is None
    with refusal(ConfigError, "meta.pkl", "characters"):
        streamconv.plan("out-poems", tokenizer=META)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps({"stoi": MakesAFolder()}),
        pickle.dumps({"stoi": {"a": 0, "b": 0}}),
        pickle.dumps({"stoi": {"a": -1}}),
        pickle.dumps({"stoi": {"a": 0}})[:-4],
        pickle.dumps([1]),
    ],
    ids=["code", "shared id", "negative id", "cut short", "no table"],
)
def test_a_wrong_one_is_refused_and_never_run(content):
    write(META, content)
    save_run()
    with refusal(ConfigError, "meta.pkl"):
        streamconv.plan("out-poems", tokenizer=META)
    assert not Path("ran").exists()
