"""What publishing a plan does to the files that are already in the destination."""

import os
from collections.abc import Collection
from itertools import count
from pathlib import Path
from posixpath import dirname

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.notes import Note
from streamconv.core.plans import Plan, SideFile
from streamconv.publishing.destination import Destination
from streamconv.publishing.model_files import is_model_file, is_tokenizer_file, is_weights_file, model_folders
from streamconv.publishing.old_model import model_files_in, old_model

PERMISSIONS = 0o777


class Changes(Struct, frozen=True):
    """The fate of each file that publishing touches, or that a loader would read beside the new ones."""

    holds_model: bool = False
    removed: list[str] = []  # the old model's files that no new file replaces
    replaced: list[str] = []  # by a new file of the same name
    set_aside: dict[str, str] = {}  # files in the way of new ones but of no model, and the names that they get
    left: list[str] = []  # model files of no model, which stay
    other_weights: list[str] = []  # safetensors files under names of the user's own, which stay
    equal: list[str] = []  # side files that already lie beside one file, and are not touched
    modes: dict[str, int] = {}  # that new files take over

    @property
    def touched(self) -> list[str]:
        return [*self.removed, *self.replaced, *self.set_aside]

    def notes(self) -> list[Note]:
        """What a user would not expect of replacing a model."""
        kinds = {
            "Removed with the old model": self.removed,
            "Replaced": [name for name in self.replaced if not is_model_file(name)] if self.holds_model else [],
            "Kept under another name, unless equal to the new file": [f"{a} as {b}" for a, b in self.set_aside.items()],
            "Left in place, where a loader reads them, but not checked against the new weights": self.left,
            "Left in place, where they may mislead a loader": self.other_weights,
        }
        return [Note("files", f"{kind}: {', '.join(names)}") for kind, names in kinds.items() if names]


def find_changes(
    destination: Destination, plan: Plan, placed: Collection[str] = (), begun: Changes | None = None
) -> Changes:
    """The changes that publishing would make now.

    An earlier run that stopped while publishing has `placed` some of the plan's files. What it had `begun` still
    holds, since half a model no longer shows which files were its own.
    """
    in_the_way = [name for name in plan.names if name not in placed and destination.has_file(name)]
    earlier = begun or Changes()
    modes = earlier.modes | _modes(destination, plan.names)
    if not plan.is_folder:
        return _of_one_file(destination, plan, in_the_way, replace(earlier, modes=modes))

    new = set(plan.names)
    ignored = new if begun else placed
    old = old_model(destination, "", ignored)
    holds_model = bool(old) or earlier.holds_model
    weights_folders = sorted({""} | {dirname(name) for name in new if is_weights_file(name)})
    for folder in weights_folders[1:]:
        old |= old_model(destination, folder, ignored)
    old |= {*earlier.removed, *earlier.replaced}

    replaced = [name for name in in_the_way if holds_model or name in old]
    set_aside = {name: _spare_name(destination, name, new) for name in in_the_way if name not in replaced}
    read = [name for folder in sorted(model_folders(new)) for name in model_files_in(destination, folder)]
    left = [name for name in read if name not in old and name not in new]
    beside = [name for folder in weights_folders for name in destination.names_in(folder)]
    accounted = {*old, *new, *left}
    return Changes(
        holds_model=holds_model,
        removed=sorted(old - new),
        replaced=sorted({*replaced, *earlier.replaced}),
        set_aside=earlier.set_aside | set_aside,
        left=left,
        other_weights=[name for name in beside if name.endswith(".safetensors") and name not in accounted],
        modes=modes,
    )


def _of_one_file(destination: Destination, plan: Plan, in_the_way: list[str], earlier: Changes) -> Changes:
    """The file itself is replaced. What lies beside it may serve other files too, so none of that is deleted."""
    present = [side for side in plan.side_files if side.name in in_the_way]
    equal = [side.name for side in present if _holds(destination.home(side.name), side)]
    differing = [side.name for side in present if side.name not in equal]
    is_loaded = is_weights_file(destination.path.name)
    read = [name for name in destination.neighbours() if name not in plan.names and is_model_file(name)]
    return Changes(
        replaced=[name for name in in_the_way if name not in destination.beside],
        set_aside=earlier.set_aside | {name: _spare_name(destination, name, plan.names) for name in differing},
        left=[name for name in read if is_loaded or (destination.beside and is_tokenizer_file(name))],
        equal=equal,
        modes=earlier.modes,
    )


def _holds(path: Path, side: SideFile) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return all(file.read(len(block)) == block for block in side.blocks()) and not file.read(1)
    except OSError:
        return False


def _modes(destination: Destination, names: list[str]) -> dict[str, int]:
    paths = {name: destination.home(name) for name in names if destination.has_file(name)}
    return {name: path.stat().st_mode & PERMISSIONS for name, path in paths.items() if os.path.isfile(path)}


def _spare_name(destination: Destination, name: str, taken: Collection[str]) -> str:
    """`NAME.replaced`, or `NAME.replaced-2` and so on, which no loader reads."""
    spare, numbers = f"{name}.replaced", count(2)
    while spare in taken or os.path.lexists(destination.neighbour(spare)):
        spare = f"{name}.replaced-{next(numbers)}"
    return spare
