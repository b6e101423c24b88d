"""Distributed checkpoints, as torch's own writer saves them."""

import gc
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint
from torch.distributed.checkpoint.metadata import BytesStorageMetadata

import streamconv
from streamconv.errors import MismatchError, SourceError
from streamconv.formats.detect import locate, open_checkpoint
from streamconv.formats.distributed.dcp.reader import DcpReader
from streamconv.options import Options
from tests.support.distributed import save_dcp
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import noted, refusal
from tests.support.servers import FileServer


def edit_metadata(change):
    metadata = pickle.loads(Path("in/.metadata").read_bytes())
    change(metadata)
    Path("in/.metadata").write_bytes(pickle.dumps(metadata))


def chunks(metadata):
    return metadata.state_dict_metadata["w"].chunks


@pytest.mark.parametrize(
    ("spoil", "kind", "names"),
    [
        (lambda: os.remove("in/__1_0.distcp"), SourceError, ["__1_0.distcp", "missing"]),
        (lambda: os.remove("in/.metadata"), SourceError, ["in: ", ".metadata"]),
        (lambda: os.truncate("in/__1_0.distcp", 100), SourceError, ["truncated"]),
        (lambda: edit_metadata(lambda m: chunks(m).pop()), SourceError, [".metadata", "w", "overlap"]),
        (lambda: edit_metadata(lambda m: chunks(m).__setitem__(1, chunks(m)[0])), SourceError, ["overlap"]),
        (
            lambda: edit_metadata(lambda m: [setattr(s, "relative_path", "../x") for s in m.storage_data.values()]),
            SourceError,
            ["../x"],
        ),
        (
            lambda: edit_metadata(
                lambda m: [setattr(s, "transform_descriptors", ["z"]) for s in m.storage_data.values()]
            ),
            MismatchError,
            ["compress"],
        ),
    ],
)
def test_each_way_a_dcp_folder_can_be_wrong(spoil, kind, names):
    save_dcp("in", {"w": torch.randn(4, 3)}, 2)
    spoil()
    with refusal(kind, *names):
        streamconv.convert("in", "out")


def test_torchtitans_moving_average_is_read_only_when_asked_for():
    trained, average = torch.randn(4), torch.randn(4)
    save_dcp("in", {"norm.weight": trained, "ema": {"state.norm.weight.ema_params": average}}, 2)
    assert noted(streamconv.inspect("in").source.notes, "source", "--key ema")
    for key, expected in ((None, trained), ("ema", average)):
        streamconv.convert("in", "out", key=key, overwrite=True)
        assert_same_bits(tensors(), {"norm.weight": expected})


def test_what_is_no_weight_is_not_opened():
    training = ("optimizer.state.exp_avg.w", "chained_1.optimizer.distributed.dp_group_idx_0.param", "rng_state.0")
    state = {"norm.weight": torch.randn(1)} | {name: torch.randn(2, 9) for name in training}
    save_dcp("in", state | {"fc._extra_state/shard_0_1": torch.ones(2)}, 2)
    os.remove("in/__1_0.distcp")
    assert list(open_checkpoint("in", Options()).tensors) == ["norm.weight"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_saved_object_can_be_read():
    torch.distributed.checkpoint.save({"w": torch.ones(2), "common": (1, "two")}, checkpoint_id="in", no_dist=True)
    reader = DcpReader(locate("in"))
    assert [reader.saved_object(name) for name in ("common", "w", "absent")] == [(1, "two"), None, None]


def varied_state():
    shapes = [(), (7,), (300, 2), (70_000,), (5, 3, 4), (6, 2, 1, 3), (6, 1, 2, 1, 2)]
    names = ("a", "\u00e9\u0114", "long" * 70)
    return {f"{name}.{n}.weight": torch.randn(shape) for name in names for n, shape in enumerate(shapes)}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_metadata_of_any_protocol_with_records_fetched_again(protocol):
    """Most records take the fast path in protocols 4 and 5. Those that something later refers to cannot."""
    state = varied_state()
    save_dcp("in", state, 5)
    metadata = pickle.loads(Path("in/.metadata").read_bytes())
    metadata.again = [list(metadata.storage_data)[::7], metadata.state_dict_metadata["a.2.weight"].chunks[3].sizes]
    Path("in/.metadata").write_bytes(pickle.dumps(metadata, protocol))
    streamconv.convert("in", "out")
    assert_same_bits(tensors(), state)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("key", [None, "."])
def test_metadata_with_megatrons_objects_optimizer_and_plans(protocol, key):
    weights = {f"w{n}": torch.randn(8, 2) for n in range(40)}
    state = weights | {f"optimizer.bucket_{n}.exp_avg": torch.randn(8) for n in range(40)}
    save_dcp("in", state, 8)
    metadata = pickle.loads(Path("in/.metadata").read_bytes())
    for n in range(1500):  # more than a pickler adds to a dict at once
        metadata.state_dict_metadata[f"w{n % 3}._extra_state/shard_{n}_1500"] = BytesStorageMetadata()
    metadata.planner_data = None
    metadata.all_local_plans = [entry.chunks[::-1] for entry in map(metadata.state_dict_metadata.get, state)]
    Path("in/.metadata").write_bytes(pickle.dumps(metadata, protocol))
    streamconv.convert("in", "out", key=key)
    assert_same_bits(tensors(), state if key else weights)
    assert {f"w{n}._extra_state" for n in range(3)} <= open_checkpoint("in", Options()).dropped.keys()


def test_the_chunks_that_megatrons_plans_refer_to_are_not_kept():
    save_dcp("in", {f"w{n}": torch.ones(32, 1) for n in range(32)}, 32)
    alone = open_checkpoint("in", Options()).parsing_memory
    edit_metadata(lambda m: setattr(m, "all_local_plans", [[*each.chunks] for each in m.state_dict_metadata.values()]))
    assert open_checkpoint("in", Options()).parsing_memory < alone + 10_000


def test_a_chunk_may_be_beyond_four_gigabytes():
    state = {f"w{n}": torch.randn(4) for n in range(9)}
    save_dcp("in", state, 1)
    content = Path("in/__0_0.distcp").read_bytes()
    with open("in/__0_0.distcp", "wb") as file:
        file.seek(5 << 30)
        file.write(content)
    edit_metadata(
        lambda m: [setattr(location, "offset", location.offset + (5 << 30)) for location in m.storage_data.values()]
    )
    streamconv.convert("in", "out")
    assert_same_bits(tensors(), state)


def test_the_metadata_takes_a_few_bytes_a_chunk():
    save_dcp("in", {f"w{n}": torch.ones(32, 1) for n in range(32)}, 32)
    tracemalloc.start()
    reader = DcpReader(locate("in"))
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(reader.names) == 32
    assert held < 200 * 32 * 32


def test_a_chunk_that_only_resembles_the_others_is_refused():
    save_dcp("in", {"a": torch.ones(2, 3), "b": torch.ones(2, 3)}, 2)
    save_dcp("other", {"a": torch.ones(2, 3), "b": torch.ones(6, 1)}, 2)
    shutil.copy("other/__1_0.distcp", "in")
    with refusal(SourceError, "__1_0.distcp", "b", "metadata"):
        streamconv.convert("in", "out")


def test_a_remote_folder():
    state = {"a": torch.randn(20, 3), "b": torch.randn(20, 3)}
    save_dcp("in", state, 10)
    with FileServer("in") as server:
        streamconv.convert(f"{server.url}/", "out")
    assert_same_bits(tensors(), state)


def save_by_rank(path, state, ranks=3):
    save_dcp(path, state, ranks, axis=lambda name, tensor: 0 if tensor.dim() > 1 else None, collectives=False)


def test_each_rank_may_have_its_own_metadata():
    state = {"fc.weight": torch.randn(4, 3), "norm.weight": torch.randn(3), "count": torch.tensor(3)}
    save_by_rank("in", {"model": state, "optimizer": {"state": {"exp_avg": torch.ones(4, 3)}}})
    for source in ("in", "in/__1.metadata", "in/__1_0.distcp"):
        streamconv.convert(source, "out", overwrite=True)
        assert_same_bits(tensors(), state)


@pytest.mark.parametrize(
    ("lost", "names"),
    [
        ("__1.metadata __1_0.distcp", ["rank 1", "missing", "__1.metadata"]),
        ("__2.metadata", ["rank 2", "missing", "__2.metadata"]),
        ("__2.metadata __2_0.distcp", ["__0.metadata", "w", "overlap"]),
    ],
)
def test_a_rank_without_its_metadata_is_refused(lost, names):
    save_by_rank("in", {"w": torch.randn(6, 3)})
    for name in lost.split():
        os.remove(f"in/{name}")
    with refusal(SourceError, *names):
        streamconv.convert("in", "out")


def with_a_rank_of(other, saved_to="other/in"):
    save_by_rank(saved_to, other)
    for name in ("__1.metadata", "__1_0.distcp"):
        shutil.copy(f"{saved_to}/{name}", "in")


@pytest.mark.parametrize(
    ("other", "saved_to", "kind", "names"),
    [
        ({"norm.weight": torch.zeros(3)}, "other/in", MismatchError, ["unreadable", "norm.weight"]),
        ({"norm.weight": torch.ones(4)}, "other/in", SourceError, ["__1.metadata", "norm.weight", "shape"]),
        ({"norm.weight": torch.ones(3)}, "step-2", SourceError, ["__1.metadata", "step-2"]),
    ],
)
def test_ranks_that_disagree_are_refused(other, saved_to, kind, names):
    save_by_rank("in", {"norm.weight": torch.ones(3)})
    with_a_rank_of(other, saved_to)
    with refusal(kind, *names):
        streamconv.convert("in", "out")


def test_running_statistics_are_the_lowest_ranks():
    save_by_rank("in", {"norm.running_mean": torch.ones(3)})
    with_a_rank_of({"norm.running_mean": torch.zeros(3)})
    assert noted(streamconv.convert("in", "out").plan.notes, "source", "norm.running_mean")
    assert_same_bits(tensors(), {"norm.running_mean": torch.ones(3)})
