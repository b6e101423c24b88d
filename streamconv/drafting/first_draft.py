"""Make a proposal without running the model: the best pairing, and a status for each tensor that it leaves over."""

from collections import Counter
from itertools import islice

from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.moe import EXPERT
from streamconv.core.names import Template
from streamconv.core.tensors import Tensor, copy_of, shapes_of
from streamconv.drafting.config_values import guessed_values, open_head_sizes, values_to_state
from streamconv.drafting.kinds import TensorKind, first_of, groupings, module_for_each_head, unnumberable_layer
from streamconv.drafting.pairing import Pairing, best_pairing
from streamconv.drafting.proposal import Proposal
from streamconv.drafting.rope_table import RopeTable, are_its_cosines, find_rope_table
from streamconv.drafting.vocabulary import VOCABULARY, with_stated_vocabulary, with_what_rows_show
from streamconv.errors import LayoutError, MismatchError, StreamconvError
from streamconv.inference.runtime.network import BoxReader
from streamconv.layout.config.read import sections_of
from streamconv.layout.read import is_rope_table
from streamconv.layout.schema import RulePiece, TensorRule
from streamconv.layout.toml_format import line_of
from streamconv.model.model import Model
from streamconv.model.resolve import Purpose
from streamconv.model.source import Source
from streamconv.transforms.pipeline import Pipeline

_LEAVE_OUT = "Use --drop PATTERN or --keep PATTERN to leave out tensors that the language model does not compute with."
_RENAME = (
    "Every layer must have the same names but for its number. If attention and the MLP alternate in one list, or each "
    "module has its own number, rename them first with a layout that has no `architecture`."
)
_MOST_UNEXPECTED = 4  # kinds of tensor, with which an architecture is still worth naming as the nearest


def first_draft(pipeline: Pipeline, logits: int | None) -> Proposal:
    """Return a proposal that fits the source's names, shapes and configs, or raise if there is none.

    `logits` is how many the reference has for each token.
    """
    source = pipeline.source
    source.refuse_if_quantized()
    # A RoPE table of a usual name needs no rule, since converting checks it against the config.
    tables = {name: Template(name) for name, tensor in source.tensors.items() if is_rope_table(name, tensor)}
    tensors = {name: tensor for name, tensor in source.tensors.items() if name not in tables}
    grouped = list(groupings(shapes_of(tensors)))
    if grouped and (of_a_head := module_for_each_head(grouped[0])):
        raise _heads_to_join(source, of_a_head)
    pairing = _required(source, best_pairing(grouped, source.configs.model_type))
    masks = [kind.stored for kind in pairing.left_over if _may_be_a_mask(kind, pairing)]
    others = [kind.stored for kind in pairing.left_over if kind.stored not in masks]
    unmapped = [name for name in others if first_of(name, tensors).dtype.floating]
    patterns = [Template(pattern) for pattern in pipeline.options.drop if "{" not in pattern]  # a layout has no ranges
    proposal = Proposal(
        architecture=pairing.architecture,
        rules=_with_zero_biases(pairing),
        masks={name: _meaning_of_ones(first_of(name, tensors)) for name in masks},
        dropped=[*patterns, *(name for name in others if name not in unmapped)],
        unmapped=unmapped,
    )
    candidates = [*islice(tables.values(), 2), *others] if "rope_theta" in pairing.architecture.fields else []
    table = find_rope_table(candidates, source.tensors, open_head_sizes(pairing))
    proposal, model = _with_values(pipeline, proposal, pairing, table, logits)
    if table and (model.config["rope_theta"], model.config.get("head_dim")) == (table.theta, table.head_size):
        known = [name for name in unmapped if name == table.stored or are_its_cosines(table, name, source.tensors)]
        unmapped = [name for name in unmapped if name not in known]
        proposal = replace(proposal, dropped=[*proposal.dropped, *known], unmapped=unmapped)
    return with_what_rows_show(proposal, model)


def _with_values(
    pipeline: Pipeline, proposal: Proposal, pairing: Pairing, table: RopeTable | None, logits: int | None
) -> tuple[Proposal, Model]:
    """Return the proposal with the first guesses that the source's configs allow, and the model that it gives."""
    sections = sections_of(pipeline.source.configs.for_layout(proposal.layout())[0])
    stated = {str(key): value for section in sections for key, value in section.values.items()}
    proposal = with_stated_vocabulary(proposal, pairing.sizes[VOCABULARY], pipeline.options.set, stated, logits)
    errors = []
    for guesses in guessed_values(pairing, stated, table):
        try:
            model = pipeline.model(Purpose.REARRANGE, layout=replace(proposal, values=guesses).layout())
        except StreamconvError as error:
            errors.append(error)
        else:
            assert model.architecture is not None
            values = proposal.values | values_to_state(model, guesses)
            return replace(proposal, architecture=model.architecture, values=values), model
    if isinstance(errors[0], MismatchError):  # its own advice is for `convert`
        errors[0].advice = f"Correct any config value that is named above. {_LEAVE_OUT}"
    raise errors[0]


def _may_be_a_mask(kind: TensorKind, pairing: Pairing) -> bool:
    shape, width = kind.shape, pairing.sizes[pairing.architecture.width_key]
    is_square = len(shape) > 1 and shape[-1] == shape[-2] > 1 and set(shape[:-2]) <= {1}
    return is_square and not kind.is_stacked and (len(shape) > 2 or shape[-1] != width or "mask" in kind.stored.text)


def _meaning_of_ones(mask: Tensor) -> str:
    """The first token never sees the last, so that corner shows how the mask marks a hidden position."""
    *leading, size = mask.shape
    corner = (*((0, 1) for _ in leading), (size - 1, size))
    return "hidden" if BoxReader(mmap=False).elements(copy_of("mask", mask), mask.dtype, corner).any() else "seen"


def _heads_to_join(source: Source, kind: TensorKind) -> LayoutError:
    """Return the error for attention that has a module for each head."""
    count = sum(kind.stored.numbers_in(name) is not None for name in source.tensors) // len(kind.layers)
    first, joined = (Template(kind.stored.text.replace(f"{{{EXPERT}}}", head)) for head in ("0", "all"))
    rule = line_of(TensorRule(first, (RulePiece(joined, parts=count),)))
    cause = f"attention has a module for each of its {count} heads, and a draft cannot join those"
    advice = (
        f"Join them first: convert with a layout that has a rule such as `{rule}` for each head's query, key and "
        "value. Then draft from that result."
    )
    return LayoutError(source.where, cause, advice)


def _required(source: Source, pairing: Pairing | None) -> Pairing:
    """Return the pairing, or raise if it does not make a whole model of most of the tensors."""
    if pairing and not pairing.missing and len(pairing.left_over) < len(pairing.rules):
        return pairing
    cause, details = "the tensors do not make a model of any architecture that can be drafted", []
    advice = f"{_LEAVE_OUT} {_RENAME} The supported architectures are {', '.join(ARCHITECTURES)}."
    if first := unnumberable_layer(shapes_of(source.tensors)):
        cause = f"the layers' numbers, from {first} on, have gaps or leading zeros, which a layout cannot express"
        advice = (
            f'Renumber them first: convert with a layout that has a rule such as "{first}.{{rest}}" = '
            '"layers.0.{rest}" for each layer. Then draft from that result.'
        )
    elif pairing and len(pairing.left_over) <= _MOST_UNEXPECTED:
        cause += f". The nearest is {pairing.architecture.model_class}:"
        details = [f"missing: {name}" for name in pairing.missing]
        details += [f"unexpected: {kind.stored} {list(kind.shape)}" for kind in pairing.left_over]
    elif any(len(tensor.shape) == 3 and 1 not in tensor.shape for tensor in source.tensors.values()):
        advice += " If attention's matrices have an axis for the heads, as in Flax, reshape them to two axes first."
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
