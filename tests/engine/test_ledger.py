"""One flipped bit in a file that torch wrote is refused, however the file is read."""

import random
import struct
import zipfile
import zlib
from pathlib import Path

import pytest
import torch

import streamconv
from streamconv.core import plans
from streamconv.core.checksums import Checksum, Checksums
from streamconv.engine import ledger as checksums
from streamconv.engine.ledger import ChecksumError, Ledger
from streamconv.engine.windows import Windows
from streamconv.errors import VerificationError
from streamconv.storage.local import LocalFile
from tests.support import zero
from tests.support.distributed import save_dcp
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import flip, raised, refusal, write
from tests.support.publishing import stop_at
from tests.support.servers import FileServer
from tests.support.sources import fused, hf_model

VIEWS = {
    "plain": lambda base: {"w": base},
    "transposed": lambda base: {"w": base.T},
    "strided": lambda base: {"w": base[::3, 1::2]},
    "a part": lambda base: {"w": base[10:20]},
    "shared": lambda base: {"a": base[30:], "b": base[:40].T, "c": base},
    "expanded": lambda base: {"w": base[7].expand(30, -1)},
}


def member(path, name):
    """Where its bytes lie, according to the standard library."""
    with zipfile.ZipFile(path) as archive:
        (info,) = (each for each in archive.infolist() if each.filename.endswith(f"/{name}"))
    lengths = struct.unpack_from("<2H", Path(path).read_bytes(), info.header_offset + 26)
    start = info.header_offset + 30 + sum(lengths)
    return range(start, start + info.file_size)


def damaged(name="data/0", file="w.pt"):
    return refusal(ChecksumError, file, name)


@pytest.mark.parametrize("options", [{}, {"no_mmap": True}, {"dtype": "bf16", "max_shard_size": 5000}])
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_of_a_storage(tiny_tiles, view, options):
    tiny_tiles(3000, 1100)
    state = VIEWS[view](torch.randn(60, 50))
    torch.save(state, "w.pt")
    storage = member("w.pt", "data/0")
    for at in (storage[0], storage[5000], storage[-4]):
        flip("w.pt", at)
        with damaged():
            streamconv.convert("w.pt", "out", **options)
        flip("w.pt", at)
    streamconv.convert("w.pt", "out", **options)
    assert_same_bits(tensors(), {name: t.bfloat16() if "dtype" in options else t for name, t in state.items()})


@pytest.mark.parametrize("spooling", [False, True])
def test_each_byte_is_counted_once_and_none_is_read_for_that_alone(tiny_tiles, monkeypatch, spooling):
    tiny_tiles(3000, 1100)
    monkeypatch.setattr(plans, "CACHEABLE", 0 if spooling else 1 << 30)
    base = torch.randn(60, 50)
    torch.save({"a": base.T, "b": base, "c": torch.randn(70, 40).T}, "w.pt")
    counted, extra, read_for_crc = [], [], Windows.read_for_crc
    monkeypatch.setattr(checksums, "crc32", lambda data: counted.append(len(data)) or zlib.crc32(data))
    monkeypatch.setattr(Windows, "read_for_crc", lambda *args: extra.append(args[-1]) or read_for_crc(*args))
    streamconv.convert("w.pt", "out")
    assert sum(extra) == len(member("w.pt", "data.pkl")) + len(member("w.pt", "byteorder"))
    assert sum(counted) == sum(extra) + 4 * (60 * 50 + 70 * 40)


def test_a_pickle_that_still_parses():
    torch.save({"weight": torch.ones(3)}, "w.pt")
    flip("w.pt", Path("w.pt").read_bytes().index(b"weight"))
    with damaged("data.pkl"):
        streamconv.convert("w.pt", "out")


def test_damage_to_what_is_not_read_does_no_harm():
    state = {"a": torch.randn(9), "b": torch.randn(9)}
    torch.save({"model": state, "optimizer": {"state": {0: {"exp_avg": torch.randn(9)}}}}, "w.pt")
    flip("w.pt", member("w.pt", "data/1")[0])
    flip("w.pt", member("w.pt", "data/2")[0])
    with damaged("data/1"):
        streamconv.convert("w.pt", "out")
    streamconv.convert("w.pt", "out", drop="b")
    assert_same_bits(tensors(), {"a": state["a"]})


@pytest.mark.parametrize("has_crcs", [False, True])
def test_a_file_without_crcs_or_edited_on_purpose_gives_what_torch_loads(has_crcs):
    torch.serialization.set_crc32_options(has_crcs)
    try:
        torch.save({"w": torch.randn(9)}, "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    flip("w.pt", member("w.pt", "data/0")[0])
    streamconv.convert("w.pt", "out", ignore_checksums=has_crcs)
    assert_same_bits(tensors(), torch.load("w.pt"))


def test_damage_that_an_interrupted_run_has_already_written(tiny_tiles):
    tiny_tiles()
    torch.save({"w": torch.randn(400, 50)}, "w.pt")
    flip("w.pt", member("w.pt", "data/0")[0])
    with pytest.raises(KeyboardInterrupt):
        streamconv.convert("w.pt", "out", progress=stop_at(0.2))
    reports = []
    with raised(ChecksumError, "w.pt", "data/0"):
        streamconv.convert("w.pt", "out", progress=lambda done, total: reports.append(done / total))
    assert min(filter(None, reports)) > 0.2
    assert [path.name for path in Path().iterdir()] == ["w.pt"]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_chunk_of_a_distributed_checkpoint(axis):
    whole = torch.arange(64.0).view(8, 8)
    save_dcp("in", {"w": whole}, 4, lambda name, tensor: axis)
    last = whole.chunk(4, axis)[3].contiguous().numpy().tobytes()
    flip("in/__3_0.distcp", Path("in/__3_0.distcp").read_bytes().index(last))
    with damaged(file="__3_0.distcp"):
        streamconv.convert("in", "out")


def test_a_rank_of_zero():
    model = hf_model("llama")
    zero.save_zero(model, stage=3)
    model.config.save_pretrained(zero.TAG)
    streamconv.convert(zero.TAG, "sound")
    file = zero.optimizer_file(1)
    chunk = streamconv.inspect(zero.TAG, master_weights=True).source.tensors["model.norm.weight"].chunks[1]
    flip(file, chunk.offset)
    with damaged("data/", file.name):
        streamconv.convert(zero.TAG, "out")


def test_a_remote_storage_that_is_read_whole():
    Path("served").mkdir()
    torch.save({"w": torch.randn(60, 50)}, "served/w.pt")
    flip("served/w.pt", member("served/w.pt", "data/0")[0])
    with FileServer("served") as server, damaged():
        streamconv.convert(f"{server.url}/w.pt", "out")


def test_a_remote_pickle_that_still_parses():
    Path("served").mkdir()
    torch.save({"weight": torch.ones(3)}, "served/w.pt")
    flip("served/w.pt", Path("served/w.pt").read_bytes().index(b"weight"))
    with FileServer("served") as server, damaged("data.pkl"):
        streamconv.convert(f"{server.url}/w.pt", "out")


def test_verify_fetches_a_remote_file_once():
    Path("served").mkdir()
    torch.save({"w": torch.randn(600, 500)}, "served/w.pt")
    streamconv.convert("served/w.pt", "out")
    with FileServer("served") as server:
        streamconv.verify(f"{server.url}/w.pt", "out")
    assert server.bytes_sent < 1.1 * Path("served/w.pt").stat().st_size


@pytest.mark.parametrize("at", [0, -1])
def test_verify_blames_a_source_that_was_damaged_after_converting(tiny_tiles, at):
    """The first byte makes a difference long before its CRC is known, and no tensor has the last."""
    tiny_tiles()
    torch.save({"w": torch.randn(4000, 50)[:-1]}, "w.pt")
    streamconv.convert("w.pt", "out")
    flip("w.pt", member("w.pt", "data/0")[at])
    with refusal(VerificationError, "w.pt", "data/0", "CRC"):
        streamconv.verify("w.pt", "out")


def test_a_member_that_has_failed_is_never_taken_for_checked():
    file = LocalFile(str(write("file", b"abc")))
    ledger = Ledger(Checksums([Checksum(file, 0, 3, zlib.crc32(b"abd"), "data/0")]))
    with damaged(file="file"):
        ledger.count(file, 0, memoryview(b"abc"))
    with damaged(file="file"):
        list(ledger.uncounted([0], 16))


def test_load_into_leaves_the_module_untouched():
    torch.save(torch.nn.Linear(5, 7).state_dict(), "w.pt")
    flip("w.pt", member("w.pt", "data/1")[0])
    module = torch.nn.Linear(5, 7)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with damaged("data/1"):
        streamconv.load_into(module, "w.pt")
    assert_same_bits(module.state_dict(), before)


@pytest.mark.parametrize("seed", range(20))
def test_pieces_in_any_order_and_from_several_machines_give_zlibs_crc(seed):
    chance = random.Random(seed)
    content = chance.randbytes(300)
    file, error = LocalFile(str(write("file", content))), seed % 2
    members = [Checksum(file, 20, 250, zlib.crc32(content[20:270]) ^ error, "data/0")]

    def count_all():
        driver = Ledger(Checksums(members))
        for _ in range(4):
            task = Ledger(Checksums(members))
            for start in chance.sample(range(20, 300), 3):
                task.count(file, start, memoryview(content)[start : start + chance.randrange(1, 40)])
            driver.adopt([0], task.passed, task.tallies)
        for _, offset, length in driver.uncounted([0], 16):
            driver.count(file, offset, memoryview(content)[offset : offset + length])
        return driver.passed

    if error:
        with damaged(file="file"):
            count_all()
    else:
        assert all(count_all())


def test_a_torch_files_checksums_are_checked():
    chunk = streamconv.inspect(fused()).source.tensors["norm.weight"].chunks[0]
    flip(chunk.file.path, chunk.offset)
    streamconv.convert("checkpoint", "out", ignore_checksums=True)
    with refusal(VerificationError, "model.pt", "CRC"):
        streamconv.verify("checkpoint", "out")
