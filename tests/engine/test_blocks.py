"""Block dtypes and aligned files, through the engine, against plain numpy."""

import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from streamconv.core import plans
from streamconv.core.dtypes import BY_CODE, F32, DType
from streamconv.core.plans import WeightsFile
from streamconv.core.reshape import rows, with_rows
from streamconv.core.tensors import Check, Computed, Recipe, copy_of, dense
from streamconv.engine import file_writer, spans
from streamconv.engine.checks import run_checks
from streamconv.engine.comparison import Counterparts, compare, compare_padding
from streamconv.engine.distance import measure
from streamconv.engine.pool import Engine
from streamconv.engine.sink import ALIGNMENT, Sink
from streamconv.errors import DataError, VerificationError
from streamconv.storage.local import LocalFile
from tests.support.plain import flip, raised
from tests.support.trial_ops import Q8_0, ToQ8, budget, normal, q8_bytes, stored, written

Q4_K = DType("Q4_K", "q4_k", bits=144 * 8, block=256)
SIZES = [{"tile": 300, "window": 200, "workers": 1}, {"tile": 1001, "workers": 5}, {"tile": 10**6, "window": 10**6}]


def q8(name, values):
    return copy_of(name, Computed(Q8_0.stored_shape(values.shape), ToQ8(stored(name, values))))


def test_shapes_count_blocks():
    assert (Q8_0.stored_shape((10, 64)), Q8_0.logical_shape((10, 2))) == ((10, 2), (10, 64))
    assert Q8_0.stored_shape((10, 48)) is Q8_0.stored_shape(()) is None
    assert Recipe("w", Q4_K, Q4_K.stored_shape((3, 512)), ()).nbytes == 3 * 2 * 144
    assert (BY_CODE["F6_E2M3"].stored_shape((5, 8)), BY_CODE["F4"].logical_shape((5, 3))) == ((5, 6), (5, 6))
    assert F32.stored_shape(()) == F32.logical_shape(()) == ()


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("shape", [(32,), (3200,), (37, 96), (3, 5, 640), (0, 64)])
def test_the_bytes_do_not_depend_on_tiles_or_workers(shape, sizes):
    values, plain = normal(*shape), normal(7)
    assert written(q8("w", values), stored("b", plain), **sizes) == q8_bytes(values) + plain.tobytes()


@pytest.mark.parametrize("sizes", SIZES)
def test_stored_blocks_are_sliced_padded_and_copied(sizes):
    data = np.random.default_rng(0).integers(0, 256, (20, 3, 144), np.uint8)
    tensor = copy_of("w", dense(stored("w", data).where, 0, Q4_K, (20, 3)))
    assert tensor.has_fixed_dtype
    padded = with_rows(rows(tensor, 5, 18), {13: Recipe("zeros", Q4_K, (2, 3), (), zeros=6)})
    assert written(padded, **sizes) == data[5:18].tobytes() + bytes(6 * 144)
    with raised(TypeError, "op"):
        written(replace(tensor, dtype=F32))


@pytest.mark.parametrize("byte", [0, 33])
def test_one_wrong_byte_is_found_in_its_block(byte):
    recipe = q8("w", normal(37, 96))
    written(recipe)

    def output():
        return dense(LocalFile("out"), 0, Q8_0, recipe.shape)

    def distance():
        return measure(engine, [Counterparts("w", recipe, copy_of("w", output()), recipe.shape)], id)["w"]

    with Engine(budget(), None) as engine:
        assert compare(engine, [recipe], {"w": output()}, id) == {}
        assert distance().differing == 0
        flip("out", (30 * 3 + 2) * 34 + byte)
        assert (distance().differing, distance().at) == (1, (30, 2))
        with raised(VerificationError, "[30, 2]", "block"):
            compare(engine, [recipe], {"w": output()}, id)
        engine.halt()
        with raised(DataError, "[30, 2]", "is no copy"):
            run_checks(engine, [Check("equal", recipe, copy_of("w", output()), "is no copy", "")])


def aligned_file(alignment, pad_end):
    """A file of awkward sizes, and the bytes and offsets that it should have."""
    weight, bias, matrix = normal(370, 96), normal(5), normal(70, 90)
    recipes = (
        q8("w", weight),
        copy_of("b", stored("b", bias)),
        copy_of("empty", stored("empty", normal(0))),
        copy_of("m", stored("m", matrix)).transposed(),
    )
    expected, offsets = b"a header of 21 bytes.", []
    for data in (q8_bytes(weight), bias.tobytes(), b"", matrix.T.tobytes()):
        expected += bytes(-len(expected) % alignment)
        offsets.append(len(expected))
        expected += data
    expected += bytes(-len(expected) % alignment if pad_end else 0)
    return WeightsFile("out", expected[:21], recipes, alignment=alignment, pad_end=pad_end), expected, offsets


def write_file(file, kept=(), record=id, advance=id, tile=10_000):
    with Engine(budget(tile=tile), Path("spool")) as engine:
        return file_writer.write_weights(engine, file, Path("out"), list(kept), record=record, advance=advance)


@pytest.mark.parametrize("pad_end", [False, True])
@pytest.mark.parametrize("alignment", [1, 32, 4096, 30_000])
@pytest.mark.parametrize("spooling", [False, True])
def test_tensors_start_at_multiples_of_the_alignment(alignment, pad_end, spooling, monkeypatch):
    monkeypatch.setattr(plans, "CACHEABLE", 0 if spooling else 1 << 30)
    file, expected, offsets = aligned_file(alignment, pad_end)
    Path("out").write_bytes(b"\xff" * len(expected))  # so that padding which is not written shows
    found = write_file(file)
    assert Path("out").read_bytes() == expected
    assert (file.size, [offset for _, offset in file.placed()]) == (len(expected), offsets)
    assert sum(span.size for span in found) == file.size
    assert all(span.crc == zlib.crc32(expected[span.start : span.end]) for span in found)
    compare_padding(file, LocalFile("out"))


def test_an_aligned_file_is_written_directly():
    probe = Sink(Path("probe"), ALIGNMENT)
    probe.close()
    if not probe._going_direct:
        pytest.skip("this file system has no direct I/O")
    file, expected, _ = aligned_file(32, pad_end=True)
    direct, write_all = [], Sink._write_all

    def noted(sink, descriptor, offset, data):
        write_all(sink, descriptor, offset, data)
        direct.append(len(data) * (descriptor == sink._direct))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sink, "_write_all", noted)
        write_file(file, tile=10**6)
    assert Path("out").read_bytes() == expected
    assert sum(direct) > len(expected) - 2 * ALIGNMENT


@pytest.mark.parametrize("alignment", [32, 30_000])
def test_an_aligned_file_resumes_from_any_span_with_other_tiles(alignment, monkeypatch):
    monkeypatch.setattr(spans, "JOIN_UP_TO", 0)
    file, expected, _ = aligned_file(alignment, pad_end=True)
    *body, _ = write_file(file, tile=7001)
    for count in range(1, len(body) + 1):
        done, counted = body[count - 1].end, []
        Path("out").write_bytes(expected[:done] + b"\xff" * (len(expected) - done))
        write_file(file, spans.intact_spans(Path("out"), body[:count]), advance=counted.append)
        assert Path("out").read_bytes() == expected
        assert sum(counted) == len(expected) - done


def test_damaged_or_missing_padding_fails_verification():
    file, _, offsets = aligned_file(32, pad_end=True)
    for byte in (offsets[0] - 1, offsets[1] - 1, file.size - 1):
        write_file(file)
        flip("out", byte)
        with raised(VerificationError, "padding"):
            compare_padding(file, LocalFile("out"))
    os.truncate("out", file.size - 1)
    with raised(VerificationError, f"{file.size - 1:,}", f"{file.size:,}"):
        compare_padding(file, LocalFile("out"))
