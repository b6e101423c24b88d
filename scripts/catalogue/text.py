"""Prints a catalogue's records for people, one fact to a line, and the differences between two catalogues."""

import difflib
import json
from collections.abc import Iterator
from typing import Any

import msgspec

from streamconv.hf.catalogue.schema import ClassEntry, Condition, Formula, ModuleNode, RenameRule, SizeTerm

from .archive import Catalogue


def entry_lines(entry: ClassEntry) -> list[str]:
    """Return a class's entry as text: a line for each tensor, for each module with a rule, and for each other fact."""
    lines = list(_node_lines(entry.tree, ""))
    for tie in entry.ties:
        lines.append(f"tie: {tie.copy} = {tie.original}" + (f"  {_condition(tie.holds)}" if tie.holds else ""))
    lines += [line for rule in entry.rules for line in _rule_lines(rule)]
    fields = msgspec.to_builtins(entry)
    return lines + _field_lines({key: value for key, value in fields.items() if key not in ("tree", "ties", "rules")})


def differences(old: Catalogue, new: Catalogue) -> Iterator[str]:
    """Yield a heading for each record that differs, followed by its removed (-) and added (+) lines."""
    yield from _changes("index", _index_lines(old), _index_lines(new))
    yield from _changes("diffusers", _field_lines(old.diffusers), _field_lines(new.diffusers))
    for kind, before, after, lines_of in (
        ("config", old.configs, new.configs, lambda config: _field_lines(msgspec.to_builtins(config))),
        ("class", old.classes, new.classes, entry_lines),
    ):
        for name in sorted(before.keys() | after.keys()):
            if name not in before or name not in after:
                yield f"{kind} {name}: {'added' if name in after else 'removed'}"
            elif before[name] != after[name]:
                yield from _changes(f"{kind} {name}", lines_of(before[name]), lines_of(after[name]))


def _changes(heading: str, before: list[str], after: list[str]) -> Iterator[str]:
    changed = [line for line in list(difflib.unified_diff(before, after, n=0))[2:] if not line.startswith("@@")]
    if changed:
        yield heading
        yield from (f"  {line[0]} {line[1:]}" for line in changed)


def _index_lines(catalogue: Catalogue) -> list[str]:
    fields = msgspec.to_builtins(catalogue.index)
    del fields["volumes"]  # how the records are split says nothing about them
    roles = {f"roles.{role}": classes for role, classes in fields.pop("roles").items()}
    return _field_lines(fields | roles)


def _field_lines(fields: dict[str, Any]) -> list[str]:
    lines = []
    for field, value in fields.items():
        if isinstance(value, dict):
            lines += [f"{field}: {key} = {json.dumps(value[key])}" for key in sorted(value)]
        else:
            lines.append(f"{field}: {json.dumps(value)}")
    return lines


def _node_lines(node: ModuleNode, name: str) -> Iterator[str]:
    facts = []
    if node.shape is not None:
        facts.append(f"[{', '.join(map(_formula, node.shape))}]")
    if node.count:
        facts.append(f"count {_formula(node.count)}")
    if node.gaps:
        facts.append("numbered with gaps")
    if node.present:
        facts.append(_condition(node.present))
    if node.uniform:
        facts.append("in all layers or none")
    if node.bundle:
        facts.append(f"bundle {node.bundle}")
    if facts or not node.children:
        yield "  ".join([name, *facts])
    for step, child in node.children.items():
        yield from _node_lines(child, f"{name}.{step}" if name else step)


def _formula(formula: Formula | None) -> str:
    if formula is None:
        return "?"
    guards = " and ".join(f"{key} is {kind}" for key, kind in formula.when.items())
    return " + ".join(map(_term, formula.terms)) + (f" (when {guards})" if guards else "")


def _term(term: SizeTerm) -> str:
    above = term.times if term.factor == 1 and term.times else (str(term.factor), *term.times)
    below = term.over if term.divisor == 1 else (str(term.divisor), *term.over)
    return " / ".join((" * ".join(above), *below))


def _condition(condition: Condition) -> str:
    rows = ", ".join(f"{row}: {'yes' if outcome else 'no'}" for row, outcome in condition.rows.items())
    return f"if {'|'.join(condition.operands)} {{{rows}}}" if condition.operands or rows else "optional"


def _rule_lines(rule: RenameRule) -> Iterator[str]:
    details = {key: value for key, value in msgspec.to_builtins(rule).items() if key not in ("loading", "saving")}
    if rule.scopes == ("",):
        details.pop("scopes", None)
    suffix = f"  {json.dumps(details)}" if details else ""
    yield f"on loading: {', '.join(f'{step.pattern} -> {step.text}' for step in rule.loading)}{suffix}"
    if rule.saving:
        yield f"on saving: {', '.join(f'{step.pattern} -> {step.text}' for step in rule.saving)}"
