"""A checkpoint's tensors as a layout will see them: after --drop, dequantizing and any renaming."""

from fnmatch import fnmatchcase

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.report import Report
from streamconv.core.tensors import Check, Tensor
from streamconv.errors import SourceError
from streamconv.mapping import parsing
from streamconv.mapping.renaming import Renaming
from streamconv.mapping.rules import Layout
from streamconv.model import quantization
from streamconv.model.config_files import Configs
from streamconv.options import Options
from streamconv.support.text import suggestion

NO_LAYOUT = "none"


class Source:
    def __init__(self, checkpoint: Checkpoint, options: Options, *, casting: bool) -> None:
        self.checkpoint, self.options, self.where = checkpoint, options, checkpoint.place
        self.configs = Configs(checkpoint, options.config)
        self.hf_config = self.configs.hf
        self.tensors: dict[str, Tensor] = dict(checkpoint.tensors)
        self.report = Report(dropped=dict(checkpoint.dropped), unreadable=dict(checkpoint.unreadable))
        self.quantized = quantization.scheme(self.hf_config, checkpoint)
        self._drop_as_asked()
        if self.quantized and casting:
            self._dequantize()

        saved, spec = self.configs.saved_layout, options.from_
        self.stated: list[Layout] = parsing.load(spec) if spec and spec != NO_LAYOUT else []
        self.renaming = next((layout for layout in self.stated if layout.architecture is None), None)
        if spec is None and saved and saved.architecture is None:
            self.renaming = saved
        if self.renaming:
            self.refuse_if_quantized()
            self.stated = []
            self.tensors = Renaming(self.renaming, reading=True).apply(self.tensors, self.report)

    @property
    def checks(self) -> list[Check]:
        return [check for check in self.checkpoint.checks if check.tensor.name not in self.report.dropped]

    @property
    def is_safetensors(self) -> bool:
        return "safetensors" in self.checkpoint.format

    def refuse_if_quantized(self) -> None:
        if self.quantized:
            undoable = quantization.block_size(self.hf_config) is not None
            raise quantization.refusal(self.where, self.quantized, "another layout", undoable=undoable)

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
