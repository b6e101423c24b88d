"""Where the output goes: what may be there already, and where it can be staged."""

import errno
import os
import re
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

from streamconv.core.file_names import CONFIG, GENERATION_CONFIG, INDEX, MANIFEST
from streamconv.core.plans import Plan
from streamconv.errors import DestinationError, StreamconvError
from streamconv.formats import index
from streamconv.storage.local import LocalFile
from streamconv.tokenizers import finding

_STAGING = ".streamconv-partial"
_PROBE = ".streamconv-no-such-file"
_NOT_CONTENT = {_STAGING, "lost+found", ".DS_Store"}
_WEIGHTS = re.compile(  # the names that loaders look for
    r"(model|consolidated)(-\d+-of-\d+|\.\d+)?\.safetensors(\.index\.json)?"
    r"|(pytorch_model|tf_model|flax_model)(-\d+-of-\d+)?\.(bin|h5|msgpack)(\.index\.json)?"
)
_MODEL_FILES = {CONFIG, GENERATION_CONFIG, MANIFEST, *finding.NAMES}


def is_weights_file(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name))


def is_model_file(name: str) -> bool:
    return name in _MODEL_FILES or is_weights_file(name)


class Destination:
    def __init__(self, given: str, *, is_folder: bool) -> None:
        if not given or "://" in given:
            raise DestinationError(given or "''", "is not a local path", "Name a local folder or file to write.")
        self.label, self.path, self.is_folder = given, Path(os.path.realpath(given)), is_folder

    def __str__(self) -> str:
        return self.label

    @property
    def staging(self) -> Path:
        """Beside it; or inside, where files could not be renamed into it from there."""
        if self.is_folder and self.path.is_dir() and not self._can_stage_beside():
            return self.path / _STAGING
        name = self.path.name
        short = name if len(os.fsencode(name)) < 200 else f"{zlib.crc32(os.fsencode(name)):08x}"
        return self.path.with_name(f".{short}{_STAGING}")

    def _can_stage_beside(self) -> bool:
        if os.path.ismount(self.path) or not os.access(self.path.parent, os.W_OK):
            return False
        try:  # A bind mount looks like any folder, but the kernel refuses to cross it before it looks for the file.
            os.rename(self.path.parent / _PROBE, self.path / _PROBE)
        except OSError as error:
            return error.errno not in (errno.EXDEV, errno.EROFS)
        return True

    def free_space(self) -> int:
        return shutil.disk_usage(next(path for path in (self.path, *self.path.parents) if path.exists())).free

    def refuse_if_source(self, plan: Plan) -> None:
        """By any path or link, it must not be an input, hold the weights, or hold another input that it would lose."""
        for file in plan.inputs if self.path.exists() else ():
            if isinstance(file, LocalFile):
                paths = (Path(file.path), Path(os.path.realpath(file.path)))
                at_risk = [
                    p for p in paths if file in plan.source.files or is_model_file(p.name) or p.name in plan.names
                ]
                if any(map(self.path.samefile, (paths[1], *(path.parent for path in at_risk)))):
                    cause = f"{'holds' if self.path.is_dir() else 'is'} the source's {file}, which is never written to"
                    raise DestinationError(self, cause, "Name another destination, or move that file out of it.")

    def losses(self, plan: Plan) -> list[str]:
        """Notes on what --overwrite removes without replacing it, and on other weights that it leaves."""
        if not self.is_folder or not self.path.is_dir():
            return []
        old = self.old_model()
        removed = [name for name in old if name not in plan.names]
        left = [name for name in sorted(os.listdir(self.path)) if name.endswith(".safetensors") and name not in old]
        notes = {"Removed with the old model": removed, "Left in place, where they may mislead a loader": left}
        return [f"{what}: {', '.join(names)}" for what, names in notes.items() if names]

    def require_vacant(self, *, overwrite: bool) -> None:
        if not self.path.exists():
            return
        if self.is_folder and not self.path.is_dir():
            raise DestinationError(self, "is a file, and this target writes a folder", "Name a folder.")
        if not self.is_folder and not self.path.is_file():
            raise DestinationError(self, "is not a file, and this target writes one", "Name a file, such as model.bin.")
        occupied = set(os.listdir(self.path)) - _NOT_CONTENT if self.is_folder else self.path.stat().st_size
        if occupied and not overwrite:
            raise DestinationError(
                self, "is not empty", "Name another destination, or give --overwrite to replace its model."
            )

    require_room = require_vacant

    def old_model(self) -> list[str]:
        """The files that would mislead a loader if they stayed, those first without which it loads nothing."""
        names = {name for name in os.listdir(self.path) if is_model_file(name)}
        if INDEX in names:
            with suppress(StreamconvError):
                listed = set(index.read_index(LocalFile(str(self.path / INDEX))).weight_map.values())
                names |= {name for name in listed & set(os.listdir(self.path)) if name.endswith(".safetensors")}
        if (self.path / finding.TEMPLATES).is_dir() and not (self.path / finding.TEMPLATES).is_symlink():
            names |= {f"{finding.TEMPLATES}/{path.name}" for path in (self.path / finding.TEMPLATES).glob("*.jinja")}
        files = (name for name in names if not (self.path / name).is_dir())
        return sorted(files, key=lambda name: (name != CONFIG, not name.endswith(".index.json"), name))
