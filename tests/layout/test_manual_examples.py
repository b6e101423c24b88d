"""The layouts that docs/layouts.md prints."""

import re
from pathlib import Path

import torch

import streamconv
from tests.support.models import HEADS, meta_logits, meta_state
from tests.support.outputs import assert_logits, assert_same_bits, tensors
from tests.support.plain import write

PAGE = (Path(__file__).parents[2] / "docs" / "layouts.md").read_text("utf-8")
LLAMA, RENAMING = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)


def test_the_llama():
    state = meta_state()
    own = {"embed.weight": state["tok_embeddings.weight"], "norm.weight": state["norm.weight"]}
    own |= {"head.weight": state["output.weight"], "step": torch.ones(1)}
    for i in range(2):
        w = {name.split(".")[-2]: tensor for name, tensor in state.items() if name.startswith(f"layers.{i}.")}
        block = {"norm1.weight": w["attention_norm"], "attn.qkv.weight": torch.cat([w["wq"], w["wk"], w["wv"]])}
        block |= {"attn.out.weight": w["wo"], "norm2.weight": w["ffn_norm"]}
        block |= {"mlp.w_in": torch.cat([w["w1"], w["w3"]]).T, "mlp.w_out": w["w2"].T}
        own |= {f"blocks.{i}.{name}": tensor for name, tensor in block.items()}
    torch.save({"model": own, "config": {"n_heads": HEADS}}, "model.pt")
    streamconv.convert("model.pt", "out", from_=write("mine.toml", LLAMA))
    assert_logits(meta_logits(state))


def test_the_layout_without_an_architecture():
    kernel, qkv, gate, up = torch.randn(2, 3), torch.randn(12, 3), torch.randn(5, 3), torch.randn(5, 3)
    state = {"enc.0.kernel": kernel, "enc.0.qkv": qkv, "enc.0.gate": gate, "enc.0.up": up, "dec.a.b": gate}
    torch.save(state | {"step": torch.ones(1)}, "model.pt")
    streamconv.convert("model.pt", "out", from_=write("mine.toml", RENAMING))
    own = {"weight": kernel.T, "q": qkv[:8], "k": qkv[8:10], "v": qkv[10:], "gate_up": torch.cat([gate, up])}
    assert_same_bits(tensors(), {f"encoder.0.{name}": each for name, each in own.items()} | {"decoder.a.b": gate})
