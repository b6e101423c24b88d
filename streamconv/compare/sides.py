"""One side of a comparison: a source's model, with its weights as numbers and under Hugging Face's names if known."""

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core.names import covering
from streamconv.core.notes import Note
from streamconv.core.sources import Sources
from streamconv.core.tensors import Check, Recipe
from streamconv.hf.config import HfConfig
from streamconv.model.libraries import Loader
from streamconv.model.model import Model
from streamconv.options import Options

B_OPTIONS = " For model B, start each option with --b-, as in --b-set."


class Side(Struct, frozen=True, kw_only=True):
    """One of the two sources of `diff`, or of two that are to be averaged."""

    label: str  # A or B
    options: Options
    sources: Sources
    model: Model
    faults: list[str]  # for which its tensors are not the model that its config describes

    @property
    def notes(self) -> list[Note]:
        notes = [note.about(self.label) for note in self.model.source.checkpoint.notes]
        for folder, part in self.model.parts.items():
            if scheme := part.source.quantizer:
                how = "as stored, without dequantizing" if part.source.quantized else "after dequantizing"
                subject = f"{self.label}: {folder}" if folder else self.label
                notes.append(Note("dtype", f"{subject} is quantized ({scheme}), and is compared {how}."))
        return notes

    @property
    def checks(self) -> list[Check]:
        """Those on its values. B's advice says how its options are spelled."""
        copies = [check for part in self.model.parts.values() for check in _stored_ties(part)]
        checks = [check for check in self.model.all_checks if check not in copies]
        return checks if self.label == "A" else [replace(check, advice=check.advice + B_OPTIONS) for check in checks]

    def flag(self, name: str) -> str:
        """How the command line spells one of this side's options."""
        return f"--{name}" if self.label == "A" else f"--b-{name}"


def stated_config(model: Model) -> HfConfig | None:
    """The transformers config that describes it; or else the source's own, which its tensors do not fit."""
    stored, own = model.source.hf_config, model.source.configs.json
    if model.loader is Loader.TIMM and own:  # transformers loads such a folder too, and saves it with a model type
        stored = HfConfig(own.values) | {"model_type": "timm_wrapper"}
    return model.class_config or (stored and stored.with_overrides(model.source.overrides, None))


def fits_its_class(model: Model) -> bool:
    """Whether its names and shapes were validated against the class that its config describes."""
    return model.has_class and model.model_class is not None and not model.unchecked


def own_tensors(model: Model) -> dict[str, Recipe]:
    """A model's tensors. A known architecture's have their usual prefix, and lose the buffers that old files hold."""
    if model.is_mapped or model.layout is None:
        return dict(model.tensors)
    weights = {name: model.tensors[key] for name, key in model.weight_names.items()}
    keys = set(model.weight_names.values())
    others = (name for name in model.tensors if name not in keys and not covering(model.layout.drop, name))
    head = {check.tensor.name: check.tensor for check in _stored_ties(model)}
    return weights | {name: model.tensors[name] for name in others} | head


def tied_copies(model: Model) -> list[tuple[Recipe, Recipe]]:
    """Each tensor that it stores although its config ties it, with its original."""
    if model.layout:
        return [(check.tensor, check.other) for check in _stored_ties(model) if check.other]
    return [(model.tensors[copy], model.tensors[original]) for copy, original in model.binding.stored_ties.items()]


def _stored_ties(model: Model) -> list[Check]:
    """The check that a folder's stored head equals the embedding. It is compared instead, as transformers unties it."""
    if model.library is None or model.layout is None or model.is_mapped or model.dtype or model.merge:
        return []
    return [check for check in model.checks if check.relation == "equal" and check.tensor.name == HEAD]
