"""Users' own layouts for the architectures whose tensors Hugging Face fuses, or that have multi-token layers."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import streamconv
from streamconv.errors import LayoutError
from tests.support.frontier import MODEL_TYPES, loaded_logits, logits_of, tiny, with_mtp
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import raised

ATTENTION, DELTA_NET = "model.layers.{i}.self_attn", "model.layers.{i}.linear_attn"

_WINDOWS = ["[config]", 'rope_scaling = "scaling"', 'layer_types = "kinds"']
KEYS = {"deepseek_v3": _WINDOWS[:2], "gpt_oss": _WINDOWS, "gemma3_text": _WINDOWS}


def saved(model_type, **settings):
    tiny(model_type, **settings).save_pretrained("hf")
    return load_file("hf/model.safetensors")


def template(name):
    return re.sub(r"experts\.\d+", "experts.{e}", re.sub(r"(?<=model\.layers\.)\d+", "{i}", name))


def own_name(name):
    return name.replace("model.layers", "blocks").replace("mtp.layers.0", "draft.0").replace("_", "-")


def write(model_type, state, joined=None):
    """A trainer that renames every tensor and transposes every matrix. `joined` has its other rules and tensors."""
    rules, own = {}, {}
    for stored, (rule, names, join) in (joined or {}).items():
        rules[stored] = rule
        for layer in range(3):
            if names[0].format(i=layer) in state:
                own[stored.format(i=layer)] = join(*(state.pop(name.format(i=layer)) for name in names))
    for name, tensor in state.items():
        is_matrix = name.endswith(("proj", "weight")) and tensor.ndim >= 2 and "conv" not in name
        own[own_name(name)] = tensor.mT if is_matrix else tensor
        theirs = template(name).replace("mtp.layers.0", "model.layers.{i}")
        stored = own_name(template(name)).replace("draft.0", "draft.{m}")
        rules[stored] = f'{{ name = "{theirs}", transpose = {json.dumps(is_matrix)} }}'
    lines = [
        f'architecture = "{model_type}"',
        *KEYS.get(model_type, ()),
        "[tensors]",
        *(f'"{name}" = {rule}' for name, rule in rules.items()),
    ]
    Path("mine.toml").write_text("\n".join(lines))
    own = {name: tensor.contiguous() for name, tensor in own.items()}
    save_file(own, "mine.safetensors")
    return own


def read_back():
    streamconv.convert("mine.safetensors", "out", from_="mine.toml", config="hf/config.json")
    return tensors()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_rules_name_the_tensors_as_hugging_face_saves_them(model_type, tiny_tiles):
    state = saved(model_type)
    if model_type not in ("gpt_oss", "gemma3_text"):
        state = with_mtp(Path("hf"))
    own = write(model_type, dict(state))
    assert_same_bits(read_back(), state)
    streamconv.convert("hf", "theirs", to="mine.toml")
    assert_same_bits(tensors("theirs"), own)
    torch.testing.assert_close(loaded_logits("out"), logits_of(tiny(model_type)))


def test_a_fused_tensor_joins_others_in_groups(tiny_tiles):
    state, qkv = saved("qwen3_next"), [f"{ATTENTION}.{letter}_proj.weight" for letter in "qkv"]
    projections = [f"{DELTA_NET}.in_proj_{letters}.weight" for letters in ("qkvz", "ba")]
    joined = {
        "blocks.{i}.qkv": (
            f"{{ groups = 2, concat = {json.dumps(qkv)} }}",
            qkv,
            lambda *each: torch.cat([tensor.unflatten(0, (2, -1)) for tensor in each], 1).flatten(0, 1),
        ),
        "blocks.{i}.in": (f"{{ concat = {json.dumps(projections)} }}", projections, lambda *each: torch.cat(each)),
    }
    write("qwen3_next", dict(state), joined)
    assert_same_bits(read_back(), state)


def test_rules_name_the_weights_inside_a_fused_tensor(tiny_tiles):
    state = saved("gpt_oss")
    halves = json.dumps([f"model.layers.{{i}}.mlp.experts.{{e}}.{half}_proj.weight" for half in ("gate", "up")])
    rule = f'{{ stack = ["e", "piece"], concat = {halves} }}'
    names = ["model.layers.{i}.mlp.experts.gate_up_proj"]
    write(
        "gpt_oss",
        dict(state),
        {"blocks.{i}.w13": (rule, names, lambda w: torch.stack([w.mT[:, ::2], w.mT[:, 1::2]], 1))},
    )
    assert_same_bits(read_back(), state)


def test_interleaving_moves_only_the_features_that_rope_rotates():
    def in_pairs(weight):
        rotated, rest = weight.unflatten(0, (-1, 16)).split(8, 1)
        return torch.cat([rotated.unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2), rest], 1).flatten(0, 1)

    state = saved("glm4_moe", attention_bias=False)
    names = {module: f"{ATTENTION}.{module}.weight" for module in ("q_proj", "k_proj", "q_norm", "k_norm")}
    joined = {
        f"blocks.{{i}}.{own}": (f'{{ name = "{name}", interleave = true }}', [name], in_pairs)
        for own, name in names.items()
    }
    write("glm4_moe", dict(state), joined)
    assert_same_bits(read_back(), state)


def test_minus_one_says_how_the_trainer_stores_a_norm_that_hugging_face_stores_minus_one():
    state = saved("gemma3_text")
    whole, less = "model.layers.{i}.input_layernorm.weight", "model.layers.{i}.pre_feedforward_layernorm.weight"
    joined = {
        "blocks.{i}.whole": (f'{{ name = "{whole}", minus_one = false }}', [whole], lambda norm: norm + 1),
        "blocks.{i}.less": (f'{{ name = "{less}", minus_one = true }}', [less], lambda norm: norm),
    }
    write("gemma3_text", dict(state), joined)
    torch.testing.assert_close(read_back(), state)


def test_a_fused_tensor_has_no_equal_parts():
    Path("mine.toml").write_text(
        f'architecture = "qwen3_next"\n[tensors]\n"q.{{i}}" = {{ name = "{ATTENTION}.q_proj.weight", part = [1, 2] }}'
    )
    with raised(LayoutError, "output_gate"):
        streamconv.layouts("mine.toml")


def test_a_layout_extends_a_built_in_one():
    state = saved("glm4_moe")
    rule = '"decoder.norm" = "model.norm.weight"'
    Path("mine.toml").write_text(f'architecture = "glm4_moe"\nextends = "megatron-glm4-moe"\n[tensors]\n{rule}')
    streamconv.convert("hf", "theirs", to="mine.toml")
    written = tensors("theirs")
    assert torch.equal(written["decoder.norm"], state["model.norm.weight"])
    assert "decoder.final_layernorm.weight" not in written
    assert "extends" not in json.loads(Path("theirs/streamconv.json").read_text())["layout"]
    streamconv.convert("theirs", "out")
    assert_same_bits(tensors(), state)


@pytest.mark.parametrize("line", ['extends = "absent"', '[same_as]\n"stack." = "absent.{i}."'])
def test_a_mistake_in_what_a_layout_repeats_is_named(line):
    Path("mine.toml").write_text(f'architecture = "llama"\n{line}\n[tensors]\n"norm" = "model.norm.weight"')
    with raised(LayoutError, "mine.toml", "extends" if "extends" in line else "absent"):
        streamconv.layouts("mine.toml")
