"""Parse a layout file's TOML, with errors that name the rule at fault, and write a rule as TOML again."""

import json
from itertools import combinations
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET
from msgspec.structs import asdict, replace

from streamconv.architectures import ARCHITECTURES, members
from streamconv.architectures.base import HEAD, Architecture, Count, Field
from streamconv.core.names import LAYER, Template
from streamconv.errors import LayoutError
from streamconv.layout.schema import (
    FOLDER,
    PIECE,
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
)
from streamconv.storage.documents import parse_toml
from streamconv.support import limits
from streamconv.support.text import suggestion

_SEE_DOCS = "docs/layouts.md lists what a layout may say."
_NUMBERS_IN_A_RENAMING = ("i", "j", "k")  # its other placeholders stand for any text
_T = TypeVar("_T", bound=msgspec.Struct)


class _LayoutTable(msgspec.Struct, forbid_unknown_fields=True):
    description: str = ""
    architecture: str | None = None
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
    minus_one: bool | str = False


def parse(data: bytes | bytearray, name: str) -> Layout | Renaming:
    """Parse and validate a layout file. It is a `Renaming` if it names no architecture. `name` is for messages."""
    try:
        table = parse_toml(data)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        advice = 'Fix it, and save it as UTF-8. A name with dots needs "quotes".'
        raise LayoutError(name, f"is not valid TOML: {error}", advice) from None
    return from_table(table, name, data.decode("utf-8-sig"))


def from_table(table: dict[str, Any], name: str, text: str = "") -> Layout | Renaming:
    """Build and validate a layout from its parsed TOML. `text` is the file's text, if there is one."""
    document = _convert(table, _LayoutTable, name, "the top level")
    if document.architecture is not None and document.architecture not in ARCHITECTURES:
        advice = f"Choose one of {', '.join(ARCHITECTURES)}, or leave the line out for any other model."
        raise LayoutError(name, f"names the unknown architecture {document.architecture}", advice)
    rules = tuple(_rule(name, stored, entry) for stored, entry in _flattened(document.tensors))
    if not rules and not document.drop:
        advice = "Start from a copy: streamconv layouts NAME > mine.toml"
        raise LayoutError(name, "has no rules under [tensors]", advice)
    drop = tuple(map(Template, (*document.drop, *document.masks)))
    file = RuleFile(name=name, text=text, table=table, description=document.description, all_rules=rules, drop=drop)
    if document.architecture is None:
        return _renaming(document, file)
    architecture = ARCHITECTURES[document.architecture]
    layout = Layout(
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
    for rule in rules:
        _check_indices(layout, rule)
        if rule.tied_to is None:
            _check_pieces(layout, rule)
        else:
            _check_copy(layout, rule)
    return layout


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
            raise LayoutError(name, f"{where} has a piece with no `name`, or a `part` past the last", _SEE_DOCS)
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
    )


def _check_switch(name: str, where: str, key: str, switch: bool | str) -> None:
    """Refuse a quoted "true", which would name a flag that no config has, and so mean false."""
    if isinstance(switch, str) and switch.strip().lower() in ("true", "yes", "on", "1"):
        advice = f"Write {key} = true, without quotes. Text names the config's key that decides."
        raise LayoutError(name, f'{where} has {key} = "{switch}"', advice)


def _family_fields(architecture: Architecture) -> dict[str, Field]:
    return {key: field for member in members(architecture) for key, field in member.fields.items()}


def _require_key(name: str, architecture: Architecture, where: str, key: str) -> None:
    known = [*_family_fields(architecture), *architecture.derived]
    if key not in known:
        advice = suggestion(key, known) + "Hugging Face's key goes on the left, and yours on the right."
        raise LayoutError(name, f"{where} has `{key}`, which {architecture.name} lacks", advice)


def _key_rule(name: str, architecture: Architecture, key: str, entry: Any) -> KeyRule:
    _require_key(name, architecture, "[config]", key)
    rule = _convert(_as_table(entry, "key"), KeyRule, name, f"[config] `{key}`")
    if rule.forms and key != "rope_scaling":
        raise LayoutError(name, f"[config] `{key}` has `forms`, but is no table", _SEE_DOCS)
    weights = [weight for member in members(architecture) for weight in member.weights.values()]
    if rule.leading and not any(key in (weight.only_in, weight.not_in) for weight in weights):
        raise LayoutError(name, f"[config] `{key}` has `leading`, but is no list of layers", _SEE_DOCS)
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
            raise LayoutError(name, f"{where} names {weight}, which {architecture.name} lacks", advice)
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


def _check_indices(layout: Layout, rule: TensorRule) -> None:
    known = {index: None for member in members(layout.architecture) for index in member.counts}
    own = sorted([*rule.stored.indices, *rule.stacked_indices])
    others = [rule.tied_to] if rule.tied_to else [piece.name for piece in rule.pieces]
    has_repeats = len(set(own)) < len(own) or rule.stack.count(PIECE) > 1
    if not known.keys() >= set(own) or has_repeats or any(sorted(other.indices) != own for other in others):
        allowed = " and ".join(f"{{{index}}}" for index in known)
        cause = f"must have {allowed} once on both sides or on neither, and no other placeholder"
        raise layout.error(rule, cause, 'An index that is an axis of the stored tensor goes in `stack`, as in ["i"].')


def _check_copy(layout: Layout, rule: TensorRule) -> None:
    if rule.transpose or rule.pad != 1 or rule.groups != 1 or rule.stack:
        raise layout.error(rule, "is a copy of another stored tensor, so it can have no shape of its own")
    if rule.minus_one:
        advice = f'Put `minus_one` on the rule for "{rule.tied_to}".'
        raise layout.error(rule, "is a copy of another stored tensor, so it can have no values of its own", advice)
    originals = [other.stored.text for other in layout.all_rules if other.pieces]
    if str(rule.tied_to) not in originals:
        advice = suggestion(str(rule.tied_to), originals)
        raise layout.error(rule, f"is tied to {rule.tied_to}, which has no rule", advice)


def _check_pieces(layout: Layout, rule: TensorRule) -> None:
    architecture = layout.architecture
    known = {name: weight for member in members(architecture) for name, weight in member.weights.items()}
    fields = _family_fields(architecture)
    names = [piece.name.text for piece in rule.pieces]
    for name in names:
        if name not in known:
            advice = suggestion(name, known) + "Your name goes on the left, and Hugging Face's on the right."
            raise layout.error(rule, f"names {name}, which {architecture.name} lacks", advice)
    owner = next((member for member in members(architecture) if member.weights.keys() >= set(names)), None)
    weights = [owner.weights[name] for name in names] if owner else []
    inputs = {(w.output_axis, w.when, *w.axes[: w.output_axis], *w.axes[w.output_axis + 1 :]) for w in weights}
    if len(inputs) != 1 or (len(names) > 1 and HEAD in names):
        raise layout.error(rule, "joins tensors that do not fit side by side")
    sizes = {(weight.axes, piece.parts) for weight, piece in zip(weights, rule.pieces, strict=True)}
    if PIECE in rule.stack and (len(sizes) > 1 or rule.groups != 1):
        raise layout.error(rule, "stacks its pieces, so they must be of one shape, and have no `groups`")
    if any(one.overlaps(other) for one, other in combinations(rule.pieces, 2)):
        raise layout.error(rule, "has the same piece twice")
    if rule.transpose and len(weights[0].axes) != 2:
        raise layout.error(rule, "transposes a vector")
    if rule.minus_one and (len(weights[0].axes) != 1 or not all(name.endswith(".weight") for name in names)):
        raise layout.error(rule, "has `minus_one`, which is only for a norm's weight")
    if rule.optional and not all(name.endswith(".bias") or name == HEAD for name in names):
        raise layout.error(rule, "is optional, but only a bias (zeros) or the head (tied) has a meaning when absent")
    if "head_dim" not in fields and any(piece.interleave for piece in rule.pieces):
        raise layout.error(rule, f"interleaves, but {architecture.name} has no RoPE")
    counts = [key for key, field in fields.items() if field.type is Count]
    if isinstance(rule.groups, str) and rule.groups not in counts:
        raise layout.error(rule, f"groups by {rule.groups}, which is no count", suggestion(rule.groups, counts))


def _renaming(document: _LayoutTable, file: RuleFile) -> Renaming:
    tables = (document.config, document.requires, document.dialects, document.zeros, document.masks, document.saved)
    if any(tables) or document.format != FOLDER:
        cause = "`config`, `requires`, `dialects`, `zeros`, `masks`, `saved` and `format` need an `architecture`"
        raise LayoutError(file.name, cause, _SEE_DOCS)
    renaming = Renaming(**asdict(file))
    for rule in file.all_rules:
        plain = len(rule.pieces) == 1 and rule.pieces[0] == RulePiece(rule.pieces[0].name)
        if rule.groups != 1 or rule.pad != 1 or rule.stack or rule.minus_one or not plain:
            raise renaming.error(rule, "does more than rename and transpose", "Name an `architecture` for that.")
        ours, theirs = rule.stored.indices, rule.pieces[0].name.indices
        if sorted(ours) != sorted(theirs) or len(set(ours)) < len(ours):
            raise renaming.error(rule, "must have each placeholder once on each side")
    return replace(renaming, all_rules=tuple(map(_with_free_text, file.all_rules)))


def _with_free_text(rule: TensorRule) -> TensorRule:
    free = frozenset(rule.stored.indices).difference(_NUMBERS_IN_A_RENAMING)
    piece = RulePiece(Template(rule.pieces[0].name.text, free))
    return replace(rule, stored=Template(rule.stored.text, free), pieces=(piece,))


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
    return f"{_toml(rule.stored.text)} = {_toml(entry_of(rule))}"


def _piece(piece: RulePiece) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": piece.name.text}
    if piece.parts > 1:
        entry["part"] = [piece.part + 1, piece.parts]
    if piece.interleave:
        entry["interleave"] = piece.interleave
    return entry


def _shortest(entry: dict[str, Any]) -> str | dict[str, Any]:
    return str(entry["name"]) if list(entry) == ["name"] else entry


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
