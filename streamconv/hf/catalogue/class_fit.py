"""Validate a table of names and shapes against the class that a config names."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from streamconv.architectures.base import HEAD
from streamconv.core.compact import Derived, is_identity, without
from streamconv.core.names import fold
from streamconv.core.notes import Conflict, Note
from streamconv.core.prefixes import find_prefix
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.views import Shape
from streamconv.hf.catalogue.class_specs import ClassSpec, class_spec, named_class
from streamconv.hf.catalogue.fusions import loaded_shapes
from streamconv.hf.catalogue.key_mapper import EACH, KeyMapper, KeyTarget, QuantizedKeyMapper
from streamconv.hf.catalogue.optional_tensors import OptionalTensors
from streamconv.hf.catalogue.reader import index
from streamconv.hf.catalogue.saving import Saving, plan_saving
from streamconv.hf.catalogue.tree_check import Finding, TreeCheck

_AS_IN_MEMORY = Note(
    "names", "Only transformers 5 can load this output, because the tensors are in that version's in-memory layout."
)
_MOST_LISTED = 4


class ClassFit(Struct, frozen=True, kw_only=True):
    """How tensors fit a class. Any entry in `missing`, `unexpected`, `wrong_shape` or `conflicts` is a fault."""

    model_class: str
    prefix: str  # found in front of the class's names
    names: dict[str, str]  # each tensor to write: its given name -> the name to write it under
    ties: dict[str, str]  # in written names: a copy that is in `names` -> its original, which need not be
    saving: Saving | None  # what `save_pretrained` does to the written names' tensors, if it does more than rename
    dropped: dict[str, str]  # given name -> why it is no weight
    missing: dict[str, str]  # name -> remark
    unexpected: dict[str, str]
    wrong_shape: dict[str, str]
    conflicts: list[Conflict]
    keys: frozenset[str]  # of the config, that the faults contradict
    notes: list[Note]
    is_exact: bool  # no fault, no other head, no absent pooler, no unknown submodel, and the names are those on disk

    @property
    def faults(self) -> Report:
        """A report of what does not fit, under the given names."""
        statuses = marked(TensorStatus.MISSING, self.missing) | marked(TensorStatus.UNEXPECTED, self.unexpected)
        return Report(statuses | marked(TensorStatus.WRONG_SHAPE, self.wrong_shape), self.conflicts, self.keys)

    @property
    def fault_count(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.wrong_shape) + len(self.conflicts)


class _Naming(Struct, frozen=True):
    written: dict[str, str] = {}  # the names that change
    saving: Saving | None = None
    notes: list[Note] = []
    conflicts: list[Conflict] = []


class _ClassCheck:
    """Validates tensors against one class, under one prefix. Within it, they go by their names without that prefix."""

    def __init__(
        self, spec: ClassSpec, shapes: Mapping[str, Shape], prefix: str, *, library: bool, quantized: bool
    ) -> None:
        self._spec = spec
        self._prefix = prefix
        self._library = library
        self._quantized = quantized
        self._outside = {name: shape for name, shape in shapes.items() if not name.startswith(prefix)}
        self._shapes = shapes
        if prefix:
            self._shapes = {name[len(prefix) :]: shape for name, shape in shapes.items() if name.startswith(prefix)}
        self._mapper = KeyMapper(spec, self._shapes)
        self._quantization = QuantizedKeyMapper(spec, self._mapper) if quantized else None
        self._targets, self._in_memory = self._map()
        self._loaded = loaded_shapes(self._targets, self._shapes, quantized=quantized)
        self._tree = TreeCheck(spec, self._loaded.shapes)
        self._optional = OptionalTensors(spec, self._mapper, self._loaded.shapes)
        self.shifted_count = sum(key_target.shifted for key_target in self._targets.values())
        self.ignored: list[str] = []
        self.left_random: list[str] = []
        self._computed: list[str] = []
        self._has_other_parts = False
        self._unexpected = self._sort_strays()
        self._missing = self._sort_absent()

    def _map(self) -> tuple[dict[str, KeyTarget], bool]:
        """Where each tensor goes, and whether the names are those in memory, which loading might misread."""
        map_key = self._quantization.map_key if self._quantization else self._mapper.map_key
        key_targets = {name: key_target for name in self._shapes if (key_target := map_key(name))}
        if self._library or self._quantized:
            return key_targets, False
        direct = {}
        for name in key_targets:
            key_target = self._mapper.unrenamed(name)
            if key_target is None:
                return key_targets, False
            direct[name] = key_target
        return direct, True

    def _sort_strays(self) -> dict[str, str]:
        """Of the tensors for which this config gives the class no place, those that are at fault."""
        strays = {name: "" for name in self._shapes if name not in self._targets}
        for target, remark in self._tree.unexpected.items():
            strays |= dict.fromkeys(self._loaded.sources[target], remark)
        unexpected = {}
        for name, remark in strays.items():
            if self._optional.is_computed(name, self._shapes[name]):
                self._computed.append(self._prefix + name)
            elif self._is_harmless(name):
                self.ignored.append(name)
            elif self._library and not self._optional.is_in_body(name):
                self.ignored.append(name)
                self._has_other_parts = True
            else:
                unexpected[self._prefix + name] = remark or f"{self._spec.name} has no such tensor"
        for name, shape in self._outside.items():
            if self._optional.is_computed(name, shape):
                self._computed.append(name)
            else:
                unexpected[name] = f"is not under {self._prefix}, the prefix of the model's other tensors"
        return unexpected | {self._prefix + name: remark for name, remark in self._loaded.doubled.items()}

    def _is_harmless(self, name: str) -> bool:
        if self._optional.is_ignored(name):
            return True
        is_new = name not in self._targets or name.endswith(".bias")
        if self._quantization and is_new and self._quantization.may_add(name):
            return True
        return self._library and self._optional.is_draft_layer(name)

    def _sort_absent(self) -> dict[str, str]:
        rebuilt = self._quantization.rebuilt_modules(self.ignored) if self._quantization else ()
        missing = {}
        for name, remark in (self._tree.missing | self._loaded.missing).items():
            if self._optional.may_lack(name) or name.startswith(rebuilt):
                continue
            if self._library and self._optional.is_spare(name):
                self.left_random.append(name)
            else:
                missing[name] = remark
        return missing

    def fit(self) -> ClassFit:
        written, saving, naming_notes, naming_conflicts = astuple(self._naming())
        names = {self._prefix + name: written.get(name, name) for name in self._shapes}
        names |= {name: name for name in self._outside}
        dropped = {} if self._library else dict.fromkeys(self._computed, "a buffer that the model recomputes")
        wrong_shape = self._wrong_shapes()
        findings = self._findings(wrong_shape)
        conflicts = [finding.conflict for finding in findings if finding.conflict][:_MOST_LISTED]
        has_faults = self._missing or self._unexpected or wrong_shape or conflicts or naming_conflicts
        is_loose = self._has_other_parts or self.left_random or self._tree.unchecked
        return ClassFit(
            model_class=self._spec.name,
            prefix=self._prefix,
            names=without(names, dropped),
            ties=self._ties(written),
            saving=saving,
            dropped=dropped,
            missing={self._as_given(name): remark for name, remark in self._missing.items()},
            unexpected=self._unexpected,
            wrong_shape=wrong_shape,
            conflicts=[*conflicts, *naming_conflicts],
            keys=frozenset(key.rpartition(".")[2] for finding in findings for key in finding.keys),
            notes=[*self._notes(), *naming_notes],
            is_exact=is_identity(written)
            and not (has_faults or is_loose or naming_notes or (saving and not self._library)),
        )

    def _as_given(self, name: str) -> str:
        """A name in memory, spelled as the given names are."""
        return name if self._in_memory else self._mapper.saved(name) or name

    def _wrong_shapes(self) -> dict[str, str]:
        wrong = dict(self._loaded.wrong_shape)
        for target, remark in self._tree.wrong_shape.items():
            first = self._loaded.sources[target][0]
            wrong[first] = f"loads into {target}, which {remark}" if self._targets[first].rule else remark
        for name in self._targets:
            if self._shapes[name] == (0,) and not self._quantized:
                wrong[name] = "is empty"
        excused = {*self.ignored, *self._computed}
        return {self._prefix + name: remark for name, remark in wrong.items() if name not in excused}

    def _findings(self, wrong_shape: dict[str, str]) -> list[Finding]:
        def is_at_fault(target: str) -> bool:
            given = [self._prefix + name for name in self._loaded.sources.get(target, ())]
            return target in self._missing or any(name in self._unexpected or name in wrong_shape for name in given)

        return [found for found in self._tree.findings if any(map(is_at_fault, found.witnesses))]

    def _naming(self) -> _Naming:
        """Names on disk are preferred, since both versions read them. A folder's change only with fused experts."""
        if self._quantized or (self._library and not any(rule.fusion for rule in self._spec.rules)):
            return _Naming()
        sources = self._loaded.sources  # a buffer that each layer stores keeps its names
        targets = {
            name: key_target.targets[0]
            for name, key_target in self._targets.items()
            if key_target.rule is None and len(sources[key_target.targets[0]]) == 1
        }
        if self._library:  # its names may lack the base model's prefix, and are written without it
            saving = self._saving(targets, {}, self._mapper.renamed)
            return _Naming(saving=saving if saving and saving.has_experts else None)
        on_disk = {name: new for name, target in targets.items() if (new := self._mapper.saved(target))}
        if len(on_disk) == len(targets) and not self._misread(on_disk, targets):
            return _Naming(on_disk)
        written = targets if self._in_memory else {}
        saving = self._saving(targets, written, str if self._in_memory else self._mapper.renamed)
        misread = self._misread(written, targets)
        if saving:
            saving.is_needed = bool(misread)
            # transformers 4 holds Qwen3-VL's stacks transposed.
            is_for_both = not any(group.fusion.harmless for group in saving.groups.values())
            return _Naming(written, saving, [] if is_for_both else [_AS_IN_MEMORY])
        if misread:
            text = (
                f"transformers would rearrange {_listed(misread)} when loading them; save the model with "
                "save_pretrained instead"
            )
            return _Naming(written, conflicts=[Conflict("config", text)])
        return _Naming(written, notes=[_AS_IN_MEMORY] if self._in_memory else [])

    def _saving(self, targets: dict[str, str], written: dict[str, str], loaded: Callable[[str], str]) -> Saving | None:
        """How to save these tensors, unless loading would not undo it. `loaded` gives a written name's in memory."""
        given = {written.get(name, name): name for name in targets}
        shapes = {new: self._shapes[name] for new, name in given.items()}
        # A tied copy will take its original's name, if only the copy is there.
        shapes = {original: shapes[copy] for copy, original in self._ties(written).items() if copy in shapes} | shapes
        saving = plan_saving(self._spec, self._mapper, Derived(shapes, loaded), shapes)
        if saving is None:
            return None
        if self._misread({name: saving.names[new] for new, name in given.items() if new in saving.names}, targets):
            return None
        for first, group in saving.groups.items():
            for stored in group.stored:
                found = self._mapper.map_key(stored.replace(EACH, "0"))
                if not (found and found.rule) or (first in given and found.targets[0] != targets[given[first]]):
                    return None
        return saving

    def _misread(self, written: dict[str, str], targets: dict[str, str]) -> list[str]:
        """The tensors that would not load, unchanged, into their places if they were written under these names."""
        mapper = KeyMapper(self._spec, list(written.values()))
        misread = []
        for name, new in written.items():
            key_target = mapper.map_key(new)
            fusion = key_target.rule.fusion if key_target and key_target.rule else None
            if key_target is None or key_target.targets != (targets[name],) or (fusion and not fusion.harmless):
                misread.append(name)
        return misread

    def _ties(self, written: dict[str, str]) -> dict[str, str]:
        ties = {}
        for copy, original in self._optional.ties.items():
            copies, originals = self._loaded.sources.get(copy, []), self._loaded.sources.get(original, [])
            if len(copies) != 1 or len(originals) > 1:  # quantized weights have several tensors
                continue
            if originals:
                ties[written.get(copies[0], copies[0])] = written.get(originals[0], originals[0])
            elif self._spec.has_tensor(original):
                ties[written.get(copies[0], copies[0])] = self._absent_original(original, written)
        return ties

    def _absent_original(self, original: str, written: dict[str, str]) -> str:
        """The name to write a tied tensor under, in the manner of the others."""
        spellings = [written.get(name, name) == key_target.targets[0] for name, key_target in self._targets.items()]
        name = original if all(spellings) else self._mapper.saved(original) or original
        if self._library and self.shifted_count:
            return name.removeprefix(f"{self._spec.entry.base_prefix}.")
        return name

    def _notes(self) -> Iterator[Note]:
        if self.ignored and not self._quantized:
            yield Note("class", f"{self._spec.name} does not use these tensors: {_listed(self.ignored)}.")
        if self.left_random:
            yield Note(
                "class",
                f"The source lacks {_listed(self.left_random)}, "
                f"which {self._spec.name} will initialize randomly when it is loaded.",
            )
        if self._tree.unchecked:
            yield Note(
                "output",
                f"The tensors in {_listed(self._tree.unchecked)} were not checked, "
                "because streamconv does not know that submodel.",
            )
        if not self._library and not self._spec.entry.in_version_4:
            yield Note(
                "output", f"Loading this model needs transformers 5, because transformers 4 has no {self._spec.name}."
            )


def _listed(names: list[str]) -> str:
    lines = fold((name, "") for name in names)
    more = f" and {len(lines) - _MOST_LISTED} more" if len(lines) > _MOST_LISTED else ""
    return ", ".join(lines[:_MOST_LISTED]) + more


_SAMPLE = 300  # names by which prefixes are compared
_IN_A_LAYER = re.compile(r"\.[0-9]+\.")
# Among classes that fit equally, the more usual comes first.
_USUAL_HEADS = ("ConditionalGeneration", "MaskedLM", "CausalLM", "LMHeadModel", "SequenceClassification", "Model")


class _Attempt(Struct, frozen=True):
    fit: ClassFit
    faults: int
    looseness: tuple[int, ...]  # how far from exact, where nothing is at fault
    bare: bool  # the names are the class's own, with no base model's prefix added or removed


def fit(config: Mapping[str, Any], shapes: Mapping[str, Shape], *, library: bool, quantized: bool) -> ClassFit | None:
    """How the tensors fit the class that the config names, or None if the catalogue lacks it.

    With `library`, they are a folder's own weights, which keep their names and may have what transformers ignores.
    With `quantized`, only the modules that hold them are checked.
    """
    model_type = config.get("model_type")
    family = index().classes.get(model_type, []) if isinstance(model_type, str) else []
    named, text = named_class(config), config.get("text_config")
    if "architectures" not in config and isinstance(text, Mapping) and named_class(text) in family:
        named = named_class(text)  # where transformers 4.57 saves Qwen2-VL's

    def attempt(model_class: str) -> _Attempt | None:
        return _attempt(model_class, config, shapes, library=library, quantized=quantized)

    if named is None:
        return _best_of([attempt(name) for name in _by_usualness(family, config)])
    first = attempt(named)
    if first is None:
        return None
    if library and _lacks_only_a_head(first.fit) and not _has_lost_its_head(first, config):
        return _under_another_head(first.fit, [attempt(name) for name in _by_usualness(family, config)])
    return first.fit


def _by_usualness(family: list[str], config: Mapping[str, Any]) -> list[str]:
    heads = [head for head in _USUAL_HEADS if head != "MaskedLM" or config.get("is_decoder") is not True]

    def rank(name: str) -> int:
        return next((place for place, head in enumerate(heads) if name.endswith(head)), len(heads))

    return sorted(family, key=rank)


def _best_of(attempts: list[_Attempt | None]) -> ClassFit | None:
    made = [attempt for attempt in attempts if attempt is not None]
    if not made:
        return None
    best = min(made, key=lambda attempt: (_foreign_names(attempt.fit), attempt.faults, attempt.looseness))
    equals = [other.fit.model_class for other in made if (other.faults, other.looseness) == (0, best.looseness)]
    if len(equals) < 2:
        return best.fit
    note = (
        "The config has no `architectures`. "
        f"The tensors match {' and '.join(equals)} equally well, so the first was chosen."
    )
    return replace(best.fit, notes=[*best.fit.notes, Note("config", note)])


def _foreign_names(fit: ClassFit) -> int:
    """The faults that speak against the class. A wrong size speaks against the config."""
    return len(fit.missing) + len(fit.unexpected)


def _lacks_only_a_head(named: ClassFit) -> bool:
    if named.wrong_shape or named.conflicts or named.unexpected:
        return False
    return bool(named.missing) and not any(_IN_A_LAYER.search(name) for name in named.missing)


def _has_lost_its_head(named: _Attempt, config: Mapping[str, Any]) -> bool:
    """Whether it is a class that generates, and nothing in the tensors' names speaks for another.

    That they fit its base model says nothing, where the two are saved under the same names, as LLaVA's are.
    """
    spec, names = class_spec(named.fit.model_class, config), named.fit.names
    if spec is None or named.looseness[0] or not any(name.endswith(HEAD) for name in named.fit.missing):
        return False
    mapper = KeyMapper(spec, names)
    targets = ((name, mapper.map_key(name)) for name in names)
    return all(mapper.saved(target.targets[0]) == name for name, target in targets if target and target.shifted)


def _under_another_head(named: ClassFit, attempts: list[_Attempt | None]) -> ClassFit:
    """The Auto classes go by the model type, so a folder loads even if `architectures` names the wrong head."""
    for attempt in attempts:
        if attempt and not attempt.faults and attempt.bare and not attempt.fit.prefix and not attempt.looseness[0]:
            note = f"The config names {named.model_class}, but the tensors match {attempt.fit.model_class}."
            return replace(attempt.fit, notes=[*attempt.fit.notes, Note("config", note)])
    return named


def _attempt(
    model_class: str, config: Mapping[str, Any], shapes: Mapping[str, Shape], *, library: bool, quantized: bool
) -> _Attempt | None:
    spec = class_spec(model_class, config)
    if spec is None:
        return None
    unreadable = [pattern for _, part in spec.parts() for pattern in part.entry.unreadable]
    if any(re.search(pattern, name) for pattern in unreadable for name in shapes):
        return None
    attempts = []
    for prefix in _likely_prefixes(spec, list(shapes), library=library):
        trial = _ClassCheck(spec, shapes, prefix, library=library, quantized=quantized)
        found = trial.fit()
        faults = found.fault_count
        looseness = (len(trial.ignored), len(trial.left_random), trial.shifted_count, len(prefix))
        attempts.append(_Attempt(found, faults, looseness, bare=not trial.shifted_count))
        if not faults:
            break
    return attempts[-1]


def _likely_prefixes(spec: ClassSpec, names: list[str], *, library: bool) -> list[str]:
    """The prefix without which most names are the class's. A folder is first tried as it is."""
    sample = [*names[:: len(names) // _SAMPLE + 1], *names[-3:]]
    mapper = KeyMapper(spec, sample)
    if all(map(mapper.map_key, sample)):
        return [""]
    best, _ = find_prefix(sample, mapper.map_key)
    return ["", best] if library and best else [best]
