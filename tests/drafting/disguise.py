"""transformers' models under names and in arrangements that no layout knows."""

import re

import torch

WORDS = {"model.": "", "transformer.": "", "layers": "units", "h.": "units.", "_proj": "_lin", "embed_tokens": "table"}
WORDS |= {"self_attn": "mixer", "input_layernorm": "n1", "post_attention_layernorm": "n2", "lm_head": "final"}
WORDS |= {"wte": "e1", "wpe": "e2", "ln_": "n", "c_attn": "big", "c_fc": "d1", "c_proj": "d2", ".weight": ".w"}


def renamed(state):
    pattern = re.compile("|".join(map(re.escape, sorted(WORDS, key=len, reverse=True))))
    return {pattern.sub(lambda word: WORDS[word[0]], name): tensor for name, tensor in state.items()}


def fused(pieces, order, groups=1):
    return torch.cat([pieces[name].unflatten(0, (groups, -1)) for name in order], 1).flatten(0, 1)


def rearranged_llama(state, heads, kv_heads, *, qkv="qkv", mlp="gu", traits=()):
    """Nothing in its names tells how it is arranged. `traits` has what it does differently from Hugging Face."""

    def matrix(tensor):
        return tensor.T.contiguous() if "in by out" in traits else tensor

    def norm(tensor):
        return tensor.float() - 1 if "minus one" in traits else tensor

    def paired(tensor, count):
        return tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2) if "interleaved" in traits else tensor

    own = {"inp": state["model.embed_tokens.weight"]}
    for layer in range(sum(name.endswith("input_layernorm.weight") for name in state)):
        at = f"model.layers.{layer}."
        w = {name.split(".")[-2].removesuffix("_proj"): each for name, each in state.items() if name.startswith(at)}
        w |= {"q": paired(w["q"], heads), "k": paired(w["k"], kv_heads), "g": w["gate"], "u": w["up"]}
        tensors = {
            "n1": norm(w["input_layernorm"]),
            "mix.all": matrix(fused(w, qkv, kv_heads if "grouped" in traits else 1)),
            "mix.merge": matrix(w["o"].T.contiguous() if "odd square" in traits else w["o"]),
            "n2": norm(w["post_attention_layernorm"]),
            "chan.a": matrix(fused(w, mlp, len(w["up"]) if "alternating" in traits else 1)),
            "chan.z": matrix(w["down"]),
        }
        own |= {f"trunk/unit{layer}/{name}": tensor for name, tensor in tensors.items()}
    own["last"] = norm(state["model.norm.weight"])
    return own | ({"outp": state["lm_head.weight"]} if "lm_head.weight" in state else {})
