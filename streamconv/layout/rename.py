"""Apply a layout that names no architecture. Reading goes from the left of each rule to its right, and writing back."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

from streamconv.core.names import Template, covering
from streamconv.core.ops.structural import transposed
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.reshape import as_tensor, joined, viewed
from streamconv.core.tensors import Recipe, Tensor, copy_of
from streamconv.core.views import whole
from streamconv.errors import LayoutError
from streamconv.layout.schema import Renaming, TensorRule
from streamconv.support.text import suggestion

_T = TypeVar("_T", Tensor, Recipe)


class _Name(NamedTuple):
    template: Template
    is_transposed: bool = False


class _Sides(NamedTuple):
    """One rule, or the rules for all the parts of one tensor. One side has one name, and the other has its pieces."""

    rule: TensorRule  # the first, which says how the pieces are joined
    old: tuple[_Name, ...]
    new: tuple[_Name, ...]


class _Application(NamedTuple):
    """A step with a value for each placeholder."""

    step: _Sides
    old: tuple[str, ...]
    new: tuple[str, ...]


def read_renamed(renaming: Renaming, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Report]:
    """Apply a renaming to stored tensors. Return them under their new names, and a report of those dropped."""

    def regrouped(application: _Application, old: list[Tensor]) -> list[Tensor]:
        return list(map(as_tensor, _regrouped(renaming, application, list(map(copy_of, application.old, old)))))

    return _apply(renaming, _reading(renaming), tensors, transposed, regrouped)


def write_renamed(renaming: Renaming, tensors: dict[str, Recipe]) -> tuple[dict[str, Recipe], Report]:
    """Apply a renaming backwards. Return the tensors under their stored names, and a report of those dropped."""
    return _apply(renaming, _writing(renaming), tensors, Recipe.transposed, partial(_regrouped, renaming))


def written_name(renaming: Renaming, name: str) -> str:
    """Return the name under which the renaming stores a tensor, or the first part of it."""
    application = _find(_writing(renaming), name)
    return application.new[0] if application else name


def require_reversible(renaming: Renaming, names: Iterable[str]) -> None:
    """Raise unless each name, once written, would be read back by the rule that wrote it."""
    writing, reading = _writing(renaming), _reading(renaming)
    for name in (name for name in names if not covering(renaming.drop, name)):
        there = _find(writing, name)
        for stored in there.new if there else [name]:
            back = _find(reading, stored)
            if (back and (back.step.rule, back.new)) != (there and (there.step.rule, there.old)):
                read = ", ".join(back.new) if back else stored
                cause = f"{name} would be written as {stored}, which another rule would read back as {read}"
                raise LayoutError(renaming.name, cause, "Make the names in the rules more specific.")


def _reading(renaming: Renaming) -> list[_Sides]:
    steps = []
    for rules in renaming.rules_by_tensor:
        stored = tuple(_Name(rule.stored, rule.transpose) for rule in rules)
        steps.append(_Sides(rules[0], stored, tuple(_Name(piece.name) for piece in rules[0].pieces)))
    return steps


def _writing(renaming: Renaming) -> list[_Sides]:
    return [_Sides(step.rule, step.new, step.old) for step in _reading(renaming)]


def _find(steps: list[_Sides], name: str) -> _Application | None:
    """Return the first step that takes this name, with the names of all that it takes and gives."""
    for step in steps:
        for old in step.old:
            if (indices := old.template.match(name)) is not None:
                names = (tuple(each.template.format(indices) for each in side) for side in (step.old, step.new))
                return _Application(step, *names)
    return None


def _apply(
    renaming: Renaming,
    steps: list[_Sides],
    tensors: Mapping[str, _T],
    transpose: Callable[[_T], _T],
    regroup: Callable[[_Application, list[_T]], list[_T]],
) -> tuple[dict[str, _T], Report]:
    dropped = {name: f"{renaming.name} drops {each}" for name in tensors if (each := covering(renaming.drop, name))}

    def oriented(application: _Application, side: tuple[_Name, ...], values: list[_T]) -> Iterator[_T]:
        for name, tensor in zip(side, values, strict=True):
            if name.is_transposed and (len(tensor.shape) != 2 or tensor.dtype.is_packed):
                cause = f"cannot transpose {application.old[0]}, which is {tensor.dtype.name} {list(tensor.shape)}"
                raise renaming.error(application.step.rule, cause)
            yield transpose(tensor) if name.is_transposed else tensor

    def results(application: _Application) -> Iterator[_T]:
        step, old, new = application
        for name in old:
            if name not in tensors or name in dropped or _find(steps, name) != application:
                cause = f"joins {', '.join(old)}, but {name} is missing, dropped or taken by an earlier rule"
                raise renaming.error(step.rule, cause)
        values = list(oriented(application, step.old, [tensors[name] for name in old]))
        return oriented(application, step.new, values if len(old) == len(new) else regroup(application, values))

    renamed: dict[str, _T] = {}
    done: set[_Application] = set()
    for name, tensor in tensors.items():
        if name in dropped or (application := _find(steps, name)) in done:
            continue
        outputs = [(name, tensor)]
        if application:
            done.add(application)
            outputs = list(zip(application.new, results(application), strict=True))
        for new_name, result in outputs:
            if new_name in renamed:
                cause = f"the rules give {name} and another tensor the same name, {new_name}"
                raise LayoutError(renaming.name, cause, "Give each tensor a name of its own.")
            renamed[new_name] = result
    used = {application.step for application in done}
    for step in steps:
        if step not in used and not step.rule.optional:
            advice = suggestion(step.old[0].template.text, tensors) + "Fix the rule, or add `optional = true` to it."
            raise renaming.error(step.rule, "matches no tensor", advice)
    return renamed, Report(marked(TensorStatus.DROPPED, dropped))


def _regrouped(renaming: Renaming, application: _Application, old: list[Recipe]) -> list[Recipe]:
    """Split one tensor into pieces, or join pieces into one tensor, so that the other direction would undo it."""
    rule, first, names = application.step.rule, old[0], application.old
    shares = rule.sizes or (1,) * max(len(old), len(application.new))
    axis = rule.axis
    shown = ", ".join(f"{name} is {each.dtype.name} {list(each.shape)}" for name, each in zip(names, old, strict=True))
    if len(first.shape) <= axis or first.dtype.is_packed or first.dtype.block > 1:
        raise renaming.error(rule, f"cannot split or join along axis {axis}: {shown}")
    if len({(each.dtype, len(each.shape), each.shape[:axis], each.shape[axis + 1 :]) for each in old}) > 1:
        raise renaming.error(rule, f"joins tensors that differ in dtype, or outside axis {axis}: {shown}")
    found = [each.shape[axis] for each in old]
    lengths = [sum(found) * share // sum(shares) for share in shares]
    if len(old) > 1 and found != lengths:
        advice = f"Add `sizes = {found}` to the rule, or to the rule of each part."
        raise renaming.error(rule, f"expects sizes in the ratio {list(shares)} along axis {axis}, but {shown}", advice)
    if sum(lengths) != sum(found):
        cause = f"cannot divide axis {axis} in the ratio {list(shares)}: {shown}"
        raise renaming.error(rule, cause, "Give the rule the `sizes` of the pieces, and their `axis`.")
    if len(old) > 1:
        return [joined(old, axis)]
    return [viewed(first, whole(first.shape).slice(axis, *span)) for span in pairwise([0, *accumulate(lengths)])]
