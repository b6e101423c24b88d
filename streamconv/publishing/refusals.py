"""Refuse a destination that a plan cannot safely be published to. This runs before any work, and before deleting."""

import os
import stat
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from posixpath import basename

from streamconv.core.file_names import MANIFEST, RELEASE, TRACKER, is_weights_file, library_weights
from streamconv.core.plans import Plan
from streamconv.errors import DestinationError
from streamconv.formats.distributed.meta import is_rank
from streamconv.layout.registry import HF
from streamconv.outputs.table import writer_for
from streamconv.publishing.changes import Changes, tracked
from streamconv.publishing.destination import STAGING, Destination, can_rename, folders_of
from streamconv.publishing.disk import is_in_use, is_real_folder
from streamconv.publishing.model_files import (
    is_adapter_weights,
    is_tokenizer_file,
    model_folder,
    redirects_loader,
)
from streamconv.storage.local import LocalFile, LocalPlace
from streamconv.tokenizers.contents import LLMC_TOKENIZER

_NOT_CONTENT = {STAGING, "lost+found", ".DS_Store", "desktop.ini", "Thumbs.db"}
_MOVE_THEM = "Move them elsewhere, or choose another DST."
_Entry = tuple[int, int, int]


def refuse_if_source(destination: Destination, plan: Plan, changes: Changes) -> None:
    """Refuse to write in the folder of the source's weights, or to touch any input, by any path or link."""
    is_local_folder = isinstance(plan.named, LocalPlace) and plan.named.is_folder()
    if is_local_folder and destination.path.is_dir() and destination.path.samefile(str(plan.named)):
        advice = "Choose another DST."
        cause = "DST is the source's folder, and streamconv never writes to the source"
        raise DestinationError(destination, cause, advice)
    touched = [destination.home(name) for name in changes.touched if destination.has_file(name)]
    at_risk = {_entry(path) for path in (*touched, destination.staging) if os.path.lexists(path)}
    targets = folders_of(plan.names) if plan.is_folder else [file.name for file in plan.files]
    written = [path for path in map(destination.home, targets) if path.exists()]
    if destination.beside - {*changes.equal, LLMC_TOKENIZER} and destination.folder.is_dir():
        _refuse_in_source_folder(destination, plan)
    if not at_risk and not written:
        return
    weights = {id(file) for each in plan.sources.checkpoints for file in each.files}
    for file in plan.sources.files:
        if not isinstance(file, LocalFile):
            continue
        path, real = Path(file.path), Path(os.path.realpath(file.path))
        guarded = [real, path.parent, real.parent] if id(file) in weights else [real]
        if any(place.samefile(other) for place in written for other in guarded) or at_risk & set(_route(path)):
            verb = "is" if destination.path.is_file() else "contains"
            cause = f"DST {verb} the source file {file}, and streamconv never writes to the source"
            raise DestinationError(destination, cause, "Choose another DST, or move that file elsewhere.")


def _refuse_in_source_folder(destination: Destination, plan: Plan) -> None:
    """Refuse to put a config or a tokenizer in the source's folder, where it would be taken for the source's."""
    folder = plan.source.folder
    if isinstance(folder, LocalPlace) and destination.folder.samefile(str(folder)):
        cause = (
            f"{min(destination.beside)} must be written in the same folder as DST, but that is the source's folder, "
            "where it would be mistaken for the source's"
        )
        raise DestinationError(destination, cause, "Set DST to a file in another folder.")


def require_publishable(
    destination: Destination, plan: Plan, changes: Changes, *, overwrite: bool, placed: Collection[str] = ()
) -> None:
    """Refuse a destination that cannot be written, would mislead a loader, or needs --overwrite and lacks it.

    What --overwrite cannot fix is refused first, so that the advice to give it always works.
    """
    require_real_staging(destination)
    _require_same_kind(destination)
    if destination.is_folder:
        _require_clear_way(destination, plan, changes)
        _require_nothing_misleading(destination, plan, changes)
        _require_no_base_lost(destination, plan, changes)
        _require_no_run_restarted(destination, plan)
    else:
        _require_fit_neighbours(destination, plan, changes)
    _require_writable(destination, plan, changes)
    if not overwrite:
        _require_vacant(destination, plan, changes, placed)


def require_real_staging(destination: Destination) -> None:
    """Refuse a link or a file at the staging folder's name, because everything in that folder gets deleted."""
    path = destination.staging
    if os.path.lexists(path) and not is_real_folder(path):
        cause = f"this is a {_kind(path)}, but streamconv needs the name for its temporary output folder"
        raise DestinationError(path, cause, "Remove or rename it, or choose another DST.")


def _kind(path: Path) -> str:
    return "link" if path.is_symlink() else "file"


def _require_same_kind(destination: Destination) -> None:
    path = destination.path
    if not path.exists():
        return
    if destination.is_folder and not path.is_dir():
        advice = "Set DST to a folder."
        raise DestinationError(destination, "DST is an existing file, but the output is a folder", advice)
    if not destination.is_folder and path.is_dir() and not writer_for(destination.label, None).is_folder:
        advice = f"Move that folder, or choose another file name. To write a folder there, set DST to {destination}/"
        raise DestinationError(destination, "DST is an existing folder, but its suffix asks for a single file", advice)
    if not destination.is_folder and not path.is_file():
        cause = "DST is not a regular file, but the output is a single file"
        raise DestinationError(destination, cause, "Set DST to a file, such as model.bin.")


def _require_clear_way(destination: Destination, plan: Plan, changes: Changes) -> None:
    """A new file never takes a folder's place, and is never written through a link."""
    obstacles = [
        f"{name} is a folder, but the output needs a file there" for name in plan.names if destination.has_folder(name)
    ]
    for name in folders_of(plan.names)[1:]:
        if destination.has_file(name) and name not in changes.removed:
            obstacles.append(f"{name} is a {_kind(destination.home(name))}, but the output needs a folder there")
        elif destination.has_folder(name) and not can_rename(destination.path, destination.home(name)):
            obstacles.append(f"{name} is on a different or read-only file system")
    if obstacles:
        raise DestinationError(destination, "these entries in DST are in the way of the output:", _MOVE_THEM, obstacles)


def _require_nothing_misleading(destination: Destination, plan: Plan, changes: Changes) -> None:
    """Refuse leftover files that change what loads. A config may stay, and so may a tokenizer if the plan has none."""
    with_tokenizer = {model_folder(name) for name in plan.names if is_tokenizer_file(name)}
    misleading = [
        name
        for name in changes.left
        if redirects_loader(name) or (is_tokenizer_file(name) and model_folder(name) in with_tokenizer)
    ]
    if misleading:
        cause = (
            "DST has files that a loader would mistake for part of the new model, and that --overwrite would not "
            "remove:"
        )
        raise DestinationError(destination, cause, _MOVE_THEM, misleading)


def _require_fit_neighbours(destination: Destination, plan: Plan, changes: Changes) -> None:
    """Refuse files in a one-file output's folder that block its side files, or would be loaded as a part of it."""
    if folders := sorted(name for name in plan.names if destination.home(name).is_dir()):
        cause = "the output needs to write files with these names in DST's folder, but they are existing folders:"
        raise DestinationError(destination, cause, _MOVE_THEM, folders)
    misleading: list[str] = []
    if any(map(is_tokenizer_file, destination.beside)):
        misleading += filter(is_tokenizer_file, changes.left)
    misleading += _rivals(destination, plan, changes)
    if is_rank(destination.path.name):
        if ".00." not in destination.path.name:
            advice = "Name the file consolidated.00.pth, because it is the whole model."
            raise DestinationError(destination, "DST has the name of a rank other than 0", advice)
        misleading += [name for name in destination.neighbours() if is_rank(name) and ".00." not in name]
    if misleading:
        cause = "DST's folder has files that a loader would mistake for part of the new model:"
        raise DestinationError(destination, cause, _MOVE_THEM, misleading)


def _rivals(destination: Destination, plan: Plan, changes: Changes) -> list[str]:
    """Other weights and indexes that a library would load in place of this file. Its own source does not count."""
    names = library_weights(destination.path.name)
    if names is None:
        return []
    sources = {os.path.realpath(file.path) for file in plan.source.files if isinstance(file, LocalFile)}
    rivals = [name for name in changes.left if library_weights(name) == names or name == MANIFEST]
    if plan.to_layout != HF:
        return rivals
    return [name for name in rivals if os.path.realpath(destination.neighbour(name)) not in sources]


def _require_no_base_lost(destination: Destination, plan: Plan, changes: Changes) -> None:
    """An adapter alone never replaces a whole model, which may be the base that it needs."""
    if not all(is_adapter_weights(file.name) for file in plan.files):
        return
    lost = [name for name in changes.removed if is_weights_file(name) and not is_adapter_weights(name)]
    if lost:
        cause = "DST contains a whole model, and streamconv does not overwrite a model with an adapter:"
        raise DestinationError(destination, cause, "Write the adapter to a separate folder.", lost)


def _require_no_run_restarted(destination: Destination, plan: Plan) -> None:
    """With a new tracker, Megatron would start again, and save over the iterations that it has trained."""
    if TRACKER not in plan.names:
        return
    if ranks := [name for name in destination.names_in(RELEASE) if basename(name).startswith("mp_rank_")]:
        cause = "DST contains a release checkpoint in Megatron's older format:"
        raise DestinationError(destination, cause, _MOVE_THEM, ranks)
    if (iteration := tracked(destination)) not in (None, RELEASE):
        cause = (
            f"DST contains a Megatron training run ({TRACKER} says {iteration}), which would restart and overwrite "
            "its checkpoints"
        )
        raise DestinationError(destination, cause, "Choose another DST, and pass that folder to Megatron's --load.")


def _require_writable(destination: Destination, plan: Plan, changes: Changes) -> None:
    advice = "Change its permissions, or choose another DST."
    touched = [destination.home(name) for name in changes.touched if destination.has_file(name)]
    folders = {path.parent for path in touched}
    for name in plan.names:  # the deepest folder on its way that is there, and is not beyond a link
        parents = destination.home(name).parents
        folders.add(next(path for path in parents if path.exists() and Path(os.path.realpath(path)) == path))
    for folder in sorted(folders):
        if not folder.is_dir():
            raise DestinationError(folder, "this is a file, but DST needs it to be a folder", "Choose another DST.")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise DestinationError(folder, "you do not have permission to write to this folder", advice)
    for path in touched:
        if _is_protected(path):
            cause = "this file belongs to another user, and in this folder only a file's owner can replace it"
            raise DestinationError(path, cause, advice)
        if sys.platform == "win32":
            _require_replaceable_on_windows(path)


def _require_replaceable_on_windows(path: Path) -> None:
    """Publishing would otherwise stop at this file, with the old model's config already removed."""
    if not path.lstat().st_mode & stat.S_IWRITE:
        advice = f'Run attrib -R "{path}", or choose another DST.'
        raise DestinationError(path, "this file is read-only, so Windows will not replace it", advice)
    if is_in_use(path):
        cause = "Windows will not replace this file, because a program has it open or you do not have permission"
        raise DestinationError(path, cause, "Close the program that has loaded the model, or choose another DST.")


def _require_vacant(destination: Destination, plan: Plan, changes: Changes, placed: Collection[str]) -> None:
    if destination.is_split and changes.touched:
        advice = "Choose another DST, or add --overwrite to replace them."
        raise DestinationError(destination, "these output files already exist:", advice, sorted(changes.touched))
    if not destination.is_folder:
        _require_vacant_file(destination, changes, placed)
        return
    folders = folders_of(plan.names)
    names = {name for folder in folders for name in destination.names_in(folder)}
    ours = {*placed, *filter(destination.has_folder, folders)}
    if all(basename(name) in _NOT_CONTENT for name in names - ours):
        return
    actions = {name: f"remove {name}" for name in changes.removed}
    actions |= {name: f"replace {name}" for name in changes.replaced}
    actions |= {name: f"replace {name}, and keep the old file as {spare}" for name, spare in changes.set_aside.items()}
    details = [action for name, action in actions.items() if destination.has_file(name) and name not in placed]
    if details:
        advice = "Choose another DST, or add --overwrite to make these changes. Other files in DST are kept."
        raise DestinationError(destination, "DST is not empty, and overwriting would:", advice, details)
    advice = "Choose another DST, or add --overwrite to write into this folder. All of its files are kept."
    raise DestinationError(destination, "DST is not empty", advice)


def _require_vacant_file(destination: Destination, changes: Changes, placed: Collection[str]) -> None:
    aside = (item for item in changes.set_aside.items() if destination.has_file(item[0]) and item[0] not in placed)
    details = [f"replace {name}, and keep the old file as {spare}" for name, spare in aside]
    if changes.replaced and destination.path.lstat().st_size:
        cause = "DST already exists" + (", and overwriting would also:" if details else "")
        raise DestinationError(destination, cause, "Choose another DST, or add --overwrite to replace it.", details)
    if details:
        advice = "Set DST to a file in another folder, or add --overwrite to make these changes."
        cause = "DST's folder has files that the output also writes, and overwriting would:"
        raise DestinationError(destination, cause, advice, details)


def _is_protected(path: Path) -> bool:
    """Whether the sticky bit of its folder, as /tmp has it, forbids us to remove the file."""
    folder = path.parent.stat()
    if sys.platform == "win32" or not folder.st_mode & stat.S_ISVTX:
        return False
    return os.geteuid() not in (0, folder.st_uid, path.lstat().st_uid)


def _route(path: Path) -> Iterator[_Entry]:
    """Every folder, link and file that the system passes on its way to this path."""
    for step in (path, *path.parents):
        yield _entry(step)
        if step.is_symlink():
            yield from _route(step.parent / os.readlink(step))


def _entry(path: Path) -> _Entry:
    """An identity for one directory entry, which is the same by whichever path or mount it is reached."""
    own = path.lstat()
    return own.st_dev, own.st_ino, path.parent.stat().st_ino
