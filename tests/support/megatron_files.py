"""Write a Megatron run folder, as torch_dist or as legacy ranks, from the whole tensors of tests.support.megatron."""

import io
import pickle
import sys
from argparse import Namespace
from collections import defaultdict
from contextlib import ExitStack
from enum import Enum
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from tests.support.megatron import has_experts
from tests.support.models import under
from tests.support.plain import write

ENUMS = "megatron.core.transformer.enums"
AttnBackend = Enum("AttnBackend", ["flash", "auto"], module=ENUMS)
OLDER_SPELLING = {"layernorm_epsilon": "norm_epsilon", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}
EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"


def saved(value):
    """torch.save's bytes, as if Megatron were installed."""
    packages = [ENUMS.rsplit(".", depth)[0] for depth in range(4)]
    with mock.patch.dict(sys.modules, dict.fromkeys(packages, Namespace(AttnBackend=AttnBackend))):
        torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def common_state(args, step, release):
    recorded = vars(args) | {"attention_backend": AttnBackend.auto}
    if release < 16:
        recorded = {OLDER_SPELLING.get(name, name): value for name, value in recorded.items()}
    if release < 18:
        del recorded["null_tokenizer_eod_id"]
    return {"args": Namespace(**recorded), "checkpoint_version": 3.1 if release >= 21 else 3.0, "iteration": step}


def start_step(run, step):
    write(f"{run}/latest_checkpointed_iteration.txt", str(step))
    folder = Path(run, step if step == "release" else f"iter_{step:07d}")
    folder.mkdir()
    return folder


def stored_name(args, layer, name, legacy):
    """Transformer Engine fuses a norm into the linear layer after it. In torch_dist, local modules pose as fused."""
    engine = args.transformer_impl == "transformer_engine"
    if legacy and not engine:
        return name
    if name == "input_layernorm.weight":
        return "self_attention.linear_qkv.layer_norm_weight"
    if name == "pre_mlp_layernorm.weight" and not (engine and has_experts(args, layer)):
        return "mlp.linear_fc1.layer_norm_weight"
    return name


def tensor_slices(name, tensor, ranks):
    """The axis that tensor parallelism cuts, and each rank's runs along it as (start, length). Some repeat whole."""
    if "linear_fc1" in name:
        size = tensor.shape[0] // (2 * ranks)
        return 0, [[(rank * size, size), ((ranks + rank) * size, size)] for rank in range(ranks)]
    if name in (EMBEDDING, HEAD) or "linear_qkv" in name:
        axis = 0
    elif name.endswith(("linear_proj.weight", "linear_fc2.weight")):
        axis = 1
    else:
        return 0, [[(0, len(tensor))]] * ranks
    size = tensor.shape[axis] // ranks
    return axis, [[(rank * size, size)] for rank in range(ranks)]


def expert_tensor_ranks(args):
    return args.expert_tensor_parallel_size or args.tensor_model_parallel_size


class Chunk(NamedTuple):
    name: str
    whole: tuple[int, ...]
    origin: tuple[int, ...]
    values: torch.Tensor
    rank: int


def chunks_of(name, stored, tensor, ranks, first_rank, index=(), counts=()):
    """One matrix or vector, cut among the tensor ranks, and placed at an index of the stack that holds it."""
    axis, slices = tensor_slices(name, tensor, ranks)
    holders = {run: rank for rank, runs in enumerate(slices) for run in runs}
    for (start, length), rank in holders.items():
        origin = (*index, *(start if n == axis else 0 for n in range(tensor.dim())))
        values = tensor.narrow(axis, start, length)[(None,) * len(index)]
        yield Chunk(stored, (*counts, *tensor.shape), origin, values, first_rank + rank)


def model_chunks(args, state):
    tensor_ranks, stages = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    for name in state:
        if not name.startswith("decoder.layers."):
            stage = 0 if name == EMBEDDING else stages - 1
            yield from chunks_of(name, name, state[name], tensor_ranks, stage * tensor_ranks)
    for layer in range(args.num_layers):
        first_rank = layer * stages // args.num_layers * tensor_ranks
        if args.moe_layer_freq == 1:
            prefix, index, counts = "decoder.layers.", (layer,), (args.num_layers,)
        else:
            prefix, index, counts = f"decoder.layers.{layer}.", (), ()
        for name, tensor in under(f"decoder.layers.{layer}.", state).items():
            stored = prefix + stored_name(args, layer, name, legacy=False)
            if ".experts." not in name:
                yield from chunks_of(name, stored, tensor, tensor_ranks, first_rank, index, counts)
                continue
            for e, expert in enumerate(tensor):
                place = (*index, e), (*counts, len(tensor))
                yield from chunks_of(name, stored, expert, expert_tensor_ranks(args), first_rank, *place)


def as_singleton(chunk):
    """With `singleton_local_shards`, each expert is a tensor of its own, and so is each half of linear_fc1."""
    name, whole, origin, values, rank = chunk
    if ".experts." in name:
        name = name.replace("experts.linear", f"experts.{origin[0]}.linear")
        whole, origin, values = whole[1:], origin[1:], values[0]
    if name.endswith("linear_fc1.weight"):
        half, row = divmod(origin[0], whole[0] // 2)
        name += ("_w", "_v")[half]
        whole, origin = (whole[0] // 2, whole[1]), (row, origin[1])
    return Chunk(name, whole, origin, values, rank)


def write_chunk(file, chunk):
    torch.save(chunk.values.clone(), file)


def save_chunks(folder, chunks, objects, write_chunk):
    """A DCP folder of chunks cut on any axes, and of objects given as bytes."""
    entries, homes, files = {}, {}, {}
    with ExitStack() as stack:
        for chunk in chunks:
            name = f"__{chunk.rank}_0.distcp"
            if name not in files:
                files[name] = stack.enter_context(open(folder / name, "wb"))
            start = files[name].tell()
            write_chunk(files[name], chunk)
            properties = dcp.TensorProperties(chunk.values.dtype)
            entry = entries.setdefault(chunk.name, dcp.TensorStorageMetadata(properties, torch.Size(chunk.whole), []))
            index = dcp.MetadataIndex(chunk.name, chunk.origin, len(entry.chunks))
            entry.chunks.append(dcp.ChunkStorageMetadata(torch.Size(chunk.origin), chunk.values.shape))
            homes[index] = _StorageInfo(name, start, files[name].tell() - start)
        name, file = next(iter(files.items()))
        for key, content in objects.items():
            entries[key] = dcp.BytesStorageMetadata()
            homes[dcp.MetadataIndex(key)] = _StorageInfo(name, file.tell(), len(content))
            file.write(content)
    write(folder / ".metadata", pickle.dumps(dcp.Metadata(entries, storage_data=homes)))


def save_torch_dist(
    args, state, run="run", step=500, release=21, optimizer=True, singleton=False, write_chunk=write_chunk
):
    """`release` is Megatron-Core's minor version."""
    folder = start_step(run, step)
    chunks, nothing = list(model_chunks(args, state)), saved([None])
    if singleton:
        chunks = list(map(as_singleton, chunks))
    objects = {"rng_state/shard_0.0_1.1": nothing}
    for chunk in chunks:
        if "linear" in chunk.name and chunk.name.endswith(".weight"):
            index, counts = (".".join(map(str, axes[:-2])) for axes in (chunk.origin, chunk.whole))
            objects[f"{chunk.name.removesuffix('weight')}_extra_state/shard_{index or 0}_{counts or 1}"] = nothing
    if optimizer:
        for kind, chunk in list(product(("exp_avg", "exp_avg_sq"), chunks)):
            moment = torch.zeros(()).expand(chunk.values.shape)
            name = f"optimizer.state.{kind}.{chunk.name}"
            if args.expert_model_parallel_size > 1:  # the experts then have an optimizer of their own
                name = f"chained_{int('.experts.' in name)}.{name}"
            chunks.append(chunk._replace(name=name, values=moment))
    if release >= 19:
        objects["common_state/shard_0_1"] = saved([common_state(args, step, release)])
    else:
        write(folder / "common.pt", saved(common_state(args, step, release)))
    save_chunks(folder, chunks, objects, write_chunk)
    write(folder / "metadata.json", {"sharded_backend": "torch_dist", "sharded_backend_version": 1})
    return Path(run)


def layers_by_stage(args):
    """For each stage, the layers of each of its virtual stages. The model passes through all stages in each round."""
    stages, rounds = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size or 1
    sizes = [args.num_layers // stages] * stages
    if first := args.decoder_first_pipeline_num_layers:
        sizes = [first] + [(args.num_layers - first) // (stages - 1)] * (stages - 1)
    layers, held = iter(range(args.num_layers)), defaultdict(list)
    for _, stage in product(range(rounds), range(stages)):
        held[stage].append([next(layers) for _ in range(sizes[stage] // rounds)])
    return held


def own_slice(name, tensor, rank, ranks):
    axis, slices = tensor_slices(name, tensor, ranks)
    return torch.cat([tensor.narrow(axis, *run) for run in slices[rank % ranks]], axis)


def own_layer(args, state, layer, tensor_rank, expert_rank):
    own = {"self_attention.linear_qkv._extra_state": None, "self_attention.linear_proj._extra_state": io.BytesIO()}
    for name, tensor in under(f"decoder.layers.{layer}.", state).items():
        if ".experts." not in name:
            piece = own_slice(name, tensor, tensor_rank, args.tensor_model_parallel_size)
            own[stored_name(args, layer, name, legacy=True)] = piece
            continue
        matrix = name.removeprefix("mlp.experts.experts.")
        group = tensor.chunk(args.expert_model_parallel_size)[expert_rank]
        own |= own_experts(args, matrix, [own_slice(name, e, tensor_rank, expert_tensor_ranks(args)) for e in group])
    return own


def own_experts(args, matrix, experts):
    if args.moe_use_legacy_grouped_gemm:  # its kernel views one matrix as (experts, in, out), whatever the shape says
        flat = torch.stack([expert.T for expert in experts])
        if "linear_fc1" in matrix:
            return {"mlp.experts.weight1": flat.reshape(args.hidden_size, -1)}
        return {"mlp.experts.weight2": flat.reshape(-1, args.hidden_size)}
    if args.moe_grouped_gemm:
        return {f"mlp.experts.{matrix}{e}": expert for e, expert in enumerate(experts)}
    return {f"mlp.experts.local_experts.{e}.{matrix}": expert for e, expert in enumerate(experts)}


def own_model(args, state, layers, tensor_rank, expert_rank):
    """What one virtual stage of one rank holds. Its layers and experts count from 0."""
    ends = {}
    if layers[0] == 0:
        ends[EMBEDDING] = state[EMBEDDING]
    if layers[-1] == args.num_layers - 1:
        ends["decoder.final_layernorm.weight"] = state["decoder.final_layernorm.weight"]
        if HEAD in state or args.pipeline_model_parallel_size > 1:
            ends[HEAD] = state.get(HEAD, state[EMBEDDING])
    own = {name: own_slice(name, t, tensor_rank, args.tensor_model_parallel_size) for name, t in ends.items()}
    for i, layer in enumerate(layers):
        tensors = own_layer(args, state, layer, tensor_rank, expert_rank)
        own |= {f"decoder.layers.{i}.{name}": value for name, value in tensors.items()}
    return own


def save_legacy(args, state, run="run", step=500, release=21):
    folder = start_step(run, step)
    expert_ranks, slices = args.expert_model_parallel_size, expert_tensor_ranks(args)
    ranks = max(args.tensor_model_parallel_size, slices * expert_ranks)
    for stage, rounds in layers_by_stage(args).items():
        for rank in range(ranks):
            tensor_rank, expert_rank = rank % args.tensor_model_parallel_size, rank // slices % expert_ranks
            name = f"mp_rank_{tensor_rank:02d}"
            if args.pipeline_model_parallel_size > 1:
                name += f"_{stage:03d}"
            if expert_ranks > 1:
                name += f"_{expert_rank:03d}"
            content = common_state(args, step, release)
            content["args"].rank = stage * ranks + rank
            for n, layers in enumerate(rounds):
                key = f"model{n}" if len(rounds) > 1 else "model"
                content[key] = own_model(args, state, layers, tensor_rank, expert_rank)
            content["optimizer"] = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"params": [0]}]}
            content["rng_state"] = [{"np_rng_state": np.random.RandomState(0).get_state()}]
            write(folder / name / "model_optim_rng.pt", saved(content))
    return Path(run)
