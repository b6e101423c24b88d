"""Norms that a layout stores minus one."""

import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import streamconv
from streamconv.errors import ConfigError, LayoutError
from streamconv.layout import registry
from tests.support.models import TOKENS, meta_logits, meta_state
from tests.support.outputs import assert_logits, assert_same_bits, tensors
from tests.support.plain import document, noted, refusal, write
from tests.support.sources import PARAMS, hf_folder
from tests.support.stacked import LAYOUT as STACKED
from tests.support.stacked import save as save_stacked
from tests.support.stacked import stacked_logits, stacked_state

NORM = "model.layers.0.input_layernorm.weight"


def with_minus_one(layout, value="true"):
    layout = re.sub(r'= ("[^"]*norm\.weight")\n', r"= { name = \1 }\n", layout)
    return re.sub(r'(name = "[^"]*norm\.weight")', rf"\1, minus_one = {value}", layout)


def mine(value="true"):
    return write("mine.toml", with_minus_one(registry.builtin("meta").text, value))


def plus(amount, state):
    return {name: tensor.float() + amount if "norm" in name else tensor for name, tensor in state.items()}


def train(dtype=torch.float32, **params):
    state = {name: tensor.to(dtype) for name, tensor in meta_state().items()}
    write("in/params.json", PARAMS | params)
    save_file(state, "in/weights.safetensors")
    return state


def logits_of(state):
    return meta_logits({name: tensor.float() for name, tensor in state.items()})


def module_of(state):
    root = nn.Module()
    for name, tensor in state.items():
        module = root
        for step in name.split(".")[:-1]:
            if not hasattr(module, step):
                module.add_module(step, nn.Module())
            module = getattr(module, step)
        module.weight = nn.Parameter(torch.zeros_like(tensor))
    return root


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_reading_adds_one_in_float32(dtype):
    state = train(dtype)
    plan = streamconv.convert("in", "out", from_=mine()).plan
    assert_logits(logits_of(plus(1, state)))
    assert_same_bits({NORM: tensors()[NORM]}, {NORM: state["layers.0.attention_norm.weight"].float() + 1})
    assert tensors()["lm_head.weight"].dtype == dtype
    assert f"torch.{document('out/config.json')['dtype']}" == str(dtype)
    assert bool(noted(plan.notes, "dtype", "minus one", "float32")) == (dtype != torch.float32)
    streamconv.verify("in", "out", from_="mine.toml")


def test_a_cast_skips_the_norms_and_transformers_runs_the_mixture():
    import transformers

    state = train()
    streamconv.convert("in", "out", from_=mine(), dtype="bf16")
    assert {name for name, t in tensors().items() if t.dtype == torch.float32} == {n for n in tensors() if "norm" in n}
    assert torch.equal(tensors()[NORM], state["layers.0.attention_norm.weight"] + 1)
    model = transformers.AutoModelForCausalLM.from_pretrained("out", dtype="auto")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model(TOKENS).logits.isfinite().all()


def test_llmc_has_one_dtype_for_all():
    state = train(torch.bfloat16)
    mine()
    with refusal(LayoutError, "--dtype float32"):
        streamconv.convert("in", "out.bin", from_="mine.toml", to="llmc")
    plan = streamconv.convert("in", "out.bin", from_="mine.toml", to="llmc", dtype="bf16").plan
    assert noted(plan.notes, "dtype", "bfloat16", "--dtype float32")
    streamconv.convert("out.bin", "out")
    assert torch.equal(tensors()[NORM], state["layers.0.attention_norm.weight"] + 1)


@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_writing_subtracts_one(dtype):
    state = train(torch.bfloat16)
    streamconv.convert("in", "out", from_="meta", to=mine(), dtype=dtype)
    assert_same_bits(tensors(), plus(-1, state))
    streamconv.convert("out", "back")  # by its streamconv.json
    assert_logits(logits_of(state), "back")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_one_such_layout_to_another_nothing_is_rounded(dtype):
    state = train(dtype)
    streamconv.convert("in", "out", from_=mine(), to="mine.toml")
    assert_same_bits(tensors(), state)


def test_a_stack(tiny_tiles):
    layout = with_minus_one(STACKED)
    save_stacked(state := stacked_state(), layout)
    streamconv.convert("in", "out", from_="mine.toml")
    assert_logits(stacked_logits(plus(1, state)))
    streamconv.convert("out", "back", to="mine.toml")
    assert_same_bits(tensors("back"), plus(-1, plus(1, state)))


@pytest.mark.parametrize(
    ("params", "overrides", "amount"),
    [({"centred": True}, {}, 1), ({"centred": False}, {}, 0), ({}, {}, 0), ({}, {"centred": True}, 1)],
)
def test_a_flag_decides(params, overrides, amount):
    state = train(**params)
    streamconv.convert("in", "out", from_=mine('"centred"'), set=overrides)
    assert_logits(logits_of(plus(amount, state)))
    streamconv.convert("out", "back", to="mine.toml")
    assert document("back/params.json")["centred"] is False
    assert_same_bits(tensors("back"), plus(amount, state))


def test_the_flag_is_not_carried_to_weights_that_have_their_one_back():
    folder = hf_folder("llama")
    write(f"{folder}/config.json", document(f"{folder}/config.json") | {"centred": True})
    write("mine.toml", with_minus_one(registry.builtin("hf-llama").text, '"centred"'))
    streamconv.convert(folder, "out", from_="mine.toml")
    assert torch.equal(tensors()[NORM], tensors(folder)[NORM] + 1)
    assert "centred" not in document("out/config.json")


def test_a_config_that_says_so_needs_such_a_layout():
    state = train(zero_centered_gamma=True)
    with refusal(ConfigError, "zero_centered_gamma", "`minus_one`"):
        streamconv.convert("in", "out", from_="meta")
    streamconv.convert("in", "out", from_=mine())
    assert_logits(logits_of(plus(1, state)))


def test_a_module_in_such_a_layout():
    state = train(torch.bfloat16)
    streamconv.load_into(module := module_of(state), "in", layout=mine(), from_="meta")
    assert_same_bits(module.state_dict(), {name: t.bfloat16() for name, t in plus(-1, state).items()})


@pytest.mark.parametrize("layout", [None, "mine.toml"])
def test_a_module_in_the_sources_own_layout_has_its_flags(layout):
    state = train(centred=True)
    mine('"centred"')
    streamconv.load_into(module := module_of(state), "in", layout=layout, from_="mine.toml")
    assert_same_bits(module.state_dict(), state)


@pytest.mark.parametrize(
    ("rule", "names"),
    [
        ('{ name = "transformer.wpe.weight", minus_one = true }', ["minus_one", "norm"]),
        ('{ name = "transformer.ln_f.bias", minus_one = "flag" }', ["minus_one", "norm"]),
        ('{ name = "transformer.ln_f.weight", minus_one = "true" }', ["minus_one", '"true"']),
        ('{ tied_to = "b", minus_one = true }', ["tied_to", "minus_one"]),
    ],
)
def test_a_misplaced_key_is_refused(rule, names):
    train()
    write("mine.toml", f'architecture = "gpt2"\n[tensors]\na = {rule}\nb = "transformer.ln_f.weight"')
    with refusal(LayoutError, *names):
        streamconv.plan("in", from_="mine.toml")


def test_a_renaming_cannot_tell_a_norm():
    train()
    write("mine.toml", '[tensors]\n"norm.weight" = { name = "b", minus_one = true }')
    with refusal(LayoutError, "norm.weight", "rename"):
        streamconv.plan("in", from_="mine.toml")
