"""Validate weights against the class that their config names: by the catalogue, and exactly if we know the class."""

import sys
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
from streamconv.core.views import Shape
from streamconv.hf import catalogue
from streamconv.hf.config import HfConfig, normalized
from streamconv.hf.config_checks import ConfigFault, auto_class_conflicts, default_conflicts, layer_list_conflicts
from streamconv.hf.custom_code import may_fuse_experts, named_model_classes
from streamconv.layout.matcher import Match
from streamconv.layout.ties import stored_once
from streamconv.memory import costs, guard
from streamconv.model import quantization
from streamconv.model.hints import for_mismatch, is_a_counter, is_peft_state, offer_of_unchecked, what_would_fit
from streamconv.model.libraries import Library
from streamconv.model.model import WAIVED, Model
from streamconv.model.source import Source
from streamconv.model.validate_exact import validate_exact
from streamconv.support import limits

_CUSTOM_CODE = "the model uses custom code"
_MOST_NOTED_FAULTS = 8
_SHORT_NAME = sys.getsizeof("layers.0.mlp.experts.0.w1.weight")
_PEFT_PREFIX = "base_model.model."
_UNFUSED = Note("names", "The fused experts are written as one tensor per expert, as save_pretrained() does.")
_STILL_FUSED = Note(
    "names", "The tensors are left in the in-memory form of transformers 5, which few other programs can load."
)


class Validation(Struct, frozen=True):
    """The model as it would be written. Its faults are in its report, and only `accepted` raises them."""

    model: Model
    advice: str | None = None  # for those faults, where they have a known cause
    renamed: bool = False  # some names are not the source's own
    prefix: str = ""  # that the source's names have lost
    lacks_scales: bool = False  # its weights are quantized, and its config does not say so
    saving: catalogue.Saving | None = None  # what is still to be done to tensors that are as its class holds them

    @property
    def can_be_waived(self) -> bool:
        """Whether its faults may be gaps in the catalogue. Some give a wrong model whatever the class is."""
        model, report = self.model, self.model.report
        is_partial = model.source.checkpoint.trained_only and bool(report.missing)
        return not (model.unchecked or self.lacks_scales or is_partial or is_peft_state(report.unexpected))

    def accepted(self) -> Model:
        """The model, unless its tensors are not those of its class."""
        model, source = self.model, self.model.source
        report, model_class = source.report.then(model.report), model.model_class or "model"
        if report.problems():  # advice may read the catalogue
            advice = self.advice or for_mismatch(report, model_class, source.checkpoint, model.hf_config)
            if (
                self.advice and report.missing and source.checkpoint.if_missing
            ):  # a frozen head looks like another class
                advice = f"{source.checkpoint.if_missing} If the checkpoint is complete: {self.advice}"
            offer, arguments = offer_of_unchecked(model) if self.can_be_waived else ("", [])
            cause = f"the tensors do not match the {model_class} that the config describes:"
            report.require_clean(source.where, cause, f"{advice.rstrip('.')}.{offer}" if offer else advice, arguments)
        return replace(model, report=report, checks=source.checks(report) + model.checks)

    def with_conflicts(self, faults: list[ConfigFault]) -> "Validation":
        if not faults:
            return self
        report = self.model.report.then(Report(conflicts=[Conflict("config", fault.text) for fault in faults]))
        return replace(self, model=replace(self.model, report=report), advice=faults[0].advice)


def validate(
    source: Source, library: Library | None, found: Match | None = None, *, by_catalogue: bool = True
) -> Validation:
    """The weights as `save_pretrained` writes them. Without the catalogue no name changes, and nothing is a fault.

    With a `library`, they are a folder that its loader reads as it is, and only fused experts make its names change.
    `found` is their match with a layout, if any.
    """
    result = _keeping_counters(source, library, found, by_catalogue=by_catalogue)
    if source.may_be_unchecked and result.can_be_waived:
        faults = result.model.report.problems()
        if faults or (source.keeps_names and result.renamed):
            result = _waived(source, library, faults)
    return _as_saved(result)


def _as_saved(result: Validation) -> Validation:
    """The last step, since every check goes by whole stored tensors."""
    model, source, saving = result.model, result.model.source, result.saving
    if saving is None or model.report.problems():
        return result
    if source.keeps_names:
        return replace(result, model=model.with_notes([_STILL_FUSED]))
    count = saving.piece_count
    limits.enforce(source.where, "the number of expert tensors", count, limits.SHARDED_TENSORS)
    guard.require(source.where, (costs.RECIPE + costs.NAME + _SHORT_NAME) * count, later=costs.TENSOR_AT_MOST * count)
    model = replace(model, tensors=saving.written(model.tensors), ties=saving.ties(model.ties))
    return replace(result, model=model.with_notes([_UNFUSED] if saving.has_experts else []), saving=None)


def _waived(source: Source, library: Library | None, faults: list[str]) -> Validation:
    """The weights, unchecked, under the names that they would have had without these faults."""
    config = _config_to_write(source, library)
    fitted = _by_catalogue(source, config, library)
    names = {recipe.parts[0].name: name for name, recipe in fitted.model.tensors.items()}
    dropped = fitted.model.report.dropped
    notes = [note for note in fitted.model.notes if note.kind == "names"]
    saving = fitted.saving
    # A folder's prefix is its model's own if other tensors lie outside it, and two tensors cannot share a name.
    is_inside = all(name.startswith(fitted.prefix) for name in plain_names(source.tensors).values())
    if source.keeps_names or (library and not is_inside) or len(names) + len(dropped) < len(source.tensors):
        names, dropped, notes, saving = {name: name for name in source.tensors}, {}, [], None
    if len(faults) > _MOST_NOTED_FAULTS:
        faults = [*faults[:_MOST_NOTED_FAULTS], f"{len(faults) - _MOST_NOTED_FAULTS:,} more mismatches"]
    notes += [Note("class", f"Allowed by --unchecked: {fault}") for fault in faults]
    result = _unchecked(source, names, config, WAIVED, notes)
    model = replace(result.model, report=result.model.report.then(Report(marked(TensorStatus.DROPPED, dropped))))
    return replace(result, model=model, saving=saving).with_conflicts(list(_config_faults(model, library)))


def _keeping_counters(
    source: Source, library: Library | None, found: Match | None, *, by_catalogue: bool
) -> Validation:
    result = _validate(source, library, found, by_catalogue=by_catalogue)
    counters = [name for name in result.model.report.unexpected if library and is_a_counter(name, source.tensors)]
    if not counters:
        return result
    # A library's loader ignores buffers of one number, in the source as in the copy.
    rest = {name: tensor for name, tensor in source.tensors.items() if name not in counters}
    result = _validate(replace(source, tensors=rest), library, found, by_catalogue=by_catalogue)
    model, names = result.model, {name: name.removeprefix(result.prefix) for name in counters}
    why = f"Kept, although {model.model_class} has no such buffer and will ignore it"
    model = replace(
        model.with_notes(Note("class", f"{why}: {line}") for line in fold((name, "") for name in names.values())),
        source=source,
        tensors=model.tensors | {new: _recipe(source, old, new) for old, new in names.items()},
        report=model.report.then(Report(marked(TensorStatus.MAPPED, names.keys()))),
    )
    return replace(result, model=model)


def _validate(source: Source, library: Library | None, found: Match | None, *, by_catalogue: bool) -> Validation:
    if source.hf_config is None:
        return _unchecked(source, plain_names(source.tensors), None, "streamconv can check only transformers classes")
    config = _config_to_write(source, library)
    if by_catalogue:
        result = _by_catalogue(source, config, library)
    else:
        result = _unchecked(source, {name: name for name in source.tensors}, config, "the model is only being loaded")

    architecture = ARCHITECTURES.get(config.model_type or "")
    is_its_class = not (config.has_custom_code or source.quantized or result.model.report.unexpected or result.advice)
    if (
        architecture
        and not architecture.has_irregular_releases
        and architecture.counts[LAYER] in config
        and is_its_class
    ):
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


def _config_to_write(source: Source, library: Library | None) -> HfConfig:
    architecture = ARCHITECTURES.get(source.configs.model_type or "")
    config = (source.hf_config or HfConfig()).with_overrides(source.overrides, architecture)
    config = config.with_its_texts_tie(source.tensors)
    if library:  # its own config has been loaded as it is
        return config.with_model_type()
    return normalized(config, source.tensors, quantized=bool(source.quantized), overridden=source.overrides)


def _config_faults(model: Model, library: Library | None) -> Iterator[ConfigFault]:
    source, config, shapes = model.source, model.hf_config or HfConfig(), shapes_of(model.tensors)
    is_checked = not (model.unchecked or config.has_custom_code)  # its own code reads its config in its own way
    yield from layer_list_conflicts(config, source.hf_config or HfConfig(), is_checked=is_checked)
    if not (is_checked and model.model_class):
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
    if config.has_custom_code:
        return _with_own_code(source, config, library)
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


def _stored_names(names: Mapping[str, str]) -> Mapping[str, str]:
    return names if is_identity(names) else {plain: name for name, plain in names.items()}


def _shapes(source: Source, stored: Mapping[str, str]) -> Mapping[str, Shape]:
    return Derived(stored, lambda plain: source.tensors[stored[plain]].shape)


def _on_its_prefix(fit: catalogue.ClassFit) -> list[Note]:
    lost = Note(
        "names",
        f"The prefix `{fit.prefix}` is removed from the tensor names, because {fit.model_class} does not use it.",
    )
    return [lost] if fit.prefix else []


def _with_own_code(source: Source, config: HfConfig, library: Library | None) -> Validation:
    """Checked if the tensors are just those of transformers' class of the same name, and otherwise unchecked.

    A class that fits shows a trainer's prefix, but no other name may change, unless the code cannot be what fused the
    experts.
    """
    names = plain_names(source.tensors)
    shapes = _shapes(source, _stored_names(names))
    fit = catalogue.fit(config, shapes, library=library is not None, quantized=bool(source.quantized))
    if fit is None or fit.fault_count or (library and fit.prefix):
        return _as_stored(source, config, library, _CUSTOM_CODE)
    own_classes = named_model_classes(config["auto_map"]) or {config.model_class or ""}
    is_checked = fit.is_exact and fit.model_class in own_classes and config.model_class in (None, fit.model_class)
    notes, prefix, model_class = _on_its_prefix(fit), fit.prefix, fit.model_class
    has_its_names = all(name == prefix + new for name, new in fit.names.items())
    saving = fit.saving if fit.saving and fit.saving.has_experts and has_its_names else None
    folders = filter(None, (source.checkpoint.folder_with(CONFIG), source.configs.folder))
    if saving and may_fuse_experts(config["auto_map"], *folders):
        saving, notes = None, [*notes, _STILL_FUSED]
    del fit  # its tables are as large as the model's
    if not (library or config.model_class):
        config = config | {"architectures": [model_class]}
    bare = Derived(names, lambda name: names[name].removeprefix(prefix))
    result = replace(_unchecked(source, bare, config, _CUSTOM_CODE, notes), saving=saving)
    if not is_checked:
        return result
    note = Note("class", f"The model uses custom code. Its tensors were checked against transformers' {model_class}.")
    return replace(result, model=replace(result.model.with_notes([note]), model_class=model_class, unchecked=None))


def _under_names(source: Source, names: Mapping[str, str], config: HfConfig, library: Library | None) -> Validation:
    stored = _stored_names(names)
    shapes = _shapes(source, stored)
    fit = catalogue.fit(config, shapes, library=library is not None, quantized=bool(source.quantized))
    if fit is None:
        reason = f"its class is not in transformers {catalogue.version()}"
        return _as_stored(source, config, library, reason)
    named = config if library or config.model_class else config | {"architectures": [fit.model_class]}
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
        notes=_on_its_prefix(fit) + fit.notes,
    )
    renamed = any(stored[old] != new for old, new in fit.names.items()) or bool(fit.saving and fit.saving.is_needed)
    result = Validation(model, renamed=renamed, prefix=fit.prefix, saving=fit.saving)
    if packed := quantization.undeclared(source.tensors, source.quantized, config, source.checkpoint):
        fault = f"{quantization.KEY} is missing, but {packed} has dtype {source.tensors[packed].dtype.name}"
        advice = (
            "A loader would ignore the quantization scales. Pass the config that was saved after quantizing as "
            "--config."
        )
        return replace(result, lacks_scales=True).with_conflicts([ConfigFault(fault, advice)])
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
        note = (
            f"The prefix `{prefix}` is removed from the tensor names. Even the output head had it, so it looks like a "
            "trainer's wrapper."
        )
    else:
        note = (
            f"Every tensor name starts with `{first}.`. If the model's class does not expect that, remove the prefix "
            "with a layout file (--from)."
        )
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
