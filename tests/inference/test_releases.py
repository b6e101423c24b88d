"""`sample` on the forms in which DeepSeek-V3, GLM-4.5, Qwen3-Next, Qwen3.5, gpt-oss and Gemma 3 are published."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.inference.runtime.scheduler import Scheduler
from tests.support import quantizers
from tests.support.frontier import tiny, with_mtp
from tests.support.models import VOCAB
from tests.support.outputs import tensors
from tests.support.plain import command, document, noted, write
from tests.support.sampling import letters_tokenizer, save_reference

IDS = torch.randint(VOCAB, (1, 12), generator=torch.Generator().manual_seed(0))


def assert_runs_in_numpy(model, state=None, **config):
    if state:
        save_file({name: tensor.clone() for name, tensor in state.items()}, "hf/model.safetensors")
    write("hf/config.json", document("hf/config.json") | config)
    result = streamconv.sample("hf", reference=save_reference(model, [], IDS))
    assert result.reference.largest_difference < 1e-4
    assert not noted(result.notes, "sampling", "transformers")


def saved(model_type, **settings):
    model = tiny(model_type, **settings)
    model.save_pretrained("hf")
    return model


@pytest.mark.parametrize("model_type", ["glm4_moe", "qwen3_5_text"])
def test_multi_token_layers_are_not_run(model_type):
    model = saved(model_type)
    with_mtp(Path("hf"))
    assert_runs_in_numpy(model)


def test_fused_experts():
    model = saved("glm4_moe")
    assert_runs_in_numpy(model, model.state_dict())


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_deepseek_and_kimi_in_fp8_with_code_of_their_own(model_type):
    model = saved("deepseek_v3", first_k_dense_replace=3)
    state = tensors("hf")
    for name in [name for name in state if "_proj" in name]:
        weight = quantizers.fp8(state[name].shape, (8, 8), {}, leaf="weight_scale_inv")
        state |= {name.removesuffix("weight") + leaf: tensor for leaf, tensor in weight.stored.items()}
        model.state_dict()[name].copy_(weight.values)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
    write("hf/modeling_deepseek.py", "raise SystemExit")
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    assert_runs_in_numpy(model, state, quantization_config=settings, model_type=model_type, auto_map=code)


def test_gpt_oss_in_mxfp4():
    model = saved("gpt_oss", intermediate_size=64)
    state = tensors("hf")
    for name in [name for name in state if name.endswith("_proj")]:
        weight = quantizers.mxfp4(state.pop(name).mT.shape, "gpt-oss")
        state |= {name + leaf.removeprefix("weight"): tensor for leaf, tensor in weight.stored.items()}
        model.state_dict()[name].copy_(weight.values)
    assert_runs_in_numpy(model, state, quantization_config=weight.settings)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3_next", "gemma3_text"])
@torch.no_grad()
def test_it_writes_what_transformers_writes(model_type):
    model, tokenizer = saved(model_type, eos_token_id=None), letters_tokenizer("hf/tokenizer.json")
    ids = torch.tensor([tokenizer.encode("A").ids])
    for _ in range(8):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(2)], 1)
    result = streamconv.sample("hf", "A", tokens=8, text=write("text.txt", "A cat"))
    assert result.continuation == tokenizer.decode(ids[0, 2:].tolist())


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt_oss"])
def test_the_text_and_the_prompt_share_each_read(model_type, monkeypatch):
    """Though they choose different experts, and the table lists the weights in another order than they are used in."""
    saved(model_type)
    letters_tokenizer("hf/tokenizer.json")
    read, multiply = [], Scheduler._multiply
    monkeypatch.setattr(Scheduler, "_multiply", lambda self, each: (read.append(each[0].name), multiply(self, each)))
    streamconv.sample("hf", "A", tokens=1, text=write("text.txt", "by"))
    assert len(read) == len(set(read)) > 20


def test_a_delta_nets_state_is_not_held_whole():
    """A layer's is 16 MiB, and each of the two passes has its own."""
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": 64}
    saved("qwen3_5_text", linear_key_head_dim=256, linear_value_head_dim=256, **heads)
    letters_tokenizer("hf/tokenizer.json")
    arguments = ["sample", "hf", "--text", write("text.txt", "A cat"), "--prompt=A", "--tokens=2", "--json"]
    assert json.loads(command(*arguments, "--max-memory=77MiB").stdout)["peak_rss"] <= 77 << 20
