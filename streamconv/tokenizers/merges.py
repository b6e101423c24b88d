"""Byte-pair merges, rebuilt from a vocabulary that records only each token's rank."""

from collections.abc import Mapping

LONGEST_TOKEN = 1024  # the work for a token grows with the square of its length

_NO_RANK: float = 1 << 128  # above every float32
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
    while len(pieces) > 2:
        best_rank, best_place = _NO_RANK, 0
        for place in range(1, len(pieces)):
            rank = ranks.get(pieces[place - 1] + pieces[place])
            if rank is not None and rank < best_rank:
                best_rank, best_place = rank, place
        if best_place == 0:
            return None
        pieces[best_place - 1] += pieces.pop(best_place)
    return " ".join(pieces) if len(pieces) == 2 else None
