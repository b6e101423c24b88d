"""`sample` on published weights, from the hub."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import streamconv
from streamconv.inference.sampling import PARAGRAPH
from tests.support.outputs import load
from tests.support.plain import command, write
from tests.support.sampling import with_fix

pytestmark = pytest.mark.slow

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time"


@pytest.mark.parametrize("repo_id", [GPT2, SMOL])
@torch.no_grad()
def test_the_perplexity_and_the_text_are_transformers_in_128_mib(hub, repo_id):
    result = json.loads(command("sample", hub(repo_id), "--prompt", PROMPT, "--tokens", 8, "--json").stdout)
    model, tokenizer = load(hub(repo_id)), AutoTokenizer.from_pretrained(hub(repo_id))
    paragraph, prompt = (tokenizer(text, return_tensors="pt").input_ids for text in (PARAGRAPH, PROMPT))
    assert result["perplexity"] == pytest.approx(model(paragraph, labels=paragraph).loss.exp().item(), rel=1e-4)
    assert PROMPT + result["continuation"] == tokenizer.decode(model.generate(prompt, max_new_tokens=8)[0])
    assert result["peak_rss"] <= 128 << 20


def test_two_mistakes_in_smollm2_are_named_with_their_fixes(hub):
    """The mildest two that raise its perplexity by half."""
    layout = streamconv.layouts("hf-llama")
    for name in (f'"model.layers.{{i}}.self_attn.{x}_proj.weight"' for x in "qk"):
        layout = layout.replace(f"= {name}", f"= {{ name = {name}, interleave = true }}")
    options = {"from_": write("mine.toml", layout), "set": {"hidden_act": "gelu"}}
    diagnosis = streamconv.sample(hub(SMOL), diagnose=True, **options).diagnosis
    assert with_fix(diagnosis, **options)["set"] == {"hidden_act": "silu"}
    assert Path("mine.toml").read_text() == streamconv.layouts("hf-llama")
