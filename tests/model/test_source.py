"""What --keep and --drop leave of a source."""

import pytest
import torch

import streamconv
from streamconv.errors import MismatchError, SourceError
from tests.support.models import HEADS, LinearGpt2
from tests.support.outputs import assert_logits, tensors
from tests.support.plain import command, refusal
from tests.support.sources import save_mixed


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({"keep": "a.{i}.weight"}, {"a.0.weight", "a.1.weight"}),
        ({"keep": ["*.bias", "b.*"]}, {"a.1.bias", "b.count"}),
        ({"keep": "a.*", "drop": "a.1.*"}, {"a.0.weight"}),
    ],
)
def test_keep_leaves_what_matches_and_is_not_dropped(options, left):
    result = streamconv.convert(save_mixed(), "out", **options)
    assert tensors().keys() == left
    assert len(result.plan.report.dropped) == 4 - len(left)


def test_keep_takes_one_model_of_two():
    models = {"student": LinearGpt2(), "teacher": LinearGpt2()}
    torch.save(torch.nn.ModuleDict(models).state_dict(), "both.pt")
    command("convert", "both.pt", "out", "--keep", "teacher.*", "--set", f"n_head={HEADS}")
    assert_logits(models["teacher"]())


def test_keep_cannot_make_half_a_model():
    torch.save(LinearGpt2().state_dict(), "model.pt")
    with refusal(MismatchError, "missing"):
        streamconv.plan("model.pt", keep="blocks.*", set={"n_head": HEADS})


def test_a_pattern_that_keeps_nothing_is_a_mistake():
    save_mixed()
    with refusal(SourceError, "--keep c.*"):
        streamconv.plan("in.safetensors", keep=["a.*", "c.*"])
