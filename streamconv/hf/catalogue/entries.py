"""The records of the catalogue's data file. Config keys are dotted where they are nested."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

MEMBER = "#"  # the child that stands for every member of a stack, such as the layers


class Term(Struct, frozen=True, array_like=True):
    """`factor / divisor`, times the values of some operands and divided by those of others.

    An operand is a key, `len(key)`, or an item: `key[-1]`, or `key[i]` for the number of the outermost stack's member.
    """

    factor: int
    divisor: int
    times: tuple[str, ...]
    over: tuple[str, ...]


class Formula(Struct, frozen=True, omit_defaults=True):
    """A size as a sum of terms. It holds only while the keys in `when` have values of those kinds."""

    terms: tuple[Term, ...]
    when: dict[str, str] = {}

    @property
    def operands(self) -> list[str]:
        return list(dict.fromkeys(operand for term in self.terms for operand in term.times + term.over))


class Condition(Struct, frozen=True, omit_defaults=True):
    """Whether something is so, by the kinds of some operands' values, joined by `|`. Other rows are open.

    Here an operand may also place a stack's member: `i>=key`, `i in key` or `i==0`.
    """

    operands: tuple[str, ...] = ()
    rows: dict[str, bool] = {}


class Node(Struct, frozen=True, omit_defaults=True):
    """A module, or a tensor if it has no children. A child whose name ends in `#` is a stack of numbered members."""

    children: dict[str, Node] = {}
    present: Condition | None = None  # None: wherever its parent is
    uniform: bool = False  # in all members of the stacks around it, or in none
    bundle: int = 0  # siblings with the same number come together
    count: Formula | None = None  # of a stack
    gaps: bool = False  # a stack whose numbers need not run from 0
    shape: tuple[Formula | None, ...] | None = None


class Replacement(Struct, frozen=True, array_like=True):
    pattern: str
    text: str


class Fusion(Struct, frozen=True, omit_defaults=True):
    """How loading computes tensors from stored ones."""

    targets: tuple[str, ...]
    plain: bool = False  # nothing but stacking, then joining or splitting evenly along `axis`
    stacks: bool = False  # one stored tensor for each expert
    axis: int | None = None
    harmless: bool = False  # it leaves alone a tensor that is already as it is in memory


class Rule(Struct, frozen=True, omit_defaults=True):
    """One step between names on disk and names in memory. It acts on what follows the first of `scopes` that fits."""

    loading: tuple[Replacement, ...]
    saving: tuple[Replacement, ...] = ()
    scopes: tuple[str, ...] = ("",)
    guarded: bool = False  # it acts only where some name matches its first pattern
    fusion: Fusion | None = None


class Submodel(Struct, frozen=True, omit_defaults=True):
    """A model inside a model, whose class follows from the `model_type` of a nested config."""

    key: str
    role: str  # a key of `Index.roles`; empty where its names cannot be foretold
    usual_type: str
    scopes: tuple[str, ...]
    without: tuple[str, ...] = ()  # folded names that the outer model may remove


class Tie(Struct, frozen=True, array_like=True):
    copy: str
    original: str
    holds: Condition | None


class Entry(Struct, frozen=True, omit_defaults=True):
    """All that is known of one model class."""

    tree: Node
    base_prefix: str = ""
    submodels: dict[str, Submodel] = {}  # by module
    rules: tuple[Rule, ...] = ()
    unreadable: tuple[str, ...] = ()  # patterns of names on disk that only code can rename
    ties: tuple[Tie, ...] = ()
    shared: tuple[str, ...] = ()  # folded names of which some members may be tied to others
    may_lack: tuple[str, ...] = ()  # patterns
    ignores: tuple[str, ...] = ()  # patterns
    buffers: tuple[str, ...] = ()  # last parts of names that the class computes, and once stored
    float32_always: tuple[str, ...] = ()  # patterns
    float32_for_float16: tuple[str, ...] = ()
    defaults: dict[str, Any] = {}
    follows: dict[str, str] = {}  # keys whose default is another key's value
    aliases: dict[str, tuple[str, ...]] = {}
    old_keys: tuple[str, ...] = ()  # beside one of these, an absent key need not have its default
    hoisted: tuple[str, ...] = ()  # nested configs whose keys may lie at the top instead
    unvaried: dict[str, Any] = {}  # constant sizes hold only while these keys have these values
    in_version_4: bool = True


class Index(Struct, frozen=True):
    version: str
    model_types: dict[str, str]  # by config class
    classes: dict[str, list[str]]  # by model type
    volumes: dict[str, str]  # for each model type, the member of the archive that has its entries
    roles: dict[str, dict[str, str]]  # for each kind of submodel, the class that each model type gives
    old_names: tuple[Rule, ...]  # rules for every class
