"""llm.c's and llama2.c's files."""

import struct
from pathlib import Path

import pytest
import torch

import streamconv
from streamconv.errors import DataError, SourceError
from streamconv.formats.discovery.run_table import RunError
from tests.support import sources
from tests.support.models import LinearGpt2, meta_logits, meta_state, nanogpt_state
from tests.support.outputs import assert_logits, assert_same_bits, tensors
from tests.support.plain import document, mentions, refusal, slots, write
from tests.support.sources import llmc_gpt2, llmc_llama


def patched(path, **changes):
    data = bytearray(Path(path).read_bytes())
    for slot, value in changes.items():
        struct.pack_into("<i", data, 4 * int(slot.removeprefix("slot")), value)
    return write(path, bytes(data))


@pytest.mark.parametrize("version", [1, 3, 4, 5])
def test_gpt2_gives_the_logits_of_a_plain_forward_pass(version):
    model = LinearGpt2().bfloat16().float()
    streamconv.convert(patched(llmc_gpt2(state=nanogpt_state(model), version=version), slot9=-77), "out")
    assert_logits(model())
    assert tensors()["transformer.ln_f.bias"].dtype == (torch.bfloat16 if version == 5 else torch.float32)
    assert document("out/config.json")["dtype"] == ("float32" if version < 4 else "bfloat16")


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (b"", ["empty"]),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", ["Git LFS"]),
        (b"<!DOCTYPE html><html>", ["web page"]),
        (b"\x01\x02\x03", ["01 02 03"]),
        (slots(20240326, 5)[:100], ["truncated"]),
        (slots(20240326, 2, 16, 100, 2, 6, 48), ["version 2", "ambiguous"]),
        (slots(20240326, 3, 16, 100, 2, 6, 48, 0), ["version 3", "ambiguous"]),
        (slots(20240326, 9, 16, 100, 2, 6, 48, 128), ["version 9"]),
        (slots(20240326, 5, 16, 100, -2, 6, 48, 128), ["impossible"]),
        (slots(20240326, 5, 16, 100, 2, 5, 48, 128), ["impossible"]),
        (slots(20240326, 5, 16, 100, 2, 6, 48, 64), ["impossible"]),
        (slots(20240326, 5, 16, 100, 2**31 - 1, 6, 48, 128), ["2,147,483,647"]),
        (slots(20240326, 5, 8192, 128256, 32, 32, 4096, 128256), ["Llama 3", "GPT-2"]),
        (slots(20240803, 3, 4, 64, 10), ["debug state"]),
        (slots(20240327, 2, 4, 64), ["debug state"]),
        (slots(20240328, 2, 5, 4), ["tokenizer"]),
        (slots(20240520, 1, 5), ["data shard"]),
        (slots(20240801, 7, 5), ["data shard"]),
        (slots(20240522, 1, 5), ["evaluation"]),
        (slots(20240527, 1, 1), ["--master-weights"]),
        ((b"24ka" + struct.pack("<i", 2)).ljust(300), ["version 2", "int8"]),
    ],
)
def test_other_files_are_named_for_what_they_are(content, names):
    write("model.bin", content)
    with refusal(SourceError, "model.bin", *names):
        streamconv.convert("model.bin", "out")


WRITERS = {
    "gpt2": llmc_gpt2,
    **{variant: lambda variant=variant: llmc_llama(meta_state(), variant) for variant in "ABC"},
    **{f"llama2c-{version}": lambda version=version: sources.llama2c(meta_state(), version) for version in (0, 1)},
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("change", [-4, 4, -2 * 3 * 48 * 4])
def test_the_size_must_be_exact(kind, change):
    path = WRITERS[kind]()
    with open(path, "r+b") as file:
        file.truncate(path.stat().st_size + change)
    with refusal(SourceError, f"{path.stat().st_size:,}", *["truncated"] * (change < 0)):
        streamconv.convert(path, "out")


@pytest.mark.parametrize(("variant", "tied"), [("A", False), ("B", False), ("C", False), ("C", True)])
def test_llama_gives_the_logits_of_interleaved_scaled_rope(variant, tied):
    state = meta_state(tied)
    plan = streamconv.convert(llmc_llama(state, variant), "out").plan
    assert_logits(meta_logits(state, 5e5, scaled=True))
    assert ("lm_head.weight" in tensors()) != tied
    assert plan.config["rms_norm_eps"].value == 1e-5
    assert ("size" in plan.config["intermediate_size"].origin) == (variant == "A")


def test_rope_scaling_can_be_set():
    streamconv.convert(llmc_llama(meta_state(), "C"), "out", set={"rope_scaling.factor": 32})
    scaling = document("out/config.json")["rope_scaling"]
    assert (scaling["factor"], scaling["rope_type"], scaling["high_freq_factor"]) == (32, "llama3", 4)


@pytest.mark.parametrize(("variant", "assumed"), [("A", {"norm_eps"}), ("C", set())])
def test_what_a_llama_header_does_not_record_is_called_assumed(variant, assumed):
    (header,) = streamconv.inspect(llmc_llama(meta_state(), variant)).source.configs
    assert header.assumed == assumed


def test_llama_refuses_b0_and_real_biases():
    llmc_llama(meta_state(), "B0")
    with refusal(SourceError, "B0"):
        streamconv.convert("model.bin", "out")
    llmc_llama(meta_state(), "B", bias=0.5)
    with refusal(DataError, "ln1b.0", "[0]", "zero"):
        streamconv.convert("model.bin", "out")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("version", [0, 1])
def test_llama2c_gives_the_logits_of_a_plain_forward_pass(version, tied):
    state = meta_state(tied)
    streamconv.convert(sources.llama2c(state, version), "out")
    assert_logits(meta_logits(state))
    assert document("out/config.json")["tie_word_embeddings"] == tied


def run_folder(step=7, done=True, **states):
    state = nanogpt_state(LinearGpt2())
    llmc_gpt2(f"log/model_{step:08d}.bin", state, version=5)
    if done:
        write(f"log/DONE_{step:08d}", b"")
    if states:
        sources.llmc_states("log", state, step, **states)
    return state


def test_a_run_folder_gives_its_newest_complete_step():
    steps = {3: run_folder(3), 7: run_folder(7), 9: run_folder(9, done=False)}
    for step, expected in ((None, 7), (3, 3), (9, 9)):
        streamconv.convert("log", "out", step=step, overwrite=True)
        assert torch.equal(tensors()["transformer.wpe.weight"], steps[expected]["transformer.wpe.weight"].bfloat16())
    steps = streamconv.inspect("log").source.steps
    assert (steps.keys(), steps[3], steps[7]) == ({3, 7, 9}, "complete", "complete")
    assert mentions(steps[9], "incomplete", "DONE")
    with refusal(RunError, "4", "step 3"):
        streamconv.convert("log", "other", step=4)


@pytest.mark.parametrize(
    "states",
    [
        {"ranks": 1},
        {"ranks": 3},
        {"ranks": 16, "shuffled": False},
        {"ranks": 7, "sharded": False},
        {"ranks": 2, "moment_size": 2},
    ],
)
def test_master_weights_are_the_float32_model(states, tiny_tiles):
    tiny_tiles(7000, 5000)
    streamconv.convert(llmc_gpt2(state=run_folder(**states)), "expected")
    streamconv.convert("log", "out", master_weights=True)
    assert_same_bits(tensors(), tensors("expected"))


@pytest.mark.parametrize(
    ("spoil", "kind", "names"),
    [
        (lambda path: path.unlink(), RunError, ["missing", "state_00000007_00002.bin"]),
        (lambda path: patched(path, slot10=6), RunError, ["00002.bin", "step 6"]),
        (lambda path: patched(path, slot4=0), RunError, ["00002.bin", "master weights"]),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), RunError, ["truncated"]),
        (lambda path: run_folder(), DataError, ["model_00000007.bin", "wte", "master weight"]),
    ],
)
def test_master_weights_need_every_rank_of_this_step(spoil, kind, names):
    run_folder(ranks=4)
    spoil(Path("log/state_00000007_00002.bin"))
    with refusal(kind, *names):
        streamconv.convert("log", "out", master_weights=True)


def test_inspect_lists_the_steps_of_a_run_that_cannot_be_converted():
    run_folder(3, done=False)
    write("log/model_00000007.bin", slots(20240326, 5, 16, 100, 2, 6, 48, 128))
    write("log/DONE_00000007", b"")
    found = streamconv.inspect("log")
    assert (list(found.source.steps), "truncated" in found.obstacle) == ([3, 7], True)


def test_a_folders_one_model_is_known_by_its_content():
    llmc_gpt2("in/gpt2_124M.bin")
    write("in/gpt2_124M_debug_state.bin", slots(20240327, 2, 4, 64))
    assert streamconv.inspect("in").source.place.name == "gpt2_124M.bin"
