"""Evaluates formulas and conditions, given a way to look up a config's keys."""

import math
from collections.abc import Callable
from typing import Any

from streamconv.hf.catalogue.schema import Condition, Formula

Lookup = Callable[[str], Any]
UNKNOWN: Any = object()  # the value of a key that is absent and has no sure default
_LARGEST = 1 << 62


def kind_of(value: Any) -> str:
    """Return the part of a value that may decide whether a tensor exists, such as `True`, `0`, `many` or a string."""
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
    """Return the config key that an operand reads: `depths` for `len(depths)`."""
    for opening in ("len(", "i>=", "i in "):
        operand = operand.removeprefix(opening)
    return operand.partition("[")[0].removesuffix(")")


def value_of(operand: str, lookup: Lookup, member: int | None) -> Any:
    """Return an operand's value, or UNKNOWN. `member` is the layer number in the outermost stack, if there is one."""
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
    """Return the key of the row that a config selects in a condition's truth table."""
    return "|".join(kind_of(value_of(operand, lookup, member)) for operand in operands)


def decide(condition: Condition | None, lookup: Lookup, member: int | None = None) -> bool | None:
    """Return whether a condition is true for a config, or None if that is unknown. No condition means true."""
    if condition is None:
        return True
    return condition.rows.get(row_of(condition.operands, lookup, member))


def is_size(value: Any) -> bool:
    """Return whether a value is a positive number, and so can be an operand of a formula."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < _LARGEST


def compute(formula: Formula, lookup: Lookup, member: int | None) -> int | None:
    """Return a formula's value for a config, or None if it is uncertain.

    It is uncertain if a division leaves a remainder or an operand is zero or null, as classes differ in those cases.
    """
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
