"""Scan the rest of a pickle at C speed, for what would take seconds and gigabytes to learn by building it.

The scan sees bytes, not opcodes, so it may find a few fetches and tensors too many, but never too few fetches.
"""

import re
from io import SEEK_END, BufferedReader
from typing import NamedTuple

_BLOCK = 1 << 18
_LONGEST_MATCH = 5
_MOST_INDICES = 1 << 27  # higher ones are all taken to be fetched
_LONG_FETCH = re.compile(rb"j(?=(...[\x00-\x07]))", re.DOTALL)  # LONG_BINGET
# What begins a tensor: the end of its storage's tuple, its place in the memo, BINPERSID, and a small offset.
_TENSOR = re.compile(rb"t(?:q.|r....|\x94)Q[KMJ]", re.DOTALL)


class Ahead(NamedTuple):
    fetched: bytearray  # a bit for each memo index, set if it may be asked for
    tensors: int


def look_ahead(stream: BufferedReader) -> Ahead:
    """The stream is left where it was."""
    start = stream.tell()
    end = stream.seek(0, SEEK_END)
    fetched = bytearray(min(max(end // 2, 256), _MOST_INDICES) // 8)  # an entry takes two opcodes at least
    fetched[: 256 // 8] = b"\xff" * (256 // 8)  # BINGET's indices, of one byte, are not worth a search
    tensors = 0
    for offset in range(start, end, _BLOCK):
        stream.seek(offset)
        block = stream.read(_BLOCK + _LONGEST_MATCH)
        tensors += len(_TENSOR.findall(block, 0, _BLOCK))
        for found in set(_LONG_FETCH.findall(block)):
            byte, bit = divmod(int.from_bytes(found, "little"), 8)
            if byte < len(fetched):
                fetched[byte] |= 1 << bit
    stream.seek(start)
    return Ahead(fetched, tensors)
