"""The tensors that llama.cpp wants in a form that no layout's rule gives, both ways.

A GGUF layout describes their plain forms, such as `attn_kv_b`. The file has the stored ones, `attn_k_b` and `attn_v_b`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.architectures import delta_net
from streamconv.architectures.base import Architecture
from streamconv.core.dtypes import F32
from streamconv.core.names import LAYER
from streamconv.core.ops.elementwise import Affine, decay_rates
from streamconv.core.ops.structural import Assemble
from streamconv.core.reshape import as_tensor, inlined
from streamconv.core.tensors import Computed, Part, Recipe, Tensor
from streamconv.core.views import Pair, Shape, identity, whole
from streamconv.formats.gguf.features import Values, gemmas_query_scale

MTP_PREFIX = "mtp.{m}."  # in the plain form, where Hugging Face numbers the multi-token layers from zero


class _StoredForm(NamedTuple):
    shape: Shape
    pairs: list[Pair]  # to it from the plain tensor


class _Form(NamedTuple):
    """A plain tensor's shape, the stored tensors that are made of it, and what is done to each value on either way."""

    shape: Shape
    stored: dict[str, _StoredForm]
    written: Callable[[Tensor], Tensor] = lambda tensor: tensor
    read: Callable[[Tensor], Tensor] = lambda tensor: tensor


def _latent_attention(config: Values) -> dict[str, _Form]:
    """The keys' matrix of each head multiplies its queries, so it is transposed."""
    heads, rank = config["num_attention_heads"], config["kv_lora_rank"]
    key, value = config["qk_nope_head_dim"], config["v_head_dim"]
    shape = (heads * (key + value), rank)
    by_head = whole(shape).unflatten(0, heads, key + value)
    views = {
        "attn_k_b.weight": by_head.slice(1, 0, key).permute(0, 2, 1),
        "attn_v_b.weight": by_head.slice(1, key, key + value),
    }
    stored = {name: _StoredForm(view.shape, [Pair(whole(view.shape), view)]) for name, view in views.items()}
    return {"attn_kv_b.weight": _Form(shape, stored)}


def _delta_net(config: Values, *, tiles: bool) -> dict[str, _Form]:
    """Hugging Face's value heads are grouped by their key head. With `tiles`, the key heads take turns instead."""
    width, size, kernel = config["hidden_size"], config[delta_net.KEY_SIZE], config[delta_net.KERNEL]
    key_heads, heads = config[delta_net.KEY_HEADS], config[delta_net.VALUE_HEADS]
    groups, before, values = key_heads if tiles else 1, 2 * key_heads * size, heads * size
    if heads % groups:  # which the architecture refuses
        return {}

    def tiled(shape: Shape, axis: int = 0, start: int = 0) -> _StoredForm:
        """The value heads lie along this axis, from `start` on."""
        view = whole(shape).slice(axis, start, shape[axis])
        sizes = groups, heads // groups, view.shape[axis] // heads
        order = [*range(axis), axis + 1, axis, *range(axis + 2, len(shape) + 2)]
        pair = Pair(view.unflatten(axis, sizes[1], sizes[0], sizes[2]), view.unflatten(axis, *sizes).permute(*order))
        return _StoredForm(shape, [identity(shape).slice(axis, 0, start), pair] if start else [pair])

    by_head = {
        "attn_qkv.weight": tiled((before + values, width), start=before),
        "attn_gate.weight": tiled((values, width)),
        "ssm_alpha.weight": tiled((heads, width)),
        "ssm_beta.weight": tiled((heads, width)),
        "ssm_dt.bias": tiled((heads,)),
        "ssm_out.weight": tiled((width, values), axis=1),
    }
    return {name: _Form(stored.shape, {name: stored}) for name, stored in by_head.items() if groups > 1} | {
        "ssm_a_log": _Form((heads,), {"ssm_a": tiled((heads,))}, decay_rates, partial(decay_rates, inverse=True)),
        **_squeezed("ssm_conv1d.weight", tiled((before + values, kernel), start=before), axis=1),
        **_squeezed("ffn_gate_inp_shexp.weight", _StoredForm((width,), [identity((width,))]), axis=0),
    }


def _squeezed(name: str, stored: _StoredForm, axis: int) -> dict[str, _Form]:
    """The form whose plain tensor has one more axis than `stored` takes, of length one."""
    pairs = []
    for pair in stored.pairs:
        start, axes = pair.source.start, pair.source.axes
        moved = tuple(each._replace(base=each.base + (each.base >= axis)) for each in axes)
        pairs.append(Pair(pair.target, replace(pair.source, start=(*start[:axis], 0, *start[axis:]), axes=moved)))
    shape = (*stored.shape[:axis], 1, *stored.shape[axis:])
    return {name: _Form(shape, {name: stored._replace(pairs=pairs)})}


def _gemma(config: Values) -> dict[str, _Form]:
    name, shape, scale = "attn_q_norm.weight", (config["head_dim"],), gemmas_query_scale(config)
    stored = {name: _StoredForm(shape, [identity(shape)])}
    return {name: _Form(shape, stored, lambda norm: Computed(norm.shape, Affine(norm, scale)))} if scale != 1 else {}


_FORMS: dict[str, Callable[[Values], dict[str, _Form]]] = {
    "deepseek_v3": _latent_attention,
    "qwen3_next": partial(_delta_net, tiles=False),
    "qwen3_5_moe_text": partial(_delta_net, tiles=True),
    "qwen3_5_text": partial(_delta_net, tiles=True),
    "gemma3_text": _gemma,
}


def stored_forms(tensors: dict[str, Recipe], architecture: Architecture, config: Values) -> dict[str, Recipe]:
    """Return the tensors of a GGUF layout as the file has them, in their order."""
    forms, prefixes = _FORMS.get(architecture.name, lambda _: {})(config), _mtp_prefixes(architecture, config)
    result = {}
    for name, recipe in tensors.items():
        prefix, kind = _split(name)
        prefix = prefixes.get(prefix, prefix)
        if not (form := forms.get(kind)):
            result[prefix + kind] = replace(recipe, name=prefix + kind)
            continue
        written = replace(recipe, parts=tuple(replace(p, tensor=form.written(p.tensor)) for p in recipe.parts))
        for own, stored in form.stored.items():
            parts = tuple(Part(name, as_tensor(written), pair) for pair in stored.pairs)
            made = inlined(Recipe(prefix + own, recipe.dtype, stored.shape, parts), {name: written})
            result[made.name] = made
    return result


def plain_forms(tensors: Mapping[str, Tensor], architecture: Architecture, config: Values) -> dict[str, Tensor]:
    """Return a file's tensors as its layout describes them. One of a wrong shape stays, for the layout to refuse."""
    forms = _FORMS.get(architecture.name, lambda _: {})(config)
    prefixes = {stored: plain for plain, stored in _mtp_prefixes(architecture, config).items()}
    by_stored = {own: (kind, form) for kind, form in forms.items() for own in form.stored}
    result = {}
    for name, tensor in tensors.items():
        prefix, kind = _split(name)
        if kind in by_stored and (plain := _plain(tensors, prefix, *by_stored[kind])):
            kind, tensor = by_stored[kind][0], plain
        result[prefixes.get(prefix, prefix) + kind] = tensor
    return result


def _plain(tensors: Mapping[str, Tensor], prefix: str, kind: str, form: _Form) -> Tensor | None:
    parts: list[Part] = []
    for own, stored in form.stored.items():
        tensor = tensors.get(prefix + own)
        if tensor is None or tensor.shape != stored.shape or not tensor.dtype.floating:
            return None
        parts += [Part(prefix + own, tensor, pair.swapped()) for pair in stored.pairs]
    dtypes = {part.tensor.dtype for part in parts}
    recipe = Recipe(prefix + kind, dtypes.pop() if len(dtypes) == 1 else F32, form.shape, tuple(parts))
    return form.read(Computed(form.shape, Assemble(recipe), recipe.dtype))


def _split(name: str) -> tuple[str, str]:
    """A name's layer, as in "blk.0.", and its rest."""
    words = name.split(".", 2)
    return (name.removesuffix(words[2]), words[2]) if len(words) == 3 else ("", name)


def _mtp_prefixes(architecture: Architecture, config: Values) -> dict[str, str]:
    """Each multi-token layer's prefix in the plain form, with that in the file."""
    if not (architecture.mtp_prefix and architecture.mtp_count):
        return {}
    first = config[architecture.counts[LAYER]]
    return {MTP_PREFIX.format(m=m): f"blk.{first + m}." for m in range(config[architecture.mtp_count])}
