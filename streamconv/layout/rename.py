"""Apply a renaming. It goes from the left of each rule when reading, and to it when writing."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from streamconv.core.names import Template, covering
from streamconv.core.ops.structural import transposed
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.tensors import Recipe, Tensor
from streamconv.errors import LayoutError
from streamconv.layout.schema import Renaming, TensorRule
from streamconv.support.text import suggestion

_T = TypeVar("_T", Tensor, Recipe)
_Sides = dict[TensorRule, tuple[Template, Template]]  # the old name, and the new


def read_renamed(renaming: Renaming, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Report]:
    """Apply a renaming to stored tensors. Return them under their new names, and a report of those dropped."""
    return _apply(renaming, _reading(renaming), tensors, transposed)


def write_renamed(renaming: Renaming, tensors: dict[str, Recipe]) -> tuple[dict[str, Recipe], Report]:
    """Apply a renaming backwards. Return the tensors under their stored names, and a report of those dropped."""
    return _apply(renaming, _writing(renaming), tensors, Recipe.transposed)


def written_name(renaming: Renaming, name: str) -> str:
    """Return the name under which the renaming stores a tensor."""
    return _find(_writing(renaming), name)[1]


def require_reversible(renaming: Renaming, names: Iterable[str]) -> None:
    """Raise unless each name, once written, would be read back by the rule that wrote it."""
    writing, reading = _writing(renaming), _reading(renaming)
    for name in names:
        rule, stored = _find(writing, name)
        back = _find(reading, stored)
        if back != (rule, name) and not covering(renaming.drop, name):
            cause = f"would write {name} as {stored}, and read that back as {back[1]} by another rule"
            raise LayoutError(renaming.name, cause, "Make the rules' names more specific.")


def _reading(renaming: Renaming) -> _Sides:
    return {rule: (rule.stored, rule.pieces[0].name) for rule in renaming.all_rules}


def _writing(renaming: Renaming) -> _Sides:
    return {rule: (rule.pieces[0].name, rule.stored) for rule in renaming.all_rules}


def _find(sides: _Sides, name: str) -> tuple[TensorRule | None, str]:
    """The first rule that matches a name, and its new name."""
    for rule, (old, new) in sides.items():
        if (indices := old.match(name)) is not None:
            return rule, new.format(indices)
    return None, name


def _apply(
    renaming: Renaming, sides: _Sides, tensors: Mapping[str, _T], transpose: Callable[[_T], _T]
) -> tuple[dict[str, _T], Report]:
    renamed: dict[str, _T] = {}
    dropped, used = {}, set()
    for name, tensor in tensors.items():
        if pattern := covering(renaming.drop, name):
            dropped[name] = f"{renaming.name} drops {pattern}"
            continue
        rule, new_name = _find(sides, name)
        used.add(rule)
        if new_name in renamed:
            raise LayoutError(renaming.name, f"gives {name} and another tensor one name, {new_name}", "Fix the rules.")
        if rule is None or not rule.transpose:
            renamed[new_name] = tensor
        elif len(tensor.shape) == 2 and not tensor.dtype.is_packed:
            renamed[new_name] = transpose(tensor)
        else:
            raise renaming.error(rule, f"cannot transpose {name}, which is {tensor.dtype.name} {list(tensor.shape)}")
    for rule, (old, _) in sides.items():
        if rule not in used and not rule.optional:
            advice = suggestion(old.text, tensors) + "Fix the rule, or mark it `optional = true`."
            raise renaming.error(rule, "matches no tensor", advice)
    return renamed, Report(marked(TensorStatus.DROPPED, dropped))
