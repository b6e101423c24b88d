"""An adapter that PEFT trains on published weights."""

import peft
import pytest
import torch
from transformers import AutoTokenizer

import streamconv
from tests.support.outputs import assert_same_bits, load, logits, tensors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on adapting a tied head
def test_a_trained_adapter_merges_to_its_own_logits(hub):
    published = hub(SMOL)
    tokenizer = AutoTokenizer.from_pretrained(published)
    tokens = tokenizer("The capital of France is a small green teapot.", return_tensors="pt").input_ids
    projections = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    settings = peft.LoraConfig(r=16, lora_alpha=32, target_modules=[*projections, "lm_head"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(load(published), settings)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    losses = []
    for _ in range(4):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    model.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    with torch.no_grad():
        expected = model(tokens).logits[0]

    streamconv.convert(published, "out", lora="adapter", dtype="float32")
    torch.testing.assert_close(logits("out", tokens), expected, atol=1e-3, rtol=1e-4)
    assert AutoTokenizer.from_pretrained("out").chat_template == tokenizer.chat_template

    streamconv.convert(published, "rounded", lora="adapter")
    streamconv.verify(published, "rounded", lora="adapter")
    assert_same_bits(tensors("rounded"), {name: tensor.bfloat16() for name, tensor in tensors("out").items()})
