"""GGUF, the format of llama.cpp. Its modules are imported only for such a file, so that no other run pays for them."""

from streamconv.core.checkpoint import Checkpoint
from streamconv.formats.candidate import Candidate


def recognises(candidate: Candidate) -> bool:
    """Return whether the file has GGUF's magic number."""
    return candidate.head.startswith(b"GGUF") and candidate.head[4:9] != b"\0\0\0\0{"  # which is safetensors


def read(candidate: Candidate) -> Checkpoint:
    """Read the file's header, and those of the other splits if it is one."""
    from streamconv.formats.gguf.reader import read_splits

    return read_splits(candidate.place, candidate.file)
