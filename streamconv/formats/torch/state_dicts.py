"""Find the weights among everything else that a trainer saves, and give them their plain names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from streamconv.errors import SourceError
from streamconv.formats.bookkeeping import NoWeightsError
from streamconv.support.text import counted

Path = tuple[str, ...]
WHOLE = "."
_WEIGHTS = {"model", "state_dict", "model_state_dict", "model_state", "module", "net", "network", "weights"}
_TRAINING_STATE = re.compile(
    r"(^|_)(optim|optimizer|optimizers|optimiser|opt|scheduler|schedulers|scaler|rng|random_state|dataloader)(_|$)"
    r"|^(callbacks|loops|hyper_parameters|hparams|param_groups|train(er|ing)?_(state|progress))$"
)
_GENERATOR = re.compile(r"(^|_)(rng|random_state)(_|$)")
_AVERAGE = re.compile(r"(^|[._])(ema|swa|averaged?)([._]|$)", re.IGNORECASE)
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PARALLEL = "module"


class Selection(NamedTuple):
    root: str
    names: dict[str, Path]  # of what lies under the root, tensors or not
    wrapped: dict[str, str]  # a tensor's name: as it is stored under the root, where that differs
    left_out: dict[str, str]  # with why


def unwrapped(names: Collection[str]) -> dict[str, str]:
    """Each name without its wrappers. `module` is a wrapper's only child; with siblings, it is the model's own."""
    parts = {name: name.split(".") for name in names}
    if any(_PARALLEL in modules for modules in parts.values()):
        branching = {tuple(p[:n]) for p in parts.values() for n, part in enumerate(p) if part != _PARALLEL}
        for name, p in parts.items():
            parts[name] = [
                part for n, part in enumerate(p) if part != _PARALLEL or tuple(p[:n]) in branching or n == len(p) - 1
            ]
    return {name: ".".join([*(part for part in p[:-1] if part not in _WRAPPERS), p[-1]]) for name, p in parts.items()}


def is_extra_state(name: str) -> bool:
    return "_extra_state" in name.split(".")


def select(where: object, sizes: Mapping[Path, int], others: Iterable[Path], key: str | None) -> Selection:
    """`sizes` has each tensor's path and element count, and `others` the paths of what is no tensor."""
    groups: dict[Path, list[int]] = {}
    for path, size in sizes.items():
        groups.setdefault(path[:-1], []).append(1 if _GENERATOR.search(path[-1]) else size)  # no sign of weights
    if not groups:
        raise NoWeightsError(where, "holds no tensors", "Name the file with the weights, such as model.pt.")
    root = _dotted(_likeliest(where, groups)) if key is None else key
    prefix = "" if root == WHOLE else f"{root}."
    depth = prefix.count(".")

    def is_inside(path: Path) -> bool:
        return _dotted(path).startswith(prefix) and (key is not None or not _is_training_state(path[depth:-1]))

    stored = {_dotted(path).removeprefix(prefix): path for path in sizes if is_inside(path)}
    if not stored:
        raise SourceError(where, f"has no tensors under the key {key}; it has:", "Give one as --key.", _listing(groups))
    names: dict[str, Path] = {}
    plain = unwrapped(stored)
    for path in filter(is_inside, sizes):
        if names.setdefault(name := plain[_dotted(path).removeprefix(prefix)], path) != path:
            cause = f"{_dotted(names[name])} and {_dotted(path)} are both {name} without their wrappers"
            raise SourceError(where, cause, "Save one copy of the model, or choose one with --key.")
    for path in filter(is_inside, others):
        name = _dotted(path).removeprefix(prefix)
        names.setdefault(unwrapped([name])[name], path)
    branches = Counter(_branch(_dotted(path), prefix) for path in sizes if not is_inside(path))
    why = f"outside `{root}`" if prefix else "training state"
    left_out = {branch: f"{why}, {counted(n, 'tensor')}" for branch, n in branches.items()}
    wrapped = {name: as_stored for as_stored, name in plain.items() if name != as_stored}
    return Selection(root=root, names=names, wrapped=wrapped, left_out=left_out)


def _branch(name: str, prefix: str) -> str:
    """As far as where it parts from the prefix."""
    parts, shared = name.split("."), prefix.split(".")
    return ".".join(parts[: 1 + next((n for n, (a, b) in enumerate(zip(parts, shared, strict=False)) if a != b), 0)])


def _dotted(path: Path) -> str:
    return ".".join(path) or WHOLE


def _is_training_state(path: Path) -> bool:
    return any(_TRAINING_STATE.search(part) for part in path)


def _likeliest(where: object, groups: Mapping[Path, list[int]]) -> Path:
    groups = {path: sizes for path, sizes in groups.items() if not _is_training_state(path)}
    if not groups:
        raise NoWeightsError(where, "holds only training state", "Name the file with the weights, or give --key.")
    groups = {path: sizes for path, sizes in groups.items() if max(sizes) > 1} or groups
    usual = [path for path in groups if path and path[-1] in _WEIGHTS]
    if len(groups) == 1 or (() in groups and not usual and not any(_AVERAGE.search(_dotted(p)) for p in groups)):
        return min(groups, key=len)
    if len(usual) == 1:
        # Something small beside `model` is a metric. Something large may be another model.
        rivals = [path for path in groups if path[: len(usual[0])] != usual[0]]
        size = sum(groups[usual[0]])
        if not any(_AVERAGE.search(_dotted(path)) or sum(groups[path]) * 4 > size for path in rivals):
            return usual[0]
    advice = f"Choose one with --key, or take them all with --key {WHOLE}"
    raise SourceError(where, "holds several sets of weights:", advice, _listing(groups))


def _listing(groups: Mapping[Path, list[int]]) -> list[str]:
    return [f"{_dotted(path)} ({counted(len(sizes), 'tensor')})" for path, sizes in groups.items()]
