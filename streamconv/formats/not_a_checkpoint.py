"""Errors for files that people mistake for a checkpoint, such as a Git LFS pointer or a web page."""

from streamconv.errors import SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.llmc import header as llmc

_BY_START = {
    b"version https://git-lfs": ("a Git LFS pointer, not the weights", "Run `git lfs pull` in its repository."),
    b"\x89HDF": (
        "an HDF5 file, which streamconv does not read",
        "Export the weights as safetensors, and convert that file.",
    ),
    b"\x1f\x8b\x08": ("a gzip archive", "Unpack it, and pass the checkpoint inside as the source."),
    b"<!doctype html": (
        "a web page, not a checkpoint",
        "Download the raw file instead of its page. You may have to log in to the site first.",
    ),
    b"<html": (
        "a web page, not a checkpoint",
        "Download the raw file instead of its page. You may have to log in to the site first.",
    ),
}


def known_refusal(candidate: Candidate) -> SourceError | None:
    """Return an error that says what the file is, if its first bytes show that it is not a checkpoint.

    This runs before the readers, since a format with no magic number accepts too much.
    """
    file, head = candidate.file, candidate.head
    if not head:
        return SourceError(
            file, "the file is empty", "The save or download did not finish. Download or save the file again."
        )
    if head[4:9] == b"\0\0\0\0{":  # safetensors, whose header's length may spell anything
        return None
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for start, (what, advice) in _BY_START.items():
        if text.startswith(start.lower()):
            return SourceError(file, f"this file is {what}", advice)
    return llmc.other_file_refusal(file, head)


def unknown_refusal(candidate: Candidate) -> SourceError:
    """Return the error for a file that no reader recognises."""
    cause = f"the file is not in any format that streamconv reads (its first bytes are {candidate.head[:8].hex(' ')})"
    advice = (
        "streamconv reads safetensors, PyTorch, GGUF, llm.c and llama2.c files. "
        "If this should be one of those, it is damaged, so download or save it again."
    )
    return SourceError(candidate.file, cause, advice)
