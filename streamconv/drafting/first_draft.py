"""Make a proposal from headers alone: the best pairing, the config's values, and the likeliest for the rest."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES, moe, sigmoid_moe
from streamconv.architectures.base import Architecture, Field
from streamconv.core.config import PLACEHOLDER, TIED, TOKEN_IDS, Basis, Config, Value
from streamconv.core.layer_types import TYPES
from streamconv.core.names import Template
from streamconv.core.tensors import shapes_of
from streamconv.drafting.kinds import TensorKind, first_layer, first_of
from streamconv.drafting.pairing import Pairing, best_pairing
from streamconv.drafting.proposal import Proposal
from streamconv.errors import LayoutError, StreamconvError
from streamconv.inference.diagnose.value_fixes import head_sizes
from streamconv.layout.config.read import sections_of
from streamconv.layout.read import is_rope_table
from streamconv.layout.schema import TensorRule
from streamconv.model.model import Model
from streamconv.model.resolve import Purpose
from streamconv.model.source import Source
from streamconv.transforms.pipeline import Pipeline

# Where people's own code usually differs from the defaults of transformers, which are those of large releases.
_LIKELIEST = {"rms_norm_eps": 1e-5, moe.TOP_K: 2, sigmoid_moe.GROUPS: 1, sigmoid_moe.CHOSEN_GROUPS: 1}
_GUESSED = "a guess"


def first_draft(pipeline: Pipeline) -> Proposal:
    """Return a proposal that fits the source's names, shapes and configs, or raise if there is none."""
    source = pipeline.source
    source.refuse_if_quantized()
    # A RoPE table needs no rule, since it is checked against the config.
    tensors = {name: tensor for name, tensor in source.tensors.items() if not is_rope_table(name, tensor)}
    pairing = _required(source, best_pairing(shapes_of(tensors), source.configs.model_type))
    masks = [kind.stored for kind in pairing.left_over if _may_be_a_mask(kind, pairing)]
    others = [kind.stored for kind in pairing.left_over if kind.stored not in masks]
    counters = [name for name in others if not first_of(name, tensors).dtype.floating]
    proposal = Proposal(
        architecture=pairing.architecture,
        rules=_with_zero_biases(pairing),
        masks=masks,
        dropped=counters,
        unmapped=[name for name in others if name not in counters],
    )
    errors = []
    for heads in _head_values(pairing, _numbers_about_heads(source, proposal)):
        values = {key: Value(value, _GUESSED, Basis.ASSUMED) for key, value in (heads | _guesses(pairing)).items()}
        try:
            model = pipeline.model(Purpose.REARRANGE, layout=replace(proposal, values=values).layout())
        except StreamconvError as error:  # a config may rule these heads out
            errors.append(error)
        else:
            values = _recorded(model) | dict(_from_lookalikes(model))
            assert model.architecture is not None
            return replace(proposal, architecture=model.architecture, values=values)
    raise errors[0]


def _may_be_a_mask(kind: TensorKind, pairing: Pairing) -> bool:
    shape, width = kind.shape, pairing.sizes[pairing.architecture.width_key]
    is_square = len(shape) > 1 and shape[-1] == shape[-2] > 1 and set(shape[:-2]) <= {1}
    return is_square and not kind.is_stacked and (len(shape) > 2 or shape[-1] != width or "mask" in kind.stored.text)


def _required(source: Source, pairing: Pairing | None) -> Pairing:
    """Return the pairing, or raise if it does not make a whole model of most of the tensors."""
    if pairing and not pairing.missing and len(pairing.left_over) < len(pairing.rules):
        return pairing
    cause, details = "the tensors are not those of any architecture that a layout can describe", []
    advice = (
        f"Those are {', '.join(ARCHITECTURES)}. If the checkpoint holds more than the language model, select that with "
        "--keep PATTERN. Otherwise, `streamconv convert SRC DST` writes the tensors under their own names."
    )
    if first := first_layer(shapes_of(source.tensors)):
        cause = f"the layers' names begin at {first}, but a layout needs them numbered 0, 1, 2 and so on"
        advice = "Renumber them first, by converting with a layout that only renames. Then draft from that result."
    elif pairing:
        cause += f". The nearest is {pairing.architecture.model_class}:"
        details = [f"missing: {name}" for name in pairing.missing]
        details += [f"unexpected: {kind.stored} {list(kind.shape)}" for kind in pairing.left_over]
    raise LayoutError(source.where, cause, advice, details)


def _with_zero_biases(pairing: Pairing) -> list[TensorRule]:
    """Return the rules, and an optional one for each bias that the class has and the source lacks."""
    parts = Counter(piece.name for piece in pairing.zero_biases)
    pieces = dict.fromkeys(
        replace(piece, part=0, parts=1) if parts[piece.name] == piece.parts else piece for piece in pairing.zero_biases
    )
    rules = list(pairing.rules)
    for piece in pieces:
        stored = Template(f"absent.{piece.name}.{piece.part}".removesuffix(".0"))
        rules.append(TensorRule(stored, (piece,), optional=True))
    return rules


def _numbers_about_heads(source: Source, proposal: Proposal) -> list[Any]:
    """Return the values of config keys such as `heads` and `d_head`, which are too vague for a layout to read."""
    sections = sections_of(source.configs.for_layout(proposal.layout())[0])
    return [value for section in sections for key, value in section.values.items() if "head" in str(key).lower()]


def _head_values(pairing: Pairing, stated: list[Any]) -> Iterator[dict[str, Any]]:
    """Yield the config values for each size of head that the shapes allow, the likeliest first."""
    architecture, sizes = pairing.architecture, pairing.sizes
    queries, keys = sizes.get(architecture.query_width), sizes.get(architecture.kv_width)
    heads = architecture.head_count
    if queries and keys and architecture.fields[heads].computes and sizes.keys().isdisjoint((heads, "head_dim")):
        support = {size: (size, queries // size, keys // size) for size in head_sizes(queries, keys)}
        for size in sorted(support, key=lambda size: -sum(map(stated.count, support[size]))):
            yield {heads: queries // size} | ({} if queries == sizes[architecture.width_key] else {"head_dim": size})
    yield {}


def _guesses(pairing: Pairing) -> dict[str, Any]:
    """Return the likeliest value of each other key that changes the output and has no usual value."""
    architecture = pairing.architecture
    keys = (key for key in architecture.computing if key != architecture.head_count)
    return {key: _LIKELIEST.get(key) or _likeliest(architecture.fields[key]) for key in keys}


def _likeliest(field: Field) -> Any:
    listed = field.alternatives if isinstance(field.alternatives, tuple) else ()
    return next(value for value in (field.transformers, *listed) if value not in (UNSET, None))


def _recorded(model: Model) -> dict[str, Value]:
    """Return the values that the layout should state, so that it needs no other config: those that no shape gives."""
    architecture, config = model.architecture, model.config
    assert architecture is not None
    asked = {key: Value(architecture.usual(config, key), _GUESSED, Basis.ASSUMED) for key in config.missing()}
    config = config.with_values(asked)
    return {key: config.entries[key] for key in architecture.fields if _is_worth_stating(architecture, config, key)}


def _is_worth_stating(architecture: Architecture, config: Config, key: str) -> bool:
    field, basis = architecture.fields[key], config.basis(key)
    if basis is Basis.DERIVED or config.get(key) is None:
        return False
    if key in (TIED, *TOKEN_IDS) or field.training_only:
        return basis is not Basis.ASSUMED
    if key == architecture.context_key:
        return not architecture.has_learned_positions
    return field.computes and bool(field.lookalike or key == TYPES or config[key] != architecture.usual(config, key))


def _from_lookalikes(model: Model) -> Iterator[tuple[str, Value]]:
    """Yield the values of a trainer's keys that `convert` would ask about, where it would suggest just that value."""
    architecture = model.architecture
    assert architecture is not None
    for unread in model.unread:
        key, _, value = unread.answer[-1].partition("=") if unread.answer else ("", "", "")
        if value not in ("", PLACEHOLDER) and model.config.basis(key) is Basis.ASSUMED:
            yield key, Value(architecture.normalised({key: unread.value})[key], unread.origin)
