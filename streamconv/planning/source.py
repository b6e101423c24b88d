"""What model a checkpoint holds: choose its layout, or let its tensors pass through under their own names."""

from fnmatch import fnmatchcase

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.base import Config
from streamconv.errors import LayoutError, SourceError
from streamconv.layouts import parsing
from streamconv.layouts.matching import Match, detect, match
from streamconv.layouts.model import Model
from streamconv.layouts.reading import Reading
from streamconv.layouts.renaming import rename
from streamconv.layouts.rules import Layout, matching
from streamconv.layouts.settings import read_settings
from streamconv.options import Options
from streamconv.planning import quantization
from streamconv.planning.configs import Configs
from streamconv.report import Report
from streamconv.tensors import Check, Checkpoint, as_stored
from streamconv.text import suggestion

NO_LAYOUT = "none"
_MEND = "Give --drop PATTERN for extras, --config or --set for values, or --from none to keep the tensors' own names."


class Source:
    def __init__(self, checkpoint: Checkpoint, options: Options, *, casting: bool) -> None:
        self.checkpoint, self.options, self.where = checkpoint, options, checkpoint.place
        self.configs = Configs(checkpoint, options.config)
        self.tensors = dict(checkpoint.tensors)
        self.report = Report(dropped=dict(checkpoint.dropped), unreadable=dict(checkpoint.unreadable))
        self._drop_as_asked()
        self.hf_config = self.configs.hf
        self.quantized = quantization.scheme(self.hf_config, self.tensors)
        if self.quantized and casting:
            self._dequantize()
        self.renaming: Layout | None = None
        self.found = self._choose_layout()

    def _drop_as_asked(self) -> None:
        for pattern in self.options.drop:
            known = [*self.checkpoint.tensors, *self.checkpoint.unreadable, *self.checkpoint.dropped]
            names = [name for name in known if name == pattern or fnmatchcase(name, pattern)]
            if not names:
                advice = suggestion(pattern, known) + "A pattern is a whole name, in which * stands for anything."
                raise SourceError(self.where, f"no tensor matches --drop {pattern}", advice)
            for name in names:
                self.tensors.pop(name, None)
                self.report.unreadable.pop(name, None)
                self.report.dropped[name] = f"--drop {pattern}"

    def _dequantize(self) -> None:
        block = quantization.block_size(self.hf_config)
        if block is None or self.hf_config is None:
            raise quantization.refusal(self.where, str(self.quantized), "a cast", undoable=False)
        self.tensors = quantization.attach_scales(self.where, self.tensors, block, self.report)
        self.hf_config, self.quantized = quantization.without_quantization(self.hf_config), None

    def _choose_layout(self) -> Match | None:
        spec, model_type = self.options.from_, self.configs.model_type
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        # Gemma has Llama's names, and GPTBigCode has nanoGPT's. Only the config says that they compute otherwise.
        foreign = model_type is not None and model_type not in ARCHITECTURES
        if spec == NO_LAYOUT or (spec == "hf" and foreign):
            return None
        saved, implied = self.configs.saved_layout, self.checkpoint.layout
        chosen = parsing.load(spec) if spec else [parsing.builtin(implied)] if implied else [saved] if saved else []
        if chosen and chosen[0].architecture is None:
            self.renaming = chosen[0]
            return None
        if implied or (spec and spec != "hf"):
            return max((match(layout, shapes) for layout in chosen), key=lambda found: len(found.found))
        if spec or (foreign and not saved):
            return detect(chosen, shapes)
        builtins = map(parsing.builtin, parsing.builtin_names())
        return detect(chosen, shapes) or detect((layout for layout in builtins if layout.format != "llmc"), shapes)

    @property
    def checks(self) -> list[Check]:
        return [check for check in self.checkpoint.checks if check.tensor.name not in self.report.dropped]

    @property
    def passes_through(self) -> bool:
        """Whether a Hugging Face folder can be had without reading a layout."""
        if self.found is None:
            return True
        layout, prefixed = self.found.layout, bool(self.found.prefix)
        if not layout.is_hf or self.options.from_:
            return False
        if self.hf_config is not None:
            return not prefixed or "safetensors" in self.checkpoint.format
        config = read_settings(self.where, layout, self.configs.for_layout(layout), self.options.set)
        return not self.options.set and layout.model.head_count not in config

    def through_layout(self) -> Model:
        if self.quantized:
            undoable = quantization.block_size(self.hf_config) is not None
            raise quantization.refusal(self.where, self.quantized, "another layout", undoable=undoable)
        if self.found is None:
            self._require_readable()
            model_type = self.configs.model_type
            if model_type and model_type not in ARCHITECTURES:
                cause = f"is a {model_type} model, and layouts describe only {' and '.join(ARCHITECTURES)}"
                raise LayoutError(
                    self.where, cause, "If it computes exactly as one of those, name its layout with --from."
                )
            advice = "Give --from a layout that names an architecture; docs/layouts.md shows how to write one."
            raise LayoutError(self.where, "its tensors' names fit no layout of GPT-2 or Llama", advice)
        model = self._read(self.found)
        self.report.require_clean(self.where, f"does not fit the {model.layout} layout:", _MEND)
        return model

    def as_stored(self) -> Model:
        """Under the tensors' own names. A complete GPT-2 or Llama is checked too, and its tied head stored once."""
        self._require_readable()
        model = Model(NO_LAYOUT, None, {}, Config(self.where), self.report)
        if self.found and self._claims_to_be_complete(self.found):
            model = self._read(self.found)
            self.report.unexpected.clear()
            self.report.require_clean(
                self.where, f"is not the {self.configs.model_type} that its config describes:", _MEND
            )
            for name in self.tensors if "safetensors" in self.checkpoint.format else ():
                self.report.dropped.pop(name, None)  # resharding keeps even the masks
        gone = self.report.tied.keys() | self.report.dropped.keys()
        model.tensors = {name: as_stored(name, tensor) for name, tensor in self.tensors.items() if name not in gone}
        if self.renaming:
            model.layout = self.renaming.name
            model.tensors = rename(self.renaming, model.tensors, self.report, reading=True)
        self.report.mapped = [recipe.parts[0].name for recipe in model.tensors.values()]
        if not model.tensors:
            raise SourceError(self.where, "holds no tensors to write", "Name the weights' file, or drop less.")
        return model

    def _claims_to_be_complete(self, found: Match) -> bool:
        architecture, config = found.layout.model, self.hf_config or {}
        return (
            found.layout.is_hf
            and not self.quantized
            and not found.prefix
            and config.get("model_type") == architecture.name
            and config.get("architectures", [architecture.model_class]) == [architecture.model_class]
            and architecture.layer_count in config
        )

    def _read(self, found: Match) -> Model:
        for name in list(self.report.unreadable):
            if matching(name.removeprefix(found.prefix), found.layout.drop):
                self.report.dropped[name] = self.report.unreadable.pop(name)
        fields = found.layout.model.fields
        # A config that is carried over may have keys, and so overrides, beyond the architecture's.
        carried = self.hf_config or {} if found.layout.is_hf else {}
        overrides = {
            k: v for k, v in self.options.set.items() if (top := k.partition(".")[0]) in fields or top not in carried
        }
        return Reading(found, self.tensors, self.report, self.where).run(
            self.configs.for_layout(found.layout), overrides
        )

    def _require_readable(self) -> None:
        advice = "Save them as plain tensors, or discard them with --drop PATTERN."
        self.report.require_clean(self.where, "has tensors that cannot be read rightly:", advice)
