"""What trainers put in front of a model's tensor names, and inside them: prefixes and wrappers."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from streamconv.core.compact import Derived, is_identity

_LONGEST_PREFIX = 200
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PARALLEL = "module"


def find_prefix(names: Iterable[str], accepts: Callable[[str], object]) -> tuple[str, int]:
    """The prefix without which the most names are accepted, and how many those are. The shortest wins a draw.

    A prefix is empty or ends with a dot, as Lightning's `model.` does.
    """
    counts = Counter[str]()
    for name in names:
        start = 0
        while True:
            if accepts(name[start:]):
                counts[name[:start]] += 1
            start = name.find(".", start, _LONGEST_PREFIX) + 1
            if not start:
                break
    return max(counts.items(), key=lambda found: (found[1], -len(found[0])), default=("", 0))


def shared_first_module(names: Iterable[str]) -> str | None:
    """The top-level module that holds every one of these tensors, if there is one."""
    modules = {name.partition(".")[0] for name in names}
    return modules.pop() if len(modules) == 1 else None


def strip_wrappers(names: Collection[str], *, inner: bool = False) -> Mapping[str, str]:
    """Each name, and what it is without the wrappers of torch.compile, FSDP, DDP and activation checkpointing.

    `module` is a wrapper's only child, so with siblings it is the model's own. Inside a name it may be the model's own
    even without them, and is taken out only with `inner`: for a caller that checks the result against a class.
    """
    parents: set[tuple[str, ...]] = set()  # of a `module`, and of nothing else
    for parts in (name.split(".") for name in names if _PARALLEL in name):
        parents.update(tuple(parts[:n]) for n, part in enumerate(parts) if part == _PARALLEL)
    if not inner:
        parents = {parent for parent in parents if _WRAPPERS.issuperset(set(parent) - {_PARALLEL})}
    depths = {len(parent) for parent in parents}
    for parts in (name.split(".") for name in names if depths):
        parents.difference_update(tuple(parts[:n]) for n in depths if n < len(parts) and parts[n] != _PARALLEL)

    def plain(name: str) -> str:
        if _PARALLEL not in name and "_orig_mod" not in name:  # the other wrappers end with `module`
            return name
        *modules, last = name.split(".")
        own = (part for n, part in enumerate(modules) if part not in _WRAPPERS and not is_parallel(modules, n))
        return sys.intern(".".join([*own, last]))

    def is_parallel(modules: list[str], n: int) -> bool:
        return modules[n] == _PARALLEL and tuple(modules[:n]) in parents

    return Derived(_as_keys(names), plain)


def plain_names(names: Collection[str], *, inner: bool = False) -> Mapping[str, str]:
    """As `strip_wrappers`, but every name stays as it is if two would become one."""
    plain = strip_wrappers(names, inner=inner)
    if is_identity(plain) or len(set(plain.values())) < len(plain):
        return Derived(_as_keys(names), lambda name: name)
    return dict(plain)


def _as_keys(names: Collection[str]) -> Collection[str]:
    """The names in a form that is quick to search. A mapping's are not copied."""
    return names if isinstance(names, Mapping) else dict.fromkeys(names)
