"""A distributed checkpoint's folder: resuming it, replacing it, verifying it, and filling it from a server."""

import os
import shutil
from pathlib import Path
from random import Random

import pytest

import streamconv
from streamconv.engine import file_writer
from streamconv.errors import DestinationError, VerificationError
from tests.support.numpy_models import edit_model, random_llama
from tests.support.plain import contents, flip, refusal, write
from tests.support.publishing import stop_at
from tests.support.servers import FileServer

MEGATRON = {"to": "megatron", "format": "dcp"}
TARGETS = [{"format": "dcp"}, MEGATRON, {"to": "torchtitan", "format": "dcp"}]
TRACKER = "out/latest_checkpointed_iteration.txt"


@pytest.mark.parametrize("share", [0.02, 0.3, 0.55, 0.9])
def test_a_stopped_run_resumes_to_the_same_bytes_with_other_tiles(share, tiny_tiles, monkeypatch):
    monkeypatch.setattr(file_writer, "FLUSH_EVERY", 3000)
    options = MEGATRON | {"max_shard_size": "100kB"}
    streamconv.convert(random_llama(), "expected", **options)
    with pytest.raises(KeyboardInterrupt):
        streamconv.convert("hf", "out", progress=stop_at(share), **options)
    assert not os.path.exists("out")
    tiny_tiles(1700, 400)
    result = streamconv.convert("hf", "out", **options)
    assert contents() == contents("expected")
    assert result.bytes_resumed >= share * result.bytes_written


@pytest.mark.parametrize("options", TARGETS)
def test_verify_finds_a_changed_bit_anywhere(options):
    random, folder = Random(0), random_llama(width=12)
    plan = streamconv.convert(folder, "out", max_shard_size="20kB", **options).plan
    streamconv.verify(folder, "out", to=options.get("to"))
    names = [name for name in plan.names if name.endswith((".distcp", ".metadata"))]
    for name in random.choices(names, k=12):
        where = f"out/{name}", random.randrange(plan.sizes[name]), random.randrange(8)
        flip(*where)
        with refusal(VerificationError):
            streamconv.verify(folder, "out", **options)
        flip(*where)


@pytest.mark.parametrize(
    "damage",
    [
        lambda: os.remove(TRACKER),
        lambda: write(TRACKER, "500"),
        lambda: os.remove("out/release/__0_1.distcp"),
        lambda: os.remove("out/release/.metadata"),
        lambda: write("out/release/__1_0.distcp", "of another save"),
        lambda: shutil.copy("hf/model.safetensors", "out"),
        lambda: write("out/release/run_config.yaml", "model: {}"),
        lambda: os.truncate("out/release/__0_1.distcp", os.path.getsize("out/release/__0_1.distcp") - 1),
        lambda: os.truncate("out/release/__0_1.distcp", os.path.getsize("out/release/__0_1.distcp") + 1),
    ],
)
def test_verify_finds_a_file_that_is_missing_or_has_changed(damage):
    streamconv.convert(random_llama(), "out", max_shard_size="50kB", **MEGATRON)
    damage()
    with refusal(VerificationError):
        streamconv.verify("hf", "out", **MEGATRON)


@pytest.mark.parametrize("old", [{}, *TARGETS])
@pytest.mark.parametrize("new", [{}, *TARGETS])
def test_overwriting_leaves_nothing_of_the_old_model_and_keeps_the_users_files(old, new):
    streamconv.convert(random_llama("older", scale=2), "out", max_shard_size="50kB", **old)
    own = write("out/notes.txt", "mine")
    with refusal(DestinationError, "--overwrite"):
        streamconv.convert(random_llama("older/hf"), "out", **new)
    plan = streamconv.convert("older/hf", "out", overwrite=True, **new).plan
    assert contents().keys() - {*plan.names, "recipe.py", "model_config.py"} == {"notes.txt"}
    assert own.read_text() == "mine"
    streamconv.verify("older/hf", "out", **new)
    assert streamconv.diff("older/hf", "out").same


@pytest.mark.parametrize("options", TARGETS[1:])
def test_verify_asks_for_the_layout(options):
    streamconv.convert(random_llama(), "out", **options)
    with refusal(VerificationError, "--to"):
        streamconv.verify("hf", "out")


@pytest.mark.parametrize("options", TARGETS)
def test_one_inside_a_models_folder_is_no_part_of_that_model(options):
    streamconv.convert(random_llama(), "expected")
    streamconv.convert("hf", "hf/ckpt", **options)
    streamconv.convert("hf", "out")
    assert contents() == contents("expected")


def test_diff_finds_the_same_model_though_megatron_spells_out_yarns_defaults():
    edit_model(random_llama(), rope_scaling={"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64})
    streamconv.convert("hf", "out", **MEGATRON)
    os.remove("out/release/streamconv.json")
    os.remove("out/release/args.json")
    assert streamconv.diff("hf", "out").same
    assert not streamconv.diff("hf", "out", set={"rope_scaling.factor": 2}).same


def test_overwriting_keeps_a_recipe_that_was_edited():
    options = {"to": "torchtitan", "format": "dcp"}
    streamconv.convert(random_llama(), "out", **options)
    write("out/recipe.py", "STEPS = 5")
    streamconv.convert("hf", "out", overwrite=True, **options)
    assert Path("out/recipe.py.replaced").read_text() == "STEPS = 5"


def test_the_folder_that_a_run_started_from_gives_its_config():
    edit_model(random_llama(), model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=None)
    edit_model("hf", num_key_value_heads=6)
    streamconv.convert("hf", "out", **MEGATRON)
    shutil.copytree("out/release", "trained", ignore=shutil.ignore_patterns("args.json", "streamconv.json"))
    write(TRACKER, "500")
    plan = streamconv.convert("trained", "back", config="out").plan
    assert plan.architecture == "mistral" and streamconv.diff("hf", "back").same


def test_a_release_in_the_older_format_is_not_mixed_with_the_new_one():
    random_llama()
    write(TRACKER, "release")
    write("out/release/mp_rank_00/model_optim_rng.pt", "older")
    with refusal(DestinationError, "mp_rank_00"):
        streamconv.convert("hf", "out", overwrite=True, **MEGATRON)


def test_a_run_that_has_trained_in_the_destination_is_left_alone():
    streamconv.convert(random_llama(), "out", **MEGATRON)
    write(TRACKER, "500\n")
    write("out/iter_0000500/__0_0.distcp", "trained")
    before = contents()
    with refusal(DestinationError, "latest_checkpointed_iteration.txt", "500"):
        streamconv.convert("hf", "out", overwrite=True, **MEGATRON)
    streamconv.convert("hf", "out", overwrite=True)
    assert contents().items() >= before.items()


@pytest.mark.parametrize("options", TARGETS)
def test_a_remote_matrix_is_fetched_once_for_all_its_chunks(options, tiny_tiles):
    tiny_tiles(40_000, 20_000)
    size = (random_llama(width=384) / "model.safetensors").stat().st_size
    streamconv.convert("hf", "expected", **options)
    with FileServer(".") as server:
        streamconv.convert(f"{server.url}/hf", "out", **options)
        assert server.bytes_sent < 1.05 * size
    assert contents() == contents("expected")
    assert sorted(path.name for path in Path().iterdir()) == ["expected", "hf", "out"]
