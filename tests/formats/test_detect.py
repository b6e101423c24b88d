"""Each trainer's checkpoint is recognized and read. The files are made by hand, so these tests need no torch.

The tests in torch/ and distributed/ have many more cases, on files that torch itself writes.
"""

import os
from argparse import Namespace

import numpy as np
import pytest

import streamconv
from streamconv.errors import SourceError
from tests.support.numpy_models import arrays, assert_same_arrays, interleaved, random_llama
from tests.support.plain import document, refusal, write
from tests.support.torch_pickles import Call, named, pickled, size, torch_bytes

RANKS = 2
DCP = "torch.distributed.checkpoint"


def save_whole(state):
    transposed = {f"module.{name}": np.asfortranarray(array) for name, array in state.items()}
    return write("run/model.pt", torch_bytes({"model": transposed, "step": 7}))


def save_dcp(state):
    described, stored = {}, {}
    files = [b""] * RANKS
    for name, array in state.items():
        chunks = []
        for rank, piece in enumerate(np.split(array, RANKS)):
            offsets, data = size([rank * len(piece)] + [0] * (array.ndim - 1)), torch_bytes(piece)
            chunks.append(named(f"{DCP}.metadata.ChunkStorageMetadata")(offsets=offsets, sizes=size(piece.shape)))
            index = named(f"{DCP}.metadata.MetadataIndex")(fqn=name, index=rank, offset=offsets)
            place = {"relative_path": f"__{rank}_0.distcp", "offset": len(files[rank]), "length": len(data)}
            stored[index] = named(f"{DCP}.filesystem._StorageInfo")(**place)
            files[rank] += data
        properties = named(f"{DCP}.metadata.TensorProperties")(dtype=named("torch.float32"))
        fields = {"properties": properties, "size": size(array.shape), "chunks": chunks}
        described[name] = named(f"{DCP}.metadata.TensorStorageMetadata")(**fields)
    metadata = named(f"{DCP}.metadata.Metadata")(state_dict_metadata=described, planner_data=None, storage_data=stored)
    write("run/.metadata", pickled(metadata))
    return [write(f"run/__{rank}_0.distcp", data) for rank, data in enumerate(files)][-1]


def save_zero_3(state):
    common = {"ds_config": {"zero_optimization": {"stage": 3}}, "ds_version": "0.20.4"}
    model = {
        "module": {name: np.empty(0, np.float32) for name in state},
        "buffer_names": [],
        "param_shapes": [{name: size(array.shape) for name, array in state.items()}],
        "shared_params": {},
        "dp_world_size": RANKS,
        "mp_world_size": 1,
    }
    write("run/latest", "global_step7")
    for rank in range(RANKS):
        flat = np.concatenate([array.reshape(RANKS, -1)[rank] for array in state.values()])
        optimizer = {"optimizer_state_dict": {"partition_count": RANKS, "fp32_flat_groups": [flat]}}
        stem = f"run/global_step7/zero_pp_rank_{rank}_mp_rank_00"
        write(f"{stem}_model_states.pt", torch_bytes(model | common))
        last = write(f"{stem}_optim_states.pt", torch_bytes(optimizer | common))
    return last


def dtensor(array, rank):
    mesh = named("torch.distributed.device_mesh.DeviceMesh")(
        mesh=np.arange(RANKS, dtype=np.float32), _coordinate_on_dim=[rank]
    )
    shard = named("torch.distributed.tensor.placement_types.Shard")(dim=0)
    spec = named("torch.distributed.tensor._dtensor_spec.DTensorSpec")(mesh=mesh, placements=(shard,))
    tensor_class = named("torch.distributed.tensor.DTensor")
    return Call(
        "torch._tensor._rebuild_from_type_v2",
        named("torch._utils._rebuild_wrapper_subclass"),
        tensor_class,
        (tensor_class, named("torch.float32"), size(array.shape)),
        (None, {"_local_tensor": np.split(array, RANKS)[rank], "_spec": spec}),
    )


def save_fsdp(state):
    for rank in range(RANKS):
        own = {name: dtensor(array, rank) for name, array in state.items()}
        last = write(f"run/model_world_size_{RANKS}_rank_{rank}.pt", torch_bytes(own))
    return last


def modules_of(state, layer):
    """A layer's weights, by the last part of each module's name."""
    return {name.split(".")[-2]: array for name, array in state.items() if name.startswith(f"model.layers.{layer}.")}


def save_meta(state):
    write("run/params.json", {"dim": 48, "n_layers": 2, "n_heads": 6, "norm_eps": 1e-6, "rope_theta": 1e4})
    for rank in range(RANKS):

        def cut(array, axis, rank=rank):
            return np.split(array, RANKS, axis)[rank]

        own = {"tok_embeddings": cut(state["model.embed_tokens.weight"], 0), "norm": state["model.norm.weight"]}
        own["output"] = cut(state["lm_head.weight"], 0)
        for i in range(2):
            w = modules_of(state, i)
            layer = {"attention_norm": w["input_layernorm"], "ffn_norm": w["post_attention_layernorm"]}
            layer |= {f"attention.w{each}": cut(interleaved(w[f"{each}_proj"]), 0) for each in "qk"}
            layer |= {"attention.wv": cut(w["v_proj"], 0), "attention.wo": cut(w["o_proj"], 1)}
            layer |= {"feed_forward.w1": cut(w["gate_proj"], 0), "feed_forward.w3": cut(w["up_proj"], 0)}
            layer["feed_forward.w2"] = cut(w["down_proj"], 1)
            own |= {f"layers.{i}.{name}": array for name, array in layer.items()}
        last = write(f"run/consolidated.{rank:02d}.pth", torch_bytes({f"{name}.weight": own[name] for name in own}))
    return last


def save_megatron(state):
    sizes = {"num_layers": 2, "hidden_size": 48, "ffn_hidden_size": 48, "num_attention_heads": 6, "kv_channels": 8}
    sizes |= {"max_position_embeddings": 16, "vocab_size": 100, "padded_vocab_size": 100}
    settings = {"position_embedding_type": "rope", "rotary_base": 10000, "normalization": "RMSNorm", "swiglu": True}
    settings |= {"layernorm_epsilon": 1e-6, "add_bias_linear": False, "untie_embeddings_and_output_weights": True}
    args = Namespace(**sizes, **settings, tensor_model_parallel_size=RANKS, pipeline_model_parallel_size=1)
    write("run/latest_checkpointed_iteration.txt", "7")
    for rank in range(RANKS):

        def cut(array, axis, rank=rank):
            return np.split(array, RANKS, axis)[rank]

        own = {"embedding.word_embeddings": cut(state["model.embed_tokens.weight"], 0)}
        own |= {"decoder.final_layernorm": state["model.norm.weight"], "output_layer": cut(state["lm_head.weight"], 0)}
        for i in range(2):
            w = modules_of(state, i)
            by_head = np.stack([w[f"{each}_proj"].reshape(6, 8, 48) for each in "qkv"], 1).reshape(-1, 48)
            layer = {"input_layernorm": w["input_layernorm"], "pre_mlp_layernorm": w["post_attention_layernorm"]}
            layer |= {"self_attention.linear_qkv": cut(by_head, 0), "self_attention.linear_proj": cut(w["o_proj"], 1)}
            layer["mlp.linear_fc1"] = np.concatenate([cut(w["gate_proj"], 0), cut(w["up_proj"], 0)])
            layer["mlp.linear_fc2"] = cut(w["down_proj"], 1)
            own |= {f"decoder.layers.{i}.{name}": array for name, array in layer.items()}
        model = {f"{name}.weight": array for name, array in own.items()}
        content = {"args": args, "checkpoint_version": 3.0, "iteration": 7, "model": model}
        last = write(f"run/iter_0000007/mp_rank_{rank:02d}/model_optim_rng.pt", torch_bytes(content))
    return last


# Each of these returns the last rank's file.
BY_RANKS = [save_dcp, save_zero_3, save_fsdp, save_meta, save_megatron]


@pytest.mark.parametrize("save", [save_whole, *BY_RANKS])
def test_the_model_comes_back_whole(save):
    state = arrays(random_llama())
    save(state)
    options = {} if save in (save_meta, save_megatron) else {"config": "hf/config.json"}
    streamconv.convert("run", "out", **options)
    assert_same_arrays(arrays(), state)
    assert document("out/config.json").items() >= document("hf/config.json").items()
    streamconv.verify("run", "out", **options)


@pytest.mark.parametrize("save", BY_RANKS)
def test_a_missing_rank_is_refused(save):
    os.remove(save(arrays(random_llama())))
    with refusal(SourceError, "missing"):
        streamconv.convert("run", "out")
