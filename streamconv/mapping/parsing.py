"""From a layout's TOML text to a `Layout`, naming the rule at fault in any mistake."""

import os
import re
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.base import HEAD, Architecture, Count
from streamconv.errors import LayoutError
from streamconv.mapping.rules import LAYER, Layout, Piece, Rule, Setting
from streamconv.storage.documents import parse_toml
from streamconv.storage.local import LocalFile
from streamconv.support import limits
from streamconv.support.text import suggestion

PLACEHOLDER = re.compile(r"\{(\w+)\}")
# A family has one layout for each architecture, and the model picks among them.
FAMILIES = ("hf", "llmc")
_FOLDER = Path(__file__).parent / "layouts"
_SEE_DOCS = "docs/layouts.md lists what a layout may say."
_T = TypeVar("_T", bound=msgspec.Struct)


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    description: str = ""
    architecture: str | None = None
    format: Literal["safetensors", "llmc"] = "safetensors"
    config_file: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\.(json|yaml|yml)\Z")] = "config.json"
    optional_prefix: str = ""
    drop: tuple[str, ...] = ()
    zeros: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()
    config: dict[str, Any] = {}
    tensors: dict[str, Any] = {}


class _Piece(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None
    part: tuple[Count, Count] = (1, 1)
    interleave: bool = False


class _Rule(_Piece, forbid_unknown_fields=True):
    concat: list[Any] = []
    groups: Count | str = 1
    pad: Count = 1
    transpose: bool = False
    optional: bool | str = False
    tied_to: str | None = None


def builtin_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


@cache
def builtin(name: str) -> Layout:
    return parse((_FOLDER / f"{name}.toml").read_bytes(), name)


def builtins() -> list[Layout]:
    return [builtin(name) for name in builtin_names()]


def load(spec: str) -> list[Layout]:
    """What a name, a family or a file stands for."""
    if spec in FAMILIES:
        return [builtin(f"{spec}-{architecture}") for architecture in ARCHITECTURES]
    if spec in builtin_names():
        return [builtin(spec)]
    if os.path.isfile(spec):
        return [parse(LocalFile(spec).read_all(limits.CONFIG_BYTES), spec)]
    advice = suggestion(spec, [*FAMILIES, *builtin_names()]) + "`streamconv layouts` lists them."
    raise LayoutError(spec, "is neither a layout nor a file", advice)


def parse(data: bytes | bytearray, name: str) -> Layout:
    try:
        table = parse_toml(data)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        advice = 'Mend it, and save it as UTF-8. A name with dots needs "quotes".'
        raise LayoutError(name, f"is not valid TOML: {error}", advice) from None
    return from_table(table, name, data.decode("utf-8-sig"))


def from_table(table: dict[str, Any], name: str, text: str = "") -> Layout:
    document = _convert(table, _Document, name, "the top level")
    architecture = ARCHITECTURES.get(document.architecture or "")
    if document.architecture is not None and architecture is None:
        advice = f"Choose {' or '.join(ARCHITECTURES)}, or leave the line out for any other model."
        raise LayoutError(name, f"names the unknown architecture {document.architecture}", advice)
    if architecture is None and (document.config or document.zeros or document.format != "safetensors"):
        raise LayoutError(name, "`config`, `zeros` and `format` need an `architecture`", _SEE_DOCS)
    layout = Layout(
        name,
        text,
        table,
        document.description,
        architecture,
        tuple(_rule(name, stored, entry) for stored, entry in _flattened(document.tensors)),
        {key: _setting(name, architecture, key, entry) for key, entry in document.config.items() if architecture},
        document.config_file,
        document.format,
        document.optional_prefix,
        document.drop,
        document.zeros,
        document.unsupported,
    )
    if not layout.rules and not layout.drop:
        raise LayoutError(
            name, "has no rules under [tensors]", "Start from a copy: streamconv layouts NAME > mine.toml"
        )
    for rule in layout.rules:
        (_check_rule if architecture else _check_renaming)(layout, rule)
    return layout


def _convert(entry: Any, kind: type[_T], name: str, where: str) -> _T:
    fields = kind.__struct_fields__
    for key in sorted(entry.keys() - fields) if isinstance(entry, dict) else ():
        raise LayoutError(name, f"{where} has the unknown key `{key}`", suggestion(key, fields) + _SEE_DOCS)
    try:
        return msgspec.convert(entry, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise LayoutError(name, f"{where} is malformed: {error}", _SEE_DOCS) from None


def _flattened(table: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """TOML reads an unquoted `norm.weight = ...` as nested tables. Join those back into the name that was meant."""
    entries = []
    for key, entry in table.items():
        nested = isinstance(entry, dict) and entry and entry.keys().isdisjoint(_Rule.__struct_fields__)
        if nested and "." not in key and prefix.count(".") < limits.NESTING:
            entries += _flattened(entry, f"{prefix}{key}.")
        else:
            entries.append((prefix + key, entry))
    return entries


def _rule(name: str, stored: str, entry: Any) -> Rule:
    where = f'the rule for "{stored}"'
    rule = _convert({"name": entry} if isinstance(entry, str) else entry, _Rule, name, where)
    parts = [_convert({"name": part} if isinstance(part, str) else part, _Piece, name, where) for part in rule.concat]
    if [rule.name is not None, bool(parts), rule.tied_to is not None].count(True) != 1:
        raise LayoutError(name, f"{where} needs exactly one of `name`, `concat` and `tied_to`", _SEE_DOCS)
    if rule.name is None and (rule.interleave or rule.part != (1, 1)):
        raise LayoutError(
            name, f"{where} has `part` or `interleave` without a `name`", "Put it on a piece of `concat`."
        )
    pieces = []
    for part in parts or ([] if rule.tied_to else [rule]):
        if part.name is None or part.part[0] > part.part[1]:
            raise LayoutError(name, f"{where} has a piece with no `name`, or a `part` past the last", _SEE_DOCS)
        pieces.append(Piece(part.name, part.part[0] - 1, part.part[1], part.interleave))
    return Rule(stored, tuple(pieces), rule.groups, rule.pad, rule.transpose, rule.optional, rule.tied_to)


def _setting(name: str, architecture: Architecture, key: str, entry: Any) -> Setting:
    known = [*architecture.fields, *architecture.derived]
    if key not in known:
        advice = suggestion(key, known) + "Hugging Face's key goes on the left, and yours on the right."
        raise LayoutError(name, f"[config] has `{key}`, which {architecture.name} lacks", advice)
    return _convert({"key": entry} if isinstance(entry, str) else entry, Setting, name, f"[config] `{key}`")


def _check_rule(layout: Layout, rule: Rule) -> None:
    architecture = layout.model
    others = [piece.name for piece in rule.pieces] or [rule.tied_to or ""]
    if PLACEHOLDER.findall(rule.stored) not in ([], ["i"]) or any(
        (LAYER in rule.stored) != (LAYER in n) for n in others
    ):
        raise layout.error(rule, f"must have {LAYER} once on both sides or on neither, and no other placeholder")
    if rule.tied_to is not None:
        if rule.transpose or rule.pad != 1 or rule.groups != 1:
            raise layout.error(rule, "is a copy of another stored tensor, so it can have no shape of its own")
        originals = [other.stored for other in layout.rules if other.pieces]
        if rule.tied_to not in originals:
            raise layout.error(
                rule, f"is tied to {rule.tied_to}, which has no rule", suggestion(rule.tied_to, originals)
            )
        return
    for name in others:
        if name not in architecture.slots:
            advice = (
                suggestion(name, architecture.slots) + "Your name goes on the left, and Hugging Face's on the right."
            )
            raise layout.error(rule, f"names {name}, which {architecture.name} lacks", advice)
    slots = [architecture.slots[name] for name in others]
    inputs = {
        (slot.output_axis, slot.when, *slot.axes[: slot.output_axis], *slot.axes[slot.output_axis + 1 :])
        for slot in slots
    }
    if len(inputs) > 1 or (len(others) > 1 and HEAD in others):
        raise layout.error(rule, "joins tensors that do not fit side by side")
    if any(one.overlaps(other) for one, other in combinations(rule.pieces, 2)):
        raise layout.error(rule, "has the same piece twice")
    if rule.transpose and len(slots[0].axes) != 2:
        raise layout.error(rule, "transposes a vector")
    if rule.optional and not all(name.endswith(".bias") or name == HEAD for name in others):
        raise layout.error(rule, "is optional, but only a bias (zeros) or the head (tied) has a meaning when absent")
    if "head_dim" not in architecture.fields and any(piece.interleave for piece in rule.pieces):
        raise layout.error(rule, f"interleaves, but {architecture.name} has no RoPE")
    counts = [key for key, field in architecture.fields.items() if field.type is Count]
    if isinstance(rule.groups, str) and rule.groups not in counts:
        raise layout.error(rule, f"groups by {rule.groups}, which is no count", suggestion(rule.groups, counts))


def _check_renaming(layout: Layout, rule: Rule) -> None:
    if rule.groups != 1 or rule.pad != 1 or len(rule.pieces) != 1 or rule.pieces[0] != Piece(rule.pieces[0].name):
        raise layout.error(rule, "does more than rename and transpose", "Name an `architecture` for that.")
    ours, theirs = (PLACEHOLDER.findall(name) for name in (rule.stored, rule.pieces[0].name))
    if sorted(ours) != sorted(theirs) or len(set(ours)) < len(ours):
        raise layout.error(rule, "must have each placeholder once on each side")
