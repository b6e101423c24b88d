"""A layout with no architecture splits and joins the tensors of any model, in both directions."""

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import refusal, write

RULES = """
[tensors]
"enc.{i}.in_proj_{leaf}" = { concat = ["enc.{i}.q.{leaf}", "enc.{i}.k.{leaf}", "enc.{i}.v.{leaf}"], sizes = [4, 1, 1] }
"enc.{i}.kernel" = { concat = ["enc.{i}.a", "enc.{i}.b"], transpose = true }
"conv" = { concat = ["left", "right"], axis = 2, sizes = [3, 2] }
"enc.{i}.up" = { name = "enc.{i}.gate_up", part = [2, 2], transpose = true }
"enc.{i}.gate" = { name = "enc.{i}.gate_up", part = [1, 2] }
"""


def stored_and_expected():
    stored, expected = {"conv": torch.randn(4, 3, 5), "kept": torch.arange(3)}, {"kept": torch.arange(3)}
    expected["left"], expected["right"] = stored["conv"].split([3, 2], 2)
    for at in ("enc.0.", "enc.1."):
        shapes = {"in_proj_weight": (36, 7), "in_proj_bias": (36,), "kernel": (9, 10), "up": (7, 5), "gate": (5, 7)}
        own = {name: torch.randn(shape) for name, shape in shapes.items()}
        stored |= {at + name: tensor for name, tensor in own.items()}
        for leaf in ("weight", "bias"):
            pieces = own[f"in_proj_{leaf}"].split([24, 6, 6])
            expected |= {f"{at}{name}.{leaf}": piece for name, piece in zip("qkv", pieces, strict=True)}
        expected[at + "a"], expected[at + "b"] = own["kernel"].T.chunk(2)
        expected[at + "gate_up"] = torch.cat([own["gate"], own["up"].T])
    return stored, expected


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("source", ["model.pt", "model.safetensors"])
def test_reading_splits_and_joins_and_writing_undoes_it(source):
    stored, expected = stored_and_expected()
    (torch.save if source.endswith(".pt") else save_file)(stored, source)
    write("mine.toml", RULES)
    streamconv.convert(source, "out", from_="mine.toml")
    assert_same_bits(tensors(), expected)
    streamconv.verify(source, "out", from_="mine.toml")
    streamconv.convert("out", "back", to="mine.toml")
    assert_same_bits(tensors("back"), stored)
    streamconv.convert("back", "half", dtype="bf16")  # streamconv.json has the rules
    halves = {name: each.bfloat16() if each.is_floating_point() else each for name, each in expected.items()}
    assert_same_bits(tensors("half"), halves)


def test_loading_splits_a_fused_tensor_into_a_module():
    attention = torch.nn.MultiheadAttention(8, 2, bias=False)
    save_file(attention.state_dict(), "model.safetensors")
    module = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8, bias=False) for name in ("q", "k", "v", "out_proj")})
    parts = (f'"{name}.weight" = {{ name = "in_proj_weight", part = [{n}, 3] }}' for n, name in enumerate("qkv", 1))
    write("mine.toml", "\n".join(["[tensors]", *parts]))
    streamconv.load_into(module, "model.safetensors", "mine.toml")
    assert torch.equal(torch.cat([module[name].weight for name in "qkv"]), attention.in_proj_weight)


@pytest.mark.parametrize(
    ("rules", "names"),
    [
        ('a = { concat = ["x", "y", "z"] }', ["[1, 1, 1]", "[4, 3]"]),
        ('a = { concat = ["x", "y"], axis = 2 }', ["axis 2"]),
        ('a = { concat = ["x", "y"], sizes = [1] }', ["sizes"]),
        ('a = { concat = ["x", "b"] }', ["b"]),
        ('a = { name = "x", part = [1, 2] }', ["x", "2 parts"]),
        ('a = { name = "x", part = [1, 2] }\nb = { name = "x", part = [2, 2] }', ["sizes = [4, 2]"]),
        ('a = { name = "x", part = [1, 2] }\nhalf = { name = "x", part = [2, 2] }', ["float16"]),
        ('a = { name = "x", part = [1, 2] }\nlost = { name = "x", part = [2, 2] }', ["lost"]),
        ('a = { concat = ["x", "y"], groups = 2 }', ["architecture"]),
        ('a = { tied_to = "b" }', ["architecture"]),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(rules, names):
    save_file({"a": torch.ones(4, 3), "b": torch.ones(2, 3), "half": torch.ones(4, 3).half()}, "model.safetensors")
    write("mine.toml", f"[tensors]\n{rules}")
    with refusal(streamconv.LayoutError, "mine.toml", *names):
        streamconv.convert("model.safetensors", "out", from_="mine.toml")


def test_an_architecture_gives_the_sizes():
    save_file({"a": torch.ones(1)}, "model.safetensors")
    write("mine.toml", 'architecture = "llama"\n[tensors]\na = { name = "model.norm.weight", axis = 1 }')
    with refusal(streamconv.LayoutError, "axis"):
        streamconv.plan("model.safetensors", from_="mine.toml")


@pytest.mark.parametrize("number", ["{i+1}", "{i + 1}"])
def test_an_offset_renumbers_in_both_directions(number):
    stored = {f"net.{n}.w": torch.randn(2) for n in (0, 1, 2, 10)}
    save_file(stored, "model.safetensors")
    write("mine.toml", f'[tensors]\n"net.{number}.{{rest}}" = "layers.{{i}}.{{rest}}"')
    streamconv.convert("model.safetensors", "out", from_="mine.toml")
    names = ("net.0.w", "layers.0.w", "layers.1.w", "layers.9.w")
    assert_same_bits(tensors(), dict(zip(names, stored.values(), strict=True)))
    streamconv.convert("out", "back", to="mine.toml")
    assert_same_bits(tensors("back"), stored)
