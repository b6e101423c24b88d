"""What a run has put safely on disk. It lives in a folder named after the plan, so no other plan can mistake it."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from streamconv.core.plans import Plan, WeightsFile
from streamconv.core.tensors import identify
from streamconv.engine.pool import Engine
from streamconv.engine.sink import flush
from streamconv.engine.writer import write_weights


def fingerprint(plan: Plan) -> str:
    """Of all that decides the output's bytes, the sources' versions included, and not of workers or memory."""
    digest = hashlib.sha256(repr((plan.inputs, plan.is_folder)).encode(errors="backslashreplace"))
    numbers = {id(file): n for n, file in enumerate(plan.inputs)}
    for file in plan.files:
        digest.update(file.name.encode() + file.header)
        for part in (part for tensor in file.tensors for part in tensor.parts):
            digest.update(repr((part.pair, identify(part.tensor, numbers))).encode())
    for side in plan.side_files:
        digest.update(
            side.name.encode(errors="backslashreplace") + (side.source if isinstance(side.source, bytes) else b"")
        )
    return digest.hexdigest()[:24]


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, folder / "files"

    def durable(self, file: WeightsFile) -> int:
        """How many of the file's bytes need not be written again."""
        with suppress(OSError, ValueError):
            if (self.files / file.name).stat().st_size == file.size:
                return int(self.read(f"{file.name}.progress") or 0)
        return 0

    def has_progress(self) -> bool:
        return any(self.folder.glob("*.progress"))

    def stage(self, file: WeightsFile, engine: Engine, advance: Callable[[int], None]) -> None:
        """Write what remains of the file, recording progress as it becomes durable."""

        def record(durable: int) -> None:
            self.write(f"{file.name}.progress", str(durable))

        write_weights(engine, file, self.files / file.name, self.durable(file), record, advance)

    def read(self, name: str) -> str | None:
        try:
            return (self.folder / name).read_text()
        except FileNotFoundError:
            return None

    def write(self, name: str, text: str) -> None:
        draft = self.folder / f"{name}.draft"
        write_durably(draft, [text.encode()])
        os.replace(draft, self.folder / name)
        flush_folder(self.folder)


def write_durably(path: Path, blocks: Iterable[bytes | bytearray]) -> None:
    with path.open("wb") as file:
        file.writelines(blocks)
        file.flush()
        flush(file.fileno())


def flush_folder(path: Path) -> None:
    """Make its names durable. Windows, and some file systems, have no such call."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        return
    try:
        flush(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
