"""Read a side file in a stream, to find its text and any credential or private path in that text."""

import codecs
import io
import re
from collections.abc import Iterator

from streamconv.core.files import Extent, File
from streamconv.support.credentials import Rigor, find_credentials
from streamconv.support.privacy import has_home_path

BLOCK = 1 << 18
_CONTEXT = 1 << 12  # on each side of a credential's start, which is more than any rule needs to decide
_SAMPLE = 1 << 12
_NOT_CONTROLS = b"\a\b\t\n\v\f\r\x1b" + bytes(range(0x20, 0x100))
# Credentials are ASCII. Without its zero bytes, ASCII is the same in UTF-8, UTF-16, UTF-32 and every code page.
_TO_ASCII = bytes(min(byte, 0x7F) for byte in range(0x100))
_BEFORE_A_PICKLED_STRING = re.compile(rb"(?:\x94|q.|r..\0\0)?(?:\x8c.|X..\0\0)", re.DOTALL)
_PRINTABLE_RUN = re.compile(rb"[ -~]{20,}")

Content = bytes | File


def first_reads(content: Content) -> list[Extent]:
    """What `is_text` reads, or all of a file that is a single block."""
    if isinstance(content, bytes):
        return []
    if content.size <= BLOCK:
        return [Extent(content, 0, content.size)]
    return [Extent(content, offset, _SAMPLE) for offset in _sample_offsets(content.size)]


def is_text(content: Content) -> bool:
    """Whether it has a byte order mark, or hardly any control codes in most of its start, middle and end.

    Zeros do not count against it, since a log that was cut while open begins with them.
    """
    if isinstance(content, bytes):
        samples = [content[offset : offset + _SAMPLE] for offset in _sample_offsets(len(content))]
    else:
        samples = [bytes(content.read(offset, _SAMPLE)) for offset in _sample_offsets(content.size)]
    visible = list(filter(None, (sample.replace(b"\0", b"") for sample in samples)))
    has_a_mark = samples[0].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    return has_a_mark or 2 * sum(map(_is_legible, visible)) > len(visible)


def strings_of(content: Content) -> bytes:
    """The runs of printable text in a binary file's first block, one on each line, as `strings` prints them.

    A pickle, a PyTorch file and a TensorBoard log all begin with their settings, and the rest is numbers.
    A space replaces pickle's opcodes between two strings, so that a key stays next to its value.
    """
    start = content[:BLOCK] if isinstance(content, bytes) else content.read(0, min(BLOCK, content.size))
    return b"\n".join(_PRINTABLE_RUN.findall(_BEFORE_A_PICKLED_STRING.sub(b" ", start)))


def mentions_a_home_folder(content: Content) -> bool:
    """Whether a text file, or the text in a binary one, has a path in a user's home folder."""
    text = content if is_text(content) else strings_of(content)
    return any(has_home_path(window) for window, _, _ in _windows(text))


def line_of_a_credential(content: Content, rigor: Rigor) -> int | None:
    """The number of the first line that holds one."""
    line = 1
    for window, start, stop in _windows(content):
        starts = (found.start for found in find_credentials(window, rigor) if start <= found.start < stop)
        if (first := min(starts, default=None)) is not None:
            return line + window.count("\n", start, first)
        line += window.count("\n", start, stop)
    return None


def numbered_lines(content: Content) -> Iterator[tuple[int, str]]:
    """Its lines. One that crosses into the next block comes again from there, under the same number."""
    line = 1
    for window, start, stop in _windows(content):
        end = window.find("\n", stop)
        yield from enumerate(window[start : end if end >= 0 else None].split("\n"), line)
        line += window.count("\n", start, stop)


def _windows(content: Content) -> Iterator[tuple[str, int, int]]:
    """Overlapping stretches of the text, each with the range that is its own and has context on both sides."""
    stream = io.BytesIO(content) if isinstance(content, bytes) else content.stream(0, content.size, BLOCK)
    window, start = "", 0
    while block := stream.read(BLOCK):
        window += block.translate(_TO_ASCII, b"\0").decode()
        stop = len(window) - _CONTEXT
        if stop > _CONTEXT:
            yield window, start, stop
            window, start = window[stop - _CONTEXT :], _CONTEXT
    yield window, start, len(window)


def _sample_offsets(size: int) -> tuple[int, int, int]:
    last = max(0, size - _SAMPLE)
    return 0, last // 2, last


def _is_legible(sample: bytes) -> bool:
    return len(sample.translate(None, _NOT_CONTROLS)) <= 2 + len(sample) // 50
