"""Errors for files that people mistake for a checkpoint, such as a Git LFS pointer or a web page."""

from streamconv.errors import SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.llmc import header as llmc

_BY_START = {
    b"version https://git-lfs": ("a Git LFS pointer, not the weights", "Run `git lfs pull` in its repository."),
    b"\x89HDF": ("an HDF5 file, which streamconv does not read", "Export the weights as safetensors first."),
    b"\x1f\x8b\x08": ("a gzip archive", "Unpack it first."),
    b"<!doctype html": ("a web page, not a checkpoint", "Download the raw file, signing in if the site asks."),
    b"<html": ("a web page, not a checkpoint", "Download the raw file, signing in if the site asks."),
}


def known_refusal(candidate: Candidate) -> SourceError | None:
    """Return an error that says what the file is, if its first bytes show that it is not a checkpoint.

    This runs before the readers, since a format with no magic number accepts too much.
    """
    file, head = candidate.file, candidate.head
    if not head:
        return SourceError(file, "the file is empty", "Its save or download did not finish. Make or fetch it again.")
    if head[4:9] == b"\0\0\0\0{":  # safetensors, whose header's length may spell anything
        return None
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for start, (what, advice) in _BY_START.items():
        if text.startswith(start.lower()):
            return SourceError(file, f"is {what}", advice)
    return llmc.other_file_refusal(file, head)


def unknown_refusal(candidate: Candidate) -> SourceError:
    """Return the error for a file that no reader recognises."""
    cause = f"is in no known format (it starts with {candidate.head[:8].hex(' ')})"
    advice = "streamconv reads safetensors, PyTorch, GGUF, llm.c and llama2.c files. If it is one, it is damaged."
    return SourceError(candidate.file, cause, advice)
