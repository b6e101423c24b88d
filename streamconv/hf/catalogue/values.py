"""Evaluates formulas and conditions, given a way to look up a config's keys."""

import math
from collections.abc import Callable
from typing import Any

from streamconv.hf.catalogue.entries import Condition, Formula

Lookup = Callable[[str], Any]
UNKNOWN: Any = object()  # the value of a key that is absent and has no sure default
_LARGEST = 1 << 62


def kind_of(value: Any) -> str:
    """As much of a value as may decide whether a tensor exists."""
    if value is UNKNOWN:
        return "?"
    if value is None or isinstance(value, bool | str):
        return str(value)
    if isinstance(value, int | float):
        if value in (0, 1):
            return str(int(value))
        return "many" if value > 0 else "negative"
    if isinstance(value, list | tuple):
        return f"[{','.join(sorted({kind_of(item) for item in value if not isinstance(item, list | tuple)}))}]"
    return "table"


def key_in(operand: str) -> str:
    """The config key that an operand reads."""
    for opening in ("len(", "i>=", "i in "):
        operand = operand.removeprefix(opening)
    return operand.partition("[")[0].removesuffix(")")


def value_of(operand: str, lookup: Lookup, member: int | None) -> Any:
    """An operand's value. `member` is the number of the outermost stack's member, if there is one."""
    if operand == "i==0":
        return member == 0
    key = key_in(operand)
    value = lookup(key)
    if operand == key:
        return value
    if operand.startswith("i>="):
        return member >= value if member is not None and isinstance(value, int) else UNKNOWN
    if not isinstance(value, list | tuple):
        return UNKNOWN
    if operand.startswith("i in "):
        return member in value
    if operand.startswith("len("):
        return len(value)
    subscript = operand[len(key) + 1 : -1]
    place = member if subscript == "i" else int(subscript)
    return value[place] if place is not None and -len(value) <= place < len(value) else UNKNOWN


def row_of(operands: tuple[str, ...], lookup: Lookup, member: int | None) -> str:
    return "|".join(kind_of(value_of(operand, lookup, member)) for operand in operands)


def decide(condition: Condition | None, lookup: Lookup, member: int | None = None) -> bool | None:
    """Whether a condition holds, or None if that is open."""
    if condition is None:
        return True
    return condition.rows.get(row_of(condition.operands, lookup, member))


def is_size(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < _LARGEST


def compute(formula: Formula, lookup: Lookup, member: int | None) -> int | None:
    """A formula's value. None unless it is sure: rounding, zero and null mean different things to each class."""
    if any(kind_of(lookup(key)) != kind for key, kind in formula.when.items()):
        return None
    values = {operand: value_of(operand, lookup, member) for operand in formula.operands}
    if not all(is_size(value) for value in values.values()):
        return None
    total = 0
    for term in formula.terms:
        factors = [values[operand] for operand in term.times]
        above = term.factor * math.prod(factors)
        below = term.divisor * math.prod(values[operand] for operand in term.over)
        if above % below or (below != 1 and max(factors, default=1) % below):  # a class may divide first, and round
            return None
        total += int(above // below)
    return total if total > 0 else None
