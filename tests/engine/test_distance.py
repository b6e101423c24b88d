"""The figures of `diff`, against torch's and Python's own arithmetic."""

import math

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from tests.support.diffs import assert_figures

NAN, INF = math.nan, math.inf
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]


def compared(a, b):
    save_file({"w": a}, "a.safetensors")
    save_file({"w": b}, "b.safetensors")
    return streamconv.diff("a.safetensors", "b.safetensors")


@pytest.mark.parametrize("ours", [*FLOATS, torch.int8, torch.int64])
@pytest.mark.parametrize("theirs", [*FLOATS[:4], torch.int32])
def test_any_two_dtypes(ours, theirs, small_tiles):
    a, b = (torch.randn(3, 37, 11) * 9).to(ours), (torch.randn(3, 37, 11) * 9).to(theirs)
    found = compared(a, b)
    assert not found.same
    assert found.rounded is None
    assert_figures(found.tensors["w"], a, b)


@pytest.mark.parametrize("small", [False, True])
def test_one_element_among_many_equal_ones(small, request):
    if small:
        request.getfixturevalue("small_tiles")
    a = torch.randn(300, 30 if small else 900)
    b = a.clone()
    b[250, 7] = torch.nextafter(b[250, 7], torch.tensor(INF))
    found = compared(a, b).tensors["w"]
    assert found.at == (250, 7)
    assert_figures(found, a, b)


@pytest.mark.parametrize("transposed", ["a", "ab"])
def test_matrices_that_are_stored_transposed(transposed, small_tiles):
    matrices = {"a": torch.randn(40, 70), "b": torch.randn(40, 70)}
    for name, matrix in matrices.items():
        torch.save({"w": matrix.T.contiguous().T if name in transposed else matrix}, f"{name}.pt")
    assert_figures(streamconv.diff("a.pt", "b.pt").tensors["w"], *matrices.values())


@pytest.mark.parametrize("narrow", FLOATS[1:])
@pytest.mark.parametrize("wide", FLOATS[:2])
def test_an_exact_widening_is_the_same(narrow, wide):
    a = torch.cat([torch.randn(500), torch.tensor([NAN, -0.0])]).to(narrow)
    for found in (compared(a, a.to(wide)), compared(a.to(wide), a)):
        assert found.same
        assert (found.tensors["w"].largest, found.tensors["w"].shared_non_finite) == (0, 1)


@pytest.mark.parametrize(
    ("wide", "narrow", "stored"),
    [
        ("float32", "bfloat16", "bfloat16"),
        ("float32", "float16", "float16"),
        ("float32", "bfloat16", "float32"),
        ("float64", "float32", "float32"),
        ("float64", "bfloat16", "bfloat16"),
        ("float16", "bfloat16", "bfloat16"),
    ],
)
def test_a_rounding_is_named_and_is_not_the_same(wide, narrow, stored, small_tiles):
    a = torch.randn(900, dtype=getattr(torch, wide))
    a[:400], a[500] = 1, NAN
    b = a.to(getattr(torch, narrow)).to(getattr(torch, stored))
    found = compared(a, b)
    assert (found.same, found.rounded) == (False, ("B", narrow))
    assert compared(b, a).rounded == ("A", narrow)
    b[0] = 2
    assert compared(a, b).rounded is None


def test_truncating_is_not_rounding():
    a = torch.randn(100)
    assert compared(a, (a.view(torch.int32) & -65536).view(torch.float32).bfloat16()).rounded is None


def test_zeros_of_either_sign_and_nans_of_any_payload_are_equal():
    other_nan = torch.tensor([-1], dtype=torch.int32).view(torch.float32)
    found = compared(torch.tensor([0.0, INF, NAN]), torch.cat([torch.tensor([-0.0, INF]), other_nan]))
    assert found.same
    assert found.tensors["w"].shared_non_finite == 2


@pytest.mark.parametrize(("ours", "theirs"), [(NAN, 1.0), (1.0, NAN), (INF, -INF), (INF, NAN), (3e38, INF)])
def test_what_is_not_finite_differs_and_hides_nothing(ours, theirs):
    alone = compared(torch.tensor([3.0, ours]), torch.tensor([3.0, theirs]))
    assert not alone.same
    assert (alone.tensors["w"].differing, alone.tensors["w"].at) == (1, (1,))
    found = compared(torch.tensor([ours, 3.0, 4.0]), torch.tensor([theirs, 3.0, 5.0])).tensors["w"]
    assert (found.differing, found.non_finite, found.largest, found.relative, found.at) == (2, 1, 1.0, 0.2, (2,))


@pytest.mark.parametrize(
    ("ours", "our_dtype", "theirs", "their_dtype"),
    [
        (2**24 + 1, torch.int32, 2**24, torch.float32),
        (2**53 + 1, torch.int64, 2**53, torch.int64),
        (2**53 + 1, torch.int64, 2**53, torch.float64),
        (2**63 - 1, torch.int64, 2**63, torch.uint64),
        (-(2**63), torch.int64, 1 - 2**63, torch.int64),
        (-1, torch.int8, 255, torch.uint8),
        (2**62 + 5, torch.int64, 2**62 + 5, torch.uint64),
        (2**62, torch.int64, 2**62, torch.bfloat16),
        (7, torch.int32, 7, torch.int64),
        (1 + 2**-40, torch.float64, 1, torch.float64),
        (1e-300, torch.float64, 2e-300, torch.float64),
        (1e300, torch.float64, 2e300, torch.float64),
        (True, torch.bool, False, torch.bool),
        (1 + 2j, torch.complex64, 1 - 2j, torch.complex64),
    ],
)
def test_numbers_that_float32_cannot_hold(ours, our_dtype, theirs, their_dtype):
    found = compared(torch.tensor(ours, dtype=our_dtype), torch.tensor(theirs, dtype=their_dtype))
    assert found.same == (ours == theirs)
    assert found.tensors["w"].largest == abs(ours - theirs)
    assert found.tensors["w"].relative == pytest.approx(abs(ours - theirs) / abs(ours), rel=1e-12, abs=0)


def test_a_tensor_of_zeros_is_wholly_apart_from_any_other():
    assert compared(torch.zeros(3), torch.ones(3)).tensors["w"].relative == 1


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs torch 2.8")
def test_packed_types_are_compared_by_their_bytes():
    a = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    packed = a.view(torch.float4_e2m1fn_x2)
    assert compared(packed, packed).same
    found = compared(packed, a.flip(1).view(packed.dtype)).tensors["w"]
    assert (found.differing, found.largest) == (4, None)
    assert not compared(packed, a).same


def test_other_shapes():
    a = torch.randn(6, 4)
    longer = compared(a, torch.cat([a, a], 1))
    assert not longer.same
    assert (longer.tensors["w"].compared, longer.tensors["w"].differing) == (24, 0)
    for other in (a.reshape(4, 6), a.reshape(24), a[:0]):
        assert not compared(a, other).same
    assert compared(a[:0], a[:0]).same
