"""Hold weights against the class that their config names: by the catalogue, and exactly where we know the class."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.tables import HEAD
from streamconv.core.compact import Derived, is_identity
from streamconv.core.config import Config, Value, as_set
from streamconv.core.names import fold
from streamconv.core.notes import Conflict, Note
from streamconv.core.report import Fate, Report, fated
from streamconv.core.tensors import Recipe, copy_of, shapes_of
from streamconv.core.views import Shape
from streamconv.hf import catalogue
from streamconv.mapping.ties import stored_once
from streamconv.model import quantization
from streamconv.model.advice import is_a_counter, is_peft_state, what_would_fit
from streamconv.model.config_checks import ConfigFault, auto_class_conflicts, default_conflicts, layer_list_conflicts
from streamconv.model.exactness import by_its_table, is_plainly_of
from streamconv.model.held import Holding
from streamconv.model.known import with_overrides
from streamconv.model.libraries import Library
from streamconv.model.mending import mended, with_model_type
from streamconv.model.source import Source
from streamconv.model.unwrapping import without_wrappers

_OWN_CODE = "it has code of its own"
_PEFT_PREFIX = "base_model.model."


def hold(source: Source, library: Library | None, *, by_catalogue: bool = True) -> Holding:
    """The weights under their class's names. Without the catalogue no name changes, and nothing counts as a fault."""
    held = _hold(source, library, by_catalogue=by_catalogue)
    counters = [name for name in held.report.unexpected if library and is_a_counter(name, source.tensors)]
    if not counters:
        return held
    rest = {name: tensor for name, tensor in source.tensors.items() if name not in counters}
    return _with_counters(source, _hold(replace(source, tensors=rest), library, by_catalogue=by_catalogue), counters)


def _with_counters(source: Source, held: Holding, counters: list[str]) -> Holding:
    """Add buffers of one number to a library's folder. Its loader ignores them, in the source as in the copy."""
    names = {name: name.removeprefix(held.prefix) for name in counters}
    why = f"Kept, though {held.model_class} has no such buffer and will compute without it"
    return replace(
        held,
        tensors=held.tensors | {new: _recipe(source, old, new) for old, new in names.items()},
        report=held.report.then(Report(fated(Fate.MAPPED, names.keys()))),
        notes=[*held.notes, *(Note("class", f"{why}: {line}") for line in fold((name, "") for name in names.values()))],
    )


def _hold(source: Source, library: Library | None, *, by_catalogue: bool) -> Holding:
    if source.document is None:
        names = without_wrappers(source)
        return _unchecked(source, names, None, "only transformers' classes are in the catalogue")
    document = with_overrides(source.document, source.options.set, ARCHITECTURES.get(source.configs.model_type or ""))
    # A library's own config has been loaded as it is.
    document = with_model_type(document) if library else mended(document, source)
    if by_catalogue:
        held = _by_catalogue(source, document, library)
    else:
        held = _unchecked(source, {name: name for name in source.tensors}, document, "it is not written")
    architecture = ARCHITECTURES.get(str(document.get("model_type")))
    if architecture and is_plainly_of(architecture, held, source):
        held = by_its_table(source, held, architecture, library, by_catalogue=by_catalogue)
    if by_catalogue and not held.report.problems() and (conflicts := list(_config_conflicts(source, held, library))):
        report = held.report.then(Report(conflicts=[Conflict("config", conflict.text) for conflict in conflicts]))
        held = replace(held, report=report, advice=conflicts[0].advice)
    tensors, copies = stored_once(held.tensors, held.ties, compare=library is None or held.layout is not None)
    return replace(
        held,
        tensors=tensors,
        report=held.report.then(Report({copy.name: copy.fate for copy in copies})),
        checks=[copy.check for copy in copies if copy.check],
        ties={name: original for name, original in held.ties.items() if name not in tensors},
    )


def _config_conflicts(source: Source, held: Holding, library: Library | None) -> Iterator[ConfigFault]:
    document, shapes = held.document or {}, shapes_of(held.tensors)
    yield from layer_list_conflicts(document, source.document or {}, is_checked=not held.unchecked)
    if held.unchecked or not held.model_class:
        return
    is_its_own = library is not None and not source.options.has_config
    yield from default_conflicts(document, {} if source.quantized else shapes, is_its_own=is_its_own)
    conflicts = list(auto_class_conflicts(document, held.model_class))
    if conflicts and library and is_its_own and source.options.set.keys().isdisjoint(("model_type", "architectures")):
        # A pipeline names the class of each part. Published encoders often name a twin, as mT5 names T5's class, and
        # need only fit their own model type. Language models share their tensors' names without being twins.
        unnamed = document | {"architectures": None}
        fit = catalogue.fit(unnamed, shapes, library=True, quantized=bool(source.quantized))
        fits = fit is None or not (fit.missing or fit.unexpected or fit.wrong_shape)
        if library.weights.folder or (fits and not held.model_class.endswith("ForCausalLM")):
            return
    yield from conflicts


def _by_catalogue(source: Source, document: dict[str, Any], library: Library | None) -> Holding:
    if library and "auto_map" in document:
        return _as_they_are(source, document, library, _OWN_CODE)
    if library and _is_a_stub(document):
        return _as_they_are(source, document, library, "its config names neither a class nor a size")
    names = without_wrappers(source)
    held = _under_names(source, names, document, library)
    if (held.unchecked or held.report.problems()) and not is_identity(bare := without_wrappers(source, inner=True)):
        # Only a class that fits better without it shows that a `module` inside the names is a wrapper.
        return min(held, _under_names(source, bare, document, library), key=_distance_from_a_fit)
    return held


def _distance_from_a_fit(held: Holding) -> tuple[bool, int]:
    return held.unchecked is not None, len(held.report.missing) + len(held.report.unexpected)


def _under_names(
    source: Source, names: Mapping[str, str], document: dict[str, Any], library: Library | None
) -> Holding:
    stored = names if is_identity(names) else {plain: name for name, plain in names.items()}
    shapes = Derived(stored, lambda plain: source.tensors[stored[plain]].shape)
    fit = catalogue.fit(document, shapes, library=library is not None, quantized=bool(source.quantized))
    if fit is None:
        reason = f"the catalogue of transformers {catalogue.version()} lacks its class"
        return _as_they_are(source, document, library, reason)
    others = fated(Fate.DROPPED, fit.dropped) | fated(Fate.MISSING, fit.missing)
    others |= fated(Fate.UNEXPECTED, fit.unexpected) | fated(Fate.WRONG_SHAPE, fit.wrong_shape)
    fates = fated(Fate.MAPPED, (stored[name] for name in fit.names))
    fates |= {stored.get(name, name): fate for name, fate in others.items()}
    lost = Note("names", f"Its names lose the prefix `{fit.prefix}`, which is no part of {fit.model_class}.")
    notes = [lost] if fit.prefix else []
    named = document
    if library is None and not document.get("architectures"):
        named = document | {"architectures": [fit.model_class]}
    held = Holding(
        tensors={new: _recipe(source, stored[old], new) for old, new in fit.names.items()},
        document=named,
        config=_values(source, document),
        report=Report(fates, fit.conflicts, fit.keys),
        notes=notes + fit.notes,
        ties=fit.ties,
        model_class=fit.model_class,
        renamed=any(stored[old] != new for old, new in fit.names.items()),
        prefix=fit.prefix,
    )
    if "auto_map" not in document:
        return _with_other_faults(source, held, document, shapes)
    if held.report.problems():
        return _as_they_are(source, document, library, _OWN_CODE)
    # Its code is near enough to transformers' class to show the prefix, but no other name may change.
    bare = {name: plain.removeprefix(fit.prefix) for name, plain in names.items()}
    return replace(_unchecked(source, bare, named, _OWN_CODE), notes=notes)


def _with_other_faults(source: Source, held: Holding, document: dict[str, Any], shapes: Mapping[str, Shape]) -> Holding:
    """Add the faults that names do not show, and advice for those that they do."""
    if packed := quantization.undeclared(source.tensors, source.quantized, document, source.checkpoint):
        conflict = f"it has no {quantization.KEY}, but {packed} is {source.tensors[packed].dtype.name}"
        advice = "Without it the scales would be ignored. Give the config that was saved after quantizing."
        return replace(held, report=held.report.then(Report(conflicts=[Conflict("config", conflict)])), advice=advice)
    if held.report.problems():
        return replace(held, advice=what_would_fit(document, shapes, held.report, quantized=bool(source.quantized)))
    return held


def _is_a_stub(document: dict[str, Any]) -> bool:
    has_sizes = any(type(value) is int for value in document.values())
    has_parts = any(isinstance(value, dict) and "model_type" in value for value in document.values())
    return not (document.get("architectures") or has_sizes or has_parts)


def _as_they_are(source: Source, document: dict[str, Any], library: Library | None, reason: str) -> Holding:
    """The weights, unchecked. With no class to go by, only a language model's head shows a trainer's prefix."""
    names = without_wrappers(source)
    firsts = {name.partition(".")[0] for name in names.values()}
    if library or len(firsts) != 1 or is_peft_state([*names]):
        return _unchecked(source, names, document, reason)
    prefix = next((name.removesuffix(HEAD) for name in names.values() if name.endswith(f".{HEAD}")), None)
    if prefix and all(name.startswith(prefix) for name in names.values()):
        names = {old: new.removeprefix(prefix) for old, new in names.items()}
        note = f"Its names lose the prefix `{prefix}`, which stood before its head too."
    else:
        note = f"Every name begins with `{firsts.pop()}.`. If its class's do not, remove that with a renaming layout."
    return replace(_unchecked(source, names, document, reason), notes=[Note("names", note)])


def _unchecked(source: Source, names: Mapping[str, str], document: dict[str, Any] | None, reason: str) -> Holding:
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
        renamed=not is_identity(names),
    )


def _recipe(source: Source, name: str, new_name: str) -> Recipe:
    recipe = copy_of(name, source.tensors[name])
    return recipe if new_name == name else replace(recipe, name=new_name)


def _values(source: Source, document: dict[str, Any]) -> Config:
    origin = source.class_origin
    overridden = {path.partition(".")[0] for path in source.options.set}
    entries = {key: as_set(value) if key in overridden else Value(value, origin) for key, value in document.items()}
    return Config(str(source.where), entries)
