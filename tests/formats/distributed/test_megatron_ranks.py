"""Megatron's mp_rank files are joined into the tensors that its torch_dist format holds."""

from argparse import Namespace
from itertools import product

import pytest
import torch

import streamconv
from streamconv.errors import DataError, MismatchError
from tests.support.megatron_files import EMBEDDING, HEAD, saved
from tests.support.models import random
from tests.support.outputs import assert_same_bits, tensors
from tests.support.plain import refusal, write

LAYER, WIDTH = "decoder.layers.0.", 10
ATTENTION = f"{LAYER}self_attention."
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 2, "qk_pos_emb_head_dim": 4}  # a rank's share is longer than the latent
DELTA_NET = {"linear_num_key_heads": 2, "linear_key_head_dim": 3, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_value_head_dim": 5}


def save_ranks(model_of, *, tensor=2, pipeline=1, expert=1, **args):
    """`model_of(stage, rank)` gives a rank's tensors. Experts are not cut among the tensor ranks."""
    args |= {"num_layers": pipeline, "tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline}
    args |= {"expert_model_parallel_size": expert, "expert_tensor_parallel_size": 1}
    for stage, rank in product(range(pipeline), range(max(tensor, expert))):
        name = f"mp_rank_{rank % tensor:02d}" + f"_{stage:03d}" * (pipeline > 1) + f"_{rank:03d}" * (expert > 1)
        model = {key: value.clone() for key, value in model_of(stage, rank).items()}
        write(f"run/{name}/model_optim_rng.pt", saved({"args": Namespace(**args), "model": model}))


def assert_joined(expected):
    streamconv.convert("run", "out", from_="none")
    assert_same_bits(tensors(), expected)


def share(rank, *sections, axis=0):
    """A rank's half of each section, one after another."""
    return torch.cat([section.chunk(2, axis)[rank] for section in sections], axis)


def test_slices_are_joined_and_copies_are_kept_once():
    rows = ["linear_qkv.weight", "linear_q_proj.weight", "linear_q_up_proj.weight", "linear_kv_up_proj.weight"]
    vectors = ["core_attention.softmax_offset", "A_log", "dt_bias"]
    cut = {ATTENTION + name: (random(6, WIDTH), 0) for name in rows}
    cut |= {ATTENTION + name: (random(4), 0) for name in vectors}
    cut |= {ATTENTION + name: (random(WIDTH, 6), 1) for name in ("linear_proj.weight", "out_proj.weight")}
    copied = ["self_attention.linear_proj.post_layernorm.weight", "mlp.linear_fc2.post_layernorm.weight"]
    copied += ["self_attention.out_norm.weight", "mlp.router.expert_bias", "mlp.shared_experts.gate_weight"]
    copied += ["self_attention.linear_attn.A_log", "self_attention.linear_attn.out_proj.weight"]  # slime's
    whole = {LAYER + name: random(WIDTH) for name in copied}
    save_ranks(lambda _, rank: whole | {name: share(rank, each, axis=axis) for name, (each, axis) in cut.items()})
    assert_joined(whole | {name: each for name, (each, _) in cut.items()})


@pytest.mark.parametrize("sections", [1, 2])
@pytest.mark.parametrize("mlp", [f"{LAYER}mlp.", f"{LAYER}mlp.shared_experts.", f"vision_model.{LAYER}mlp."])
def test_the_shapes_tell_whether_an_mlp_has_a_gate(mlp, sections):
    first, second = [random(6, WIDTH) for _ in range(sections)], random(WIDTH, 6)
    names = f"{mlp}linear_fc1.weight", f"{mlp}linear_fc2.weight"
    save_ranks(lambda _, rank: dict(zip(names, (share(rank, *first), share(rank, second, axis=1)), strict=True)))
    assert_joined(dict(zip(names, (torch.cat(first), second), strict=True)))


@pytest.mark.parametrize(("is_cut", "is_fused"), list(product([False, True], repeat=2)))
def test_latent_attentions_down_projections(is_cut, is_fused):
    down = {f"{ATTENTION}linear_q_down_proj.weight": random(8, WIDTH)}
    down[f"{ATTENTION}linear_kv_down_proj.weight"] = random(6, WIDTH)
    norm = random(WIDTH)

    def model_of(_, rank):
        own = {name: share(rank, each) if is_cut else each for name, each in down.items()}
        if not is_fused:
            return own | {f"{LAYER}input_layernorm.weight": norm}
        fused = f"{ATTENTION}linear_qkv_down_proj."
        return {f"{fused}weight": torch.cat([*own.values()]), f"{fused}layer_norm_weight": norm}

    save_ranks(model_of, **LATENT)
    assert_joined(down | {f"{LAYER}input_layernorm.weight": norm})


def test_each_rank_fuses_its_own_pieces_of_a_delta_net():
    rows = {"query": 6, "key": 6, "value": 20, "z": 20, "beta": 4, "alpha": 4}
    fused = {
        f"{ATTENTION}in_proj.weight": {piece: random(count, WIDTH) for piece, count in rows.items()},
        f"{ATTENTION}conv1d.weight": {piece: random(rows[piece], 1, 4) for piece in ("query", "key", "value")},
    }
    save_ranks(lambda _, rank: {name: share(rank, *pieces.values()) for name, pieces in fused.items()}, **DELTA_NET)
    assert_joined({f"{name}.{piece}": each for name, pieces in fused.items() for piece, each in pieces.items()})


@pytest.mark.parametrize(
    ("name", "shape", "args"),
    [
        (f"{ATTENTION}in_proj.weight", (45, WIDTH), DELTA_NET),  # as another kind of delta net has
        (f"{ATTENTION}linear_kv_down_proj.weight", (3, WIDTH), {}),
        (f"{LAYER}mlp.experts.linear_fc1.weight", (2, 6, WIDTH), {"expert": 2, "num_experts": 4}),
    ],
)
def test_what_cannot_be_joined_for_certain_is_refused(name, shape, args):
    save_ranks(lambda *_: {name: random(*shape), EMBEDDING: random(4, WIDTH)}, **args)
    with refusal(MismatchError, name):
        streamconv.convert("run", "out", from_="none")


def test_an_unknown_weight_must_be_the_same_in_every_rank():
    save_ranks(lambda *_: {f"{LAYER}mixer.A_log": random(4)})
    with refusal(DataError, "mixer.A_log"):
        streamconv.convert("run", "out", from_="none")


@pytest.mark.parametrize("is_tied", [False, True])
def test_multi_token_layers_their_experts_and_their_copy_of_the_embedding(is_tied):
    """Each of three stages has a layer. The first has a vision tower too, and the others a multi-token layer."""
    embedding, head, norms = random(8, WIDTH), random(8, WIDTH), random(2, 3, WIDTH)
    projections, biases = random(2, WIDTH, 2 * WIDTH), random(2, 4, WIDTH)

    def model_of(stage, rank):
        own = {f"language_model.{EMBEDDING}": share(rank, embedding), f"language_model.{LAYER}norm": norms[0, stage]}
        if stage == 0:
            return own | {f"vision_model.decoder.layers.{n}.norm": norms[1, n] for n in range(3)}
        mtp = "language_model.mtp.layers.0."
        own[f"{mtp}eh_proj.weight"] = share(rank, projections[stage - 1])
        for n, bias in enumerate(share(rank, biases[stage - 1])):
            own[f"{mtp}mtp_model_layer.mlp.experts.linear_fc2.bias{n}"] = bias
        return own | ({f"language_model.{HEAD}": share(rank, head)} if stage == 2 else {})

    save_ranks(model_of, pipeline=3, expert=2, num_experts=4, untie_embeddings_and_output_weights=not is_tied)
    text = {EMBEDDING: embedding} | ({} if is_tied else {HEAD: head})
    text |= {f"decoder.layers.{n}.norm": norms[0, n] for n in range(3)}
    text |= {f"mtp.layers.{m}.eh_proj.weight": projections[m] for m in range(2)}
    for m, e in product(range(2), range(4)):
        text[f"mtp.layers.{m}.transformer_layer.mlp.experts.local_experts.{e}.linear_fc2.bias"] = biases[m, e]
    tower = {f"vision_model.decoder.layers.{n}.norm": norms[1, n] for n in range(3)}
    assert_joined({f"language_model.{name}": each for name, each in text.items()} | tower)
