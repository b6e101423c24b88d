"""What files record about themselves shows a renamed rank and a stale final model."""

import shutil

import pytest
import torch

import streamconv
from streamconv.errors import SourceError
from streamconv.formats.discovery.run_table import RunError
from tests.support.adapters import adapt
from tests.support.models import meta_logits, meta_state
from tests.support.outputs import assert_logits, load, logits
from tests.support.plain import refusal, swap, write
from tests.support.sources import hf_folder, meta


def test_swapped_ranks_are_known_by_the_names_in_their_zips():
    meta(meta_state(), ranks=2)
    swap("checkpoint/consolidated.00.pth", "checkpoint/consolidated.01.pth")
    with refusal(SourceError, "consolidated.00", "consolidated.01"):
        streamconv.convert("checkpoint", "out")


def test_ranks_that_were_saved_under_names_of_another_kind_are_accepted():
    meta(state := meta_state(), ranks=2)
    for rank in range(2):
        torch.save(torch.load(path := f"checkpoint/consolidated.0{rank}.pth"), f"part-{1 - rank}.pth")
        shutil.move(f"part-{1 - rank}.pth", path)
    streamconv.convert("checkpoint", "out")
    assert_logits(meta_logits(state))


def record_step(folder, step):
    write(f"{folder}/trainer_state.json", {"epoch": 1.0, "global_step": step, "log_history": [{"step": 1}]})


@pytest.mark.parametrize("step", [20, 25])
def test_a_final_model_is_taken_unless_a_step_is_newer(step):
    record_step(hf_folder("llama", "run"), step)
    record_step(hf_folder("llama", "run/checkpoint-20"), 20)
    streamconv.convert("run", "out")
    assert_logits(logits("run"))

    record_step(hf_folder("llama", "run/checkpoint-30"), 30)
    with refusal(RunError, step, "trainer_state.json", "run/checkpoint-30"):
        streamconv.convert("run", "other")
    streamconv.convert("run/model.safetensors", "named")
    assert_logits(logits("run"), "named")
    streamconv.convert("run", "chosen", step=30)
    assert_logits(logits("run/checkpoint-30"), "chosen")


def test_a_stale_final_adapter_is_refused():
    base = load(hf_folder("llama", "base"))
    for folder, step in (("run", 10), ("run/checkpoint-30", 30)):
        adapt(base, folder, target_modules=["q_proj"])
        record_step(folder, step)
    with refusal(RunError, "trainer_state.json", "10", "30"):
        streamconv.convert("base", "out", lora="run")


def test_a_final_folder_takes_the_step_that_the_run_records():
    hf_folder("llama", "run/final")
    record_step("run", 10)
    record_step(hf_folder("llama", "run/checkpoint-30"), 30)
    with refusal(RunError, "trainer_state.json", "10", "30"):
        streamconv.convert("run", "out")
