"""What an op may be: its inputs may be in tuples, and its result may be integers. numpy is the oracle."""

import zlib
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

import streamconv
from streamconv.core.checksums import Checksum, Checksums
from streamconv.core.dtypes import BY_NAME, F16, F32
from streamconv.core.ops.elementwise import Affine, Triangle, is_shifted, shifted
from streamconv.core.ops.structural import Assemble, Cast, transposed
from streamconv.core.plans import inputs_to_spool
from streamconv.core.reshape import rows, unstacked
from streamconv.core.tensors import Computed, copy_of, dense, first_file, identify, op_scratch
from streamconv.engine.comparison import compare
from streamconv.engine.ledger import ChecksumError, Ledger
from streamconv.engine.pool import Engine
from streamconv.engine.reads import Reads
from streamconv.errors import DataError
from streamconv.publishing.journal import fingerprint
from streamconv.storage.local import LocalFile
from tests.support.plain import raised
from tests.support.trial_ops import Mean, budget, normal, quantized, rounded, scale_every_tensor, stored, written

INT8 = BY_NAME["int8"]


def mean_of(*arrays):
    tensors = tuple(stored(f"source{n}", array) for n, array in enumerate(arrays))
    return Computed(arrays[0].shape, Mean(tensors))


@pytest.mark.parametrize("shape", [(), (0, 3), (700,), (30, 41), (3, 20, 17)])
def test_a_mean_is_rounded_once_and_verified(shape):
    a, b, c = normal(*shape), normal(*shape, seed=1), normal(*shape, seed=2).astype(np.float16)
    recipe = replace(copy_of("w", mean_of(a, b, c)), dtype=F16)
    assert written(recipe) == ((a + b + c.astype(np.float32)) / np.float32(3)).astype(np.float16).tobytes()
    with Engine(budget(), None) as engine:
        compare(engine, [recipe], {"w": dense(LocalFile("out"), 0, F16, shape)}, advance=id)


def test_the_crc_of_every_tensor_in_a_tuple_is_checked():
    mean = mean_of(normal(30, 41), normal(30, 41, seed=1))
    files = [tensor.where for tensor in mean.op.tensors]
    right = [Checksum(file, 0, file.size, zlib.crc32(file.read(0, file.size)), "data/0") for file in files]
    ledger = Ledger(Checksums(right))
    assert ledger.behind([copy_of("w", mean)]) == [0, 1]
    written(mean, ledger=ledger)
    assert all(ledger.passed)
    with raised(ChecksumError, "source1"):
        written(mean, ledger=Ledger(Checksums([right[0], replace(right[1], crc32=1)])))


def test_the_fingerprint_follows_every_tensor_in_a_tuple():
    def identity(mean):
        numbers = {id(tensor.where): n for n, tensor in enumerate(mean.op.tensors)}
        return ascii(identify(mean, numbers))

    mean = mean_of(normal(4), normal(4))
    first, second = mean.op.tensors
    assert "source" not in identity(mean)  # files go by their numbers
    assert identity(mean) == identity(mean_of(normal(4), normal(4)))
    assert identity(mean) != identity(Computed((4,), Mean((first, replace(second, offset=4)))))


def test_a_remote_tensor_in_a_tuple_is_read_ahead_and_spooled():
    a, b = normal(30, 41), normal(30, 41, seed=1)
    mean = mean_of(a, b)
    local, remote = mean.op.tensors
    remote.where.remote = True
    assert first_file(mean) is local.where
    assert list(Reads().of(copy_of("w", mean))) == [(remote.where, 0, b.nbytes)]

    recipe = copy_of("w", transposed(mean))
    assert inputs_to_spool(recipe, budget()) == [remote]
    with Engine(budget(), Path("spool")) as engine:
        (((spooled,), _),) = engine.runs([recipe], 0)
        assert list(Reads().of(spooled)) == []
    assert written(recipe) == ((a + b) / 2).T.tobytes()


@pytest.mark.parametrize("sizes", [{"tile": 64, "window": 64, "workers": 1}, {}, {"tile": 10**5, "window": 10**5}])
def test_an_int8_quantizer_gives_codes_and_scales(sizes):
    values = normal(50, 90)
    scales = (np.abs(values).max(axis=1, keepdims=True) / 127).astype(np.float16)
    codes = np.rint(values / scales.astype(np.float32)).clip(-127, 127).astype(np.int8)
    assert written(*quantized(stored("w", values), INT8, 127), **sizes) == codes.tobytes() + scales.tobytes()


def test_a_fixed_dtype_is_rounded_before_it_is_widened():
    values = normal(20, 30) * 20
    codes = copy_of("w", rounded(stored("w", values), "int16"))
    assert written(replace(codes, dtype=F32)) == np.rint(values).astype(np.int16).astype(np.float32).tobytes()


@pytest.mark.parametrize("name", [name for name, dtype in BY_NAME.items() if dtype.is_integer])
def test_integers_round_to_even_and_never_wrap(name):
    limits = np.iinfo(name)
    below_the_top = np.floor(np.nextafter(np.float32(limits.max + 1), np.float32(0)))
    values = np.array([0.5, 1.5, 2.5, -0.4, limits.min, below_the_top], np.float32)
    expected = np.array([0, 2, 2, 0, limits.min, int(below_the_top)], name)
    assert written(rounded(stored("w", values), name)) == expected.tobytes()
    for wrong in (limits.max + 1, limits.min * 2 - 1, np.nan, np.inf):
        with raised(DataError, name):
            written(rounded(stored("w", np.array([1, wrong], np.float32)), name))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float16"])
def test_a_finite_value_may_not_overflow_a_fixed_float(name):
    with raised(DataError, -70000, name):
        written(rounded(stored("w", np.array([1, -70_000], np.float32)), name))


def test_codes_and_scales_are_told_from_weights_however_they_are_moved():
    weight = stored("w", normal(6, 8))
    codes, scales = quantized(weight, BY_NAME["float8_e4m3fn"], 448)
    assembled = Computed(codes.shape, Assemble(copy_of("w", codes)))
    for tensor in (codes, scales, transposed(codes), unstacked(codes, 1)[0,], assembled):
        assert rows(copy_of("w", tensor), 0, 2).has_fixed_dtype
    for tensor in (weight, Computed(weight.shape, Mean((weight,))), Computed(codes.shape, Cast(codes))):
        assert not copy_of("w", tensor).has_fixed_dtype


def test_scratch_adds_up_along_a_chain_and_not_across_tensors():
    weight = stored("w", normal(4))
    inner = (rounded(weight, "int8", holds=100), rounded(weight, "int8", holds=300))
    chain = rounded(Computed((4,), Mean(inner)), "int8", holds=20)
    assert op_scratch([copy_of("w", weight)]) == 0
    assert op_scratch(copy_of("w", each) for each in (weight, chain, inner[0])) == 320


def test_affine_scales_shifts_and_adds():
    values, other = normal(30, 41), normal(30, 41, seed=1).astype(np.float16)
    values[0, 0] = -0.0
    tensor = stored("a", values)
    assert written(Computed(values.shape, Affine(tensor, 0.3))) == (values * 0.3).tobytes()
    assert written(shifted(tensor, 1)) == (values + 1).tobytes()
    assert written(Computed(values.shape, Affine(tensor, 0.3, stored("b", other)))) == (values * 0.3 + other).tobytes()
    assert shifted(shifted(tensor, 1), -1) is tensor
    assert is_shifted(copy_of("w", shifted(tensor, -1)))
    assert not is_shifted(copy_of("w", Computed(values.shape, Affine(tensor, 2))))


def test_a_mask_reads_nothing():
    mask = Computed((40, 40), Triangle(is_upper=False))
    assert mask.op.inputs() == []
    assert written(mask) == np.tri(40, dtype=np.float32).tobytes()


def test_a_computed_tensor_is_converted_verified_and_fingerprinted(monkeypatch, tiny_tiles):
    values = normal(30, 41)
    save_file({"w": values}, "w.safetensors")
    scale_every_tensor(monkeypatch, 3.0)
    plan = streamconv.convert("w.safetensors", "out", dtype="fp16").plan
    np.testing.assert_array_equal(load_file("out/model.safetensors")["w"], (values * 3).astype(np.float16))
    streamconv.verify("w.safetensors", "out", dtype="fp16")
    assert fingerprint(streamconv.plan("w.safetensors", dtype="fp16")) == fingerprint(plan)
    scale_every_tensor(monkeypatch, 2.0)
    assert fingerprint(streamconv.plan("w.safetensors", dtype="fp16")) != fingerprint(plan)
