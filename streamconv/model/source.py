"""A checkpoint as `resolve` sees it: after any dropping, dequantizing and renaming, with its configs and its layout."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.compact import without
from streamconv.core.names import Template, covering
from streamconv.core.ops import Cast
from streamconv.core.report import Fate, Report, fated
from streamconv.core.tensors import Check, Computed, Tensor
from streamconv.errors import SourceError
from streamconv.formats.bookkeeping import is_placeholder
from streamconv.mapping import finding
from streamconv.mapping.renaming import read_renamed
from streamconv.mapping.rules import Layout, Renaming
from streamconv.model import quantization
from streamconv.model.config_files import ConfigFiles, read_config_files
from streamconv.options import Options
from streamconv.support.text import suggestion

_PLACEHOLDER_ADVICE = (
    "They were saved under DeepSpeed's ZeRO-3 without being gathered, and the weights are in its own checkpoint. "
    "Name that folder, such as global_step100, as the source."
)


class Source(Struct, frozen=True, kw_only=True):
    checkpoint: Checkpoint
    options: Options
    configs: ConfigFiles
    document: dict[str, Any] | None  # the config that names its class, without what dequantizing has undone
    tensors: Mapping[str, Tensor]
    unreadable: dict[str, str]
    report: Report  # of the tensors that are already gone
    quantized: quantization.Scheme | None  # how, if it still is
    dequantized_from: str | None  # the scheme's name, if it has been undone
    renaming: Renaming | None  # which has been applied
    stated: list[Layout]  # what --from names

    @property
    def where(self) -> object:
        return self.checkpoint.place

    @property
    def class_origin(self) -> str:
        """Where the config that names its class is from."""
        return self.configs.class_config.origin if self.configs.class_config else ""

    @property
    def keeps_names(self) -> bool:
        return self.options.from_ == finding.NO_LAYOUT

    def checks(self, report: Report) -> list[Check]:
        """The checkpoint's own, for the tensors that are not dropped."""
        dropped = report.dropped
        return [check for check in self.checkpoint.checks if check.tensor.name not in dropped]

    def refuse_if_quantized(self) -> None:
        quantization.refuse_layout(self.where, self.quantized)

    def require_readable(self) -> None:
        report = Report(fated(Fate.UNREADABLE, self.unreadable))
        advice = "Save them as plain tensors. If they are no part of the model, --drop PATTERN discards them."
        report.require_clean(self.where, "has tensors that cannot be read rightly:", advice)


def prepare(checkpoint: Checkpoint, options: Options, *, dequantize: bool, folder: str = "") -> Source:
    """The checkpoint as a `Source`. `folder` is where a component lies, which --drop has in front of its names."""
    where, configs = checkpoint.place, read_config_files(checkpoint, options)
    document = configs.class_config.values if configs.class_config else None
    # A config that names no class may still say how the weights are quantized.
    settings = next((source.values for source in (configs.class_config, configs.given, configs.json) if source), None)
    quantized = quantization.scheme(settings, checkpoint)

    names = [*checkpoint.tensors, *checkpoint.unreadable]
    asked = not_kept(names, options.keep, folder) | asked_to_drop(names, options.drop, folder)
    report = Report(fated(Fate.DROPPED, checkpoint.dropped | asked))
    tensors: Mapping[str, Tensor] = without(checkpoint.tensors, asked)
    _refuse_placeholders(where, tensors)
    if wider := {name: dtype for name, dtype in checkpoint.dtypes.items() if name in tensors}:
        casts = {name: Computed(tensors[name].shape, Cast(tensors[name]), dtype) for name, dtype in wider.items()}
        tensors = {**tensors, **casts}
    dequantized_from = None
    if quantized and dequantize:
        tensors, scales = quantization.dequantized(where, tensors, quantized)
        report, dequantized_from, quantized = report.then(scales), quantized.name, None
        document = document and quantization.without_quantization(document)

    named: list[Layout] | Renaming = []
    if options.from_ is None and configs.manifest and isinstance(configs.manifest.layout, Renaming):
        named = configs.manifest.layout
    elif options.from_ not in (None, finding.NO_LAYOUT):
        named = finding.load(str(options.from_))
    if isinstance(named, Renaming):
        quantization.refuse_layout(where, quantized)
        tensors, renamed = read_renamed(named, tensors)
        report = report.then(renamed)
    return Source(
        checkpoint=checkpoint,
        options=options,
        configs=configs,
        document=document,
        tensors=tensors,
        unreadable={name: why for name, why in checkpoint.unreadable.items() if name not in asked},
        report=report,
        quantized=quantized,
        dequantized_from=dequantized_from,
        renaming=named if isinstance(named, Renaming) else None,
        stated=[] if isinstance(named, Renaming) else named,
    )


def require_patterns_match(checkpoint: Checkpoint, *, drop: Iterable[str], keep: Iterable[str]) -> None:
    for flag, patterns, gone in (("--drop", drop, checkpoint.dropped), ("--keep", keep, {})):
        for pattern in patterns:
            known = [*checkpoint.tensors, *checkpoint.unreadable, *gone]
            if not asked_to_drop(known, [pattern], ""):
                advice = suggestion(pattern, known) + "A pattern is a whole name, in which * stands for anything."
                raise SourceError(checkpoint.place, f"no tensor matches {flag} {pattern}", advice)


def not_kept(names: list[str], patterns: Sequence[str], folder: str) -> dict[str, str]:
    if not patterns:
        return {}
    kept = asked_to_drop(names, patterns, folder)
    return dict.fromkeys((name for name in names if name not in kept), "no --keep matches it")


def asked_to_drop(names: list[str], patterns: Iterable[str], folder: str) -> dict[str, str]:
    dropped: dict[str, str] = {}
    for pattern in patterns:
        templates = [Template(pattern)]
        matched = (name for name in names if folder + name == pattern or covering(templates, folder + name))
        dropped |= dict.fromkeys(matched, f"--drop {pattern}")
    return dropped


def _refuse_placeholders(where: object, tensors: Mapping[str, Tensor]) -> None:
    empty = [name for name, tensor in tensors.items() if is_placeholder(name, tensor)]
    report = Report(fated(Fate.WRONG_SHAPE, dict.fromkeys(empty, "has no elements")))
    report.require_clean(where, "holds empty placeholders where its weights should be:", _PLACEHOLDER_ADVICE)
