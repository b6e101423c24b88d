"""`python -m scripts.catalogue`: what it prints and what it refuses."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from scripts.catalogue import __main__ as commands
from scripts.catalogue.archive import load, save
from scripts.catalogue.pins import ROOT, installed_versions, pinned_versions
from streamconv.hf.catalogue.reader import DATA
from streamconv.hf.catalogue.schema import ClassEntry, ModuleNode
from tests.support.plain import mentions

SEED, SAMPLE = 25, 12


@pytest.fixture(autouse=True, scope="module")
def online_afterwards():
    """The commands turn the hub off in their process, which later tests' child processes would inherit."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="module")
def catalogue():
    return load(DATA)


@pytest.fixture
def transformers_4():
    if not os.environ.get("TRANSFORMERS_4") and not os.environ.get("CI"):
        pytest.skip("scripts/test installs transformers 4 and sets TRANSFORMERS_4")
    return Path(os.environ["TRANSFORMERS_4"])


@pytest.fixture
def with_another_llama(catalogue):
    """A data file in which one default of one class is different."""
    llama = catalogue.classes["LlamaModel"]
    changed = {"LlamaModel": replace(llama, defaults=llama.defaults | {"hidden_size": 7})}
    save(catalogue._replace(classes=catalogue.classes | changed), Path("changed.zip"))
    return "changed.zip"


def run(*arguments):
    result = CliRunner().invoke(commands.main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def test_show_prints_shapes_conditions_ties_and_defaults():
    status, printed = run("show", "LlamaForCausalLM")
    assert status == 0
    assert {
        "model.layers.#  count num_hidden_layers",
        "model.layers.#.self_attn.k_proj.weight  [head_dim * num_key_value_heads, hidden_size]",
        "tie: lm_head.weight = model.embed_tokens.weight  if tie_word_embeddings {False: no, True: yes}",
        "defaults: vocab_size = 32000",
        'follows: num_key_value_heads = "num_attention_heads"',
    } <= set(printed.splitlines())


def test_show_suggests_a_similar_class():
    status, printed = run("show", "LLaMAForCausalLM")
    assert status == 2
    assert "LlamaForCausalLM" in printed


def test_diff_prints_only_what_changed(with_another_llama):
    assert run("diff", DATA, DATA) == (0, "")
    expected = "class LlamaModel\n  - defaults: hidden_size = 4096\n  + defaults: hidden_size = 7\n"
    assert run("diff", DATA, with_another_llama) == (1, expected)


def test_diff_reads_a_git_revision(with_another_llama, tmp_path, monkeypatch):
    committed = tmp_path / "streamconv/hf/catalogue/catalogue.zip"
    committed.parent.mkdir(parents=True)
    shutil.move(with_another_llama, committed)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "streamconv"], [*identity, "commit", "-qm", "Change Llama"]):
        subprocess.run(["git", *step], cwd=tmp_path, check=True)
    monkeypatch.setattr(commands, "ROOT", tmp_path)
    status, printed = run("diff")
    assert (status, printed.splitlines()[1]) == (1, "  - defaults: hidden_size = 7")
    status, printed = run("diff", "no-such-branch")
    assert status == 2
    assert mentions(printed, "no-such-branch", "git")


def test_a_file_that_is_no_catalogue_is_refused():
    Path("notes.zip").write_text("notes")
    status, printed = run("diff", "notes.zip")
    assert status == 2
    assert mentions(printed, "notes.zip", "format")


def test_the_installed_versions_are_the_pinned_ones(transformers_4):
    assert installed_versions(transformers_4) == pinned_versions()


@pytest.mark.parametrize("library", pinned_versions())
def test_build_refuses_another_version(library, monkeypatch):
    monkeypatch.setattr(commands, "installed_versions", lambda _: pinned_versions() | {library: "0.1"})
    status, printed = run("build", "--file", "new.zip")
    assert status == 2
    assert mentions(printed, library, pinned_versions()[library], "0.1")
    assert not Path("new.zip").exists()


def test_build_does_not_add_classes_to_a_catalogue_of_another_version(catalogue, monkeypatch):
    monkeypatch.setattr(commands, "installed_versions", lambda _: pinned_versions())
    index = replace(catalogue.index, versions=pinned_versions() | {"transformers": "5.0.0"})
    save(catalogue._replace(index=index), Path("old.zip"))
    status, printed = run("build", "LlamaModel", "--file", "old.zip")
    assert status == 2
    assert mentions(printed, "old.zip", "5.0.0")


@pytest.mark.slow
def test_the_generator_reproduces_a_sample_of_the_committed_classes(catalogue, transformers_4, tmp_path):
    """It also remakes the index, every config's defaults and diffusers' lists.

    The sample is emptied first, so that a build that wrote nothing would fail. The generator patches transformers, so
    it runs in a process of its own.
    """
    names = sorted(catalogue.classes)
    sample = [*random.Random(SEED).sample(names, SAMPLE), "T5ForConditionalGeneration"]
    emptied = {name: ClassEntry(tree=ModuleNode()) for name in sample}
    rebuilt = tmp_path / "rebuilt.zip"
    save(catalogue._replace(classes=catalogue.classes | emptied, diffusers={}), rebuilt)
    command = [sys.executable, "-m", "scripts.catalogue", "build", *sample, "--file", rebuilt]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    status, printed = run("diff", DATA, rebuilt)
    assert status == 0, f"The generator and the data have drifted apart:\n{printed}"
