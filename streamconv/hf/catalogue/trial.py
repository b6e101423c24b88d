"""Judges tensors against one class, under one prefix."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from streamconv.core.compact import without
from streamconv.core.names import fold
from streamconv.core.notes import Conflict, Note
from streamconv.core.views import Shape
from streamconv.hf.catalogue.assembly import Assembly
from streamconv.hf.catalogue.comparison import Comparison, Finding
from streamconv.hf.catalogue.excuses import Excuses
from streamconv.hf.catalogue.fusing import load
from streamconv.hf.catalogue.naming import Landing, Naming
from streamconv.hf.catalogue.quantized import Quantization

_AS_IN_MEMORY = Note("fused", "Only transformers 5 reads this: the tensors are as it holds them in memory.")
_MOST_LISTED = 4


class Fit(Struct, frozen=True, kw_only=True):
    """How tensors fit a class. Any entry in `missing`, `unexpected`, `wrong_shape` or `conflicts` is a fault."""

    model_class: str
    prefix: str  # found in front of the class's names
    names: dict[str, str]  # each tensor to write: its given name -> the name to write it under
    ties: dict[str, str]  # in written names: a copy that is in `names` -> its original, which need not be
    dropped: dict[str, str]  # given name -> why it is no weight
    missing: dict[str, str]  # name -> remark
    unexpected: dict[str, str]
    wrong_shape: dict[str, str]
    conflicts: list[Conflict]
    keys: frozenset[str]  # of the config, that the faults contradict
    notes: list[Note]


class Trial:
    """Within it, stored tensors go by their names without the prefix."""

    def __init__(
        self, model: Assembly, shapes: Mapping[str, Shape], prefix: str, *, library: bool, quantized: bool
    ) -> None:
        self._model = model
        self._prefix = prefix
        self._library = library
        self._quantized = quantized
        self._outside = {name: shape for name, shape in shapes.items() if not name.startswith(prefix)}
        self._shapes = shapes
        if prefix:
            self._shapes = {name[len(prefix) :]: shape for name, shape in shapes.items() if name.startswith(prefix)}
        self._naming = Naming(model, self._shapes)
        self._quantization = Quantization(model, self._naming) if quantized else None
        self._landings, self._in_memory = self._land()
        self._loaded = load(self._landings, self._shapes, quantized=quantized)
        self._comparison = Comparison(model, self._loaded.shapes)
        self._excuses = Excuses(model, self._naming, self._loaded.shapes)
        self.shifted_count = sum(landing.shifted for landing in self._landings.values())
        self.passed_over: list[str] = []
        self.done_without: list[str] = []
        self._computed: list[str] = []
        self._unexpected = self._sort_strays()
        self._missing = self._sort_absent()

    def _land(self) -> tuple[dict[str, Landing], bool]:
        """Where each tensor goes, and whether the names are those in memory, which loading might take amiss."""
        land = self._quantization.land if self._quantization else self._naming.land
        landings = {name: landing for name in self._shapes if (landing := land(name))}
        if self._library or self._quantized:
            return landings, False
        direct = {}
        for name in landings:
            landing = self._naming.unrenamed(name)
            if landing is None:
                return landings, False
            direct[name] = landing
        return direct, True

    def _sort_strays(self) -> dict[str, str]:
        """Of the tensors for which this config gives the class no place, those that are at fault."""
        strays = {name: "" for name in self._shapes if name not in self._landings}
        for target, remark in self._comparison.unexpected.items():
            strays |= dict.fromkeys(self._loaded.sources[target], remark)
        unexpected = {}
        for name, remark in strays.items():
            if self._excuses.is_computed(name, self._shapes[name]):
                self._computed.append(self._prefix + name)
            elif self._is_harmless(name):
                self.passed_over.append(name)
            else:
                unexpected[self._prefix + name] = remark or f"{self._model.name} has no such tensor"
        for name, shape in self._outside.items():
            if self._excuses.is_computed(name, shape):
                self._computed.append(name)
            else:
                unexpected[name] = f"lies outside {self._prefix}, where the model is"
        return unexpected | {self._prefix + name: remark for name, remark in self._loaded.doubled.items()}

    def _is_harmless(self, name: str) -> bool:
        if self._excuses.is_ignored(name):
            return True
        is_new = name not in self._landings or name.endswith(".bias")
        if self._quantization and is_new and self._quantization.may_add(name):
            return True
        return self._library and (self._excuses.is_draft_layer(name) or not self._excuses.is_in_body(name))

    def _sort_absent(self) -> dict[str, str]:
        rebuilt = self._quantization.rebuilt_modules(self.passed_over) if self._quantization else ()
        missing = {}
        for name, remark in (self._comparison.missing | self._loaded.missing).items():
            if self._excuses.may_lack(name) or name.startswith(rebuilt):
                continue
            if self._library and self._excuses.is_spare(name):
                self.done_without.append(name)
            else:
                missing[name] = remark
        return missing

    def fit(self) -> Fit:
        written, naming_notes, naming_conflicts = self._written_names()
        names = {self._prefix + name: written.get(name, name) for name in self._shapes}
        names |= {name: name for name in self._outside}
        dropped = {} if self._library else dict.fromkeys(self._computed, "a buffer that the model computes")
        wrong_shape = self._wrong_shapes()
        findings = self._findings(wrong_shape)
        conflicts = [finding.conflict for finding in findings if finding.conflict][:_MOST_LISTED]
        return Fit(
            model_class=self._model.name,
            prefix=self._prefix,
            names=without(names, dropped),
            ties=self._ties(written),
            dropped=dropped,
            missing={self._as_given(name): remark for name, remark in self._missing.items()},
            unexpected=self._unexpected,
            wrong_shape=wrong_shape,
            conflicts=[*conflicts, *naming_conflicts],
            keys=frozenset(key.rpartition(".")[2] for finding in findings for key in finding.keys),
            notes=[*self._notes(), *naming_notes],
        )

    def _as_given(self, name: str) -> str:
        """A name in memory, spelled as the given names are."""
        return name if self._in_memory else self._naming.saved(name) or name

    def _wrong_shapes(self) -> dict[str, str]:
        wrong = dict(self._loaded.wrong_shape)
        for target, remark in self._comparison.wrong_shape.items():
            first = self._loaded.sources[target][0]
            wrong[first] = f"loads into {target}, which {remark}" if self._landings[first].rule else remark
        for name in self._landings:
            if self._shapes[name] == (0,) and not self._quantized:
                wrong[name] = "is empty"
        excused = {*self.passed_over, *self._computed}
        return {self._prefix + name: remark for name, remark in wrong.items() if name not in excused}

    def _findings(self, wrong_shape: dict[str, str]) -> list[Finding]:
        def is_at_fault(target: str) -> bool:
            given = [self._prefix + name for name in self._loaded.sources.get(target, ())]
            return target in self._missing or any(name in self._unexpected or name in wrong_shape for name in given)

        return [found for found in self._comparison.findings if any(map(is_at_fault, found.witnesses))]

    def _written_names(self) -> tuple[dict[str, str], list[Note], list[Conflict]]:
        """The names that change, with notes and conflicts. Names on disk are preferred: both versions read them."""
        if self._library or self._quantized:
            return {}, [], []
        targets = {name: landing.targets[0] for name, landing in self._landings.items() if landing.rule is None}
        saved = {name: self._naming.saved(target) for name, target in targets.items()}
        on_disk = {name: new for name, new in saved.items() if new is not None}
        if len(on_disk) == len(saved) and not self._misread(on_disk, targets):
            return on_disk, [], []
        if not self._in_memory:
            return {}, [], []
        misread = self._misread(targets, targets)
        if misread:
            return (
                targets,
                [],
                [
                    Conflict(
                        "config", f"transformers would rearrange {_listed(misread)} on loading; use save_pretrained"
                    )
                ],
            )
        return targets, [_AS_IN_MEMORY], []

    def _misread(self, written: dict[str, str], targets: dict[str, str]) -> list[str]:
        """The tensors that would not load, unchanged, into their places if they were written under these names."""
        naming = Naming(self._model, list(written.values()))
        misread = []
        for name, new in written.items():
            landing = naming.land(new)
            fusion = landing.rule.fusion if landing and landing.rule else None
            if landing is None or landing.targets != (targets[name],) or (fusion and not fusion.harmless):
                misread.append(name)
        return misread

    def _ties(self, written: dict[str, str]) -> dict[str, str]:
        ties = {}
        for copy, original in self._excuses.ties.items():
            copies, originals = self._loaded.sources.get(copy, []), self._loaded.sources.get(original, [])
            if len(copies) != 1 or len(originals) > 1:  # quantized weights have several tensors
                continue
            if originals:
                ties[written.get(copies[0], copies[0])] = written.get(originals[0], originals[0])
            elif self._model.has_tensor(original):
                ties[written.get(copies[0], copies[0])] = self._absent_original(original, written)
        return ties

    def _absent_original(self, original: str, written: dict[str, str]) -> str:
        """The name to write a tied tensor under, in the manner of the others."""
        spellings = [written.get(name, name) == landing.targets[0] for name, landing in self._landings.items()]
        name = original if all(spellings) else self._naming.saved(original) or original
        if self._library and self.shifted_count:
            return name.removeprefix(f"{self._model.entry.base_prefix}.")
        return name

    def _notes(self) -> Iterator[Note]:
        if self.passed_over and not self._quantized:
            yield Note("class", f"{self._model.name} passes over {_listed(self.passed_over)}.")
        if self.done_without:
            yield Note(
                "class",
                f"{self._model.name} will start {_listed(self.done_without)} at random: the source lacks it too.",
            )
        if self._comparison.unchecked:
            yield Note(
                "output",
                f"The tensors in {_listed(self._comparison.unchecked)} are unchecked: the catalogue lacks that model.",
            )
        if not self._library and not self._model.entry.in_version_4:
            yield Note("output", f"Only transformers 5 has {self._model.name}.")


def _listed(names: list[str]) -> str:
    lines = fold((name, "") for name in names)
    more = f" and {len(lines) - _MOST_LISTED} more" if len(lines) > _MOST_LISTED else ""
    return ", ".join(lines[:_MOST_LISTED]) + more
