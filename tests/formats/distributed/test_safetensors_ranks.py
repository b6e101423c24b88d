"""Ranks that torch's HuggingFaceStorageWriter saved, in the folders of the trainers that use it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import Replicate, Shard

import streamconv
from streamconv.errors import DataError, MismatchError, ReadOptionError, SourceError
from tests.support.distributed import save_dcp
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import assert_logits, assert_same_bits, logits, tensors
from tests.support.plain import refusal, write
from tests.support.quantizers import fp8, named
from tests.support.safetensors_ranks import by_rows, save_slices
from tests.support.servers import FileServer
from tests.support.sources import hf_model


def odd_state():
    """Some have fewer rows than there are ranks, so that slices are empty."""
    shapes = {"a.weight": (13, 7), "a.bias": (5,), "b.weight": (2, 9, 3), "c.weight": (1, 4), "none": (0, 3)}
    state = {name: torch.randn(shape) for name, shape in shapes.items()}
    return state | {"d.weight": torch.randn(6, 8).to(torch.float8_e4m3fn), "ids": torch.arange(9)}


def converted(source="in", **options):
    streamconv.convert(source, "out", overwrite=True, **options)
    return tensors()


def whole(name, tensor):
    return None


def hybrid(name, tensor):
    return [Replicate(), Shard(0)]


def tensor_parallel(name, tensor):
    return [Shard(int("o_proj" in name or "down_proj" in name))] if tensor.dim() == 2 else None


def by_layer(state):
    return {name: 2 if "layers.1" in name else 3 if "lm_head" in name else 1 for name in state}


@pytest.fixture
def llama():
    model = hf_model("llama")
    model.save_pretrained("hf")
    return model.state_dict()


def handmade(name, origin, tensor):
    record = json.dumps({"weight": {"saved_offsets": origin}})
    save_file({"weight": tensor}, write(f"in/{name}.safetensors", b""), {"DCP_SHARDING_INFO": record})


@pytest.mark.parametrize(
    ("mesh", "placements"),
    [
        ((1,), by_rows),
        ((4,), by_rows),
        ((3,), lambda name, tensor: [Shard(tensor.dim() - 1)]),
        ((2,), whole),
        ((12,), whole),
        ((2, 3), hybrid),
        ((2, 3), lambda name, tensor: [Shard(0), Shard(1) if tensor.dim() > 1 else Replicate()]),
    ],
)
def test_slices_are_joined(mesh, placements, tiny_tiles):
    tiny_tiles(64, 32)
    state = odd_state()
    files = save_slices("in", state | {"step": torch.tensor(3.0)}, mesh, lambda n, t: t.dim() and placements(n, t))
    for source in ("in", files[0], files[-1]):
        assert_same_bits(converted(source), state | {"step": torch.tensor(3.0)})
    streamconv.verify("in", "out")
    with safe_open("out/model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize(
    ("mesh", "placements"), [((3,), by_rows), ((2, 2), hybrid), ((2,), tensor_parallel), ((3,), whole)]
)
@pytest.mark.parametrize("has_parts", [False, True])
def test_the_model_computes_alike_and_needs_each_file(llama, mesh, placements, has_parts):
    files = save_slices("in", llama, mesh, placements, by_layer(llama) if has_parts else None)
    streamconv.convert("in", "out", config="hf/config.json")
    assert_logits(logits("hf"))
    for file in files:
        file.rename("aside")
        with refusal((SourceError, MismatchError)):
            streamconv.plan("in", "other", config="hf/config.json")
        Path("aside").rename(file)


@pytest.mark.parametrize(
    ("mesh", "placements"), [((2,), by_rows), ((4,), by_rows), ((2, 2), hybrid), ((2,), whole), ((2,), tensor_parallel)]
)
def test_the_last_rank_is_missed_without_a_config(mesh, placements):
    files = save_slices("in", state := hf_model("llama", num_hidden_layers=4).state_dict(), mesh, placements)
    assert_same_bits(converted(), state)
    files[-1].unlink()
    with refusal(ReadOptionError, "ranks", "missing"):
        converted()


def test_a_model_of_no_known_layout_needs_its_config_unless_its_norms_are_cut():
    state = {
        "blocks.0.mix.weight": torch.randn(4, 4),
        "blocks.0.norm.weight": torch.randn(4),
        "norm.weight": torch.randn(4),
    }
    save_slices("in", state, (2,))
    assert_same_bits(converted(), state)
    save_slices("in", state, (2,), tensor_parallel)
    with refusal(ReadOptionError, "ranks", "--unchecked"):
        converted()
    assert_same_bits(converted(unchecked=True), state)


def test_a_missing_file_of_the_last_rank_shows_without_a_config(llama):
    files = save_slices("in", llama, (2,), parts=by_layer(llama))
    files[-1].unlink()
    with refusal(ReadOptionError, "rank 2", "3", "--unchecked"):
        converted()
    files[2].unlink()
    with refusal(ReadOptionError, "3", "--unchecked"):
        converted()


def test_the_first_ranks_file_alone_is_no_smaller_model(llama):
    shutil.copy(save_slices("in", llama, (2,))[0], "alone.safetensors")
    for options in ({}, {"unchecked": True}, {"from_": "none"}):
        with refusal(ReadOptionError, "input_layernorm.weight", "24", "--ignore-key"):
            converted("alone.safetensors", **options)
    assert len(converted("alone.safetensors", ignore_key=["DCP_SHARDING_INFO"], unchecked=True)) == len(llama)
    shutil.copy(save_slices("in", llama, (2,), tensor_parallel)[0], "alone.safetensors")
    with refusal(ReadOptionError, "ranks", "--unchecked"):
        converted("alone.safetensors")


def test_an_adapters_factors_show_a_missing_rank():
    state = {"q.lora_A.weight": torch.randn(4, 6), "q.lora_B.weight": torch.randn(8, 4)}
    files = save_slices("in", state, (2,))
    assert_same_bits(converted(), state)
    files[-1].unlink()
    with refusal(ReadOptionError, "q.lora_A.weight", "2", "--ignore-key"):
        converted()


def test_a_rank_that_had_nothing_to_write_needs_the_class_or_the_option(llama):
    last = save_slices("in", llama, (2,))[-1]
    last.rename(last.with_name(last.name.replace("shard-00002", "shard-00003")))
    with refusal(ReadOptionError, "rank 2", "--unchecked"):
        converted()
    assert_same_bits(converted(unchecked=True), llama)
    assert_same_bits(converted(config="hf/config.json"), llama)


@pytest.mark.parametrize(
    ("path", "content", "named"),
    [
        ("optim/__2_0.distcp", b"", "optimizer"),
        (".incomplete", b"", ".incomplete"),
        ("model/.hf_metadata/fqn_to_file_index_mapping.json", {"a.weight": 1, "z.weight": 1}, "z.weight"),
    ],
)
def test_automodels_other_files_show_a_missing_rank(path, content, named):
    save_slices("step/model", state := odd_state(), (2,))
    write("step/optim/__1_0.distcp", b"")
    write("step/model/.hf_metadata/fqn_to_file_index_mapping.json", {"a.weight": 1, "lm_head.weight": 1})
    assert_same_bits(converted("step"), state)
    write(f"step/{path}", content)
    with refusal(ReadOptionError, "ranks", named):
        converted("step")


@pytest.mark.parametrize("earlier", [{"mesh": (4,)}, {"mesh": (2,), "parts": dict.fromkeys(odd_state(), 2)}])
def test_the_files_of_an_earlier_save_are_refused(earlier):
    save_slices("in", odd_state(), **earlier)
    save_slices("in", odd_state(), (2,))
    with refusal(SourceError, "shard-00001-model-00002" if "parts" in earlier else "overlap"):
        converted()


def test_a_slice_that_is_saved_twice_must_be_a_replica():
    for rank, origin in enumerate([0, 2, 2]):
        handmade(f"model_{rank}", [origin], torch.full((2,), float(origin)))
    assert_same_bits(converted(), {"weight": torch.tensor([0.0, 0, 2, 2])})
    handmade("model_2", [2], torch.ones(2))
    with refusal(DataError, "model_2.safetensors", "model_1.safetensors"):
        converted()


@pytest.mark.parametrize(
    ("origin", "tensor"),
    [
        ([2, 0], torch.ones(2, 3).half()),
        ([2], torch.ones(2, 3)),
        ([2, 0], torch.ones(2, 4)),
        ([1, 0], torch.ones(2, 3)),
        ([0, 0], torch.ones(3, 3)),
        ([4, 0], torch.ones(0, 3)),
        ([-2, 0], torch.ones(2, 3)),
        ([1 << 60, 0], torch.ones(2, 3)),
        ("far", torch.ones(2, 3)),
    ],
)
def test_a_slice_that_does_not_fit_is_refused(origin, tensor):
    handmade("shard-00001-model-00001-of-00001", [0, 0], torch.ones(2, 3))
    handmade("shard-00002-model-00001-of-00001", origin, tensor)
    with refusal(SourceError):
        converted()


@pytest.mark.parametrize("name", ["model_{}", "rank{}_step7", "w-0{}"])
@pytest.mark.parametrize("placements", [by_rows, whole])
def test_renamed_ranks(name, placements):
    for rank, file in enumerate(save_slices("in", state := odd_state(), placements=placements)):
        file.rename(f"in/{name.format(rank)}.safetensors")
    with FileServer("in") as server:
        for source in ("in", f"in/{name.format(0)}.safetensors", f"{server.url}/{name.format(1)}.safetensors"):
            assert_same_bits(converted(source), state)


def test_files_of_whole_tensors_are_still_steps():
    for step in (1, 2):
        handmade(f"iter_{step}", [0], torch.full((2,), float(step)))
    assert_same_bits(converted(), {"weight": torch.full((2,), 2.0)})
    assert_same_bits(converted("in/iter_1.safetensors"), {"weight": torch.ones(2)})


def test_one_process_saves_an_ordinary_index():
    state = odd_state()
    save_slices("in", state, (1,), parts={name: 1 + ("weight" in name) for name in state}, distributed=False)
    assert_same_bits(converted(), state)


@pytest.mark.parametrize("order", [list, reversed])
def test_ranks_that_overwrote_one_another_are_refused(order):
    save_slices("in", {"weight": torch.ones(4, 3)}, (2,), distributed=False, order=order)
    with refusal(SourceError, "save_distributed=True"):
        converted()


@pytest.mark.parametrize(
    ("step", "ranks", "config", "tokenizer"),
    [
        ("epoch_0_step_{}", "model", "model/.hf_metadata", "model/.hf_metadata"),
        ("epoch_0_step_{}", "model", "model/consolidated", "model/consolidated"),
        ("step_{}", "policy/weights/model", "policy/weights/model/.hf_metadata", "policy/tokenizer"),
        ("step-{}", "sharded", "..", ".."),
    ],
    ids=["AutoModel", "earlier AutoModel", "NeMo-RL", "torchtitan"],
)
def test_a_trainers_folders(llama, step, ranks, config, tokenizer):
    for number, state in ((9, hf_model("llama", vocab_size=8).state_dict()), (10, llama)):
        newest = Path("run", step.format(number))
        files = save_slices(newest / ranks, state)
        write(newest / config / "config.json", Path("hf/config.json").read_bytes())
        bare_tokenizer(newest / tokenizer / "tokenizer.json")
    with FileServer("run") as server:
        for source in ("run", newest, newest / ranks, files[1], f"{server.url}/{newest.name}/"):
            streamconv.convert(source, "out", overwrite=True)
            assert_logits(logits("hf"))
            assert Path("out/tokenizer.json").exists()


def test_a_step_that_automodel_is_still_saving_is_not_taken():
    save_slices("run/epoch_0_step_1/model", state := odd_state())
    save_slices("run/epoch_0_step_2/model", odd_state())
    write("run/epoch_0_step_2/.incomplete", b"")
    Path("run/LATEST").symlink_to("epoch_0_step_1")
    for source in ("run", "run/LATEST"):
        assert_same_bits(converted(source), state)


def test_a_step_that_nemo_rl_is_still_saving_is_not_taken():
    save_slices("run/step_1/policy/weights/model", state := odd_state())
    save_slices("run/tmp_step_2/policy/weights/model", odd_state())
    assert_same_bits(converted("run"), state)


def test_automodels_step_may_hold_a_dcp_instead():
    save_dcp("run/epoch_0_step_1/model", state := {"a.weight": torch.randn(5, 3)}, ranks=2)
    save_dcp("run/epoch_0_step_1/optim", {"optim": state}, ranks=2)
    torch.save({"step": 1}, "run/epoch_0_step_1/step_scheduler.pt")
    assert_same_bits(converted("run"), state)


def test_consolidated_weights_are_preferred_to_their_ranks(llama):
    save_slices("hf/sharded", odd_state())
    assert_same_bits(converted("hf"), llama)


@pytest.mark.parametrize("placements", [by_rows, tensor_parallel])
@pytest.mark.parametrize("block", [(4, 4), (1, 12)])
def test_fp8_ranks_are_copied_or_dequantized(placements, block):
    quantized = fp8((20, 12), block, {"quant_method": "fp8", "weight_block_size": [4, 4]}, "weight_scale_inv")
    state = named("o_proj", quantized)
    save_slices("step/model", state, (2,), placements)
    write("step/model/.hf_metadata/config.json", {"model_type": "mine", "quantization_config": quantized.settings})
    assert_same_bits(converted("step"), state)
    assert_same_bits(converted("step", dtype="float32"), {"o_proj.weight": quantized.values})
