"""Published weights, from the hub."""

import re
import shutil
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

import streamconv
from tests.support import megatron, sources
from tests.support.gguf_files import assert_same_outputs, run, types_of, widened
from tests.support.megatron_files import save_legacy, save_torch_dist
from tests.support.models import LinearGpt2
from tests.support.outputs import assert_same_bits, load, logits, tensors
from tests.support.plain import command, contents, write
from tests.support.titan import save_titan
from tests.support.transformers_4 import in_transformers_4

pytestmark = pytest.mark.slow

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
RELEASED = {  # the SHA-256 of llm.c's gpt2_124M.bin and gpt2_124M_bf16.bin
    "float32": "3da8b207584030bcdcd207cf7a99952e3421dce92da218b351071857511bf162",
    "bfloat16": "6661f45628102b4c6e86835d9057b5ba2c024dbf9b81445175e258b7878a1a6f",
}
TEXT = "The capital of France is"


def as_llmc(published, version):
    linear = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
    state = {f"transformer.{name}": t.T if name.endswith(linear) else t for name, t in tensors(published).items()}
    return sources.llmc_gpt2(state=state, version=version, heads=12)


@pytest.mark.parametrize(("dtype", "version"), [("float32", 3), ("bfloat16", 5)])
def test_llmcs_released_gpt2_both_ways(hub, dtype, version):
    published = hub(GPT2)
    assert contents(as_llmc(published, version)) == {".": RELEASED[dtype]}

    assert len(streamconv.convert("model.bin", "out", max_shard_size="100MB").plan.files) > 2
    tokenizer = AutoTokenizer.from_pretrained("out")
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    assert tokens.tolist() == [AutoTokenizer.from_pretrained(published).encode(TEXT)]
    assert (tokenizer.decode(tokens[0]), tokenizer.eos_token_id) == (TEXT, 50256)
    expected = load(published).to(getattr(torch, dtype)).float()(tokens).logits[0]
    torch.testing.assert_close(logits("out", tokens), expected, atol=1e-4, rtol=1e-5)

    streamconv.convert(published, "written.bin", to="llmc", dtype=dtype)
    assert contents("written.bin") == {".": RELEASED[dtype]}


def test_gpt2_straight_from_the_hub(hub):
    hub(GPT2)
    assert command("convert", f"hf://{GPT2}", "gpt2.bin", "--to", "llmc", "--tokenizer", GPT2).returncode == 0
    assert contents("gpt2_tokenizer.bin") == {".": "6f3abc21e444e4e8300e225f4e03da48ea121cf17e30f67009b8dad7a66c2f13"}
    assert contents("gpt2.bin") == {".": RELEASED["float32"]}


@pytest.mark.parametrize(("repo_id", "layers"), [(GPT2, 12), ("distilbert/distilgpt2", 6)])
def test_published_gpt2_loads_into_a_linear_module(hub, repo_id, layers):
    module = LinearGpt2(50257, 1024, layers, 768, 12)
    streamconv.load_into(module, hub(repo_id), layout="gpt2-linear")
    torch.testing.assert_close(module(), logits(hub(repo_id)), atol=1e-3, rtol=1e-4)


def renamed(state, names):
    return {".".join(filter(None, (names.get(part, part) for part in name.split(".")))): t for name, t in state.items()}


def as_fused(state):
    names = {"model": "", "embed_tokens": "embedding", "self_attn": "attn", "o_proj": "out_proj", "mlp": "ffn"}
    state = renamed(state, names | {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"})
    for i in range(30):
        state[f"layers.{i}.attn.qkv_proj.weight"] = torch.cat(
            [state.pop(f"layers.{i}.attn.{x}_proj.weight") for x in "qkv"]
        )
    sources.fused(state | {"lm_head.weight": state["embedding.weight"]}, "d_model: 576\nn_heads: 9\nrope_theta: 1e5\n")
    return {"rms_norm_eps": 1e-5}


def in_metas_terms(state):
    names = {"model": "", "embed_tokens": "tok_embeddings", "self_attn": "attention", "mlp": "feed_forward"}
    names |= {f"{x}_proj": f"w{x}" for x in "qkvo"} | {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    state = renamed(state, names | {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"})
    for name in [name for name in state if name.endswith(("wq.weight", "wk.weight"))]:
        state[name] = state[name].view(-1, 2, 32, 576).transpose(1, 2).reshape(-1, 576)
    return state


def as_meta(state):
    state = in_metas_terms(state)
    params = {"dim": 576, "n_heads": 9, "n_kv_heads": 3, "norm_eps": 1e-5, "rope_theta": 1e5}
    sources.meta(state | {"output.weight": state["tok_embeddings.weight"]}, 3, params)
    return {"tie_word_embeddings": True}


def grouped(q, k, v):
    return torch.cat([matrix.view(3, -1, 576) for matrix in (q, k, v)], 1).view(-1, 576)


def as_torchtitan(state):
    state = in_metas_terms(state)
    for at in (f"layers.{i}" for i in range(30)):
        qkv = (state.pop(f"{at}.attention.w{x}.weight") for x in "qkv")
        state[f"{at}.attention.qkv_linear.wqkv.weight"] = grouped(*qkv)
        state[f"{at}.feed_forward.w13.weight"] = torch.stack(
            [state.pop(f"{at}.feed_forward.w{n}.weight") for n in "13"]
        )
    save_titan(state | {"lm_head.weight": state["tok_embeddings.weight"]}, "checkpoint", optimizer=False)
    settings = {"num_attention_heads": 9, "rope_theta": 1e5, "rms_norm_eps": 1e-5, "rope_scaling": None}
    return settings | {"max_position_embeddings": 8192, "tie_word_embeddings": True}


def in_megatrons_terms(state):
    """The args and the tensors, for three tensor ranks and two stages. The vocabulary is padded with ones."""
    names = {"model": "decoder", "norm": "final_layernorm", "post_attention_layernorm": "pre_mlp_layernorm"}
    state = renamed(state, names | {"self_attn": "self_attention", "o_proj": "linear_proj", "down_proj": "linear_fc2"})
    state["embedding.word_embeddings.weight"] = F.pad(state.pop("decoder.embed_tokens.weight"), (0, 0, 0, 384), value=1)
    for at in (f"decoder.layers.{i}" for i in range(30)):
        qkv = (state.pop(f"{at}.self_attention.{x}_proj.weight") for x in "qkv")
        state[f"{at}.self_attention.linear_qkv.weight"] = grouped(*qkv)
        halves = [state.pop(f"{at}.mlp.{x}_proj.weight") for x in ("gate", "up")]
        state[f"{at}.mlp.linear_fc1.weight"] = torch.cat(halves)
    args = {"num_layers": 30, "hidden_size": 576, "ffn_hidden_size": 1536, "kv_channels": 64}
    args |= {"num_attention_heads": 9, "num_query_groups": 3, "rotary_base": 100000, "layernorm_epsilon": 1e-5}
    args |= {"tokenizer_type": "HuggingFaceTokenizer", "vocab_size": None, "padded_vocab_size": 49152 + 384}
    args |= {"tensor_model_parallel_size": 3, "pipeline_model_parallel_size": 2}
    return megatron.arguments(untie_embeddings_and_output_weights=False, **args), state


def as_torch_dist(state):
    save_torch_dist(*in_megatrons_terms(state), "checkpoint", optimizer=False)
    return {}


def as_megatron_ranks(state):
    save_legacy(*in_megatrons_terms(state), "checkpoint")
    return {}


@cache
def as_published(folder):
    return logits(folder), chat_ids(folder)


def chat_ids(folder):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user", "content": TEXT}])["input_ids"]


@pytest.mark.parametrize("save", [as_fused, as_meta, as_torchtitan, as_torch_dist, as_megatron_ranks, "llmc"])
def test_smollm2_comes_back_the_same(hub, save):
    published = hub(SMOL)
    if save == "llmc":
        streamconv.convert(published, "checkpoint", to="llmc")
    streamconv.convert("checkpoint", "out", set={} if save == "llmc" else save(tensors(published)), tokenizer=published)
    assert_same_bits(tensors(), tensors(published))
    expected_logits, expected_ids = as_published(published)
    assert torch.equal(logits(), expected_logits)
    assert chat_ids("out") == expected_ids


def test_an_output_generates_on_transformers_4_and_5(hub):
    changes = as_fused(tensors(hub(SMOL)))
    shutil.copy(Path(hub(SMOL), "tokenizer.json"), "checkpoint")
    streamconv.convert("checkpoint", "out", set=changes)
    in_transformers_4(__name__)
    assert streamconv.sample("out", TEXT, tokens=1).continuation == " Paris"


if __name__ == "__main__":
    import transformers

    assert transformers.__version__.startswith("4.57.")
    tokenizer = AutoTokenizer.from_pretrained("out")
    ids = load().generate(**tokenizer(TEXT, return_tensors="pt"), max_new_tokens=1)
    assert tokenizer.decode(ids[0]) == f"{TEXT} Paris"


def perplexity_in_llama_cpp(path):
    write("long.txt", " ".join(topics["specialnames"].split()))  # from Python's manual
    printed = run("llama-perplexity", "-m", path, "-f", "long.txt", "-c", 512, "--chunks", 4, "-t", 1)
    return float(re.search(rb"Final estimate: PPL = ([\d.]+)", printed.stdout + printed.stderr)[1])


@pytest.mark.parametrize("repo_id", [GPT2, SMOL])
def test_a_real_model_at_q4_k_m_is_as_good_as_llama_quantizes(hub, repo_id):
    published = hub(repo_id)
    source = as_llmc(published, version=3) if repo_id == GPT2 else published
    streamconv.convert(source, "plain.gguf")
    assert_same_outputs("plain.gguf", published, within=0.02)
    streamconv.convert(source, "ours.gguf", quantize="q4_k_m")
    run("llama-quantize", "plain.gguf", "theirs.gguf", "q4_k_m")
    assert types_of("ours.gguf") == types_of("theirs.gguf")
    assert perplexity_in_llama_cpp("ours.gguf") < 1.02 * perplexity_in_llama_cpp("theirs.gguf")

    streamconv.convert("theirs.gguf", "back", dtype="fp32")
    assert_same_outputs(widened("theirs.gguf"), "back")
