"""Find the weights among everything else that a trainer saves, and give them their plain names."""

import re
from collections.abc import Mapping

from streamconv.errors import SourceError
from streamconv.text import counted

Path = tuple[str, ...]
WHOLE = "."
_WEIGHTS = {"model", "state_dict", "model_state_dict", "model_state", "module", "net", "network", "weights"}
_TRAINING_STATE = re.compile(
    r"(^|_)(optim|optimizer|optimizers|optimiser|opt|scheduler|schedulers|scaler|rng|random_state|dataloader)(_|$)"
    r"|^(callbacks|loops|param_groups)$"
)
_GENERATOR = re.compile(r"(^|_)(rng|random_state)(_|$)")
_AVERAGE = re.compile(r"(^|[._])(ema|swa|averaged?)([._]|$)", re.IGNORECASE)
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def unwrapped(name: str) -> str:
    *modules, leaf = name.split(".")
    return ".".join([*(module for module in modules if module not in _WRAPPERS), leaf])


def choose(where: object, sizes: Mapping[Path, int], key: str | None) -> tuple[Path, dict[str, str]]:
    """Where the weights are, given each tensor's path and element count; and what that leaves out, with why."""
    groups: dict[Path, list[int]] = {}
    for path, size in sizes.items():
        groups.setdefault(path[:-1], []).append(1 if _GENERATOR.search(path[-1]) else size)  # no sign of weights
    if not groups:
        raise SourceError(where, "holds no tensors", "Name the file with the weights, such as model.pt.")
    root = _named(where, groups, key) if key is not None else _likeliest(where, groups)
    left_out: dict[Path, int] = {}
    for path in sizes:
        if not is_weight(path, root, key):
            shared = next((n for n, (a, b) in enumerate(zip(path, root, strict=False)) if a != b), len(root))
            left_out[path[: shared + 1]] = left_out.get(path[: shared + 1], 0) + 1
    why = f"outside `{_dotted(root)}`" if root else "training state"
    return root, {_dotted(path): f"{why}, {counted(count, 'tensor')}" for path, count in left_out.items()}


def is_weight(path: Path, root: Path, key: str | None) -> bool:
    return path[: len(root)] == root and (key is not None or not _is_training_state(path[len(root) : -1]))


def plain_names(where: object, paths: list[Path], root: Path) -> dict[str, Path]:
    names: dict[str, Path] = {}
    for path in paths:
        name = unwrapped(".".join(path[len(root) :]))
        if names.setdefault(name, path) != path:
            cause = f"{_dotted(names[name])} and {_dotted(path)} are both {name} without their wrappers"
            raise SourceError(where, cause, "Save one copy of the model, or choose one with --key.")
    return names


def _dotted(path: Path) -> str:
    return ".".join(path) or WHOLE


def _is_training_state(path: Path) -> bool:
    return any(_TRAINING_STATE.search(part) for part in path)


def _named(where: object, groups: Mapping[Path, list[int]], key: str) -> Path:
    for group in groups:
        for depth in range(len(group) + 1):
            if _dotted(group[:depth]) == key:
                return group[:depth]
    raise SourceError(where, f"has no tensors under the key {key}; it has:", "Give one as --key.", _listing(groups))


def _likeliest(where: object, groups: Mapping[Path, list[int]]) -> Path:
    groups = {path: sizes for path, sizes in groups.items() if not _is_training_state(path)}
    if not groups:
        raise SourceError(where, "holds only training state", "Name the file with the weights, or give --key.")
    groups = {path: sizes for path, sizes in groups.items() if max(sizes) > 1} or groups
    usual = [path for path in groups if path and path[-1] in _WEIGHTS]
    if len(groups) == 1 and usual:
        return usual[0]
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
