"""What `verify` asks of a destination that is one file, beyond its tensors' elements."""

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.compact import blocks_of, without
from streamconv.core.plans import FramedFile, Plan
from streamconv.engine.comparison import WRONG
from streamconv.errors import VerificationError
from streamconv.formats.detect import open_checkpoint
from streamconv.formats.torch.file import read_verbatim
from streamconv.options import Options
from streamconv.storage.local import LocalPlace


def open_one_file(plan: Plan, path: str) -> Checkpoint:
    """It, by its own headers. Names that share another's bytes are checked to do so, and left out."""
    file = plan.files[0]
    if not isinstance(file, FramedFile):
        return open_checkpoint(path, Options())
    stored = read_verbatim(LocalPlace(path))
    for name, first in file.shared.items():
        if name not in stored.tensors or stored.tensors[name] != stored.tensors.get(first):
            raise VerificationError(path, f"{name} should share the storage of {first}", WRONG)
    return replace(stored, tensors=without(stored.tensors, file.shared))


def compare_header(plan: Plan, stored: Checkpoint) -> None:
    """Its header, which holds its config, must be the planned one to the byte."""
    start = 0
    for wanted in blocks_of(plan.files[0].header):
        actual = stored.files[0].read(start, len(wanted))
        if actual != wanted:
            at = start + next((n for n, pair in enumerate(zip(actual, wanted, strict=False)) if pair[0] != pair[1]), 0)
            place = f"in slot {at // 4}" if stored.layout else f"at byte {at:,}"
            raise VerificationError(stored.place, f"its header differs from the source's config {place}", WRONG)
        start += len(wanted)
