"""Parse a layout file's TOML, with errors that name the rule at fault, and write a rule as TOML again."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET
from msgspec.structs import asdict, replace

from streamconv.architectures import ARCHITECTURES, members
from streamconv.architectures.base import Architecture, Count, Index
from streamconv.core.names import LAYER, Template
from streamconv.errors import LayoutError
from streamconv.layout.rule_checks import check_rules, family_fields, owner_of
from streamconv.layout.schema import (
    FOLDER,
    Dialect,
    KeyRule,
    Layout,
    Marks,
    Mask,
    Renaming,
    Requirement,
    RuleFile,
    RulePiece,
    SaveFormat,
    TensorRule,
    under_prefix,
)
from streamconv.storage.documents import parse_toml
from streamconv.support import limits
from streamconv.support.text import suggestion

_BUILTIN = Path(__file__).parent / "builtin"
_SEE_DOCS = "docs/layouts.md lists a layout's keys, and `streamconv layouts meta` prints an example."
_NUMBERS_IN_A_RENAMING = ("i", "j", "k")  # its other placeholders stand for any text
_T = TypeVar("_T", bound=msgspec.Struct)


class _LayoutTable(msgspec.Struct, forbid_unknown_fields=True):
    description: str = ""
    architecture: str | None = None
    extends: str | None = None
    format: Literal["safetensors", "llmc"] = "safetensors"
    config_file: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\.(json|yaml|yml)\Z")] = "config.json"
    ignores_config_json: bool = False
    optional_prefix: str = ""
    drop: tuple[str, ...] = ()
    zeros: tuple[str, ...] = ()
    masks: dict[str, Any] = {}
    unsupported: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    known_by: Any = None
    saved: dict[str, Any] = {}
    config: dict[str, Any] = {}
    requires: dict[str, Any] = {}
    dialects: list[Any] = []
    same_as: dict[str, str] = {}
    tensors: dict[str, Any] = {}


class _PieceTable(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None
    part: tuple[Count, Count] = (1, 1)
    interleave: bool | str = False


class _RuleTable(_PieceTable, forbid_unknown_fields=True):
    concat: list[Any] = []
    groups: Count | str = 1
    pad: Count = 1
    transpose: bool = False
    optional: bool | str = False
    tied_to: str | None = None
    stack: tuple[str, ...] = ()
    minus_one: bool | str | None = None
    axis: Index = 0
    sizes: tuple[Count, ...] = ()


def parse(data: bytes | bytearray, name: str) -> Layout | Renaming:
    """Parse and validate a layout file. It is a `Renaming` if it names no architecture. `name` is for messages."""
    try:
        table = parse_toml(data)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        advice = 'Fix the syntax. A tensor name with dots needs "quotes".'
        raise LayoutError(name, f"is not valid TOML: {error}", advice) from None
    return from_table(table, name, data.decode(json.detect_encoding(data)))


def from_table(table: dict[str, Any], name: str, text: str = "") -> Layout | Renaming:
    """Build and validate a layout from its parsed TOML. `text` is the file's text, if there is one."""
    layout = _built(table, name, text)
    if isinstance(layout, Layout):
        check_rules(layout)
    return layout


def parse_builtin(text: str, name: str) -> Layout:
    """Parse one of our own layouts. Detection reads them all, so only the tests validate their rules."""
    layout = _built(msgspec.toml.decode(text), name, text)
    assert isinstance(layout, Layout)
    return layout


def builtin_file_names() -> list[str]:
    """Return the names of the layouts in builtin/."""
    return [path.stem for path in _BUILTIN.glob("*.toml")]


@cache
def builtin_file(name: str) -> Layout:
    """Return the layout with this name in builtin/."""
    return parse_builtin((_BUILTIN / f"{name}.toml").read_text("utf-8"), name)


def _built(table: dict[str, Any], name: str, text: str) -> Layout | Renaming:
    document = _convert(table, _LayoutTable, name, "the top level")
    if document.architecture is not None and document.architecture not in ARCHITECTURES:
        advice = f"Choose one of {', '.join(ARCHITECTURES)}, or leave the line out for any other model."
        raise LayoutError(name, f"names the unknown architecture {document.architecture}", advice)
    if document.extends is not None:
        return _built(_with_inherited(name, document, table), name, text)
    own_rules = [_rule(name, stored, entry) for stored, entry in _flattened(document.tensors)]
    rules = _with_other_prefixes(name, own_rules, document.same_as)
    if not rules and not document.drop:
        advice = "Run `streamconv layouts --draft SRC > mine.toml`. If that command fails, it leaves the file empty."
        raise LayoutError(name, "has no rules under [tensors]", advice)
    drop = tuple(map(Template, (*document.drop, *document.masks)))
    file = RuleFile(name=name, text=text, table=table, description=document.description, all_rules=rules, drop=drop)
    if document.architecture is None:
        return _renaming(document, file)
    architecture = ARCHITECTURES[document.architecture]
    if rule := next((rule for rule in rules if rule.axis or rule.sizes), None):
        raise file.error(rule, "has `axis` or `sizes`, which follow from the layout's `architecture`", "Remove them.")
    return Layout(
        **asdict(file),
        architecture=architecture,
        keys={key: _key_rule(name, architecture, key, entry) for key, entry in document.config.items()},
        requires={key: _requirement(name, architecture, key, entry) for key, entry in document.requires.items()},
        dialects=tuple(_dialect(name, architecture, entry) for entry in document.dialects),
        config_file=document.config_file,
        ignores_config_json=document.ignores_config_json,
        format=document.format,
        optional_prefix=document.optional_prefix,
        zeros=tuple(map(Template, document.zeros)),
        masks={stored: _mask(name, stored, entry) for stored, entry in document.masks.items()},
        unsupported=document.unsupported,
        ignore=document.ignore,
        known_by=None if document.known_by is None else _convert(document.known_by, Marks, name, "[known_by]"),
        saved=_saved(name, document.saved),
    )


def _with_inherited(name: str, document: _LayoutTable, table: dict[str, Any]) -> dict[str, Any]:
    """The table with the settings of the layout that it extends, and those of its rules and keys that apply."""
    names = builtin_file_names()
    if document.extends not in names or document.architecture is None:
        advice = suggestion(str(document.extends), names) + "`streamconv layouts` lists them."
        raise LayoutError(
            name, "`extends` needs the name of a trainer's built-in layout, and an `architecture`", advice
        )
    parent, architecture = builtin_file(document.extends), ARCHITECTURES[document.architecture]
    family, fields = members(architecture), family_fields(architecture)
    inherited = parent.table
    applying = {rule.stored.text for rule in parent.all_rules if owner_of(rule, family)}
    keys = {architecture.own_name(key): entry for key, entry in inherited.get("config", {}).items()}
    tables = {
        "config": {key: entry for key, entry in keys.items() if key in fields},
        "tensors": {stored: entry for stored, entry in inherited["tensors"].items() if stored in applying},
    }
    merged = inherited | tables | table
    for key in ("config", "requires", "masks", "same_as", "tensors"):
        own, theirs = table.get(key, {}), (inherited | tables).get(key, {})
        merged[key] = own | theirs | own  # its own come first, so that they are written
    del merged["extends"]  # so that a stored copy does not change with the layout that it extends
    return merged


def _with_other_prefixes(name: str, rules: list[TensorRule], same_as: dict[str, str]) -> tuple[TensorRule, ...]:
    """The rules, and then each again under the prefixes of [same_as], unless that name has a rule of its own."""
    taken, repeated = {rule.stored for rule in rules}, []
    for prefix, like in same_as.items():
        if not (more := under_prefix(rules, prefix, like)):
            raise LayoutError(name, f'[same_as] has "{like}", but no rule\'s name begins with that', _SEE_DOCS)
        repeated += [rule for rule in more if rule.stored not in taken]
    return (*rules, *repeated)


def _convert(entry: Any, kind: type[_T], name: str, where: str) -> _T:
    fields = kind.__struct_fields__
    if isinstance(entry, dict) and (unknown := entry.keys() - fields):
        key = min(unknown)
        raise LayoutError(name, f"{where} has the unknown key `{key}`", suggestion(key, fields) + _SEE_DOCS)
    try:
        return msgspec.convert(entry, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise LayoutError(name, f"{where} is malformed: {error}", _SEE_DOCS) from None


def _as_table(entry: Any, key: str) -> Any:
    """A string is short for a table of one key."""
    return {key: entry} if isinstance(entry, str) else entry


def _flattened(table: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """The rules by name. TOML reads an unquoted `norm.weight = ...` as nested tables, which are joined again."""
    entries = []
    for key, entry in table.items():
        nested = isinstance(entry, dict) and entry and entry.keys().isdisjoint(_RuleTable.__struct_fields__)
        if nested and "." not in key and prefix.count(".") < limits.NESTING:
            entries += _flattened(entry, f"{prefix}{key}.")
        else:
            entries.append((prefix + key, entry))
    return entries


def _rule(name: str, stored: str, entry: Any) -> TensorRule:
    where = f'the rule for "{stored}"'
    rule = _convert(_as_table(entry, "name"), _RuleTable, name, where)
    entries = [_convert(_as_table(each, "name"), _PieceTable, name, where) for each in rule.concat]
    if [rule.name is not None, bool(entries), rule.tied_to is not None].count(True) != 1:
        raise LayoutError(name, f"{where} needs exactly one of `name`, `concat` and `tied_to`", _SEE_DOCS)
    if rule.name is not None:
        entries = [rule]
    elif rule.interleave or rule.part != (1, 1):
        advice = "Put it on a piece of `concat`."
        raise LayoutError(name, f"{where} has `part` or `interleave` without a `name`", advice)
    pieces = []
    for piece in entries:
        number, count = piece.part
        if piece.name is None or number > count:
            raise LayoutError(
                name, f"{where} has a piece with no `name`, or a `part` such as [4, 3] that is out of range", _SEE_DOCS
            )
        _check_switch(name, where, "interleave", piece.interleave)
        pieces.append(RulePiece(Template(piece.name), part=number - 1, parts=count, interleave=piece.interleave))
    _check_switch(name, where, "minus_one", rule.minus_one)
    return TensorRule(
        stored=Template(stored),
        pieces=tuple(pieces),
        groups=rule.groups,
        pad=rule.pad,
        transpose=rule.transpose,
        optional=rule.optional,
        tied_to=None if rule.tied_to is None else Template(rule.tied_to),
        stack=rule.stack,
        minus_one=rule.minus_one,
        axis=rule.axis,
        sizes=rule.sizes,
    )


def _check_switch(name: str, where: str, key: str, switch: bool | str | None) -> None:
    """Refuse a quoted "true", which would name a flag that no config has, and so mean false."""
    if isinstance(switch, str) and switch.strip().lower() in ("true", "yes", "on", "1"):
        advice = f"Write {key} = true, without quotes. A quoted value is the name of a config key."
        raise LayoutError(name, f'{where} has {key} = "{switch}"', advice)


def _require_key(name: str, architecture: Architecture, where: str, key: str) -> None:
    known = [*family_fields(architecture), *architecture.derived]
    if key not in known:
        advice = suggestion(key, known) + "Hugging Face's key goes on the left, and yours on the right."
        raise LayoutError(name, f"{where} has `{key}`, which is not a config key of {architecture.name}", advice)


def _key_rule(name: str, architecture: Architecture, key: str, entry: Any) -> KeyRule:
    _require_key(name, architecture, "[config]", key)
    rule = _convert(_as_table(entry, "key"), KeyRule, name, f"[config] `{key}`")
    if rule.forms and key != "rope_scaling":
        raise LayoutError(name, f"[config] `{key}` has `forms`, which only rope_scaling can have", _SEE_DOCS)
    weights = [weight for member in members(architecture) for weight in member.weights.values()]
    if rule.leading and not any(key in (weight.only_in, weight.not_in) for weight in weights):
        raise LayoutError(name, f"[config] `{key}` has `leading`, which is only for a list of layers", _SEE_DOCS)
    return rule


def _requirement(name: str, architecture: Architecture, key: str, entry: Any) -> Requirement:
    where = f"[requires] `{key}`"
    requirement = _convert(entry if isinstance(entry, dict) else {"value": entry}, Requirement, name, where)
    if requirement.value is UNSET and (not requirement.never or requirement.default is not UNSET):
        raise LayoutError(name, f"{where} needs a `value`", _SEE_DOCS)
    if bool(requirement.if_has) == (requirement.then is UNSET):
        raise LayoutError(name, f"{where} needs both `if_has` and `then`, or neither", _SEE_DOCS)
    known = [weight for member in members(architecture) for weight in member.weights]
    for weight in requirement.if_has:
        if weight not in known:
            advice = suggestion(weight, known) + "`if_has` takes Hugging Face's names."
            raise LayoutError(name, f"{where} names {weight}, which is not a weight of {architecture.name}", advice)
    return requirement


def _mask(name: str, stored: str, entry: Any) -> Mask:
    where = f'the mask "{stored}"'
    if "*" in stored or tuple(Template(stored).indices) not in ((), (LAYER,)):
        raise LayoutError(name, f"{where} must be a whole name, with no placeholder but {{{LAYER}}}", _SEE_DOCS)
    return _convert(entry, Mask, name, where)


def _dialect(name: str, architecture: Architecture, entry: Any) -> Dialect:
    dialect = _convert(entry, Dialect, name, "[[dialects]]")
    for key in (*dialect.defaults, *dialect.ask):
        _require_key(name, architecture, f"the dialect {dialect.name}", key)
    return dialect


def _saved(name: str, entry: dict[str, Any]) -> SaveFormat:
    saved = _convert(msgspec.to_builtins(entry), SaveFormat, name, "[saved]")
    if saved.weights is None and (saved.config or saved.dataset or saved.extras or saved.adamw is not None):
        cause = "[saved] adds entries to the weights' file, so the weights need a key of their own"
        raise LayoutError(name, cause, 'Add one, such as weights = "model".')
    return saved


def _renaming(document: _LayoutTable, file: RuleFile) -> Renaming:
    tables = (document.config, document.requires, document.dialects, document.zeros, document.masks, document.saved)
    if any(tables) or document.format != FOLDER:
        cause = "`config`, `requires`, `dialects`, `zeros`, `masks`, `saved` and `format` need an `architecture`"
        raise LayoutError(file.name, cause, _SEE_DOCS)
    for rule in file.all_rules:
        needs_a_model = rule.groups != 1 or rule.pad != 1 or rule.stack or rule.minus_one or rule.tied_to
        if needs_a_model or any(piece.interleave for piece in rule.pieces):
            cause = "does more than rename, transpose, split and join, but the layout has no `architecture`"
            raise file.error(rule, cause, 'Add one, such as architecture = "llama".')
        own = rule.stored.indices
        if len(set(own)) < len(own) or any(sorted(own) != sorted(piece.name.indices) for piece in rule.pieces):
            raise file.error(rule, "must have each placeholder once in each of its names")
        if len(rule.pieces) > 1 and any(piece.parts > 1 for piece in rule.pieces):
            raise file.error(rule, "has `part` inside `concat`, but the layout has no `architecture`")
        if len(rule.sizes) not in (0, len(rule.pieces) * rule.pieces[0].parts):
            raise file.error(rule, "must have one entry in `sizes` for each piece or part")
    renaming = Renaming(**asdict(replace(file, all_rules=tuple(map(_with_free_text, file.all_rules)))))
    for first, *others in renaming.rules_by_tensor:
        piece = first.pieces[0]
        stated = [(rule.pieces[0].part, rule.pieces[0].parts, rule.axis, rule.sizes) for rule in (first, *others)]
        if len(stated) != piece.parts or stated != [
            (n, piece.parts, first.axis, first.sizes) for n in range(piece.parts)
        ]:
            advice = f"Give each of its {piece.parts} parts one rule, all with the same `axis` and `sizes`."
            raise renaming.error(first, f"is a part of {piece.name}, whose other parts do not agree with it", advice)
    return renaming


def _with_free_text(rule: TensorRule) -> TensorRule:
    free = frozenset(rule.stored.indices).difference(_NUMBERS_IN_A_RENAMING)
    pieces = tuple(replace(piece, name=Template(piece.name.text, free)) for piece in rule.pieces)
    return replace(rule, stored=Template(rule.stored.text, free), pieces=pieces)


def entry_of(rule: TensorRule) -> str | dict[str, Any]:
    """Return a rule's value under [tensors], with only the keys that it needs."""
    entry: dict[str, Any] = {}
    if len(rule.pieces) == 1:
        entry = _piece(rule.pieces[0])
    elif rule.pieces:
        entry = {"concat": [_shortest(_piece(piece)) for piece in rule.pieces]}
    plain = asdict(TensorRule(rule.stored, rule.pieces))
    entry |= {key: value for key, value in asdict(rule).items() if value != plain[key]}
    if rule.tied_to:
        entry["tied_to"] = rule.tied_to.text
    return _shortest(entry)


def line_of(rule: TensorRule) -> str:
    """Return a rule as one line of a layout file."""
    return f"{as_toml(rule.stored.text)} = {as_toml(entry_of(rule))}"


def _piece(piece: RulePiece) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": piece.name.text}
    if piece.parts > 1:
        entry["part"] = [piece.part + 1, piece.parts]
    if piece.interleave:
        entry["interleave"] = piece.interleave
    return entry


def _shortest(entry: dict[str, Any]) -> str | dict[str, Any]:
    return str(entry["name"]) if list(entry) == ["name"] else entry


def as_toml(value: Any) -> str:
    """Return a value as one line of TOML. It is ASCII, and so survives any shell's redirection."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {as_toml(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return re.sub("[^ -~]", lambda other: f"\\U{ord(other[0]):08X}", json.dumps(value, ensure_ascii=False))
