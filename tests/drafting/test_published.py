"""Drafts for the real GPT-2 and SmolLM2, settled by their tokenizers alone."""

import json
import subprocess
import sys

import pytest
import torch

import streamconv
from tests.drafting.disguise import fused, rearranged_llama, renamed
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import write

pytestmark = pytest.mark.slow


def test_smollm2_with_mistakes_that_hide_each_other(hub):
    published = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    traits = ["in by out", "interleaved", "grouped"]
    torch.save(rearranged_llama(tensors(published), 9, 3, mlp="ug", traits=traits), "model.pt")
    command = [sys.executable, "-m", "streamconv", "layouts", "--draft", "model.pt", "--tokenizer", published, "--json"]
    draft = json.loads(subprocess.check_output(command))
    assert draft["peak_rss"] <= 128 << 20
    assert set(draft["guesses"]) == {"the architecture", "max_position_embeddings", "rms_norm_eps", "rope_theta"}
    write("mine.toml", draft["text"])
    streamconv.convert("model.pt", "out", from_="mine.toml")
    assert_same_bits(tensors(), tensors(published))
    assert streamconv.diff("out", published, set={"max_position_embeddings": 8192}).same


def test_gpt2_with_its_keys_first(hub):
    published = hub("openai-community/gpt2")
    state = {
        name: t.T.contiguous() if name.startswith("h.") and t.ndim == 2 else t for name, t in tensors(published).items()
    }
    for name in (name for name in state if "c_attn" in name):
        state[name] = fused(dict(zip("qkv", state[name].chunk(3), strict=True)), "kqv")
    torch.save(renamed(state), "model.pt")
    write("mine.toml", streamconv.draft_layout("model.pt", tokenizer=published).text)
    streamconv.convert("model.pt", "out", from_="mine.toml", tokenizer=published)
    assert streamconv.diff("out", published).same


@pytest.mark.parametrize("is_trained", [False, True])
def test_rows_beyond_the_tokenizer_are_cut_only_if_they_harm_the_model(hub, is_trained):
    """A row that the softmax has seen is like a rare token's. An untrained one takes all of GPT-2's probability."""
    published = hub("openai-community/gpt2")
    state = tensors(published)
    rows = state["wte.weight"]
    state["wte.weight"] = torch.cat([rows, rows[177:184] if is_trained else torch.randn(7, 768) * 0.02])
    torch.save(renamed(state), "model.pt")
    draft = streamconv.draft_layout("model.pt", tokenizer=published)
    assert draft.perplexity < 30
    assert ("vocab_size" in draft.guesses) != is_trained
    write("mine.toml", draft.text)
    streamconv.convert("model.pt", "out", from_="mine.toml", tokenizer=published)
    assert torch.equal(tensors()["transformer.wte.weight"], state["wte.weight"] if is_trained else rows)
