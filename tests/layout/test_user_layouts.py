"""Layout files that users write."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.errors import LayoutError, MismatchError
from tests.support.models import HEAD, HEADS, KV_HEADS, WIDTH, LinearGpt2, fused_logits, fused_state
from tests.support.outputs import assert_logits, assert_same_bits, logits, tensors
from tests.support.plain import refusal, write
from tests.support.sources import fused, hf_folder


def edited(name, *edits):
    text = streamconv.layouts(name)
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return write("mine.toml", text)


def both_ways(source, state, expected_logits, **options):
    streamconv.convert(source, "out", from_="mine.toml", **options)
    assert_logits(expected_logits)
    streamconv.convert("out", "back", to="mine.toml")
    assert_same_bits(tensors("back"), state)
    streamconv.convert("back", "again")
    assert_same_bits(tensors("again"), tensors())


def test_megatrons_groups_with_interleaved_rope_and_a_transpose(tiny_tiles):
    plain = fused_state(tied=False)
    state = dict(plain)
    for name in [name for name in state if "qkv" in name]:
        q, k, v = state[name].unflatten(0, (-1, HEAD)).split([HEADS, KV_HEADS, KV_HEADS])
        q, k = (torch.stack(x.chunk(2, 1), 2).flatten(1, 2) for x in (q, k))
        state[name] = (
            torch.cat([x.unflatten(0, (KV_HEADS, -1)) for x in (q, k, v)], 1).reshape(-1, WIDTH).T.contiguous()
        )
    edited(
        "llama-fused",
        *(
            (
                f'    "model.layers.{{i}}.self_attn.{x}_proj.weight",',
                f'{{ name = "model.layers.{{i}}.self_attn.{x}_proj.weight", interleave = true }},',
            )
            for x in "qk"
        ),
        (
            'qkv_proj.weight" = { concat',
            'qkv_proj.weight" = { groups = "num_key_value_heads", transpose = true, concat',
        ),
    )
    both_ways(fused(state), state, fused_logits(plain))
    streamconv.convert("checkpoint", "direct", from_="mine.toml", to="meta")
    streamconv.convert("out", "by-way-of-hf", to="meta")
    assert_same_bits(tensors("direct"), tensors("by-way-of-hf"))


def test_splitting_padding_and_tying():
    model = LinearGpt2()
    state = model.state_dict()
    for name in [name for name in state if "qkv.weight" in name]:
        state |= {name.replace("qkv", x): t for x, t in zip("qkv", state.pop(name).chunk(3), strict=True)}
    state["tok_embed.weight"] = torch.cat([state["tok_embed.weight"], torch.zeros(28, WIDTH)])
    state["lm_head.weight"] = state["tok_embed.weight"].clone()
    name = 'name = "transformer.h.{i}.attn.c_attn.weight", transpose = true'
    split = "".join(f'"blocks.{{i}}.attn.{x}.weight" = {{ {name}, part = [{n}, 3] }}\n' for n, x in enumerate("qkv", 1))
    edited(
        "gpt2-linear",
        ('"blocks.{i}.attn.qkv.weight"', split + "#"),
        ('"transformer.wte.weight"', '{ name = "transformer.wte.weight", pad = 64 }'),
        ('= "lm_head.weight"', '= { tied_to = "tok_embed.weight" }'),
    )
    torch.save(state, "model.pt")
    both_ways("model.pt", state, model(), set={"n_head": HEADS, "vocab_size": 100})


def test_a_layout_without_an_architecture_renames_any_model():
    state = {
        "enc.0.kernel": torch.randn(20, 30),
        "enc.1.kernel": torch.randn(2, 3),
        "dec.a.b": torch.randn(2),
        "kept": torch.randn(1),
    }
    save_file(state | {"step": torch.ones(1)}, "w.safetensors")
    rules = '"enc.{i}.kernel" = { name = "encoder.{i}.weight", transpose = true }\n"dec.{rest}" = "decoder.{rest}"\n'
    write("mine.toml", "\ufeff" + f'drop = ["step"]\n[tensors]\n{rules}'.replace("\n", "\r\n"))
    streamconv.convert("w.safetensors", "out", from_="mine.toml")
    expected = {f"encoder.{i}.weight": state[f"enc.{i}.kernel"].T for i in (0, 1)}
    assert_same_bits(tensors(), expected | {"decoder.a.b": state["dec.a.b"], "kept": state["kept"]})
    streamconv.convert("out", "back", to="mine.toml")
    assert_same_bits(tensors("back"), state)
    write("mine.toml", '[tensors]\n"enc.{i}.kernal" = "x.{i}"')
    with refusal(LayoutError, "enc.{i}.kernal", "kernel"):
        streamconv.convert("w.safetensors", "other", from_="mine.toml")


@pytest.mark.parametrize(
    ("old", "new", "kind", "names"),
    [
        (
            "blocks.{i}.ln1.scale",
            "blocks.{i}.ln1.scail",
            MismatchError,
            ["blocks.{i}.ln1.scail", "blocks.0.ln1.scale"],
        ),
        ("ln_1.weight", "ln1.weight", LayoutError, ["blocks.{i}.ln1.scale", "transformer.h.{i}.ln_1.weight"]),
        (
            'c_fc.weight", transpose',
            'c_fc.weight", transposed',
            LayoutError,
            ["fc1.weight", "`transposed`"],
        ),
        (
            'c_fc.weight", transpose = true',
            'c_fc.weight"',
            MismatchError,
            ["wrong shape", "blocks.{0-1}.mlp.fc1.weight"],
        ),
        (
            '"transformer.ln_f.bias"',
            '{ name = "transformer.ln_f.bias", transpose = true }',
            LayoutError,
            ["final_ln.shift", "transpose", "matrix"],
        ),
        (
            '"transformer.ln_f.weight"',
            '{ name = "transformer.ln_f.weight", optional = true }',
            LayoutError,
            ["final_ln.scale", "optional"],
        ),
        ('"blocks.{i}.ln2.shift"', '"blocks.0.ln2.shift"', LayoutError, ["blocks.0.ln2.shift", "{i}"]),
        ('"final_ln.shift"', "#", MismatchError, ["missing", "transformer.ln_f.bias", "mine.toml"]),
        ("n_layer =", "n_layers =", LayoutError, ["n_layers", "gpt2"]),
        ('"gpt2"', '"bert"', LayoutError, ["architecture", "bert"]),
        ("[tensors]", "[tensors", LayoutError, ["TOML", "line 15"]),
    ],
)
def test_a_mistake_names_the_rule_at_fault(old, new, kind, names):
    torch.save(LinearGpt2().state_dict(), "model.pt")
    edited("gpt2-linear", (old, new))
    with refusal(kind, *names):
        streamconv.convert("model.pt", "out", from_="mine.toml", set={"n_head": HEADS})


def test_an_edited_copy_of_hugging_faces_layout_is_not_hugging_faces():
    hf_folder("gpt2")
    square = '"transformer.h.{i}.attn.c_proj.weight"'
    edited("hf-gpt2", (f"= {square}", f"= {{ name = {square}, transpose = true }}  # from /home/ann"))
    streamconv.convert("hf", "mine", to="mine.toml")
    assert not Path("mine/config.json").exists()
    assert "ann" not in Path("mine/streamconv.json").read_text()
    streamconv.convert("mine", "out")
    assert_logits(logits("hf"))


def test_renaming_comes_before_and_after_everything_else():
    hf_folder("gpt2")
    write("mine.toml", '[tensors]\n"head" = "lm_head.weight"\n"net.{x}" = "transformer.{x}"')
    streamconv.convert("hf", "mine", to="mine.toml")
    assert torch.equal(tensors("mine")["head"], tensors("mine")["net.wte.weight"])
    streamconv.convert("mine", "model.bin", to="llmc")
    streamconv.convert("model.bin", "out")
    assert_logits(logits("hf"))
    with refusal(MismatchError, "missing", "transformer.ln_f.bias"):
        streamconv.convert("mine", "other", drop="net.ln_f.bias")


def test_a_renaming_that_could_not_be_read_back_is_refused():
    save_file({"a.kernel": torch.ones(2, 2), "b.w": torch.ones(2, 2)}, "w.safetensors")
    write("mine.toml", '[tensors]\n"{x}.w" = { name = "{x}.kernel", transpose = true }')
    with refusal(LayoutError, "b.w", "b.kernel"):
        streamconv.convert("w.safetensors", "out", to="mine.toml")


def test_hugging_faces_names_with_a_config_of_ones_own():
    hf_folder("llama")
    edited("hf-llama", ("[tensors]", 'config_file = "args.yaml"\n[config]\nhidden_size = "d_model"\n[tensors]'))
    streamconv.convert("hf", "mine", to="mine.toml")
    assert Path("mine/args.yaml").read_text() == f"d_model: {WIDTH}\n"
    streamconv.convert("mine", "out")
    assert_logits(logits("hf"))
