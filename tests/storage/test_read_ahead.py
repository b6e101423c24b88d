"""How many requests a remote source takes, and how many of them overlap. bench/remote.py has the times."""

import os
from collections import Counter
from pathlib import Path
from random import Random

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.core.files import Extent
from streamconv.formats.detect import locate
from streamconv.storage.read_ahead import read_ahead
from streamconv.storage.remote.places import USUAL_NAMES
from tests.support import megatron
from tests.support.adapters import write_adapter
from tests.support.distributed import save_dcp
from tests.support.fsdp import save_dtensors
from tests.support.megatron_files import save_legacy
from tests.support.plain import contents, write
from tests.support.servers import FileServer
from tests.support.shards import save_shards
from tests.support.zero import TAG, save_zero

LARGE = 6000  # float32 elements: too many for one request to fetch the headers on both sides


def far_server(folder="."):
    server = FileServer(folder)
    server.latency = 0.02
    return server


def of(server, suffix):
    return [request for request in server.requests if request.route.endswith(suffix)]


def weights(count, elements):
    return {f"layers.{n}.weight": torch.randn(elements + n % 7) for n in range(count)}


@pytest.mark.parametrize("seed", range(3))
def test_any_ranges_are_read_rightly_within_the_room_and_without_a_further_request(seed):
    random, room = Random(seed), 200_000
    data = {name: random.randbytes(300_000) for name in ("a.bin", "b.bin")}
    with FileServer(".") as server:
        files = {locate(f"{server.url}/{write(name, content)}").open(): content for name, content in data.items()}

        def extent():
            length = random.choice([1, 30, 2000, 20_000])
            return Extent(random.choice(list(files)), random.randrange(300_000 - length), length)

        jobs, seen = [[extent() for _ in range(random.randrange(4))] for _ in range(60)], []
        for batch in read_ahead(jobs, iter, room):
            seen += batch
            assert sum(len(block.data) for file in files for held in file.caches for block in held._blocks) <= room
            for file, offset, length in (each for job in batch for each in job):
                assert file.holds(offset, length)
                assert file.read(offset, length) == files[file][offset : offset + length]
                assert file.read(offset, 50_000) == files[file][offset : offset + 50_000]  # held only in part
    assert seen == jobs
    assert not any(file.caches for file in files)


@pytest.mark.parametrize("max_shard_size", [None, 5200])
def test_shards_are_read_at_once_and_their_small_tensors_in_one_request_each(max_shard_size):
    streamconv.convert(save_shards(12, 20), "expected", max_shard_size=max_shard_size)
    with far_server("shards") as server:
        streamconv.convert(f"{server.url}/", "out", max_shard_size=max_shard_size)
        assert set(Counter(request.route for request in of(server, "12.safetensors")).values()) == {3}
        assert not [r.route for r in server.requests if r.route[1:] not in (*USUAL_NAMES, *os.listdir("shards"))]
        for check in (streamconv.verify, streamconv.diff):
            server.requests.clear()
            check(f"{server.url}/", "out")
            assert len(of(server, "12.safetensors")) == 3 * 12
    assert contents() == contents("expected")


def test_the_tensors_of_small_output_shards_are_fetched_together():
    with far_server(save_shards(8, 20)) as server:

        def forget_the_planning(done, _):
            if not done:
                server.most_at_once = 0

        streamconv.convert(f"{server.url}/", "out", max_shard_size=5200, progress=forget_the_planning)
    assert server.most_at_once > 2


@pytest.mark.parametrize("kind", ["pytorch_model.bin", ".distcp"])
@pytest.mark.parametrize("elements", [100, LARGE])
def test_the_headers_in_one_file_are_merged_if_near_and_overlap_if_far(kind, elements):
    state = weights(100, elements)
    os.mkdir("in")
    save_dcp("in", state, 1) if kind == ".distcp" else torch.save(state, f"in/{kind}")
    streamconv.convert("in", "expected")
    with far_server("in") as server:
        named = f"{server.url}/{kind if kind.endswith('bin') else ''}"
        server.intercept = lambda request: overlaps.append(server.at_once) if request.route.endswith(kind) else None
        overlaps = []
        streamconv.plan(named)
        assert len(overlaps) <= (112 if elements == LARGE else 12)
        if elements == LARGE:
            assert max(overlaps) > 4
            assert server.bytes_sent < 0.3 * sum(tensor.nbytes for tensor in state.values())
        server.requests.clear()
        streamconv.convert(named, "out")
        assert len(of(server, kind)) <= (116 if elements == LARGE else 14)
    assert contents() == contents("expected")


def zero_ranks():
    save_zero(torch.nn.Linear(40, 40), stage=3, world=8, groups=1)
    return TAG


def fsdp_ranks():
    return save_dtensors(weights(3, 64), mesh=(8,))[0]


def megatron_ranks():
    args = megatron.arguments(
        "mixtral", **{f"{kind}_model_parallel_size": 2 for kind in ("tensor", "pipeline", "expert")}
    )
    return next(save_legacy(args, megatron.random_state(args)).glob("*/mp_rank_00_000_000/*.pt"))


def dcp_ranks():
    save_dcp("in", weights(3, 64), 8)
    return "in/"


@pytest.mark.parametrize("save", [zero_ranks, fsdp_ranks, megatron_ranks, dcp_ranks])
@pytest.mark.slow
def test_ranks_are_opened_at_once(save):
    source = save()
    streamconv.convert(source, "expected")
    with far_server() as server:
        overlaps = []
        server.intercept = lambda request: (
            overlaps.append(server.at_once) if Path(request.route[1:]).is_file() else None
        )
        streamconv.plan(f"{server.url}/{source}")
        late = overlaps[len(overlaps) // 2 :]  # after the search for the usual names
        assert max(late) > 2
        streamconv.convert(f"{server.url}/{source}", "out")
    assert contents() == contents("expected")


def test_a_remote_adapters_factors_are_not_fetched_for_each_band(tiny_tiles):
    tiny_tiles(20_000, 10_000)
    save_file({"layer.weight": torch.randn(300, 200)}, "base.safetensors")
    factors = {"layer.lora_A.weight": torch.randn(4, 200), "layer.lora_B.weight": torch.randn(300, 4)}
    write_adapter(factors, r=4, lora_alpha=4, target_modules=["layer"])
    streamconv.convert("base.safetensors", "expected", lora="adapter")
    with FileServer("adapter") as server:
        streamconv.convert("base.safetensors", "out", lora=f"{server.url}/")
    assert len(of(server, "adapter_model.safetensors")) <= 3  # the head, the check for NaN, and the merge
    assert contents() == contents("expected")


def test_a_long_stream_takes_ever_longer_ranges():
    content = Random(0).randbytes(4 << 20)
    with FileServer(".") as server:
        stream = locate(f"{server.url}/{write('pickle.bin', content)}").open().stream(0, len(content), 1 << 16)
        assert b"".join(iter(lambda: stream.read(1000), b"")) == content
    assert len(server.requests) <= 8
