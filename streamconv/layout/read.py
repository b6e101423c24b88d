"""Read stored tensors through a layout: infer sizes, build Hugging Face's weights, and give each tensor a status."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures.base import HEAD, UNIT, Architecture, WeightSpec
from streamconv.core.checkpoint import ConfigSource
from streamconv.core.compact import without
from streamconv.core.config import SET, TIED, Basis, Config, Value
from streamconv.core.dtypes import F32
from streamconv.core.names import LAYER, MTP, Template, covering
from streamconv.core.notes import Conflict
from streamconv.core.ops.elementwise import shifted
from streamconv.core.report import Report, Statuses, TensorStatus, marked, padding_rows
from streamconv.core.reshape import unstacked
from streamconv.core.tensors import Check, Part, Recipe, Tensor, copy_of, main_dtype, shapes_of
from streamconv.core.views import Shape
from streamconv.layout.config.read import ConfigInputs, read_config, stated_flag
from streamconv.layout.fused import fused
from streamconv.layout.geometry import Geometry, geometries, measure
from streamconv.layout.matcher import Match
from streamconv.layout.schema import Claims, Layout, placements
from streamconv.layout.ties import UNTIE, same_storage, tie
from streamconv.support import limits
from streamconv.support.text import nearest

_DUPLICATE = "another tensor maps to the same weights; if this is a copy, its rule needs `tied_to`"
_NO_SUCH = "the model has no such layer or expert, or that layer has a different kind of MLP"


class Reading(Struct, frozen=True, kw_only=True):
    """What a layout makes of a table of tensors. Its problems are in the report; none of them is raised."""

    tensors: dict[str, Recipe]  # under Hugging Face's names; without the head, when it is tied
    config: Config
    report: Report
    checks: list[Check]


class _Choice(NamedTuple):
    """The stored tensors that are taken, and what is then lacking or left over."""

    chosen: list[str]
    left_over: dict[str, str]
    absent: dict[str, str]
    conflicts: list[Conflict]


def read(
    where: object,
    found: Match,
    tensors: Mapping[str, Tensor],
    unreadable: Mapping[str, str],
    inputs: ConfigInputs,
    *,
    only_to_check: bool = False,
) -> Reading:
    """Apply a matched layout to stored tensors. Return Hugging Face's weights, the config and a report.

    With `only_to_check`, the layers' tensors are accounted for but get no recipes, which saves memory.
    """
    config, by_key = _with_inferred_values(where, found, tensors, read_config(where, found.layout, inputs))
    conflicts, contradicted = list(by_key.values()), frozenset(by_key)
    architecture = found.layout.architecture
    statuses, checks = _strays(found, tensors, unreadable)
    weights = architecture.weights_of(config)
    dimensions = {dimension for weight in set(weights.values()) for _, dimension in weight.terms}
    absent_sizes = dimensions.intersection(architecture.may_be_zero)
    config = config.with_defaults(
        dict.fromkeys(absent_sizes, Value(0, "the checkpoint has no such tensor", Basis.DERIVED))
    )
    choice = _choose(found, tensors, config, weights, inputs.with_set)
    statuses |= marked(TensorStatus.UNEXPECTED, choice.left_over)
    absent = {name: remark for name, remark in choice.absent.items() if name not in unreadable}
    recipes: dict[str, Recipe] = {}
    if unknown := dimensions - {UNIT, *config.entries}:
        conflicts.append(Conflict("config", f"{', '.join(sorted(unknown))} cannot be inferred from any tensor's shape"))
    else:
        config, contradictions = architecture.complete(config)
        conflicts += contradictions + choice.conflicts
        if only_to_check:
            weights = {name: weight for name, weight in weights.items() if name in architecture.weights}
        # With a contradiction in the config the pairs would be meaningless, and the run stops anyway.
        stored = _gather(found, tensors, config, weights, choice.chosen, with_pairs=not conflicts)
        config = _with_tie(found, config, stored.recipes)
        settled = _settle_copies(found, tensors, config, weights, stored, absent)
        recipes, absent = settled.recipes, settled.absent
        statuses |= stored.statuses
        statuses |= settled.statuses
        checks += settled.checks
        if not (conflicts or only_to_check):
            recipes = fused(recipes, config, architecture)
    statuses |= marked(TensorStatus.MISSING, _with_suggestions(found, config, absent, statuses))
    return Reading(tensors=recipes, config=config, report=Report(statuses, conflicts, contradicted), checks=checks)


def _strays(found: Match, tensors: Mapping[str, Tensor], unreadable: Mapping[str, str]) -> tuple[Statuses, list[Check]]:
    """Return the status of each tensor that no rule takes, and the checks on those that must be zero."""
    layout, checks = found.layout, []
    statuses: Statuses = {}
    for name in [*(name for name in tensors if name not in found.rules), *unreadable]:
        bare = name.removeprefix(found.prefix)
        if name in tensors and covering(layout.zeros, bare):
            statuses[name] = TensorStatus.DROPPED, "an unused placeholder; convert checks that it is all zeros"
            cause = f"is not zero, but {layout.architecture.model_class} has no such parameter"
            advice = (
                "Dropping this tensor would change the model's outputs. To write plain tensors without a config, add "
                "--from none."
            )
            checks.append(Check("zero", copy_of(name, tensors[name]), other=None, cause=cause, advice=advice))
        elif name in tensors and is_mask(layout, name, tensors[name].shape):
            statuses[name] = (
                TensorStatus.DROPPED,
                "an attention mask, not a weight; convert checks it against the config",
            )
        elif name in tensors and "rope_theta" in layout.architecture.fields and is_rope_table(name, tensors[name]):
            statuses[name] = (
                TensorStatus.DROPPED,
                "a RoPE table, not a weight; convert checks it against the config",
            )
        elif pattern := covering(layout.drop, bare):
            statuses[name] = TensorStatus.DROPPED, f"not a weight (the {layout.name} layout drops {pattern})"
        elif name in unreadable:
            statuses[name] = TensorStatus.UNREADABLE, unreadable[name]
        else:
            statuses[name] = TensorStatus.UNEXPECTED, ""
    return statuses, checks


def _choose(
    found: Match,
    tensors: Mapping[str, Tensor],
    config: Config,
    weights: dict[str, WeightSpec],
    sources: Sequence[ConfigSource],
) -> _Choice:
    """Among alternatives, those that are stored; then what no stored tensor supplies."""
    layout, used = found.layout, found.used_rules
    counts = layout.architecture.counts_in(config)
    claims, chosen, left_over = Claims(weights, counts), [], {}
    for name, placement in found.found.items():
        if not placement.rule.pieces:
            continue
        if claims.take(placement):
            chosen.append(name)
        else:
            left_over[name] = _DUPLICATE if Claims(weights, counts).take(placement) else _NO_SUCH
    absent_groups, conflicts = _absent_groups(found, sources)
    needless = {weight for weight in set(weights.values()) if weight.copy_of or weight.is_empty(config)}
    uncovered = [name for name, weight in weights.items() if weight not in needless and not claims.cover(name)]
    kinds = {weights[name] for name in uncovered}
    absent = {}
    for rule in sorted(layout.rules, key=lambda rule: rule not in used):
        if not any(layout.weight(piece) in kinds for piece in rule.pieces):
            continue
        optional = rule.optional in absent_groups if isinstance(rule.optional, str) else rule.optional
        for placement in placements(rule, counts):
            if claims.take(placement) and (not optional or rule in used):
                absent[found.spelled(placement.stored)] = ""
    for name in uncovered:
        if not claims.cover(name) and name != HEAD:
            absent[name] = f"the rules of the {layout.name} layout do not cover this whole tensor"
    return _Choice(chosen, left_over, absent, conflicts)


def _absent_groups(found: Match, sources: Sequence[ConfigSource]) -> tuple[set[str], list[Conflict]]:
    """The keys whose optional tensors are all absent, and where such a key says otherwise."""
    groups = {rule.optional for rule in found.layout.rules if isinstance(rule.optional, str)}
    absent = groups - {rule.optional for rule in found.used_rules}
    conflicts = []
    for key in sorted(groups):
        stated = stated_flag(sources, key)
        if stated and stated.value == (key in absent):
            text = f"{key} = {stated.value} ({stated.origin}), but the checkpoint's tensors contradict that"
            conflicts.append(Conflict("set" if stated.origin == SET else "tensors", text))
    return absent, conflicts


class _Gathered(NamedTuple):
    recipes: dict[str, Recipe]
    statuses: Statuses


def _gather(
    found: Match,
    tensors: Mapping[str, Tensor],
    config: Config,
    weights: dict[str, WeightSpec],
    chosen: list[str],
    *,
    with_pairs: bool,
) -> _Gathered:
    """A recipe for each of these weights, the head too, of the parts that are stored."""
    by_rule, counts = geometries(found.layout, config), found.layout.architecture.counts_in(config)
    parts: dict[str, tuple[Part, ...]] = {}
    statuses: Statuses = {}
    mapped = (TensorStatus.MAPPED, "")
    for name in chosen:
        placement = found.placement(name)
        tensor, geometry = tensors[name], by_rule[placement.rule.stored.text]
        padding = geometry.padding(tensor.shape)
        if not tensor.dtype.floating:
            statuses[name] = TensorStatus.UNREADABLE, f"has dtype {tensor.dtype.name}, so it is probably quantized"
        elif padding is None:
            statuses[name] = (
                TensorStatus.WRONG_SHAPE,
                f"has shape {list(tensor.shape)}, expected {list(geometry.shape)}",
            )
        else:
            statuses[name] = mapped
        if padding:
            rows = next(ours for ours, exact in zip(tensor.shape, geometry.shape, strict=True) if ours != exact)
            statuses[f"the end of {name}"] = TensorStatus.DROPPED, padding_rows(rows, rows - padding)
        if with_pairs and statuses[name] is mapped and 0 not in tensor.shape:
            shift = found.layout.shift(placement.rule)
            for weight_name, part in _parts(name, tensor, geometry, placement.slots(counts)):
                if shift:
                    part = replace(part, tensor=shifted(part.tensor, shift))
                if weight_name in weights:
                    parts[sys.intern(weight_name)] = (*parts.get(weight_name, ()), part)

    recipes, usual_dtype = {}, main_dtype(tensors.values())
    shapes = {weight: weight.shape(config) for weight in set(weights.values())}
    for name, weight in weights.items():
        shape, own = shapes[weight], parts.get(name, ())
        dtypes = {part.tensor.dtype for part in own} or {usual_dtype}
        zeros = prod(shape) - sum(part.pair.size for part in own)
        dtype = dtypes.pop() if len(dtypes) == 1 and not weight.float32 else F32
        recipes[name] = Recipe(name, dtype=dtype, shape=shape, parts=own, zeros=zeros)
    return _Gathered(recipes, statuses)


def _parts(name: str, tensor: Tensor, geometry: Geometry, slots: list[Mapping[str, int]]) -> Iterator[tuple[str, Part]]:
    """Each weight that a stored tensor has a part of, and that part."""
    if not geometry.stack:
        for _, piece, pair in geometry.pairs:
            yield piece.name.format(slots[0]), Part(name, tensor, pair)
        return
    slices = unstacked(tensor, len(geometry.stack))
    names = {place: f"{name}{list(place)}" for place in slices}  # which an expert's gate and up share
    for indices in slots:
        for number, piece, pair in geometry.pairs:
            place = geometry.place_of(indices, number)
            yield piece.name.format(indices), Part(names[place], slices[place], pair)


def _with_tie(found: Match, config: Config, recipes: dict[str, Recipe]) -> Config:
    """The config, saying whether the head is tied."""
    head, embedding = recipes[HEAD], recipes[found.layout.architecture.embedding]
    if head.parts and same_storage(head, embedding) and config.basis(TIED) is not Basis.SET:
        return config.with_values({TIED: Value(True, "the head shares the embedding's storage", Basis.DERIVED)})
    if not head.parts and all(rule.optional for rule in found.layout.rules if rule.gives(HEAD)):
        return config.with_defaults({TIED: Value(True, "the checkpoint has no output head", Basis.DERIVED)})
    return config.with_defaults({TIED: Value(False, "the checkpoint has a separate output head", Basis.DERIVED)})


class _Settled(NamedTuple):
    recipes: dict[str, Recipe]
    statuses: Statuses
    absent: dict[str, str]
    checks: list[Check]


def _settle_copies(
    found: Match,
    tensors: Mapping[str, Tensor],
    config: Config,
    weights: dict[str, WeightSpec],
    stored: _Gathered,
    absent: dict[str, str],
) -> _Settled:
    """Drop what is stored twice (a tied head, `tied_to` rules), and repeat what is stored once (`copy_of`)."""
    layout, embedding_name = found.layout, found.layout.architecture.embedding
    copies = []
    for name, (rule, _) in found.rules.items():
        if rule.tied_to and (first := found.spelled(found.placement(name).named(rule.tied_to))) in tensors:
            copies.append(
                tie(
                    copy_of(name, tensors[name]),
                    copy_of(first, tensors[first]),
                    "In the layout, replace this tensor's `tied_to` with a rule that maps it.",
                )
            )

    def stored_names(weight: str) -> list[str]:
        return [found.spelled(rule.stored.text) for rule in layout.rules if rule.gives(weight)]

    recipes, head, embedding = stored.recipes, stored.recipes[HEAD], stored.recipes[embedding_name]
    head_names, not_needed = stored_names(HEAD) or [HEAD], []
    if config[TIED]:
        recipes = without(recipes, [HEAD])
        not_needed += head_names
        if head.parts and embedding.parts:
            named = [replace(recipe, name=recipe.parts[0].name) for recipe in (head, embedding)]
            copies.append(tie(named[0], named[1], UNTIE))
        elif head.parts:  # safetensors' save_model keeps either one of a tied pair
            recipes[embedding_name] = replace(head, name=embedding_name)
            not_needed += stored_names(embedding_name)
    elif not any(name in tensors for name in head_names):
        absent = absent | {head_names[0]: f"if the head is tied to the embedding, add --set {TIED}=true"}
    for name, weight in weights.items():
        if weight.copy_of and not recipes[name].parts:
            recipes[name] = replace(recipes.get(weight.copy_of) or recipes[embedding_name], name=name)

    zeroed = {
        name: "optional, and not in the checkpoint"
        for name, recipe in recipes.items()
        if recipe.zeros and name not in tensors
    }
    statuses = marked(TensorStatus.ZEROED, zeroed) | {copy.name: copy.status for copy in copies}
    still_absent = {name: remark for name, remark in absent.items() if name not in not_needed}
    return _Settled(recipes, statuses, still_absent, [copy.check for copy in copies if copy.check])


def _with_suggestions(found: Match, config: Config, absent: dict[str, str], statuses: Statuses) -> dict[str, str]:
    """The absent tensors, with the nearest stored name for a rule that matches nothing."""
    strays = [name for name, status in statuses.items() if status == (TensorStatus.UNEXPECTED, "")]
    if not strays:
        return absent
    remarks, used = dict[str, str](), found.used_rules
    counts = found.layout.architecture.counts_in(config)
    for rule in found.layout.rules:
        if rule in used:
            continue
        names = [name for each in placements(rule, counts) if (name := found.spelled(each.stored)) in absent]
        if names and (near := nearest(names[0], strays)):
            remarks |= dict.fromkeys(
                names, f'the rule for "{rule.stored}" matches no tensor; the most similar name is {near}'
            )
    return absent | remarks


def _with_inferred_values(
    where: object, found: Match, tensors: Mapping[str, Tensor], config: Config
) -> tuple[Config, dict[str, Conflict]]:
    """Return the config with the values that the tensors give, and a conflict for each that it contradicts."""
    facts: dict[str, Any] = _sizes(found, tensors, config)
    facts |= _counts(where, found, facts, config)
    facts |= _switches(found)
    facts |= _layer_kinds(found, facts, config)
    news = {key: fact for key, fact in facts.items() if key not in config or config[key] != fact}
    conflicts = {
        key: config.conflict(f"{config.describe(key)}, but the tensors imply {fact}", key, kind="tensors")
        for key, fact in news.items()
        if key in config and not _may_differ(found.layout.architecture, key, config[key], facts)
    }
    shown = {key: fact for key, fact in facts.items() if key in news or config.basis(key) is Basis.ASSUMED}
    values = {key: Value(fact, "the tensors", Basis.DERIVED) for key, fact in shown.items()}
    return config.with_values(values), conflicts


def _may_differ(architecture: Architecture, key: str, stated: Any, facts: Mapping[str, Any]) -> bool:
    """Whether a config's value describes these tensors too, though it is not the one that they give."""
    if key == architecture.mtp_count:  # transformers saves this key without the layers
        return True
    if not any(weight.only_in == key for weight in architecture.weights.values()):
        return False
    form, count = architecture.fields[key].layers, facts[architecture.counts[LAYER]]
    theirs, ours = form.numbers(stated, count), form.numbers(facts[key], count)
    return all((layer in theirs) == (layer in ours) for layer in range(count))


def _sizes(found: Match, tensors: Mapping[str, Tensor], config: Config) -> dict[str, int]:
    layout = found.layout
    # Where a layout pads, only a config knows how many of the rows are real.
    padded = (layout.weight(rule.pieces[0]) for rule in found.used_rules if rule.pad > 1 and len(rule.pieces) == 1)
    known = {key: config[key] for weight in padded if (key := weight.terms[weight.output_axis][1]) in config}
    return measure(layout, found.shapes_by_rule(shapes_of(tensors)), known)


def _counts(where: object, found: Match, sizes: Mapping[str, int], config: Config) -> dict[str, int]:
    """How many layers and experts there are: by a shape, or else by the highest number in a name."""
    counts = {}
    for index, key in found.layout.architecture.counts.items():
        if key in sizes:
            counts[key] = sizes[key]
        elif (highest := found.highest(index)) is not None:
            counts[key] = highest + 1
        else:
            counts[key] = config.get(key) or 1
        limits.enforce(where, "the layer count" if index == LAYER else key, counts[key], limits.LAYERS)
    limits.enforce(where, " times ".join(counts), prod(counts.values()), limits.TENSORS)
    return counts


def _switches(found: Match) -> dict[str, bool | None]:
    """Each flag on which weights depend, and None for each such size whose weights are not stored."""
    layout, fields = found.layout, found.layout.architecture.fields
    present = {layout.weight(piece).when for rule in found.used_rules for piece in rule.pieces}
    keys = [weight.when for weight in layout.architecture.weights.values() if weight.when]
    flags = {key: key in present for key in keys if fields[key].type is bool}
    return {key: None for key in keys if key not in present} | flags


def _layer_kinds(found: Match, counts: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """The keys that say which layers have some weights, and how many are ordinary and multi-token layers."""
    layout, architecture = found.layout, found.layout.architecture
    count_key = architecture.counts[LAYER]
    count = counts[count_key]
    layers = {weight.only_in: set[int]() for weight in architecture.weights.values() if weight.only_in}
    keys = {rule.stored.text: layout.weight(rule.pieces[0]).only_in for rule in layout.rules if rule.pieces}
    for rule, indices in found.found.values():
        if key := keys.get(rule.stored.text):
            numbered = [indices[LAYER]] if LAYER in indices else range(count)
            layers[key].update([count + indices[MTP]] if MTP in indices else numbered)
    facts: dict[str, Any] = {}
    if mtp := architecture.mtp_count:
        marked = layers.pop(mtp, ())
        if (highest := found.highest(MTP)) is None:  # any are numbered on from the others
            facts[mtp] = min(len(marked), count - 1)
            facts[count_key] = count = count - facts[mtp]
        else:
            facts[mtp] = highest + 1
            limits.enforce(config.where, mtp, facts[mtp], limits.LAYERS)
    return facts | {key: architecture.fields[key].layers.value(sorted(each), count) for key, each in layers.items()}


_MASK = re.compile(r"(?:^|[._])(?:(?:att|attn|attention)\.bias|mask|tril)$")
_ROPE_TABLE = re.compile(
    r"(?:^|[._])(?:inv_freqs?|freqs(?:_cis|_complex)?|(?:cos|sin)(?:_cached?|_table)?|rope[._]cache)$"
)


def is_mask(layout: Layout, name: str, shape: Shape) -> bool:
    """Return whether a stored tensor is an attention mask, by a usual name or by one that the layout gives."""
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < 2:
        return False
    return bool(_MASK.search(name)) or any(Template(f"*{stored}").covers(name) for stored in layout.masks)


def is_rope_table(name: str, tensor: Tensor) -> bool:
    """Return whether a stored tensor is a table of RoPE's frequencies, sines or cosines, judged by its name."""
    is_of_numbers = tensor.dtype.floating or tensor.dtype.code == "C64"
    return bool(_ROPE_TABLE.search(name)) and is_of_numbers and prod(tensor.shape) > 1
