"""What --overwrite removes, replaces and leaves, and what it refuses."""

import os
import shutil
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import streamconv
from streamconv.errors import DestinationError
from streamconv.options import Options
from streamconv.verbs.plan import plan as plan_for
from tests.support.numpy_models import random_llama
from tests.support.plain import contents, noted, raised, refusal, write
from tests.support.publishing import (
    ENCODER,
    INDEX,
    SHARDS,
    UNET,
    fill,
    interrupt,
    lone_file,
    pipeline,
    plan_of,
    run,
    sharded,
    staged,
    stop_before_moving,
    weights,
)
from tests.support.servers import FileServer

NOBODY = 65534
OLD_PIPELINE = {
    "model_index.json": {"_class_name": "P", "unet": ["d", "U"], "vae": ["d", "V"], "scheduler": ["d", "S"]},
    "unet/config.json": "old",
    "unet/diffusion_pytorch_model-00001-of-00002.safetensors": "old",
    "unet/diffusion_pytorch_model.safetensors.index.json": "old",
    "vae/config.json": "old",
    "vae/diffusion_pytorch_model.fp16.bin": "old",
    "scheduler/scheduler_config.json": "old",
}
OLD_MODELS = {
    "pipeline": OLD_PIPELINE,
    "sentence-transformers": {
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "./2_Dense/"}],
        "sentence_bert_config.json": "old",
        "config.json": "old",
        "pytorch_model.bin": "old",
        "1_Pooling/config.json": "old",
        "2_Dense/model.safetensors": "old",
    },
    "adapter": ["adapter_config.json", "adapter_model.safetensors", "additional_chat_templates/tools.jinja"],
    "shards of any name": {INDEX: {"weight_map": {"a": "part.safetensors", "b": "notes.txt"}}, "part.safetensors": ""},
    "variants": ["model.fp16.safetensors", "consolidated.safetensors", "generation_config.json", "vocab.json"],
}
MINE = ["notes.txt", "model.bin", "checkpoint-5/config.json", "checkpoint-5/model.safetensors", "vae/notes.txt"]
MINE += ["prompts/mine.jinja", "mine.jinja", "additional_chat_templates/notes.txt"]


def result_of(plan):
    run(plan, "expected")
    return contents("expected")


@contextmanager
def refused_untouched(*names):
    before = contents(".")
    with refusal(DestinationError, *names) as caught:
        yield caught
    assert contents(".") == before


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("new", [sharded, pipeline])
@pytest.mark.parametrize("old", OLD_MODELS)
def test_the_old_model_goes_and_nothing_else(old, new):
    plan = new()
    fill("out", MINE)
    mine = contents()
    fill("out", OLD_MODELS[old])
    with refused_untouched("--overwrite") as caught:
        run(plan)
    statuses = {f"{'replace' if name in plan.names else 'remove'} {name}" for name in OLD_MODELS[old]}
    assert set(caught.value.details) == statuses
    foreseen = plan_for(plan, "out", Options(overwrite=True)).notes
    notes = run(plan, overwrite=True).plan.notes
    assert contents() == result_of(plan) | mine
    removed = sorted(set(OLD_MODELS[old]) - set(plan.names))
    (note,) = notes
    assert (note.kind, note.partition(": ")[2], foreseen) == ("output", ", ".join(removed), notes)
    assert all(any(path.iterdir()) for path in Path("out").rglob("*") if path.is_dir())


def test_plan_says_what_convert_would_refuse():
    fill("out", ["model.safetensors", "config.json"])
    planned = plan_for(sharded(), "out", Options())
    (note,) = planned.notes
    assert noted([note], "output", "--overwrite", "remove model.safetensors", "replace config.json")
    assert (planned.destination, planned.disk_free > 0) == ("out", True)


def test_other_files_that_are_replaced_or_may_mislead_are_named():
    fill("out", ["model.safetensors", "README.md", "best.safetensors"])
    notes = run(plan_of(SHARDS, {"README.md": "new"}), overwrite=True).plan.notes
    _, replaced, left = notes
    assert noted(notes, "output", "README.md") == [replaced]
    assert noted(notes, "output", "loader", "best.safetensors") == [left]
    assert sorted(os.listdir("out")) == ["README.md", "best.safetensors", *SHARDS]


@pytest.mark.parametrize("name", ["model.1000.safetensors", "model.5.safetensors", "consolidated.1000.safetensors"])
def test_numbered_steps_are_no_old_model(name):
    streamconv.convert(random_llama(), "out")
    step = write(f"out/{name}", "a step")
    streamconv.convert("hf", "out", overwrite=True)
    assert step.read_text() == "a step"


def test_a_run_folder_keeps_its_config_and_tokenizer():
    fill("run", ["config.json", "tokenizer.json", "vocab.json", "checkpoint-4/model.safetensors"])
    plan = plan_of(SHARDS, {}, source=weights("run/checkpoint-5/model.safetensors"))
    before = contents("run")
    with refused_untouched("--overwrite") as caught:
        run(plan, "run")
    assert caught.value.details == []
    (note,) = run(plan, "run", overwrite=True).plan.notes
    assert contents("run") == before | result_of(plan)
    assert noted([note], "output", "loader", "config.json, tokenizer.json, vocab.json")


def test_without_a_model_a_file_in_the_way_is_kept_under_another_name():
    plan = sharded()
    expected = result_of(plan)
    fill("out", ["config.json", "config.json.replaced"])
    before = contents()
    shutil.copy("expected/tokenizer.json", "out")
    with refused_untouched("config.json.replaced-2", "--overwrite"):
        run(plan)
    (note,) = run(plan, overwrite=True).plan.notes
    assert contents() == expected | {
        "config.json.replaced": before["config.json.replaced"],
        "config.json.replaced-2": before["config.json"],
    }
    assert noted([note], "output", "config.json.replaced-2")


@pytest.mark.parametrize(
    "name",
    [
        "adapter_config.json",
        "modules.json",
        "model_index.json",
        "streamconv.json",
        "pytorch_model.bin.index.json",
        "special_tokens_map.json",
        "additional_chat_templates/tools.jinja",
    ],
)
@pytest.mark.parametrize("overwrite", [False, True])
def test_without_a_model_a_file_that_would_mislead_is_refused(name, overwrite):
    plan = sharded()
    fill("out", [name, "generation_config.json"])
    with refused_untouched("loader") as caught:
        run(plan, overwrite=overwrite)
    assert caught.value.details == [name]


def test_an_adapter_replaces_an_adapter_but_not_its_base():
    plan = plan_of(["adapter_model.safetensors"], {"adapter_config.json": {}})
    fill("out", ["adapter_model.bin", "adapter_config.json", "vocab.json"])
    run(plan, overwrite=True)
    assert contents() == result_of(plan)
    fill("out", ["model.safetensors", "config.json"])
    with refused_untouched("adapter") as caught:
        run(plan, overwrite=True)
    assert caught.value.details == ["model.safetensors"]


def test_weights_under_a_name_that_no_library_knows_replace_a_model():
    fill("out", ["model.safetensors"])
    run(plan_of(["w.safetensors"], {}), overwrite=True)
    assert os.listdir("out") == ["w.safetensors"]


def test_stale_shards_go_from_every_folder_that_gets_weights():
    fill("out", ["config.json", "extras/deep/model.safetensors"])
    mine = contents()
    fill("out", ["text/encoder/model.safetensors", "text/encoder/config.json", "text/encoder/vocab.json"])
    run(pipeline(), overwrite=True)
    assert contents() == result_of(pipeline()) | mine


@pytest.mark.parametrize("listing", ["not JSON", "[" * 100_000, {"unet": 1}, [1], {"a\0b": ["d", "U"]}], ids=range(5))
@pytest.mark.parametrize("name", ["modules.json", "model_index.json"])
def test_a_listing_that_cannot_be_read_names_no_folder(name, listing):
    fill("out", {name: listing, "model.safetensors": "old", "unet/model.safetensors": "mine"})
    run(sharded(), overwrite=True)
    assert contents().keys() == {*sharded().names, "unet/model.safetensors"}


def test_nothing_outside_the_destination_is_removed():
    fill("shared", ["config.json", "model.safetensors", "inner/model.safetensors"])
    before = contents("shared")
    paths = ["../shared", os.path.abspath("shared"), "unet", "vae", "other/inner", "vae/..", "notes.txt"]
    fill("out", {"modules.json": [{"path": path} for path in paths], "notes.txt": "mine"})
    for name in ("unet", "vae", "other"):
        os.symlink("../shared", f"out/{name}")
    os.symlink("../shared/model.safetensors", "out/model.safetensors")
    run(pipeline(), overwrite=True)
    assert contents("shared") == before
    assert [path.name for path in Path("out").iterdir() if path.is_symlink()] == ["other"]
    os.unlink("out/other")
    os.unlink("out/notes.txt")
    assert contents() == result_of(pipeline())


OBSTACLES = {
    ("text", "file"): lambda: write("out/text", "mine"),
    ("text/encoder", "link"): lambda: os.symlink("../../elsewhere", write("out/text/x", "").with_name("encoder")),
    ("extras", "link"): lambda: os.symlink("nowhere", "out/extras"),
    ("unet/config.json", "folder"): lambda: write("out/unet/config.json/mine", "mine"),
}


@pytest.mark.parametrize("obstacle", OBSTACLES, ids=" ".join)
def test_what_is_in_the_way_of_a_folder_or_a_file_is_refused(obstacle):
    plan = pipeline()
    fill(".", ["out/model.safetensors", "elsewhere/config.json"])
    OBSTACLES[obstacle]()
    with refused_untouched(*obstacle):
        run(plan, overwrite=True)


def test_a_subfolder_on_another_mount_is_refused(monkeypatch):
    plan = pipeline()
    fill("out", OLD_PIPELINE)
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "unet")
    with refused_untouched("unet", "read-only"):
        run(plan, overwrite=True)


@pytest.mark.parametrize("source", [UNET, "vae/diffusion_pytorch_model.safetensors", "text/w.safetensors"])
def test_the_source_is_safe_in_any_subfolder(source):
    plan = pipeline(source=weights(f"out/{source}"))
    fill("out", OLD_PIPELINE)
    with refused_untouched("source", source):
        run(plan, overwrite=True)


@pytest.mark.parametrize("route", ["out/vae/config.json", "link", "out/scheduler/large.onnx"])
def test_no_link_on_the_way_to_an_input_is_removed(route):
    fill("out", {"model_index.json": OLD_PIPELINE["model_index.json"], "vae/model.safetensors": "old"})
    weights()
    os.symlink(write("source/large.onnx", "mine").resolve(), "out/vae/config.json")
    os.symlink("out/vae/config.json", "link")
    os.symlink("../source", "out/scheduler")
    plan = plan_of(SHARDS, {"copy": Path(route)})
    with refused_untouched("source", route):
        run(plan, overwrite=True)


def test_a_remote_source_may_replace_a_model():
    weights()
    fill("out", ["model.safetensors"])
    with FileServer("source") as server:
        run(sharded(source=f"{server.url}/w.safetensors"), overwrite=True)
    assert contents() == result_of(sharded())


def test_a_source_in_the_staging_folder_is_not_swept_away():
    plan = sharded(source=weights(".out.streamconv-partial/old/w.safetensors"))
    with refusal(DestinationError, "source", "old/w.safetensors"):
        run(plan)
    assert os.path.exists(".out.streamconv-partial/old/w.safetensors")


def test_a_destination_that_fills_during_the_run_is_rerandom_llama():
    with raised(DestinationError, "--overwrite"):
        run(sharded(), progress=lambda *_: write("out/config.json", "mine"))
    assert Path("out/config.json").read_text() == "mine"
    assert run(sharded(), overwrite=True).bytes_written == 0


def test_an_empty_file_and_a_folders_own_litter_do_not_count():
    write("out.bin", "")
    run(lone_file(), "out.bin")
    with refusal(DestinationError, "out.bin", "--overwrite"):
        run(lone_file(), "out.bin")
    fill("out", [".DS_Store", "unet/.DS_Store"])
    run(pipeline())
    assert contents().keys() == {*pipeline().names, ".DS_Store", "unet/.DS_Store"}


@pytest.mark.parametrize("stop", [None, ENCODER, "model_index.json"])
def test_a_replaced_file_keeps_its_mode(stop):
    fill("out", OLD_PIPELINE | {UNET: "old"})
    modes = {UNET: 0o600, "model_index.json": 0o440, "unet": 0o750}
    for name, wanted in modes.items():
        os.chmod(f"out/{name}", wanted)
    if stop:
        stop_before_moving(stop, pipeline(), overwrite=True)
        staged("model_index.json").unlink()
    notes = run(pipeline(), overwrite=True).plan.notes
    assert {name: mode(f"out/{name}") for name in modes} == modes
    assert mode(f"out/{ENCODER}") == mode(write("fresh", ""))
    assert "vae/config.json" in notes[0]


def test_a_lone_file_keeps_its_mode():
    write("out", "old").chmod(0o640)
    run(lone_file(), overwrite=True)
    assert (mode("out"), os.path.getsize("out")) == (0o640, lone_file().size)


@pytest.fixture
def as_a_user(monkeypatch):
    """Permissions do not stop root, who therefore becomes nobody, in a folder that nobody can reach."""

    @contextmanager
    def become(owning="*"):
        run(pipeline(), "expected")  # imports all that is needed, which nobody may be unable to read
        if os.geteuid() != 0:
            yield
            return
        for path in [Path(), *Path().rglob(owning)]:
            os.chown(path, NOBODY, -1)
        os.setresuid(NOBODY, NOBODY, 0)
        try:
            yield
        finally:
            os.setresuid(0, 0, 0)

    if not hasattr(os, "setresuid"):
        pytest.skip("needs setresuid")
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.chdir(folder)
        yield become


def never(*_):
    raise AssertionError("the work began")


@pytest.mark.parametrize("folder", ["out", "out/unet", "out/vae", "out/text"])
def test_an_unwritable_folder_is_found_before_the_work(as_a_user, folder):
    fill("out", OLD_PIPELINE | {"text/notes.txt": "mine"})
    os.chmod(folder, 0o555)
    with as_a_user(), refused_untouched(f"{folder}:", "permission"):
        run(pipeline(), overwrite=True, progress=never)


@pytest.mark.parametrize("destination", ["locked/new/out", "locked/old.bin"])
def test_an_unwritable_parent_is_named(as_a_user, destination):
    write("locked/old.bin", "old").parent.chmod(0o555)
    with as_a_user(), refused_untouched("locked:", "permission"):
        run(lone_file(), destination, overwrite=True, progress=never)


def test_a_folder_in_an_unwritable_parent_is_staged_inside(as_a_user):
    fill("locked/out", OLD_PIPELINE)
    os.chmod("locked", 0o555)
    with as_a_user():
        run(pipeline(), "locked/out", overwrite=True)
    assert contents("locked/out") == contents("expected")


def test_a_folder_that_becomes_unwritable_loses_nothing(as_a_user):
    fill("out", OLD_PIPELINE)
    before = contents()
    with as_a_user(), raised(DestinationError, "out/vae", "permission"):
        run(pipeline(), overwrite=True, progress=lambda *_: os.chmod("out/vae", 0o555))
    assert contents() == before


def test_another_users_file_in_a_sticky_folder_is_found_before_the_work(as_a_user):
    if os.geteuid() != 0:
        pytest.skip("needs two users")
    fill("out", ["model.safetensors"])
    os.chmod("out", 0o1777)
    with as_a_user(owning="w.safetensors"), refused_untouched("model.safetensors", "owner"):
        run(pipeline(), overwrite=True, progress=never)
    os.chown("out/model.safetensors", NOBODY, -1)
    shutil.rmtree("expected")
    with as_a_user(owning="w.safetensors"):
        run(pipeline(), overwrite=True)
    assert contents() == contents("expected")


def test_a_staged_file_that_may_not_be_written_is_staged_again(as_a_user):
    with as_a_user():
        interrupt(pipeline(), 0.3)
        staged(UNET).chmod(0o444)
        run(pipeline())
    assert contents() == contents("expected")


def test_a_file_where_a_parent_should_be():
    plan = sharded()
    write("file", "mine")
    with refused_untouched("file:", "folder"):
        run(plan, "file/out")


def test_ema_weights_are_no_old_model():
    streamconv.convert(random_llama(), "out")
    averaged = write("out/model.ema.safetensors", "other weights")
    streamconv.convert("hf", "out", overwrite=True)
    assert averaged.read_text() == "other weights"
