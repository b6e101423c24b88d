"""Which step of a run folder is read. Each model holds its own path's number, so the choice shows in the values."""

import io
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save

import streamconv
from streamconv.errors import ReadOptionError, SourceError
from streamconv.formats.discovery.run_table import RunError
from streamconv.formats.discovery.subfolders import NoModelError
from tests.support.distributed import save_dcp
from tests.support.plain import mentions, noted, refusal, write
from tests.support.sources import hf_model


def pickled(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def run_folder(listing):
    """`PATH:TEXT` is a text file, `PATH/` a DCP, and `PATH!` is cut short. Returns the models' paths, by value."""
    paths = listing.split()
    for value, path in enumerate(paths):
        state = {"weight": torch.full((2,), float(value))}
        name, is_text, text = f"in/{path}".removesuffix("!").partition(":")
        if is_text:
            write(name, text + "\n")
        elif name.endswith("/"):
            save_dcp(name, state, 2)
            if path.endswith("!"):
                os.remove(f"{name}.metadata")
        else:
            content = save(state) if name.endswith(".safetensors") else pickled(state)
            write(name, content[:-3] if path.endswith("!") else content)
    return paths


def chosen(listing, **options):
    paths = run_folder(listing)
    streamconv.convert("in", "out", **options)
    return paths[int(load_file("out/model.safetensors")["weight"][0])]


TRACKER = "latest_checkpointed_iteration.txt"
RUNS = {
    "Trainer": "checkpoint-12/model.safetensors checkpoint-8/model.safetensors runs/log.txt:",
    "Trainer, cut short": "checkpoint-8/model.safetensors checkpoint-12/model.safetensors!",
    "Trainer, not begun": "checkpoint-8/model.safetensors checkpoint-12/config.json:{}",
    "Trainer, no index yet": "checkpoint-8/model.safetensors checkpoint-9/model-00001-of-00002.safetensors",
    "Trainer, no state yet": (
        "checkpoint-8/model.safetensors checkpoint-8/trainer_state.json:{} checkpoint-12/model.safetensors"
    ),
    "Trainer, final": "model.safetensors checkpoint-8/model.safetensors",
    "Trainer, final and sharded": "pytorch_model_fsdp_0/ checkpoint-8/pytorch_model_fsdp_0/",
    "Trainer, final in a folder": "final_model/model.safetensors checkpoint-8/model.safetensors",
    "Trainer, FSDP": "checkpoint-8/pytorch_model_fsdp_0/ checkpoint-8/optimizer_0/ checkpoint-9/pytorch_model_fsdp_0/!",
    "Trainer, DeepSpeed": (
        "checkpoint-8/global_step8/w.pt checkpoint-8/latest:global_step8 checkpoint-9/global_step9/w.pt"
    ),
    "Trainer, staging": "checkpoint-8/model.safetensors tmp-checkpoint-12/model.safetensors",
    "files and data": "model_100.pt train.bin:tokens",
    "accelerate": "checkpoints/checkpoint_10/model.safetensors checkpoints/checkpoint_9/model.safetensors",
    "DeepSpeed": "global_step9/w.pt global_step10/w.pt latest:global_step9",
    "DeepSpeed, own tag": "best/w.pt global_step10/w.pt latest:best",
    "DeepSpeed, gathered": "model.safetensors global_step10/w.pt latest:global_step10",
    "Megatron": f"iter_0000500/ iter_0000600/ {TRACKER}:500 latest_train_state.pt",
    "Megatron, release": f"release/ iter_0000600/ {TRACKER}:release",
    "Megatron, no tracker": "iter_0000600/ iter_0000500/ iter_0000700/!",
    "verl": f"global_step_5/actor/w.pt global_step_5/critic/w.pt global_step_6/actor/w.pt {TRACKER}:5",
    "torchtitan": "step-1000/ step-900/ step-1100/!",
    "torchtitan's dump folder": "checkpoint/step-10/ checkpoint/step-9/ tb/events:",
    "Lightning": "epoch=1-step=100.ckpt epoch=0-step=50.ckpt epoch=2-step=150.ckpt!",
    "Lightning, by epoch": "epoch=10-val_loss=0.31.ckpt epoch=9-val_loss=0.52.ckpt",
    "Lightning, last": "last.ckpt epoch=0-step=50.ckpt",
    "Lightning, last cut short": "epoch=0-step=50.ckpt last.ckpt!",
    "Lightning's logs": (
        "lightning_logs/version_0/checkpoints/epoch=0-step=5.ckpt lightning_logs/version_1/metrics.csv:"
    ),
    "Lightning, DeepSpeed": "epoch=0-step=5.ckpt/checkpoint/w.pt epoch=0-step=5.ckpt/latest:checkpoint",
    "files": "model_1000.pt model_900.pt model_1100.pt! optim_1000.pt best.pt",
    "files from zero": "model_2.pt model_0.pt model_1.pt",
    "files, final": "model_final.pt model_900.pt model_1000.pt",
    "files, another's final": "model_1000.pt model_900.pt ema_last.pt optimizer_last.pt",
    "files, usual name": "ckpt.pt ckpt_900.pt ckpt_1000.pt",
    "files, bare stem": "model.pth model_1.pth model_2.pth",
    "files, the second cut short": "model_1.pt model_2.pt!",
    "files and their averages": "model_2.pt model_1.pt ema_model_3.pt ema_model_4.pt",
    "LitGPT": "final/lit_model.pth step-00000100/lit_model.pth",
    "a model beside checkpoints": "model/model.pt checkpoints/step_5.pt",
    "Lightning, with an average": "epoch=0-step=500.ckpt ema-epoch=1-step=600.ckpt",
    "Lightning, with a metric": "epoch=1-step=900-loss_step=2.ckpt epoch=0-step=500-loss_step=3.ckpt",
    "DeepSpeed, own numbers": "ds_100/w.pt ds_200/w.pt latest:/scratch/ds_100/",
    "exports beside folders": "step_20/model.pt step_10/model.pt hf_step_20/model.safetensors hf/model.safetensors",
    "folders": "epoch_10/model.pt epoch_9/model.pt",
    "a model beside folders": "mine.pt epoch_10/model.pt",
    "losses beside folders": "epoch_10/model.pt optimizer.pt",
}


@pytest.mark.parametrize("listing", RUNS.values(), ids=RUNS)
def test_the_first_of_these_is_the_default(listing):
    assert chosen(listing) == listing.split()[0]


@pytest.mark.parametrize(
    ("kind", "step", "path"),
    [
        ("Trainer", 8, "checkpoint-8/model.safetensors"),
        ("Trainer, final", 8, "checkpoint-8/model.safetensors"),
        ("Trainer, no state yet", 12, "checkpoint-12/model.safetensors"),
        ("Trainer, DeepSpeed", 8, "checkpoint-8/global_step8/w.pt"),
        ("Megatron", 600, "iter_0000600/"),
        ("Megatron, release", 600, "iter_0000600/"),
        ("torchtitan's dump folder", 9, "checkpoint/step-9/"),
        ("Lightning, last", 50, "epoch=0-step=50.ckpt"),
        ("files", 900, "model_900.pt"),
    ],
)
def test_a_step_can_be_chosen(kind, step, path):
    assert chosen(RUNS[kind], step=step) == path


def test_the_steps_are_listed_and_the_choice_is_told():
    run_folder(RUNS["torchtitan"])
    source = streamconv.inspect("in").source
    assert (source.steps.keys(), source.steps[900], source.steps[1000]) == ({900, 1000, 1100}, "complete", "complete")
    assert mentions(source.steps[1100], "incomplete", ".metadata")
    assert source.notes == noted(source.notes, "step", 1000) + noted(source.notes, "source", 1100, ".metadata")
    assert len(source.notes) == 2


def test_a_final_model_tells_of_the_steps():
    run_folder(RUNS["Trainer, final"])
    source = streamconv.inspect("in").source
    assert source.steps == {8: "complete"}
    assert noted(source.notes, "source", 8, "--step")


@pytest.mark.parametrize(
    ("listing", "kind", "names"),
    [
        (f"iter_0000500/ {TRACKER}:600", RunError, [TRACKER, 600]),
        ("latest:global_step3", RunError, ["latest", "global_step3"]),
        ("latest:../elsewhere", RunError, ["latest", "elsewhere"]),
        ("step-1/!", RunError, ["incomplete", ".metadata"]),
        ("epoch=0-step=5.ckpt epoch=0-step=5-v1.ckpt", RunError, ["step=5.ckpt", "step=5-v1.ckpt"]),
        ("epoch=0-step=5.ckpt last.ckpt last-v1.ckpt", RunError, ["last.ckpt", "last-v1.ckpt"]),
        ("model_1.pt model_2.pt critic_1.pt critic_2.pt", RunError, ["critic_1.pt", "critic_2.pt"]),
        ("gen-epoch=0-step=5.ckpt disc-epoch=0-step=6.ckpt", SourceError, ["gen-epoch", "disc-epoch"]),
        ("epoch_1_step_900.pt epoch_2_step_100.pt", RunError, ["epoch_1_step_900.pt", "epoch_2_step_100.pt"]),
        ("checkpoint-5/model.pt ema.pt", RunError, ["ema.pt", "--step"]),
        ("checkpoint-5/model.pt lora_final/model.pt", RunError, ["lora_final"]),
        ("step-100/model.pt epoch-3/model.pt", RunError, ["epoch-3"]),
        ("step-100/model.pt step-200-unsharded/model.pt", RunError, ["step-200-unsharded"]),
        (f"iter_0000500/ {TRACKER}:", RunError, [TRACKER]),
        ("rank0_step_1.pt rank1_step_1.pt", SourceError, ["rank0_step_1.pt", "rank1_step_1.pt"]),
        ("seed1_step_10.pt seed2_step_20.pt", SourceError, ["seed1_step_10.pt", "seed2_step_20.pt"]),
        ("model_1.pt llama.pt", RunError, ["llama.pt"]),
        ("pytorch_model_fsdp_0/ pytorch_model_fsdp_1/", NoModelError, ["fsdp_0", "fsdp_1"]),
        ("version_0/checkpoints/last.ckpt version_1/checkpoints/last.ckpt", NoModelError, ["version_0", "version_1"]),
    ],
)
def test_a_run_with_no_one_default_is_refused(listing, kind, names):
    run_folder(listing)
    with refusal(kind, *names):
        streamconv.convert("in", "out")


def test_numbered_parts_of_one_model_are_not_steps():
    for number in range(2):
        write(f"in/model_{number}.pt", pickled({f"layers.{number}.weight": torch.ones(2)}))
    with refusal(SourceError, "model_0.pt", "model_1.pt"):
        streamconv.convert("in", "out")


def test_another_model_beside_the_steps_is_not_the_final_one():
    run_folder("checkpoint-5/model.pt")
    write("in/projector.bin", pickled({"projector.weight": torch.ones(2)}))
    with refusal(RunError, "projector.bin"):
        streamconv.convert("in", "out")
    assert streamconv.convert("in", "out", step=5).plan.source.place.name == "model.pt"


def test_a_last_checkpoint_that_is_older_than_a_step_is_ignored():
    for name, step in (("last.ckpt", 2), ("epoch=2-step=6.ckpt", 6)):
        write(f"in/{name}", pickled({"state_dict": {"weight": torch.ones(2)}, "global_step": step}))
    source = streamconv.inspect("in").source
    assert source.place.name == "epoch=2-step=6.ckpt"
    assert noted(source.notes, "source", "in/last.ckpt", 2)


def test_a_damaged_step_is_refused_and_not_ignored():
    run_folder("step-1/ step-2/")
    Path("in/step-2/__1_0.distcp").unlink()
    with refusal(RunError, "__1_0.distcp", "missing", "--step"):
        streamconv.convert("in", "out")


@pytest.mark.parametrize("home", ["in", "in/checkpoint-8"])
def test_the_config_may_be_in_any_folder_on_the_way(home):
    model = hf_model("llama")
    save_dcp("in/checkpoint-8/pytorch_model_fsdp_0", {"model": model.state_dict()}, 2)
    model.config.save_pretrained(home)
    for source in ("in", "in/checkpoint-8", "in/checkpoint-8/pytorch_model_fsdp_0"):
        assert streamconv.inspect(source).architecture == "llama"


def test_only_a_run_has_steps():
    run_folder("model.safetensors")
    with refusal(ReadOptionError, "--step"):
        streamconv.convert("in", "out", step=3)
