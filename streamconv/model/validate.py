"""Validate weights against the class that their config names: by the catalogue, and exactly if we know the class."""

import re
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.base import HEAD
from streamconv.core.compact import Derived, is_identity
from streamconv.core.config import Config, Value, as_set
from streamconv.core.file_names import CONFIG
from streamconv.core.names import LAYER, fold
from streamconv.core.notes import Conflict, Note
from streamconv.core.prefixes import find_prefix, plain_names, shared_first_module
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.tensors import Recipe, copy_of, shapes_of
from streamconv.errors import ReadOptionError
from streamconv.hf import catalogue
from streamconv.hf.config import HfConfig, normalized
from streamconv.hf.config_checks import ConfigFault, auto_class_conflicts, default_conflicts, layer_list_conflicts
from streamconv.hf.custom_code import named_modules
from streamconv.layout.matcher import Match
from streamconv.layout.ties import stored_once
from streamconv.model import quantization
from streamconv.model.hints import for_mismatch, is_a_counter, is_peft_state, what_would_fit
from streamconv.model.libraries import Library
from streamconv.model.model import Model
from streamconv.model.source import Source
from streamconv.model.validate_exact import validate_exact
from streamconv.support.text import MiB

_CUSTOM_CODE = "it has code of its own"
_PEFT_PREFIX = "base_model.model."
_FROZEN = "exclude_frozen_parameters"
# Where a trainer's own module usually keeps the model.
_TRAINERS_ATTRIBUTES = ("model", "net", "network", "backbone", "student", "policy")


class Validation(Struct, frozen=True):
    """The model as it would be written. Its faults are in its report, and only `accepted` raises them."""

    model: Model
    advice: str | None = None  # for those faults, where they have a known cause
    renamed: bool = False  # some names are not the source's own
    prefix: str = ""  # that the source's names have lost

    def accepted(self) -> Model:
        """The model, unless its tensors are not those of its class."""
        model, source = self.model, self.model.source
        report, model_class = source.report.then(model.report), model.model_class or "model"
        if report.problems():  # advice may read the catalogue
            advice = self.advice or for_mismatch(report, model_class, source.checkpoint, model.hf_config)
            if (
                self.advice and report.missing and source.checkpoint.if_missing
            ):  # a frozen head looks like another class
                advice = f"{source.checkpoint.if_missing} If nothing was left out: {self.advice}"
            report.require_clean(source.where, f"is not the {model_class} that its config describes:", advice)
        return replace(model, report=report, checks=source.checks(report) + model.checks)

    def with_conflicts(self, faults: list[ConfigFault]) -> "Validation":
        if not faults:
            return self
        report = self.model.report.then(Report(conflicts=[Conflict("config", fault.text) for fault in faults]))
        return replace(self, model=replace(self.model, report=report), advice=faults[0].advice)


def validate(
    source: Source, library: Library | None, found: Match | None = None, *, by_catalogue: bool = True
) -> Validation:
    """The weights under their class's names. Without the catalogue no name changes, and nothing counts as a fault.

    With a `library`, they are a folder that its loader reads as it is. `found` is their match with a layout, if any.
    """
    result = _validate(source, library, found, by_catalogue=by_catalogue)
    counters = [name for name in result.model.report.unexpected if library and is_a_counter(name, source.tensors)]
    if not counters:
        return result
    # A library's loader ignores buffers of one number, in the source as in the copy.
    rest = {name: tensor for name, tensor in source.tensors.items() if name not in counters}
    result = _validate(replace(source, tensors=rest), library, found, by_catalogue=by_catalogue)
    model, names = result.model, {name: name.removeprefix(result.prefix) for name in counters}
    why = f"Kept, though {model.model_class} has no such buffer and will compute without it"
    model = replace(
        model.with_notes(Note("class", f"{why}: {line}") for line in fold((name, "") for name in names.values())),
        source=source,
        tensors=model.tensors | {new: _recipe(source, old, new) for old, new in names.items()},
        report=model.report.then(Report(marked(TensorStatus.MAPPED, names.keys()))),
    )
    return replace(result, model=model)


def _validate(source: Source, library: Library | None, found: Match | None, *, by_catalogue: bool) -> Validation:
    if source.hf_config is None:
        return _unchecked(source, plain_names(source.tensors), None, "only transformers' classes are in the catalogue")
    config = source.hf_config.with_overrides(source.overrides, ARCHITECTURES.get(source.configs.model_type or ""))
    if library:  # its own config has been loaded as it is
        config = config.with_model_type()
    else:
        config = normalized(config, source.tensors, quantized=bool(source.quantized), overridden=source.overrides)
    if by_catalogue:
        result = _by_catalogue(source, config, library)
    else:
        result = _unchecked(source, {name: name for name in source.tensors}, config, "it is not written")

    architecture = ARCHITECTURES.get(config.model_type or "")
    is_its_class = not (config.has_custom_code or source.quantized or result.model.report.unexpected or result.advice)
    if architecture and architecture.counts[LAYER] in config and is_its_class:
        exact = validate_exact(
            result.model,
            architecture,
            None if result.renamed else found,
            keep_buffers=library is not None and not library.pickled,
            is_written=by_catalogue,
        )
        result = replace(result, model=exact)
    if by_catalogue and not result.model.report.problems():
        result = result.with_conflicts(list(_config_faults(result.model, library)))

    model = result.model
    tensors, copies = stored_once(model.tensors, model.ties, compare=library is None or model.layout is not None)
    model = replace(
        model,
        tensors=tensors,
        report=model.report.then(Report({copy.name: copy.status for copy in copies})),
        checks=[copy.check for copy in copies if copy.check],
        ties={name: original for name, original in model.ties.items() if name not in tensors},
    )
    return replace(result, model=model)


def _config_faults(model: Model, library: Library | None) -> Iterator[ConfigFault]:
    source, config, shapes = model.source, model.hf_config or HfConfig(), shapes_of(model.tensors)
    yield from layer_list_conflicts(config, source.hf_config or HfConfig(), is_checked=not model.unchecked)
    if model.unchecked or not model.model_class:
        return
    is_its_own = library is not None and source.configs.given is None
    yield from default_conflicts(config, {} if source.quantized else shapes, is_its_own=is_its_own)
    faults = list(auto_class_conflicts(config, model.model_class))
    if faults and library and is_its_own and source.overrides.keys().isdisjoint(("model_type", "architectures")):
        # A pipeline names the class of each part. Published encoders often name a twin, as mT5 names T5's class, and
        # need only fit their own model type. Language models share their tensors' names without being twins.
        fit = catalogue.fit(config | {"architectures": None}, shapes, library=True, quantized=bool(source.quantized))
        fits = fit is None or not (fit.missing or fit.unexpected or fit.wrong_shape)
        if library.weights.folder or (fits and not model.model_class.endswith("ForCausalLM")):
            return
    yield from faults


def _by_catalogue(source: Source, config: HfConfig, library: Library | None) -> Validation:
    if library and config.has_custom_code:
        return _as_stored(source, config, library, _CUSTOM_CODE)
    if library and not (config.model_class or config.submodels() or any(type(each) is int for each in config.values())):
        return _as_stored(source, config, library, "its config names neither a class nor a size")
    result = _under_names(source, plain_names(source.tensors), config, library)
    if not (result.model.unchecked or result.model.report.problems()):
        return result
    # Only a class that fits better without it shows that a `module` inside the names is a wrapper.
    bare = plain_names(source.tensors, inner=True)
    return result if is_identity(bare) else min(result, _under_names(source, bare, config, library), key=_distance)


def _distance(result: Validation) -> tuple[bool, int]:
    """How far the tensors are from fitting their class."""
    return result.model.unchecked is not None, len(result.model.report.missing) + len(result.model.report.unexpected)


def _under_names(source: Source, names: Mapping[str, str], config: HfConfig, library: Library | None) -> Validation:
    stored = names if is_identity(names) else {plain: name for name, plain in names.items()}
    shapes = Derived(stored, lambda plain: source.tensors[stored[plain]].shape)
    fit = catalogue.fit(config, shapes, library=library is not None, quantized=bool(source.quantized))
    if fit is None:
        reason = f"the catalogue of transformers {catalogue.version()} lacks its class"
        return _as_stored(source, config, library, reason)
    lost = Note("names", f"Its names lose the prefix `{fit.prefix}`, which is no part of {fit.model_class}.")
    notes = [lost] if fit.prefix else []
    named = config if library or config.model_class else config | {"architectures": [fit.model_class]}
    if config.has_custom_code and fit.fault_count:
        return _as_stored(source, config, library, _CUSTOM_CODE)
    if config.has_custom_code:
        # Its code is near enough to transformers' class to show the prefix, but no other name may change.
        bare = {name: plain.removeprefix(fit.prefix) for name, plain in names.items()}
        return _unchecked(source, bare, named, _CUSTOM_CODE, notes)

    faults = fit.faults
    statuses = marked(TensorStatus.MAPPED, (stored[name] for name in fit.names))
    statuses |= {
        stored.get(name, name): status
        for name, status in (marked(TensorStatus.DROPPED, fit.dropped) | faults.statuses).items()
    }
    model = Model(
        source=source,
        tensors={new: _recipe(source, stored[old], new) for old, new in fit.names.items()},
        ties=fit.ties,
        config=_values(source, config),
        hf_config=named,
        model_class=fit.model_class,
        files=source.configs.files,
        report=replace(faults, statuses=statuses),
        checks=[],
        notes=notes + fit.notes,
    )
    result = Validation(model, renamed=any(stored[old] != new for old, new in fit.names.items()), prefix=fit.prefix)
    if packed := quantization.undeclared(source.tensors, source.quantized, config, source.checkpoint):
        fault = f"it has no {quantization.KEY}, but {packed} is {source.tensors[packed].dtype.name}"
        advice = "Without it the scales would be ignored. Give the config that was saved after quantizing."
        return result.with_conflicts([ConfigFault(fault, advice)])
    if fit.fault_count:
        return replace(result, advice=what_would_fit(config, shapes, model.report, quantized=bool(source.quantized)))
    return result


def _as_stored(source: Source, config: HfConfig, library: Library | None, reason: str) -> Validation:
    """The weights, unchecked. With no class to go by, only a language model's head shows a trainer's prefix."""
    names = plain_names(source.tensors)
    first = shared_first_module(names.values())
    if library or first is None or is_peft_state(names):
        return _unchecked(source, names, config, reason)
    prefix, _ = find_prefix(names.values(), HEAD.__eq__)
    if prefix and all(name.startswith(prefix) for name in names.values()):
        names = {old: new.removeprefix(prefix) for old, new in names.items()}
        note = f"Its names lose the prefix `{prefix}`, which stood before its head too."
    else:
        note = f"Every name begins with `{first}.`. If its class's do not, remove that with a renaming layout."
    return _unchecked(source, names, config, reason, [Note("names", note)])


def _unchecked(
    source: Source, names: Mapping[str, str], config: HfConfig | None, reason: str, notes: list[Note] | None = None
) -> Validation:
    is_peft = config and all(name.startswith(_PEFT_PREFIX) for name in names.values()) and is_peft_state(names)
    model = Model(
        source=source,
        tensors={new: _recipe(source, old, new) for old, new in names.items()},
        config=_values(source, config or HfConfig()),
        hf_config=config,
        model_class=config.model_class if config else None,
        unchecked=reason,
        files=source.configs.files,
        report=Report(marked(TensorStatus.UNEXPECTED if is_peft else TensorStatus.MAPPED, names.keys())),
        checks=[],
        notes=notes or [],
    )
    return Validation(model, renamed=not is_identity(names))


def _recipe(source: Source, name: str, new_name: str) -> Recipe:
    recipe = copy_of(name, source.tensors[name])
    return recipe if new_name == name else replace(recipe, name=new_name)


def _values(source: Source, config: HfConfig) -> Config:
    origin = source.class_origin
    overridden = {path.partition(".")[0] for path in source.overrides}
    entries = {key: as_set(value) if key in overridden else Value(value, origin) for key, value in config.items()}
    return Config(str(source.where), entries)


def refuse_if_doubtful(model: Model) -> None:
    """Refuse an unchecked model that shows signs of not being its config's.

    transformers would load such a folder with a warning, and start what it lacks at random.
    """
    source, model_class = model.source, model.model_class or "its class"
    if source.checkpoint.trained_only and _FROZEN not in source.ignored_keys:
        cause = f"was saved with {_FROZEN}, and {model_class} cannot be checked for gaps, as {model.unchecked}"
        advice = f"If nothing was frozen, give --ignore-key {_FROZEN}. Otherwise save it again without that option."
        raise ReadOptionError(source.where, cause, advice)
    if attribute := _trainers_attribute(model):
        cause = f"every name begins with `{attribute}.`, as a trainer's do, and nothing shows that {model_class}'s do"
        rule = f'"{attribute}.{{rest}}" = "{{rest}}"'
        advice = f"If they do, give --from none. If not, give --from a TOML file with [tensors] and the line {rule}"
        raise ReadOptionError(source.where, cause, advice)


def _trainers_attribute(model: Model) -> str | None:
    """The module that holds every tensor, if that may well be the trainer's and not the class's."""
    first = shared_first_module(model.tensors)
    if model.source.keeps_names or model.source.renaming or first not in _TRAINERS_ATTRIBUTES:
        return None
    # A language model whose head is tied, and was left out, has nothing but its `model`.
    has_one_child = shared_first_module(name.removeprefix(f"{first}.") for name in model.tensors) is not None
    is_headless = first == "model" and str(model.model_class).endswith("ForCausalLM") and not has_one_child
    return None if is_headless or _is_in_its_code(model, str(first)) else first


def _is_in_its_code(model: Model, attribute: str) -> bool:
    """Whether a module that the config's `auto_map` names assigns this attribute. It is only read as text."""
    folder = model.source.checkpoint.folder_with(CONFIG)
    files = filter(None, map(folder.find, named_modules((model.hf_config or HfConfig()).get("auto_map"))))
    return any(re.search(rf"self\.{attribute}\s*[:=]".encode(), file.read(0, MiB)) for file in files)
