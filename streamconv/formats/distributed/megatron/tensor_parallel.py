"""How tensor parallelism cuts each of Megatron-Core's weights, and so how the slices in mp_rank files are joined."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from streamconv.core.reshape import rows_of
from streamconv.core.tensors import Stored
from streamconv.formats.distributed.shards import ErrorContext, join_along
from streamconv.formats.torch.tensor_records import Unreadable

# The axis of each weight that is cut into plain slices. Every rank has the whole of one that is in no table here.
_AXES = {
    "word_embeddings.weight": 0,
    "output_layer.weight": 0,
    "eh_proj.weight": 0,
    "linear_qkv.weight": 0,  # also with the queries' gates, and with fewer query groups than ranks
    "linear_qkv.bias": 0,
    "linear_q_proj.weight": 0,
    "linear_q_up_proj.weight": 0,
    "linear_kv_up_proj.weight": 0,
    "core_attention.softmax_offset": 0,
    "self_attention.A_log": 0,
    "self_attention.dt_bias": 0,
    "self_attention.out_proj.weight": 1,
    "linear_proj.weight": 1,
    "linear_fc1.weight": 0,
    "linear_fc1.bias": 0,
    "linear_fc2.weight": 1,
}
_ATTENTION = "self_attention."
_Sections = dict[str, int]


def sections_of(args: Mapping[str, Any]) -> dict[str, _Sections]:
    """Return the attention weights that only the arguments tell how to join, with the rows of each section in all.

    Each rank has its own share of every section, one after another. A section has its name in a torch_dist checkpoint.
    """

    def size(key: str) -> int:
        value = args.get(key)
        return value if isinstance(value, int) and value > 0 else 0

    heads = size("linear_num_value_heads")
    keys, values = size("linear_num_key_heads") * size("linear_key_head_dim"), heads * size("linear_value_head_dim")
    convolved = {"query": keys, "key": keys, "value": values}
    projected = convolved | {"z": values, "beta": heads, "alpha": heads}
    queries = {"linear_q_down_proj.weight": size("q_lora_rank")}
    latents = {"linear_kv_down_proj.weight": size("kv_lora_rank") + size("qk_pos_emb_head_dim")}
    return {
        "in_proj.weight": {f"in_proj.weight.{name}": rows for name, rows in projected.items()},
        "conv1d.weight": {f"conv1d.weight.{name}": rows for name, rows in convolved.items()},
        "linear_q_down_proj.weight": queries,
        "linear_kv_down_proj.weight": latents,
        "linear_qkv_down_proj.weight": queries | latents,
    }


def joined(
    context: ErrorContext, held: Sequence[Stored], ranks: int, sections: Mapping[str, _Sections], *, is_gated: bool
) -> dict[str, Sequence[Stored]]:
    """Join what the ranks hold of one weight, of which the first `ranks` are one tensor-parallel group.

    Returns each tensor that the weight is in a torch_dist checkpoint, with all the copies of it that should be equal.
    """
    name, slices = context.name, held[:ranks]
    layer, _, own_name = name.rpartition(_ATTENTION)
    if wholes := sections.get(own_name):
        names, rows = [layer + _ATTENTION + each for each in wholes], list(wholes.values())
        # Latent attention's down projections are cut in the local modules, and copied in Transformer Engine's.
        if all(rows) and held[0].shape[:1] == (sum(rows),):
            return dict(zip(names, _cut(held, rows), strict=True))
        shares = [count // ranks for count in rows]
        if all(shares) and held[0].shape[:1] == (sum(shares),) and sum(shares) * ranks == sum(rows):
            return {each: [join_along(context, 0, cut)] for each, cut in zip(names, _cut(slices, shares), strict=True)}
        if ranks > 1:
            raise Unreadable(
                f"of shape {list(held[0].shape)} on each of {ranks} ranks, which does not match the sizes in the args"
            )
    axis = next((axis for ending, axis in _AXES.items() if name.endswith(ending)), None)
    if axis is None:
        return {name: held}
    if is_gated and ranks > 1:  # each rank has its own gate, then its own up
        gates, ups = _cut(slices, [slices[0].shape[0] // 2] * 2)
        slices = gates + ups
    return {name: [join_along(context, axis, slices)] if ranks > 1 else slices}


def has_gate(name: str, tensors: Mapping[str, Stored]) -> bool:
    """Tell whether a rank's tensor is of a gated MLP's first layer, which gives twice what the second one takes."""
    mlp, first, _ = name.rpartition("linear_fc1.")
    second = tensors.get(f"{mlp}linear_fc2.weight") if first else None
    return second is not None and tensors[name].shape[:1] == tuple(2 * size for size in second.shape[1:])


def _cut(tensors: Sequence[Stored], rows: list[int]) -> list[list[Stored]]:
    """For each run of rows, that run of every tensor."""
    return [[rows_of(tensor, *run) for tensor in tensors] for run in pairwise([0, *accumulate(rows)])]
