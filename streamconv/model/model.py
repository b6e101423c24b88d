"""`Model`: a source's tensors with all that `resolve` learned about them. Transforms and writers work on this alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.architectures.base import Architecture
from streamconv.core.config import Basis, Config, Value
from streamconv.core.dtypes import DType
from streamconv.core.files import File
from streamconv.core.notes import Note
from streamconv.core.report import Report
from streamconv.core.tensors import Check, Recipe, shapes_of
from streamconv.hf import catalogue
from streamconv.hf.config import HfConfig
from streamconv.layout.config.unread_keys import UnreadKey
from streamconv.layout.fused import saved_names
from streamconv.layout.registry import NO_LAYOUT
from streamconv.layout.schema import Layout
from streamconv.model.adapter.open_adapter import Adapter
from streamconv.model.libraries import Library, Loader
from streamconv.model.source import Source

WAIVED = "its tensors do not match that class, and --unchecked was given"  # one of the reasons in `Model.unchecked`


class AdapterMerge(Struct, frozen=True, kw_only=True):
    """What --lora has done to a model."""

    adapter: Adapter
    new_rows: int  # of the vocabulary; negative if it has shrunk


class Model(Struct, frozen=True, kw_only=True, dict=True):
    """One source's weights and config. It is never changed in place: `msgspec.structs.replace` gives an edited copy."""

    source: Source  # what it was read from
    tensors: dict[str, Recipe]  # a tied weight is here once
    ties: dict[str, str] = {}  # the names that are left out for being tied, each with the name that it is tied to
    config: Config  # its values under Hugging Face's keys, each with its origin
    hf_config: HfConfig | None = None  # the source's config.json, after --set. None if no config names a class
    model_class: str | None = None
    unchecked: str | None = None  # why the tensors could not be validated against that class
    layout: Layout | None = None  # by which every name and shape was checked, if it is of a known architecture
    # Its tensors were read through `layout` into Hugging Face's names. It can go to any layout, and its config is built
    # from `config`. Any other model keeps its arrangement and its `hf_config`.
    is_mapped: bool = False
    unread: list[UnreadKey] = []  # if so, the keys of its configs that may change the output, and that nothing read
    library: Library | None = None  # whose folder it is. The folder's other files are then copied
    components: dict[str, Model] = {}  # the models in that folder's subfolders, such as a pipeline's `unet/`
    files: list[File] = []  # the configs that were read for it
    report: Report  # the status of each of the source's tensors
    checks: list[Check]  # on values, which the engine runs before it writes
    notes: list[Note] = []
    changes: list[str] = []  # what transforms have done to it, as lines of the summary
    dtype: DType | None = None  # that it was cast to
    merge: AdapterMerge | None = None

    @property
    def kind(self) -> str:
        """What results call this model. It is only a label: code asks for the field that it needs."""
        if self.is_mapped:
            return "known model"
        if self.library:
            return "library folder"
        return "plain tensors" if self.is_plain else "joined weights"

    @property
    def has_class(self) -> bool:
        """Whether a layout or a config says which transformers class it is, so that it has a `class_config`."""
        return self.is_mapped or self.hf_config is not None

    @property
    def is_transformers_own(self) -> bool:
        """Whether the code that will run it is known to be transformers', so that we can tell what that code reads."""
        return self.is_mapped or (
            self.unchecked in (None, WAIVED) and not (self.hf_config or HfConfig()).has_custom_code
        )

    @property
    def is_plain(self) -> bool:
        """Whether it is only tensors, which no layout, library or config describes."""
        return not self.is_mapped and not self.keeps_its_files

    @property
    def keeps_its_files(self) -> bool:
        """Whether the source's config and the files that go with it are carried over, and not built or left out."""
        return not self.is_mapped and (self.library is not None or self.hf_config is not None)

    @property
    def architecture(self) -> Architecture | None:
        return self.layout.architecture if self.layout else None

    @property
    def model_type(self) -> str | None:
        """Its architecture's name if it was mapped, or else the model type that the source's configs give."""
        return self.architecture.name if self.architecture and self.is_mapped else self.source.configs.model_type

    @property
    def layout_name(self) -> str:
        layout = self.source.renaming or self.layout
        return layout.name if layout else NO_LAYOUT

    @property
    def loader(self) -> Loader | None:
        """The library that loads its folder."""
        return self.library.loader if self.library else None

    @property
    def parts(self) -> dict[str, Model]:
        """The model itself under "", and then its components."""
        return {"": self} | self.components

    @property
    def architecture_values(self) -> dict[str, Any]:
        """The values of its architecture's keys, each in one spelling. A key that nothing gives is absent."""
        if self.architecture is None:
            return {}
        spelled = self.architecture.spell({key: self.config.get(key) for key in self.architecture.fields})
        return {key: spelled[key] for key in self.architecture.fields if key in self.config}

    @property
    def class_config(self) -> HfConfig | None:
        """A transformers config that describes it, whether or not the source has one."""
        if not (self.is_mapped and self.architecture):
            return self.hf_config
        identity = {"architectures": [self.model_class], "model_type": self.architecture.name}
        spelled = self.architecture.spell({key: self.config.get(key) for key in self.architecture.fields})
        switches = {key: value for key, value in spelled.items() if key not in self.architecture.fields}
        return (self.hf_config or HfConfig()) | identity | self.architecture_values | switches

    @cached_property
    def binding(self) -> catalogue.Binding:
        """How its tensors load into its class. An edited copy of the model makes its own."""
        return catalogue.bind(self.model_class, self.class_config or {}, shapes_of(self.tensors))

    @property
    def all_notes(self) -> list[Note]:
        """Those on its checkpoint, on its configs, and on each of its parts."""
        own = (note for part in self.parts.values() for note in part.notes)
        return [*self.source.checkpoint.notes, *self.source.configs.notes, *own]

    @property
    def all_checks(self) -> list[Check]:
        return [check for part in self.parts.values() for check in part.checks]

    @cached_property
    def weight_names(self) -> dict[str, str]:
        """For each weight of its architecture that it has, in order: Hugging Face's name, and its key in `tensors`.

        The two differ in a model that was stored without its class's optional prefix, as the hub's GPT-2 was.
        """
        if self.architecture is None:
            return {}
        lacking = "" if self.architecture.embedding in self.tensors else self.architecture.optional_prefix
        keys = ((name, name.removeprefix(lacking)) for name in saved_names(self.config, self.architecture))
        return {name: key for name, key in keys if key in self.tensors}

    def with_each_part(self, change: Callable[[Model], Model]) -> Model:
        """The model after `change` has been applied to it and to each of its components."""
        return replace(change(self), components={folder: change(each) for folder, each in self.components.items()})

    def with_config(self, values: Mapping[str, Value]) -> Model:
        """The model with these config values, in `config` and in `hf_config` alike."""
        changes = {key: each.value for key, each in values.items()}
        hf_config = None if self.hf_config is None else self.hf_config | changes
        return replace(self, config=self.config.with_values(values), hf_config=hf_config)

    def without_mtp(self) -> Model:
        """A mapped model without its multi-token prediction layers, if it has any."""
        key = self.architecture.mtp_count if self.architecture and self.is_mapped else None
        if not (key and self.config[key]):
            return self
        plain = self.with_config({key: Value(0, "the multi-token prediction layers are left out", Basis.DERIVED)})
        return replace(plain, tensors={name: self.tensors[name] for name in plain.weight_names})

    def with_notes(self, notes: Iterable[Note]) -> Model:
        return replace(self, notes=[*self.notes, *notes])
