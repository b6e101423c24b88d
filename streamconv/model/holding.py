"""Hold weights against the class that their config names: by the catalogue, and exactly where we know the class."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.tables import HEAD, Architecture
from streamconv.core.checkpoint import ConfigSource
from streamconv.core.config import TIED, Config, Value, as_set
from streamconv.core.names import LAYER
from streamconv.core.report import Fate, Report, fated
from streamconv.core.tensors import Check, Recipe, Tensor, copy_of
from streamconv.core.views import Shape
from streamconv.mapping import finding
from streamconv.mapping.matching import Match, match
from streamconv.mapping.reading import Reading, read
from streamconv.mapping.rules import Layout
from streamconv.mapping.ties import stored_once
from streamconv.mapping.values import Statements
from streamconv.model import catalogue, quantization
from streamconv.model.advice import is_peft_state, what_would_fit
from streamconv.model.experts import fused_names, one_by_one
from streamconv.model.known import with_overrides
from streamconv.model.libraries import Library
from streamconv.model.mending import mended
from streamconv.model.saved_configs import model_types_in
from streamconv.model.source import Source
from streamconv.model.unwrapping import without_wrappers

_OWN_CODE = "it has code of its own"
_UNFUSED = "Its fused experts are written one by one, as both transformers 4 and 5 read them."
_PEFT_PREFIX = "base_model.model."


class Holding(Struct, frozen=True, kw_only=True):
    """The weights as they would be written. Their problems are in the report; none of them is raised."""

    tensors: dict[str, Recipe]
    document: dict[str, Any] | None
    config: Config
    report: Report
    checks: list[Check] = []
    notes: list[str] = []
    ties: dict[str, str] = {}
    model_class: str | None = None
    unchecked: str | None = None
    layout: Layout | None = None
    advice: str | None = None  # for its problems, where they have a known cause
    renamed: bool = False  # some names are not the source's own


def hold(source: Source, library: Library | None, *, by_catalogue: bool = True) -> Holding:
    """The weights under their class's names. Without the catalogue no name changes, and nothing counts as a fault."""
    if source.document is None:
        names = without_wrappers(source, library, trusted=False)
        return _unchecked(source, names, None, "only transformers' classes are in the catalogue")
    document = with_overrides(source.document, source.options.set, ARCHITECTURES.get(source.configs.model_type or ""))
    if library is None:  # a library's own config has been loaded as it is
        document = mended(document, source)
    if by_catalogue:
        held = _by_catalogue(source, document, library)
    else:
        held = _unchecked(source, {name: name for name in source.tensors}, document, "it is not written")
    architecture = ARCHITECTURES.get(str(document.get("model_type")))
    if architecture and _is_plainly_of(architecture, held, source):
        held = _by_its_table(source, held, architecture, library, by_catalogue=by_catalogue)
    tensors, copies = stored_once(held.tensors, held.ties, compare=library is None or held.layout is not None)
    return replace(
        held,
        tensors=tensors,
        report=held.report.then(Report({copy.name: copy.fate for copy in copies})),
        checks=[copy.check for copy in copies if copy.check],
        ties={name: original for name, original in held.ties.items() if name not in tensors},
    )


def _by_catalogue(source: Source, document: dict[str, Any], library: Library | None) -> Holding:
    if library and "auto_map" in document:
        return _as_they_are(source, document, library, _OWN_CODE)
    if library and _is_a_stub(document):
        return _as_they_are(source, document, library, "its config names neither a class nor a size")
    names = without_wrappers(source, library, trusted=True)
    shapes = {plain: source.tensors[name].shape for name, plain in names.items()}
    fit = catalogue.fit(document, shapes, library=library is not None, quantized=bool(source.quantized))
    if fit is None:
        reason = f"the catalogue of transformers {catalogue.version()} lacks its class"
        return _as_they_are(source, document, library, reason)
    stored = {plain: name for name, plain in names.items()}
    fates = fated(Fate.MAPPED, fit.names.keys()) | fated(Fate.DROPPED, fit.dropped) | fated(Fate.MISSING, fit.missing)
    fates |= fated(Fate.UNEXPECTED, fit.unexpected) | fated(Fate.WRONG_SHAPE, fit.wrong_shape)
    notes = [f"Its names lose the prefix `{fit.prefix}`, which is no part of {fit.model_class}."] if fit.prefix else []
    named = document
    if library is None and not document.get("architectures"):
        named = document | {"architectures": [fit.model_class]}
    held = Holding(
        tensors={new: _recipe(source, stored[old], new) for old, new in fit.names.items()},
        document=named,
        config=_values(source, document),
        report=Report({stored.get(name, name): fate for name, fate in fates.items()}, fit.conflicts),
        notes=notes + fit.notes,
        ties=fit.ties,
        model_class=fit.model_class,
        renamed=any(stored[old] != new for old, new in fit.names.items()),
    )
    if "auto_map" not in document:
        return _with_other_faults(source, held, document, shapes, library)
    if held.report.problems():
        return _as_they_are(source, document, library, _OWN_CODE)
    # Its code is near enough to transformers' class to show the prefix, but no other name may change.
    bare = {name: plain.removeprefix(fit.prefix) for name, plain in names.items()}
    return replace(_unchecked(source, bare, named, _OWN_CODE), notes=notes)


def _with_other_faults(
    source: Source, held: Holding, document: dict[str, Any], shapes: dict[str, Shape], library: Library | None
) -> Holding:
    """Add the faults that names do not show, and advice for those that they do."""
    if packed := quantization.undeclared(source.tensors, source.quantized, document, source.checkpoint):
        conflict = f"it has no {quantization.KEY}, but {packed} is {source.tensors[packed].dtype.name}"
        advice = "Without it the scales would be ignored. Give the config that was saved after quantizing."
        return replace(held, report=held.report.then(Report(conflicts=[conflict])), advice=advice)
    model_type, model_class = document.get("model_type"), str(held.model_class)
    is_as_published = library is not None and source.options.set.keys().isdisjoint(("model_type", "architectures"))
    is_of_its_type = catalogue.type_of_class(model_class) in model_types_in(document)
    if catalogue.has_model_type(str(model_type)) and not is_of_its_type and not is_as_published:
        conflict = f"model_type = {model_type}, by which the Auto classes would load another model than {model_class}"
        return replace(held, report=held.report.then(Report(conflicts=[conflict])), advice="Mend the config.")
    if held.report.problems():
        return replace(held, advice=what_would_fit(document, shapes, held.report, quantized=bool(source.quantized)))
    return held


def _is_a_stub(document: dict[str, Any]) -> bool:
    has_sizes = any(type(value) is int for value in document.values())
    has_parts = any(isinstance(value, dict) and "model_type" in value for value in document.values())
    return not (document.get("architectures") or has_sizes or has_parts)


def _as_they_are(source: Source, document: dict[str, Any], library: Library | None, reason: str) -> Holding:
    """The weights, unchecked. With no class to go by, only a language model's head shows a trainer's prefix."""
    names = without_wrappers(source, library, trusted=False)
    firsts = {name.partition(".")[0] for name in names.values()}
    if library or len(firsts) != 1 or is_peft_state([*names]):
        return _unchecked(source, names, document, reason)
    prefix = next((name.removesuffix(HEAD) for name in names.values() if name.endswith(f".{HEAD}")), None)
    if prefix and all(name.startswith(prefix) for name in names.values()):
        names = {old: new.removeprefix(prefix) for old, new in names.items()}
        note = f"Its names lose the prefix `{prefix}`, which stood before its head too."
    else:
        note = f"Every name begins with `{firsts.pop()}.`. If its class's do not, remove that with a renaming layout."
    return replace(_unchecked(source, names, document, reason), notes=[note])


def _unchecked(source: Source, names: dict[str, str], document: dict[str, Any] | None, reason: str) -> Holding:
    classes = document.get("architectures") if document else None
    fates = fated(Fate.MAPPED, names.keys())
    if document and all(name.startswith(_PEFT_PREFIX) for name in names.values()) and is_peft_state([*names]):
        fates = fated(Fate.UNEXPECTED, names.keys())
    return Holding(
        tensors={new: _recipe(source, old, new) for old, new in names.items()},
        document=document,
        config=_values(source, document or {}),
        report=Report(fates),
        model_class=str(classes[0]) if isinstance(classes, list) and classes else None,
        unchecked=reason,
        renamed=any(old != new for old, new in names.items()),
    )


def _recipe(source: Source, name: str, new_name: str) -> Recipe:
    recipe = copy_of(name, source.tensors[name])
    return recipe if new_name == name else replace(recipe, name=new_name)


def _origin(source: Source) -> str:
    return source.configs.class_config.origin if source.configs.class_config else ""


def _values(source: Source, document: dict[str, Any]) -> Config:
    origin = _origin(source)
    overridden = {path.partition(".")[0] for path in source.options.set}
    entries = {key: as_set(value) if key in overridden else Value(value, origin) for key, value in document.items()}
    return Config(str(source.where), entries)


def _is_plainly_of(architecture: Architecture, held: Holding, source: Source) -> bool:
    """Whether the architecture's table can speak of these weights, whatever their head."""
    document = held.document or {}
    return (
        "auto_map" not in document
        and architecture.counts[LAYER] in document
        and not source.quantized
        and not held.report.unexpected
        and not held.advice
    )


def _by_its_table(
    source: Source, held: Holding, architecture: Architecture, library: Library | None, *, by_catalogue: bool
) -> Holding:
    """Checked exactly, if it is the very class that the table describes; and with its experts one by one."""
    tensors: dict[str, Tensor] = {name: recipe.parts[0].tensor for name, recipe in held.tensors.items()}
    found = match(finding.hf_layout(architecture), tensors)
    is_whole = held.model_class in (None, architecture.model_class) and bool(found.found) and not found.prefix
    unfuses = by_catalogue and not source.keeps_names and bool(fused_names(found))
    if not is_whole and not unfuses:
        return held
    document = held.document or {}
    overrides = {key: document[key] for key in source.options.set if key in architecture.fields}
    statements = Statements([ConfigSource(_origin(source), document)], [], overrides)
    reading = read(source.where, found, tensors, {}, statements)
    if is_whole:
        exact = _exactly(held, found, reading, keep_buffers=library is not None and not library.pickled)
        if by_catalogue or not exact.report.problems():
            held = exact
    if unfuses and (apart := one_by_one(held.tensors, found, reading)):
        notes = [note for note in held.notes if note != catalogue.AS_IN_MEMORY]
        held = replace(held, tensors=apart, notes=[*notes, _UNFUSED])
    return held


def _exactly(held: Holding, found: Match, reading: Reading, *, keep_buffers: bool) -> Holding:
    """Every name and shape, against the config. What the catalogue lets through beside the model stays."""
    layout, architecture, document = found.layout, found.layout.architecture, held.document or {}
    report, stored = reading.report, {name: recipe.parts[0].name for name, recipe in held.tensors.items()}
    buffers = {} if keep_buffers else report.dropped
    fates = fated(Fate.MAPPED, stored.keys()) | fated(Fate.DROPPED, buffers) | fated(Fate.MISSING, report.missing)
    fates |= fated(Fate.WRONG_SHAPE, report.wrong_shape) | fated(Fate.UNREADABLE, report.unreadable)
    fates |= fated(Fate.UNEXPECTED, {name: why for name, why in report.unexpected.items() if name in found.found})
    earlier = fated(Fate.DROPPED, held.report.dropped)
    # Loaders reject "48" and 48.0 where they expect 48. MLX takes an absent tie for true, and transformers for false.
    config, fields = reading.config, architecture.fields
    loose = (key for key in fields if isinstance(document.get(key), str | float) and key in config)
    retyped = {key: config[key] for key in loose if not isinstance(config[key], str)}
    return replace(
        held,
        tensors={name: recipe for name, recipe in held.tensors.items() if name not in buffers},
        document=document | retyped | {TIED: config.get(TIED)},
        config=config.with_defaults(held.config.entries),
        report=Report(earlier | {stored.get(name, name): fate for name, fate in fates.items()}, report.conflicts),
        ties={HEAD: found.spelled(architecture.embedding)} if config.get(TIED) else {},
        model_class=architecture.model_class,
        unchecked=None,
        layout=layout,
    )
