"""Tensors that were saved from a TPU, which torch pickles by way of a copy on the CPU."""

import pytest
import torch

import streamconv
from streamconv.errors import MismatchError
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import refusal


class OnTpu(torch.Tensor):
    """Says that it is on a TPU, so that torch's own code pickles it as it would one."""

    device = torch.device("xla:0")

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol):
        return self._reduce_ex_internal(protocol)


class Reduced:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def test_they_are_plain_tensors():
    state = {"a.weight": torch.randn(3, 5).bfloat16().T, "b.weight": torch.randn(4), "count": torch.tensor(3)}
    saved = {name: tensor.as_subclass(OnTpu) for name, tensor in state.items()}
    saved["b.weight"] = Reduced(torch._utils._rebuild_parameter, saved["b.weight"], True, {})
    torch.save(saved, "w.pt")
    with open("w.pt", "rb") as file:
        assert b"_rebuild_device_tensor_from_cpu_tensor" in file.read()
    streamconv.convert("w.pt", "out")
    assert_same_bits(tensors(), state)


@pytest.mark.parametrize(
    ("function", "data", "names"),
    [
        (torch._utils._rebuild_device_tensor_from_cpu_tensor, torch.ones(2), ["unreadable", "bfloat16"]),
        (torch._utils._rebuild_device_tensor_from_numpy, torch.ones(2).numpy(), ["unreadable", "TPU"]),
    ],
)
def test_those_that_loading_would_change_are_refused(function, data, names):
    torch.save({"weight": Reduced(function, data, torch.bfloat16, "xla:0", False)}, "w.pt")
    with refusal(MismatchError, *names):
        streamconv.convert("w.pt", "out")
