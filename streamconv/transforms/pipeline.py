"""The way from a source's checkpoints to its finished model, which every verb takes."""

from collections.abc import Callable, Iterator
from functools import cached_property
from importlib import import_module
from typing import Any

from msgspec.structs import replace

from streamconv.errors import ReadOptionError, SourceError
from streamconv.layout.registry import NO_LAYOUT
from streamconv.layout.schema import Layout
from streamconv.model.detect_layout import Detected, detect_layout
from streamconv.model.libraries import Loader, library_of
from streamconv.model.model import Model
from streamconv.model.resolve import Purpose, resolve, resolve_component
from streamconv.model.source import Source, read_source, renamed, require_patterns_match
from streamconv.model.whole_ranks import require_all_ranks
from streamconv.options import Options
from streamconv.transforms.context import TransformContext
from streamconv.transforms.table import TRANSFORMS, Transform


class Pipeline:
    """The stages are `stored`, `source`, `detected` and `model`.

    The first three run once, when they are first needed, and keep their results. So a verb can look at one before it
    asks for the model, and can still show them after the model has been refused.
    """

    def __init__(self, context: TransformContext) -> None:
        self.context, self.opened, self.options = context, context.opened, context.options

    @cached_property
    def stored(self) -> Source:
        """The main checkpoint with its configs."""
        return read_source(self.opened.main, self.options)

    @cached_property
    def source(self) -> Source:
        """The same, dequantized and renamed if that is asked for."""
        adapter = self.opened.adapter
        drops = [pattern for pattern in self.options.drop if not (adapter and adapter.has_a_match_for(pattern))]
        require_patterns_match(self.opened.whole, drop=drops, keep=self.options.keep)
        return self._prepared(self.stored)

    @cached_property
    def detected(self) -> Detected:
        """The layout that those tensors are in."""
        return detect_layout(self.source)

    @property
    def takes_a_class_apart(self) -> bool:
        """Whether --text-only starts from a multimodal class, which no layout describes, and not from a trainer's."""
        if not self.source.text_only:
            return False
        config = self.detected.source.hf_config
        return bool(config and config.submodels())

    def model(
        self, purpose: Purpose, *, layout: Layout | None = None, overrides: dict[str, Any] | None = None
    ) -> Model:
        """The model after every transform. A `layout` takes the place of --from, and `overrides` that of --set."""
        if purpose is not Purpose.WRITE:
            self.opened.require_no_unmerged_adapter(self.options)
        is_checked = purpose is Purpose.LOAD and any(row.needs_class for row in self._rows)
        source, context = self.source, replace(self.context, purpose=Purpose.WRITE if is_checked else purpose)
        if layout:
            source = replace(source, stated=[layout], asked_layout=layout.name)
        if overrides is not None:
            source = replace(source, overrides=overrides)
            context = replace(context, options=replace(self.options, set=overrides))
        if purpose is Purpose.REARRANGE or self.options.fp8:
            self._refuse_an_adapter()
        model = self._resolve(source, Purpose.WRITE if self.takes_a_class_apart else context.purpose, context)
        if purpose is not Purpose.LOAD and not self.options.unchecked:  # a live module checks them itself
            require_all_ranks(model, self._detect)
        if model.library and purpose is Purpose.WRITE:
            model = replace(model, components={folder: self._component(folder) for folder in self.opened.components})
        if not model.tensors and not model.components:
            advice = "Set SRC to the weights file or its folder, and check any --drop and --keep patterns."
            raise SourceError(source.where, "there are no tensors to convert", advice)
        for transform in self._transforms(before_resolve=False):
            model = transform(model, context)
        return model

    def _refuse_an_adapter(self) -> None:
        if (library := library_of(self.source)) and library.loader is Loader.PEFT:
            advice = f"To merge the adapter, set SRC to its base model and add --lora {self.opened.named}"
            raise ReadOptionError(self.source.where, "this is an adapter, not a whole model", advice)

    @property
    def _rows(self) -> list[Transform]:
        """The transforms that the options ask for."""
        given = self.options.for_transforms
        return [row for row in TRANSFORMS if not row.options or any(option.name in given for option in row.options)]

    def _transforms(self, *, before_resolve: bool) -> Iterator[Callable[[Any, TransformContext], Any]]:
        """Those of one stage. Only their modules are imported."""
        for row in self._rows:
            if row.before_resolve == before_resolve:
                module, _, name = row.function.partition(":")
                yield getattr(import_module(f"{__package__}.{module}"), name)

    def _resolve(self, source: Source, purpose: Purpose, context: TransformContext) -> Model:
        def resolved(base: Source) -> Model:
            return resolve(base, purpose, self._detect, self.options.to)

        if self.opened.adapter is None:
            return resolved(source)
        from streamconv.transforms.lora.merge import resolve_base

        return resolve_base(source, context.options.set, resolved)

    def _detect(self, source: Source) -> Detected:
        return self.detected if source is self.source else detect_layout(source)

    def _prepared(self, source: Source) -> Source:
        for transform in self._transforms(before_resolve=True):
            source = transform(source, self.context)
        return renamed(source)

    def _component(self, folder: str) -> Model:
        """Most options speak of one model, so a component hears only of those that can name it."""
        options = self.options
        from_ = NO_LAYOUT if self.source.keeps_names else None
        own = Options(
            drop=options.drop,
            keep=options.keep,
            from_=from_,
            set_in_files=options.set_in_files,
            unchecked=options.unchecked,
        )
        return resolve_component(self._prepared(read_source(self.opened.components[folder], own, folder)), folder)
