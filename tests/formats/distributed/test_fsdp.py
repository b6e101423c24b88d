"""FSDP's rank files, as torch itself cuts and pickles them."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import streamconv
from streamconv.errors import DataError, SourceError
from streamconv.formats.detect import open_checkpoint
from streamconv.formats.torch.one_rank import OneRankError
from streamconv.formats.torch.pickles import Unpickler
from streamconv.options import Options
from tests.support.fsdp import ACCELERATE, ACTOR, save_dtensors, save_ranks, save_sharded_tensors
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import assert_logits, assert_same_bits, logits, tensors
from tests.support.plain import document, refusal, write
from tests.support.servers import FileServer
from tests.support.sources import hf_model

pytestmark = pytest.mark.filterwarnings("ignore:Please use DTensor")


def odd_state():
    """Some have fewer rows than there are ranks, so that shards are empty."""
    shapes = {"a.weight": (13, 7), "a.bias": (5,), "b.weight": (2, 9, 3), "c.weight": (1, 4)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def converted(source=ACTOR, **options):
    streamconv.convert(source, "out", overwrite=True, **options)
    return tensors()


def hybrid(tensor):
    return [Replicate(), Shard(0)]


@pytest.mark.parametrize(
    ("mesh", "placements"),
    [
        ((1,), lambda tensor: [Shard(0)]),
        ((4,), lambda tensor: [Shard(0)]),
        ((3,), lambda tensor: [Shard(tensor.dim() - 1)]),
        ((2,), lambda tensor: [Replicate()]),
        ((2, 3), hybrid),
        ((3, 2), lambda tensor: [Shard(0), Replicate()]),
        ((2, 3), lambda tensor: [Shard(0), Shard(tensor.dim() - 1)]),
    ],
)
def test_dtensors(mesh, placements, tiny_tiles):
    tiny_tiles(64, 32)
    state = odd_state()
    save_dtensors(state, mesh, placements)
    assert_same_bits(converted(), state)
    streamconv.verify(ACTOR, "out")


@pytest.mark.parametrize("world", [1, 4])
def test_sharded_tensors(world):
    state = odd_state()
    save_sharded_tensors(state, world)
    assert_same_bits(converted(), state)


def test_the_other_ranks_shards_are_skipped_and_not_built(monkeypatch):
    state = {f"layers.{n}.{name}": torch.randn(shape) for n in range(4) for name, shape in (("w", (48, 5)), ("b", 300))}
    save_sharded_tensors(state, 24)
    built, build = [], Unpickler.build
    monkeypatch.setattr(Unpickler, "build", lambda self: built.append(1) or build(self))
    assert_same_bits(converted(), state)
    assert len(built) < 24 * len(state) * 24  # each of a list's 24 records would take two


@pytest.mark.parametrize(
    "older",
    [
        lambda state: {"mesh": torch.arange(6).view(2, 3)},
        lambda state: {"_layout": SimpleNamespace(shape=((1, 2), 3), stride=((6, 3), 1))},
    ],
)
def test_the_meshes_of_older_torch(older, monkeypatch):
    def as_it_was_pickled(mesh):
        return {"_coordinate_on_dim": list(mesh.get_coordinate()), **older(mesh)}

    monkeypatch.setattr(DeviceMesh, "__getstate__", as_it_was_pickled, raising=False)
    state = odd_state()
    save_dtensors(state, (2, 3), hybrid)
    assert_same_bits(converted(), state)


def test_verls_config_and_tokenizer_are_found_whatever_is_named():
    model = hf_model("llama", tie_word_embeddings=True)
    model.save_pretrained("hf")
    paths = save_dtensors(model.state_dict())
    (ACTOR / "huggingface").mkdir()
    shutil.copy("hf/config.json", ACTOR / "huggingface")
    bare_tokenizer(str(ACTOR / "huggingface/tokenizer.json"))
    for source in ("run", ACTOR.parent, ACTOR, paths[1]):
        assert_same_bits(converted(source), tensors("hf"))
        assert Path("out/tokenizer.json").exists()
    assert_logits(logits("hf"))


def test_trainers_config_is_found_in_the_runs_folder_from_a_ranks_file():
    model = hf_model("llama")
    model.config.save_pretrained("output")
    paths = save_dtensors(model.state_dict(), name="output/checkpoint-3/pytorch_model_fsdp_0_rank{rank}.bin")
    converted(paths[1])
    assert Path("out/config.json").exists()


def test_the_class_loses_the_prefix_that_fully_shard_gave_it():
    model = hf_model("llama")
    model.config.architectures = ["FSDPLlamaForCausalLM"]
    model.config.save_pretrained(ACTOR / "huggingface")
    save_dtensors(model.state_dict(), (2,))
    converted()
    assert document("out/config.json")["architectures"] == ["LlamaForCausalLM"]


def test_over_http_where_no_folder_can_be_listed():
    state = odd_state()
    save_dtensors(state)
    write(ACTOR / "fsdp_config.json", '{"world_size": 3}')
    with FileServer(".") as server:
        assert_same_bits(converted(f"{server.url}/{ACTOR}"), state)


def test_equal_shards_are_still_shards_and_buffers_are_rank_0s():
    state = {"norm.weight": torch.ones(6)}
    save_dtensors(state, plain=lambda rank: {"norm.running_mean": torch.full((2,), rank + 1.0)}, name=ACCELERATE)
    assert_same_bits(converted("saved"), state | {"norm.running_mean": torch.ones(2)})


def test_replicas_that_differ_are_refused():
    save_dtensors(odd_state(), (2, 2), hybrid)
    save_dtensors(odd_state(), (2, 2), hybrid, only=[2])
    with refusal(DataError, "rank_2.pt", "a.weight", "rank_0.pt"):
        converted()


def test_a_plain_weight_that_is_each_ranks_own_is_refused():
    save_dtensors(odd_state(), plain=lambda rank: {"experts.up_proj": torch.full((2, 3, 4), float(rank))})
    with refusal(DataError, "experts.up_proj", "rank_1.pt", "rank_0.pt"):
        converted()


def without_its_name(path):
    """The zip as if it had been saved under a name that shows no rank."""
    return path.read_bytes().replace(f"{path.stem}/".encode(), b"x" * len(path.stem) + b"/")


@pytest.mark.parametrize("name", [{}, {"name": ACCELERATE}])
@pytest.mark.parametrize("save", [save_dtensors, lambda state, **name: save_sharded_tensors(state, 3, **name)])
def test_a_missing_or_repeated_rank(save, name):
    for rank in range(3):
        paths = save(odd_state(), **name)
        paths[rank].unlink()
        with refusal(SourceError, "missing", paths[rank].name):
            converted(paths[0].parent)
    shutil.copy(paths[1], paths[2])
    with refusal(SourceError, paths[2].name, paths[1].stem):
        converted(paths[0].parent)
    paths[2].write_bytes(without_its_name(paths[1]))
    with refusal(SourceError, paths[2].name, paths[1].name, "[1]"):
        converted(paths[0].parent)


def test_ranks_of_other_runs():
    save_dtensors(odd_state(), (4,), name=ACCELERATE)
    save_dtensors(odd_state(), (2,), name=ACCELERATE)
    with refusal(SourceError, "rank2.bin", "mesh", "[4]", "[2]"):
        converted("saved")
    save_dtensors(odd_state())
    save_dtensors(odd_state() | {"a.bias": torch.ones(6)}, only=[1])
    with refusal(SourceError, "rank_1.pt", "a.bias", "[6]", "[5]"):
        converted()


def test_two_world_sizes_in_one_folder_are_chosen_between_by_a_file():
    state = odd_state()
    save_dtensors(odd_state(), (3,))
    paths = save_dtensors(state, (2,))
    with refusal(SourceError, "world_size_2", "world_size_3"):
        converted()
    assert_same_bits(converted(paths[0]), state)


def test_verls_schedulers_show_mixed_steps():
    save_dtensors(odd_state())
    for rank, step in enumerate([3, 3, 2]):
        torch.save({"lr_scheduler": {"last_epoch": step}}, ACTOR / f"extra_state_world_size_3_rank_{rank}.pt")
    with refusal(SourceError, "rank_2.pt", "scheduler", "step"):
        converted()


@pytest.mark.parametrize(
    ("placement", "named"),
    [(_StridedShard(0, split_factor=2), "_StridedShard"), (Partial(), "Partial")],
)
def test_placements_that_are_no_boxes(placement, named):
    save_ranks(2, lambda rank: {"w": DTensor.from_local(torch.ones(2, 3), init_device_mesh("cpu", (2,)), [placement])})
    with refusal(OneRankError, named):
        converted()


def test_a_local_state_dict_is_refused():
    save_sharded_tensors({"layer._flat_param": torch.ones(8)}, 2, name="saved/pytorch_model_fsdp_rank{rank}.bin")
    with refusal(OneRankError, "LOCAL_STATE_DICT"):
        converted("saved")


def test_a_shard_whose_offsets_lack_an_axis_is_refused():
    def own_state(rank):
        group = torch.distributed.group.WORLD
        tensor = _create_chunk_sharded_tensor(torch.ones(4, 3), rank, 2, 1, group, torch.device("cpu"))
        tensor.local_shards()[0].metadata.shard_offsets.pop()
        return {"w": tensor}

    save_ranks(2, own_state)
    with refusal(SourceError, "rank_0.pt", "w", "damaged"):
        converted()


def test_layers_that_are_cut_alike_share_their_chunks_tuples():
    """Those would otherwise take more memory than the chunks themselves."""
    save_dtensors({f"{n}.weight": torch.ones(7, 2) for n in range(2)})
    first, second = open_checkpoint(str(ACTOR), Options()).tensors.values()
    assert len(first.chunks) == 3
    for ours, theirs in zip(first.chunks, second.chunks, strict=True):
        assert ours.origin is theirs.origin
        assert ours.shape is theirs.shape
        assert ours.strides is theirs.strides
