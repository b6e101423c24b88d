"""Work out what publishing a plan does to the files in the destination. --overwrite deletes only the old model's."""

import os
from collections.abc import Collection
from itertools import count
from pathlib import Path
from posixpath import basename, dirname, join, normpath

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.file_names import (
    BESIDE_A_DCP,
    DCP_METADATA,
    GGUF_SPLIT,
    MEGATRON_ARGUMENTS,
    RELEASE,
    TEMPLATES,
    TRACKER,
    is_index,
    is_weights_file,
)
from streamconv.core.notes import Note
from streamconv.core.pipeline_index import PIPELINE_INDEXES, component_paths, inner_path
from streamconv.core.plans import Plan, SideFile
from streamconv.errors import StreamconvError
from streamconv.formats import index
from streamconv.publishing.destination import Destination
from streamconv.publishing.model_files import is_model_file, is_tokenizer_file, model_folders
from streamconv.storage.local import LocalFile

PERMISSIONS = 0o777


class Changes(Struct, frozen=True):
    """The status of each file that publishing touches, or that a loader would read with the new files.

    The journal stores it, so a stopped run can resume only while these fields keep their names.
    """

    holds_model: bool = False
    removed: list[str] = []  # the old model's files that no new file replaces
    replaced: list[str] = []  # by a new file of the same name
    set_aside: dict[str, str] = {}  # files that are in the way and belong to no model, with their new names
    left: list[str] = []  # configs and tokenizer files that belong to no old model, and stay
    other_weights: list[str] = []  # safetensors files under names of the user's own, or old splits, which stay
    equal: list[str] = []  # a one-file output's side files that are already there, and are not touched
    modes: dict[str, int] = {}  # the permissions that new files inherit

    @property
    def touched(self) -> list[str]:
        return [*self.removed, *self.replaced, *self.set_aside]

    def notes(self) -> list[Note]:
        """Return notes on the changes that a user might not expect."""
        kinds = {
            "Removed with the old model": self.removed,
            "Replaced": [name for name in self.replaced if not is_model_file(name)] if self.holds_model else [],
            "Renamed, unless identical to the new file": [f"{a} to {b}" for a, b in self.set_aside.items()],
            "Left in DST, where a loader will read them, but not checked against the new weights": self.left,
            "Left in DST, where a loader may read them by mistake": self.other_weights,
        }
        return [Note("output", f"{kind}: {', '.join(names)}") for kind, names in kinds.items() if names]


def find_changes(
    destination: Destination, plan: Plan, placed: Collection[str] = (), begun: Changes | None = None
) -> Changes:
    """Return the changes that publishing would make now.

    If an earlier run stopped while publishing, `placed` has the files that it moved in, and `begun` has its changes.
    Those still apply, because a half-removed model no longer shows which files were its own.
    """
    in_the_way = [name for name in plan.names if name not in placed and destination.has_file(name)]
    earlier = begun or Changes()
    modes = earlier.modes | _modes(destination, plan.names)
    if not plan.is_folder:
        return _of_one_file(destination, plan, in_the_way, replace(earlier, modes=modes))

    new = set(plan.names)
    ignored = new if begun else placed
    old = _old_model(destination, "", ignored)
    holds_model = bool(old) or earlier.holds_model
    weights_folders = sorted({""} | {dirname(name) for name in new if is_weights_file(name)})
    for folder in weights_folders[1:]:
        old |= _old_model(destination, folder, ignored)
    old |= {*earlier.removed, *earlier.replaced}

    editable = {side.name for side in plan.side_files if side.is_editable}
    replaced = [name for name in in_the_way if (holds_model or name in old) and name not in editable]
    set_aside = {name: _spare_name(destination, name, new) for name in in_the_way if name not in replaced}
    read = [name for folder in sorted(model_folders(new)) for name in _model_files_in(destination, folder)]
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
    """The changes for a one-file output. Other files in its folder may serve other models, so none is deleted.

    Splits replace all that their DST may have given before: that one file, and splits of any count.
    """
    own = [destination.path.name, *_splits_of(destination)]
    old = [name for name in own if name not in plan.names and destination.has_file(name)] if plan.is_split else []
    present = [side for side in plan.side_files if side.name in in_the_way]
    equal = [side.name for side in present if _has_content(destination.home(side.name), side)]
    differing = [side.name for side in present if side.name not in equal]
    is_loaded = is_weights_file(destination.path.name)
    read = [name for name in destination.neighbours() if name not in plan.names and is_model_file(name)]
    return Changes(
        removed=old,
        other_weights=[] if plan.is_split else own[1:],
        replaced=[name for name in in_the_way if name not in destination.beside],
        set_aside=earlier.set_aside | {name: _spare_name(destination, name, plan.names) for name in differing},
        left=[name for name in read if is_loaded or (destination.beside and is_tokenizer_file(name))],
        equal=equal,
        modes=earlier.modes,
    )


def _splits_of(destination: Destination) -> list[str]:
    """The files in its folder that are named as llama.cpp's splits of it."""
    splits = filter(None, map(GGUF_SPLIT.fullmatch, destination.neighbours()))
    own = destination.path.stem, destination.path.suffix.lower()
    return [split[0] for split in splits if split.group("stem", "suffix") == own]


def _has_content(path: Path, side: SideFile) -> bool:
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


def _old_model(destination: Destination, folder: str, ignored: Collection[str]) -> set[str]:
    """The files of the model in this folder. A folder without weights has no model, whatever else is in it.

    A subfolder counts only if the model's own model_index.json or modules.json names it, or if it is the release that
    Megatron's tracker names. `checkpoint-5` does not, and nor does an iteration of a training run.
    """
    weights, others = _parts(destination, folder, ignored)
    if not folder and tracked(destination) == RELEASE and (release := _old_model(destination, RELEASE, ignored)):
        weights |= {*release, TRACKER, *filter(destination.has_file, {MEGATRON_ARGUMENTS} - {*ignored})}
    if join(folder, DCP_METADATA) in weights:
        others |= set(filter(destination.has_file, (join(folder, name) for name in BESIDE_A_DCP)))
    return weights | others if weights else set()


def tracked(destination: Destination) -> str | None:
    """Return what Megatron's tracker in the destination names, if there is one."""
    path = destination.home(TRACKER)
    return LocalFile(str(path)).read(0, 100).decode(errors="replace").strip() if path.is_file() else None


def _model_files_in(destination: Destination, folder: str) -> list[str]:
    """The files that a loader of this one folder reads."""
    names = destination.names_in(folder) + destination.names_in(join(folder, TEMPLATES))
    return [name for name in names if is_model_file(name) and destination.has_file(name)]


def _parts(destination: Destination, folder: str, ignored: Collection[str]) -> tuple[set[str], set[str]]:
    """The weights, and the other model files, of a folder and of the components that it names."""
    weights, others = set(), set()
    for name in _model_files_in(destination, folder):
        if name in ignored:
            continue
        if is_weights_file(name) and not is_index(name):
            weights.add(name)
        else:
            others.add(name)
        if is_index(name):
            weights |= {shard for shard in _shards(destination, folder, name) if shard not in ignored}
        for component in _components(destination, folder, name):
            if destination.has_folder(component):
                inner_weights, inner_others = _parts(destination, component, ignored)
                weights |= inner_weights
                others |= inner_others
            elif destination.has_file(component) and destination.home(component).is_symlink():
                others.add(component)  # the link is the model's, and what it leads to is not
    return weights, others


def _shards(destination: Destination, folder: str, listing: str) -> list[str]:
    """The safetensors files that an index lists, whatever they are called."""
    try:
        listed = set(index.read_index(LocalFile(str(destination.home(listing)))).shards)
    except StreamconvError:
        return []
    shards = [name for name in destination.names_in(folder) if basename(name) in listed]
    return [name for name in shards if name.endswith(".safetensors") and destination.has_file(name)]


def _components(destination: Destination, folder: str, name: str) -> list[str]:
    """The subfolders that this file lists, if it is a pipeline's index. A damaged index lists none."""
    if basename(name) not in PIPELINE_INDEXES:
        return []
    try:
        paths = component_paths(LocalFile(str(destination.home(name))), basename(name))
    except StreamconvError:
        return []
    return [join(folder, normpath(path)) for path in paths if inner_path(path)]
