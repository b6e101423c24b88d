"""Find the weights among everything else that a trainer saves, and give them their plain names."""

import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from streamconv.core.compact import Derived
from streamconv.core.prefixes import strip_wrappers
from streamconv.errors import ReadOptionError
from streamconv.formats.discovery.trainer_state import NAME_THE_MODEL, NoWeightsError, is_weight
from streamconv.support.text import counted

Path = tuple[str, ...]
Groups = Mapping[Path, list[int]]  # for each container of tensors, their element counts
WHOLE = "."
_WEIGHTS = {"model", "state_dict", "model_state_dict", "model_state", "module", "net", "network", "weights"}
_TRAINING_STATE = re.compile(
    r"(^|_)(optim|optimizer|optimizers|optimiser|opt|scheduler|schedulers|scaler|rng|random_state|dataloader)(_|$)"
    r"|^(callbacks|loops|hyper_parameters|hparams|param_groups|train(er|ing)?_(state|progress))$"
)
_GENERATOR = re.compile(r"(^|_)(rng|random_state)(_|$)")
_AVERAGE = re.compile(r"(^|[._])(ema|swa|averaged?)([._]|$)", re.IGNORECASE)


class SeveralWeightsError(ReadOptionError):
    """A file holds several sets of weights, and the user must choose one with --key."""

    likeliest: str  # as --key would give it


class Selection(NamedTuple):
    """The part of a pickle that was chosen as the weights, and what was left out."""

    root: str  # the key of the weights, as --key would give it
    names: dict[str, Path]  # of what is under the root, tensors or not
    left_out: dict[str, str]  # with why

    def wrapped_among(self, names: Collection[str]) -> Mapping[str, str]:
        """As each is stored under the root, where that differs. Wrappers that all have in front are kept once."""
        prefix = _prefix(self.root)
        stored = Derived(names, lambda name: _dotted(self.names[name]).removeprefix(prefix))
        lead = next((old.removesuffix(new) for new, old in stored.items()), "")
        if lead and all(old == lead + new for new, old in stored.items()):
            return Derived(names, lead.__add__)
        return {new: old for new, old in stored.items() if new != old}


def is_extra_state(name: str) -> bool:
    """Return whether a state dict's entry is a module's `_extra_state`, which is not a weight."""
    return "_extra_state" in re.split("[./]", name)  # Megatron adds `/shard_N_M`


def select(
    where: object, sizes: Mapping[Path, int], others: Collection[Path], key: str | None, *, is_member: bool = False
) -> Selection:
    """Choose the entries under `key`, or else under the likeliest key, as the weights.

    `sizes` has each tensor's path and element count, and `others` the paths of what is no tensor. A member of a larger
    checkpoint may hold nothing but scalars.
    """
    if not sizes:
        raise NoWeightsError(where, "the file contains no tensors", NAME_THE_MODEL)
    if key is None:
        root, inside = _likeliest_weights(where, sizes, _optimizers(others), is_member=is_member)
    else:
        root, inside = key, [path for path in sizes if _dotted(path).startswith(_prefix(key))]
    if not inside:
        cause = f"the checkpoint has no tensors under the key {key}. These keys have tensors:"
        raise ReadOptionError(where, cause, "Pass one of them as --key.", _listing(sizes))
    prefix = _prefix(root)

    stored = [_after(prefix, path) for path in inside]
    plain = strip_wrappers(stored)
    names: dict[str, Path] = {}
    for path, as_stored in zip(inside, stored, strict=True):
        name = sys.intern(plain[as_stored])
        if names.setdefault(name, path) != path:
            cause = (
                f"{_dotted(names[name])} and {_dotted(path)} would both be named {name} once wrapper prefixes are "
                "removed"
            )
            raise ReadOptionError(where, cause, "Choose one copy of the model with --key, or save only one copy.")
    for path in others:
        if _dotted(path).startswith(prefix) and (
            key is not None or not _is_training_state(path[prefix.count(".") : -1])
        ):
            as_stored = _dotted(path).removeprefix(prefix)
            names.setdefault(strip_wrappers([as_stored])[as_stored], path)

    taken = set(inside) if len(inside) < len(sizes) else sizes
    branches = Counter(_branch(_dotted(path), prefix) for path in sizes if path not in taken)
    why = f"outside `{root}`" if prefix else "training state"
    return Selection(
        root=root,
        names=names,
        left_out={branch: f"{why}, {counted(count, 'tensor')}" for branch, count in branches.items()},
    )


def _likeliest_weights(
    where: object, sizes: Mapping[Path, int], optimizers: set[Path], *, is_member: bool
) -> tuple[str, list[Path]]:
    """The key of the weights, and the paths of those under it that are not training state."""
    groups: dict[Path, list[int]] = {}
    for path, size in sizes.items():
        groups.setdefault(path[:-1], []).append(1 if _GENERATOR.search(path[-1]) else size)
    groups = {
        path: counts
        for path, counts in groups.items()
        if not _is_training_state(path) and not any(path[:n] in optimizers for n in range(len(path) + 1))
    }
    possible = [path for path in sizes if path[:-1] in groups]
    # A group of scalars is counters or metrics, unless it is all there is and has the names of weights.
    larger = {path: counts for path, counts in groups.items() if max(counts) > 1}
    if not possible or not (larger or is_member or any(is_weight(path[-1]) or not sizes[path] for path in possible)):
        cause = (
            "the checkpoint contains no model weights, only training state such as an optimizer, counters or RNG state"
        )
        raise NoWeightsError(where, cause, f"{NAME_THE_MODEL} To copy this state as plain tensors, add --key {WHOLE}")
    root = _dotted(_likeliest(where, larger or groups))
    return root, [path for path in possible if _dotted(path).startswith(_prefix(root))]


def _optimizers(others: Collection[Path]) -> set[Path]:
    """Where optimizers keep their tensors, whatever their own keys: in `state`, a sibling of `param_groups`."""
    return {(*path[: path.index("param_groups")], "state") for path in others if "param_groups" in path}


def _likeliest(where: object, groups: Groups) -> Path:
    if len(groups) == 1:
        return next(iter(groups))
    usual = [path for path in groups if path and path[-1] in _WEIGHTS]
    averages = [path for path in groups if _AVERAGE.search(_dotted(path))]
    if () in groups and not usual and not averages:
        return ()
    if len(usual) == 1:
        # A small sibling of `model` is a metric. A large one may be another model.
        (chosen,) = usual
        rivals = [path for path in groups if path[: len(chosen)] != chosen]
        size = sum(groups[chosen])
        if not any(sum(groups[path]) * 4 > size for path in rivals) and set(rivals).isdisjoint(averages):
            return chosen
    advice = f"Choose one with --key NAME, or copy them all as plain tensors with --key {WHOLE}"
    lines = [_line(path, len(counts)) for path, counts in groups.items()]
    error = SeveralWeightsError(where, "the checkpoint contains several sets of weights:", advice, lines)
    error.likeliest = _dotted(max(groups, key=lambda path: (path not in averages, path in usual, sum(groups[path]))))
    raise error


def _is_training_state(path: Path) -> bool:
    return any(_TRAINING_STATE.search(part) for part in path)


def _branch(name: str, prefix: str) -> str:
    """The name up to its first difference from the prefix: `a.opt` for `a.opt.state.0` and `a.model.`."""
    parts = name.split(".")
    for n, (part, shared) in enumerate(zip(parts, prefix.split("."), strict=False)):
        if part != shared:
            return ".".join(parts[: n + 1])
    return parts[0]


def _dotted(path: Path) -> str:
    return ".".join(path) or WHOLE


def _after(prefix: str, path: Path) -> str:
    """Its dotted name without the prefix. Mostly that is its last key, which is then not copied."""
    name = _dotted(path).removeprefix(prefix)
    return path[-1] if name == path[-1] else name


def _prefix(key: str) -> str:
    return "" if key == WHOLE else f"{key}."


def _listing(tensors: Collection[Path]) -> list[str]:
    return [_line(path, count) for path, count in Counter(path[:-1] for path in tensors).items()]


def _line(path: Path, count: int) -> str:
    return f"{_dotted(path)} ({counted(count, 'tensor')})"
