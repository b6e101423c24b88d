"""The GPT-2s of minGPT, build-nanogpt and LLMs-from-scratch, which differ in names, in GELU and in tying."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import streamconv
from streamconv.core.config import MissingValuesError
from streamconv.errors import DataError, LayoutError, MismatchError
from tests.support.models import (
    HEADS,
    LAYERS,
    POSITIONS,
    TOKENS,
    VOCAB,
    WIDTH,
    LinearGpt2,
    attend,
    nanogpt_state,
    random,
    under,
)
from tests.support.outputs import assert_logits, assert_same_bits, tensors
from tests.support.plain import command, document, refusal, write

SIZES = {"block_size": POSITIONS, "vocab_size": VOCAB, "n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH}
DROPOUTS = dict.fromkeys(("embd_pdrop", "resid_pdrop", "attn_pdrop"), 0.1)
SQUARE = torch.ones(POSITIONS, POSITIONS)


def save_mingpt(settings):
    model = LinearGpt2(gelu="tanh")
    model.lm_head.weight = torch.nn.Parameter(random(VOCAB, WIDTH))
    masks = {f"transformer.h.{i}.attn.bias": SQUARE.tril()[None, None] for i in range(LAYERS)}
    state = nanogpt_state(model) | masks
    write("in/config.json", {"system": {"seed": 1}, "model": dict.fromkeys(SIZES) | DROPOUTS | settings})
    torch.save(state, "in/model.pt")
    return model, state


def book_state(qkv_bias):
    state = {"tok_emb.weight": random(VOCAB, WIDTH), "pos_emb.weight": random(POSITIONS, WIDTH)}
    state |= {"final_norm.scale": random(WIDTH), "final_norm.shift": random(WIDTH)}
    linear = dict.fromkeys(["att.W_query", "att.W_key", "att.W_value", "att.out_proj"], (WIDTH, WIDTH))
    linear |= {"ff.layers.0": (4 * WIDTH, WIDTH), "ff.layers.2": (WIDTH, 4 * WIDTH)}
    for at in (f"trf_blocks.{i}" for i in range(LAYERS)):
        state |= {f"{at}.norm{n}.{kind}": random(WIDTH) for n in (1, 2) for kind in ("scale", "shift")}
        state[f"{at}.att.mask"] = SQUARE.triu(1)
        for name, shape in linear.items():
            state[f"{at}.{name}.weight"] = random(*shape)
            if qkv_bias or "W_" not in name:
                state[f"{at}.{name}.bias"] = random(shape[0])
    return state | {"out_head.weight": random(VOCAB, WIDTH)}


def book_logits(state):
    def norm(x, w, name):
        return F.layer_norm(x, (WIDTH,), w[f"{name}.scale"], w[f"{name}.shift"], 1e-5)

    def linear(x, w, name):
        return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    x = state["tok_emb.weight"][TOKENS[0]] + state["pos_emb.weight"][: TOKENS.shape[1]]
    for w in (under(f"trf_blocks.{i}.", state) for i in range(LAYERS)):
        h = norm(x, w, "norm1")
        q, k, v = (linear(h, w, f"att.W_{name}").unflatten(1, (HEADS, -1)) for name in ("query", "key", "value"))
        x = x + linear(attend(q, k, v), w, "att.out_proj")
        h = F.gelu(linear(norm(x, w, "norm2"), w, "ff.layers.0"), approximate="tanh")
        x = x + linear(h, w, "ff.layers.2")
    return linear(norm(x, state, "final_norm"), state, "out_head")


def with_pytorchs_modules(state):
    """The book's faster model."""
    renamed = {}
    for name, tensor in state.items():
        if "W_query" in name:
            three = [state[name.replace("query", each)] for each in ("query", "key", "value")]
            renamed[name.replace("W_query", "qkv")] = torch.cat(three)
        elif "W_" not in name and "mask" not in name:
            renamed[name.replace("out_proj", "proj").replace("scale", "weight").replace("shift", "bias")] = tensor
    return renamed


@pytest.mark.parametrize("settings", [{"model_type": None, "n_head": HEADS}, {"model_type": "gpt-mini"}])
def test_mingpt(settings):
    model, _ = save_mingpt(settings)
    assert streamconv.convert("in", "out").plan.from_layout == "mingpt"
    assert_logits(model())


def test_mingpt_gets_back_its_masks_and_no_named_size(tiny_tiles):
    _, state = save_mingpt({"model_type": "gpt-mini"})
    streamconv.convert("in", "back", to="mingpt")
    streamconv.verify("in", "back", to="mingpt")
    assert_same_bits(tensors("back"), state)
    assert document("back/config.json")["model"] == SIZES | DROPOUTS | {"model_type": None}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("layout", ["mingpt", "nanogpt"])
def test_a_window_in_a_mask_is_refused(layout, dtype, tiny_tiles):
    _, state = save_mingpt({"model_type": "gpt-mini"})
    options = {"from_": layout, "set": {"n_head": HEADS}}
    state["transformer.h.0.attn.bias"] = SQUARE.tril().to(dtype)[None, None]
    state["transformer.h.1.attn.bias"] = SQUARE.tril().triu(-8).to(dtype)[None, None]
    torch.save(state, "in/model.pt")
    with refusal(DataError, "h.1.attn.bias", "causal", "'transformer.h.*.attn.bias'"):
        streamconv.convert("in", "out", **options)
    streamconv.convert("in", "out", drop=["*transformer.h.*.attn.bias"], **options)


def test_the_books_model_is_refused_if_it_sees_ahead():
    torch.save(book_state(qkv_bias=False) | {"trf_blocks.0.att.mask": 0 * SQUARE}, "model.pth")
    with refusal(DataError, "att.mask", "[0, 1]", "causal"):
        streamconv.convert("model.pth", "out", set={"n_heads": HEADS})


def test_build_nanogpts_log_folder():
    Path("log").mkdir()
    for step in (5000, 19072):
        model = LinearGpt2(gelu="tanh")
        state = {f"_orig_mod.{name}": tensor for name, tensor in nanogpt_state(model).items()}
        torch.save({"model": state, "config": SimpleNamespace(**SIZES), "step": step}, f"log/model_{step:05d}.pt")
    assert streamconv.convert("log", "out").plan.from_layout == "build-nanogpt"
    assert_logits(model())
    streamconv.convert("out", "back", to="build-nanogpt")
    assert_same_bits(tensors("back"), nanogpt_state(model))


@pytest.mark.parametrize("to", ["build-nanogpt", "gpt2-linear"])
def test_code_that_ties_its_head_is_given_no_other(to):
    save_mingpt({"model_type": "gpt-mini"})
    with refusal(LayoutError, "head", "tie_word_embeddings"):
        streamconv.plan("in", to=to)


@pytest.mark.parametrize("qkv_bias", [False, True])
@pytest.mark.parametrize("saved", [dict, with_pytorchs_modules, lambda state: {"model_state_dict": state}])
def test_llms_from_scratch(saved, qkv_bias):
    state = book_state(qkv_bias)
    torch.save(saved(state), "model.pth")
    streamconv.convert("model.pth", "out", set={"n_heads": HEADS, "qkv_bias": qkv_bias})
    assert_logits(book_logits(state))


def test_a_set_bias_is_checked_against_the_tensors_and_implies_no_activation():
    torch.save(nanogpt_state(LinearGpt2()), "model.pt")
    with refusal(MismatchError, "bias", "False", "--set"):
        streamconv.plan("model.pt", set={"n_head": HEADS, "bias": False})
    with refusal(MissingValuesError, "--set activation_function="):
        streamconv.plan("model.pt", set={"n_head": HEADS, "bias": True})


def test_the_books_head_count_is_asked_for():
    torch.save(book_state(qkv_bias=False), "model.pth")
    with refusal(MissingValuesError, "n_head", "12", "124M"):
        streamconv.convert("model.pth", "out")


def test_the_book_gets_back_its_masks_and_its_config():
    state = book_state(qkv_bias=True)
    torch.save(state, "model.pth")
    config = {"vocab_size": VOCAB, "context_length": POSITIONS, "emb_dim": WIDTH, "n_heads": HEADS}
    config |= {"n_layers": LAYERS, "drop_rate": 0.1, "qkv_bias": True}
    streamconv.convert("model.pth", "back", to="llms-from-scratch", config=config, dtype="bfloat16")
    assert_same_bits(tensors("back"), {name: tensor.bfloat16() for name, tensor in state.items()})
    assert document("back/config.json") == config
    planned = json.loads(command("plan", "back", "again", "--to", "llms-from-scratch", "--json").stdout)
    assert "trf_blocks.0.att.mask" in [tensor["name"] for tensor in planned["tensors"]]


@pytest.mark.parametrize("rows", [2, VOCAB])
def test_a_head_with_a_bias_is_not_offered_to_be_dropped(rows):
    head = {"out_head.weight": random(rows, WIDTH), "out_head.bias": random(rows)}
    torch.save(book_state(qkv_bias=True) | head, "model.pth")
    with refusal(MismatchError, "unexpected", "out_head.bias"):
        streamconv.plan("model.pth", set={"n_heads": HEADS})


def test_what_an_option_discards_is_not_called_an_incomplete_checkpoint():
    save_mingpt({"model_type": "gpt-mini"})
    with refusal(MismatchError, "ln_f.weight", "--keep", "--drop"):
        streamconv.plan("in", drop=["*ln_f*"])


def test_a_bare_state_dict_is_asked_for_all_at_once():
    torch.save(nanogpt_state(LinearGpt2()), "model.pt")
    with refusal(MissingValuesError, "nanoGPT", "--set n_head=VALUE", "--set activation_function=VALUE"):
        streamconv.plan("model.pt")


def test_a_wrong_set_is_blamed_on_itself():
    save_mingpt({"model_type": "gpt-mini"})
    with refusal(MismatchError, "n_positions", "8", "16", "--set"):
        streamconv.plan("in", set={"block_size": POSITIONS // 2})
