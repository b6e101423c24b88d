"""Byte-pair merges, rebuilt from a vocabulary that records only each token's rank."""

import math
from collections.abc import Mapping

LONGEST_TOKEN = 1024  # the work for a token grows with the square of its length

_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_ALPHABET = {byte: 256 + number for number, byte in enumerate(_UNPRINTABLE)}


def spell_bytes(token: bytes) -> str:
    """A token as GPT-2 writes it, with one printable character a byte: itself, or else the next from 256 up."""
    return token.decode("latin-1").translate(_ALPHABET)


def last_merge(token: str, ranks: Mapping[str, float]) -> str | None:
    """The merge that makes this token, as "left right". None if merging never arrives at it.

    An encoder keeps joining the two neighbours whose result has the lowest rank, the leftmost first. With the ranks
    he=0, th=1 and the=2, it takes "the" from t,h,e to t,he, so the merge is "t he". What surrounds a token cannot
    change the order of the merges inside it, so this one merge for each token gives the same ids as the ranks do.
    """
    pieces = list(token)
    pairs = [ranks.get(token[start : start + 2], math.inf) for start in range(len(token) - 1)]
    while len(pieces) > 2:
        best = min(pairs)
        if best == math.inf:
            return None
        at = pairs.index(best)
        pieces[at] += pieces.pop(at + 1)
        del pairs[at]
        if at > 0:
            pairs[at - 1] = ranks.get(pieces[at - 1] + pieces[at], math.inf)
        if at < len(pairs):
            pairs[at] = ranks.get(pieces[at] + pieces[at + 1], math.inf)
    return " ".join(pieces) if len(pieces) == 2 else None
