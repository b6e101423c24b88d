"""`Source`: a checkpoint as `resolve` sees it, with its configs, and without the tensors that options discard."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.compact import without
from streamconv.core.file_names import CONFIG
from streamconv.core.names import covered
from streamconv.core.ops.structural import Cast
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.tensors import Check, Computed, Tensor
from streamconv.errors import SourceError, UsageError
from streamconv.formats.discovery.trainer_state import is_placeholder
from streamconv.hf.config import HfConfig
from streamconv.layout import registry
from streamconv.layout.rename import read_renamed
from streamconv.layout.schema import Layout, Renaming
from streamconv.model import quantization
from streamconv.model.config_sources import ConfigFiles, read_config_files
from streamconv.options import Options
from streamconv.support.text import suggestion

_PLACEHOLDER_ADVICE = (
    "The model was saved under DeepSpeed ZeRO-3 without gathering its weights, so they are only in DeepSpeed's "
    "checkpoint. Set SRC to that folder, such as global_step100."
)


class Source(Struct, frozen=True, kw_only=True):
    """One checkpoint's stored tensors and configs, before anything is known about the model that they make."""

    checkpoint: Checkpoint
    configs: ConfigFiles
    hf_config: HfConfig | None  # the config that names its class, without what dequantizing has undone
    overrides: dict[str, Any]  # what --set says of its config
    ignored_keys: tuple[str, ...]  # by --ignore-key
    may_be_unchecked: bool  # --unchecked: it is written even if its tensors do not fit its class
    text_only: bool  # --text-only: its towers may be left out
    towers: tuple[str, ...] = ()  # the modules for images or sound that were set aside to match a trainer's layout
    tensors: Mapping[str, Tensor]
    unreadable: dict[str, str]
    discarded: Collection[str]  # by --drop and --keep
    report: Report  # of the tensors that are already gone
    quantized: quantization.Scheme | None  # how, if it still is
    dequantized_from: str | None = None  # the scheme's name, if it has been undone
    asked_layout: str | None  # --from, as it was given
    stated: list[Layout]  # the layouts that it names
    renaming: Renaming | None  # that --from or streamconv.json names

    @property
    def where(self) -> object:
        return self.checkpoint.place

    @property
    def class_origin(self) -> str:
        """Where the config that names its class is from."""
        return self.configs.class_config.origin if self.configs.class_config else ""

    @property
    def keeps_names(self) -> bool:
        """Whether --from none forbids any change of names."""
        return self.asked_layout == registry.NO_LAYOUT

    @property
    def quantizer(self) -> str | None:
        """How its checkpoint is quantized, whether or not that has been undone."""
        return self.quantized.name if self.quantized else self.dequantized_from

    def checks(self, report: Report) -> list[Check]:
        """The checkpoint's own, for the tensors that are not dropped."""
        dropped = report.dropped
        return [check for check in self.checkpoint.checks if check.tensor.name not in dropped]

    def refuse_if_quantized(self) -> None:
        """Refuse to rearrange or rename tensors that are still quantized."""
        if self.quantized:
            raise self.quantized.refusal(self.where, "changing the layout")

    def require_readable(self) -> None:
        """Refuse a source that needs a tensor which its format could not read."""
        report = Report(marked(TensorStatus.UNREADABLE, self.unreadable))
        advice = (
            "Save them again as ordinary tensors. If they are not part of the model, remove them with --drop PATTERN."
        )
        report.require_clean(self.where, "these tensors cannot be read:", advice)


def read_source(checkpoint: Checkpoint, options: Options, folder: str = "") -> Source:
    """Read a checkpoint's configs, and apply --drop and --keep, which have a component's `folder` before its names."""
    configs = read_config_files(checkpoint, options)
    hf_config = HfConfig(configs.class_config.values) if configs.class_config else None
    # A config that names no class may still say how the weights are quantized.
    settings = next((each.values for each in (configs.class_config, configs.given, configs.json) if each), {})

    names = [*checkpoint.tensors, *checkpoint.unreadable]
    asked = _not_kept(names, options.keep, folder) | asked_to_drop(names, options.drop, folder)
    tensors: Mapping[str, Tensor] = without(checkpoint.tensors, asked)
    _refuse_placeholders(checkpoint.place, tensors)
    if wider := {name: dtype for name, dtype in checkpoint.dtypes.items() if name in tensors}:
        casts = {name: Computed(tensors[name].shape, Cast(tensors[name]), dtype) for name, dtype in wider.items()}
        tensors = {**tensors, **casts}

    named: list[Layout] | Renaming = []
    if options.from_ is None and configs.manifest and isinstance(configs.manifest.layout, Renaming):
        named = configs.manifest.layout
    elif options.from_ not in (None, registry.NO_LAYOUT):
        named = registry.load(str(options.from_))
    # --set FILE:KEY reaches the class's config here, so that the checks see it too.
    in_its_file = {} if hf_config is None else options.set_in_files.get(folder + CONFIG, {})
    return Source(
        checkpoint=checkpoint,
        configs=configs,
        hf_config=hf_config,
        overrides=options.set | in_its_file,
        ignored_keys=options.ignore_key,
        may_be_unchecked=options.unchecked,
        text_only="text_only" in options.for_transforms,
        tensors=tensors,
        unreadable={name: why for name, why in checkpoint.unreadable.items() if name not in asked},
        discarded=asked,
        report=Report(marked(TensorStatus.DROPPED, checkpoint.dropped | asked)),
        quantized=quantization.scheme(HfConfig(settings), checkpoint),
        asked_layout=options.from_,
        stated=[] if isinstance(named, Renaming) else named,
        renaming=named if isinstance(named, Renaming) else None,
    )


def renamed(source: Source) -> Source:
    """The source with its tensors under the names that its renaming gives, if it has one."""
    if source.renaming is None:
        return source
    source.refuse_if_quantized()
    tensors, report = read_renamed(source.renaming, source.tensors)
    return replace(source, tensors=tensors, report=source.report.then(report))


def require_patterns_match(checkpoint: Checkpoint, *, drop: Iterable[str], keep: Iterable[str]) -> None:
    """Refuse a pattern of --drop or --keep that matches no tensor, as it is probably misspelled."""
    for flag, patterns, gone in (("--drop", drop, checkpoint.dropped), ("--keep", keep, {})):
        for pattern in patterns:
            known = [*checkpoint.tensors, *checkpoint.unreadable, *gone]
            if not asked_to_drop(known, [pattern], ""):
                advice = (
                    suggestion(pattern, known)
                    + "A pattern must match a whole name. In it, * matches anything and {0-3,7} matches those numbers."
                )
                raise SourceError(checkpoint.place, f"no tensor matches {flag} {pattern}", advice)


def _not_kept(names: list[str], patterns: Sequence[str], folder: str) -> dict[str, str]:
    if not patterns:
        return {}
    kept = asked_to_drop(names, patterns, folder)
    return dict.fromkeys((name for name in names if name not in kept), "not matched by any --keep")


def asked_to_drop(names: list[str], patterns: Iterable[str], folder: str) -> dict[str, str]:
    """The names that a pattern of --drop matches, each with that option as the reason."""
    dropped: dict[str, str] = {}
    for pattern in patterns:
        try:
            matched = covered(pattern, [folder + name for name in names] if folder else names)
        except ValueError as error:
            raise UsageError(pattern, str(error), "Write a set of numbers in a pattern like this: {0-3,7}.") from None
        dropped |= dict.fromkeys((name.removeprefix(folder) for name in matched), f"--drop {pattern}")
    return dropped


def _refuse_placeholders(where: object, tensors: Mapping[str, Tensor]) -> None:
    empty = [name for name, tensor in tensors.items() if is_placeholder(name, tensor)]
    report = Report(marked(TensorStatus.WRONG_SHAPE, dict.fromkeys(empty, "is empty")))
    report.require_clean(where, "the checkpoint has empty placeholders instead of weights:", _PLACEHOLDER_ADVICE)
