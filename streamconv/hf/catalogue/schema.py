"""The records of the catalogue's data file. A key of a nested config is dotted, as in `text_config.hidden_size`."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.structs import replace

MEMBER = "#"  # the child that stands for every member of a stack, such as the layers


class SizeTerm(Struct, frozen=True, array_like=True):
    """One term of a formula: `factor / divisor`, multiplied by the operands in `times` and divided by those in `over`.

    An operand is a config key, `len(key)`, or an item of a list: `key[-1]`, or `key[i]`, where `i` is the layer number
    in the outermost stack.
    """

    factor: int
    divisor: int
    times: tuple[str, ...]
    over: tuple[str, ...]


class Formula(Struct, frozen=True, omit_defaults=True):
    """An axis or a layer count, as a sum of terms. It applies only if each key in `when` has that `kind_of` value."""

    terms: tuple[SizeTerm, ...]
    when: dict[str, str] = {}

    @property
    def operands(self) -> list[str]:
        return list(dict.fromkeys(operand for term in self.terms for operand in term.times + term.over))


class Condition(Struct, frozen=True, omit_defaults=True):
    """A truth table over config values, such as `{"True": true, "False": false}` for `attention_bias`.

    A row's key is the `kind_of` each operand's value, joined by `|`. A missing row means unknown. Here an operand may
    also test the layer number: `i>=key`, `i in key` or `i==0`.
    """

    operands: tuple[str, ...] = ()
    rows: dict[str, bool] = {}


class ModuleNode(Struct, frozen=True, omit_defaults=True):
    """A module of a class, or a tensor if it has no children. A child whose name ends in `#` is a numbered stack."""

    children: dict[str, ModuleNode] = {}
    present: Condition | None = None  # None if it exists whenever its parent does
    uniform: bool = False  # it exists in every layer, or in none
    bundle: int = 0  # siblings with the same nonzero number exist together or not at all
    count: Formula | None = None  # the length of a stack
    gaps: bool = False  # a stack whose numbers need not run from 0
    shape: tuple[Formula | None, ...] | None = None


class Replacement(Struct, frozen=True, array_like=True):
    """A regular expression over tensor names, and the text that replaces its match."""

    pattern: str
    text: str


class SavingStep(Struct, frozen=True, omit_defaults=True):
    """One thing that `save_pretrained` does to the tensors that a fusion has made.

    `split` cuts one tensor into `count`. `interleave` turns aabb into abab, in each of `count` runs along the axis.
    """

    op: Literal["join", "split", "unstack", "transpose", "interleave"]
    axis: int = 0
    other_axis: int = 0  # of a transpose
    count: int = 1
    key: str = ""  # of the config, that gives the count instead
    skips: tuple[int, ...] = ()  # the places of the tensors that are not interleaved


class Fusion(Struct, frozen=True, omit_defaults=True):
    """How transformers computes tensors from stored ones when it loads them, as when it stacks experts."""

    targets: tuple[str, ...]
    plain: bool = False  # nothing but stacking, then joining or splitting evenly along `axis`
    stacks: bool = False  # one stored tensor for each expert
    axis: int | None = None
    harmless: bool = False  # it leaves alone a tensor that is already as it is in memory
    pieces: tuple[str, ...] = ()  # each kind of stored tensor, with `*` for a member's number
    saving: tuple[SavingStep, ...] | None = None  # that make those from `targets`. None if only code can


class RenameRule(Struct, frozen=True, omit_defaults=True):
    """One renaming between names on disk and names in memory. It applies after the first of `scopes` that matches."""

    loading: tuple[Replacement, ...]
    saving: tuple[Replacement, ...] = ()
    scopes: tuple[str, ...] = ("",)
    guarded: bool = False  # it acts only where some name matches its first pattern
    fusion: Fusion | None = None


class Submodel(Struct, frozen=True, omit_defaults=True):
    """A model inside a model, whose class follows from the `model_type` of a nested config."""

    key: str
    role: str  # a key of `CatalogueIndex.roles`; empty if its names cannot be predicted
    usual_type: str
    scopes: tuple[str, ...]
    without: tuple[str, ...] = ()  # folded names that the outer model may remove


class TieRule(Struct, frozen=True, array_like=True):
    """A tensor that shares another's weights. `holds` says under which configs, and is None if it always does."""

    copy: str
    original: str
    holds: Condition | None


class ClassEntry(Struct, frozen=True, omit_defaults=True):
    """Everything that the catalogue records about one model class."""

    tree: ModuleNode
    base_prefix: str = ""
    submodels: dict[str, Submodel] = {}  # by module
    rules: tuple[RenameRule, ...] = ()
    unreadable: tuple[str, ...] = ()  # patterns of names on disk that only code can rename
    ties: tuple[TieRule, ...] = ()
    shared: tuple[str, ...] = ()  # folded names of which some members may be tied to others
    may_lack: tuple[str, ...] = ()  # patterns of names that loading allows to be missing
    ignores: tuple[str, ...] = ()  # patterns of extra names that loading ignores
    buffers: tuple[str, ...] = ()  # last parts of names that the class computes, and once stored
    float32_always: tuple[str, ...] = ()  # patterns
    float32_for_float16: tuple[str, ...] = ()
    defaults: dict[str, Any] = {}  # of the keys that its formulas and conditions read
    declared: tuple[str, ...] = ()  # only in the file: keys of `defaults` whose values are in the `ConfigDefaults`
    follows: dict[str, str] = {}  # keys whose default is another key's value
    aliases: dict[str, tuple[str, ...]] = {}
    old_keys: tuple[str, ...] = ()  # keys of earlier releases; if a config has one, the defaults may not apply
    hoisted: tuple[str, ...] = ()  # nested configs whose keys may be at the top level instead
    unvaried: dict[str, Any] = {}  # constant sizes are valid only while these keys have these values
    in_version_4: bool = True


class ConfigDefaults(Struct, frozen=True, omit_defaults=True):
    """The keys that a model type's config class declares, with their defaults. A key derived from others has None."""

    values: dict[str, Any] = {}
    aliases: dict[str, str] = {}  # for each other name of a key, the declared name


class CatalogueVolume(Struct, frozen=True):
    """The records of some model types that are neighbours in the alphabet. Each is decoded only when it is needed."""

    configs: dict[str, Raw]  # a `ConfigDefaults` by model type
    classes: dict[str, Raw]  # a `ClassEntry` by model class


class CatalogueIndex(Struct, frozen=True):
    """The data file's table of contents: the model types and classes, and where each one's records are."""

    versions: dict[str, str]  # of the libraries that it was made from
    model_types: dict[str, str]  # by config class
    classes: dict[str, list[str]]  # by model type
    synonyms: tuple[str, ...]  # model types that have another type's classes, as `gpt-sw3` has GPT-2's
    roles: dict[str, dict[str, str]]  # for each kind of submodel, the class that each model type gives
    old_names: tuple[RenameRule, ...]  # rules for every class
    volumes: tuple[str, ...] = ()  # the first model type in each volume


def with_declared(entry: ClassEntry, config: ConfigDefaults) -> ClassEntry:
    """Return a stored entry with all of its `defaults`, including those that the file keeps with the model type."""
    return replace(entry, defaults={key: config.values[key] for key in entry.declared} | entry.defaults, declared=())
