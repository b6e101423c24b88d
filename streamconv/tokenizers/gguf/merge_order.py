"""Compare a list of merges with a rank for each token, by which SentencePiece and tiktoken merge."""

from array import array
from collections.abc import Iterable, Mapping

from streamconv.tokenizers.formats.hf_json import LONGEST_TOKEN, last_merge


def ranks_of(ids: Mapping[str, int], merges: Iterable[list[str]]) -> dict[str, int]:
    """Return the tokens that the merges can make, each with the place of the one merge that ever makes it.

    Merging by these ranks is the same as merging by the list, as `last_merge` explains. That function looks only at
    shorter tokens, so they are ranked first. Each token's merges are kept as a chain through two arrays.
    """
    latest = array("i", [-1]) * (1 + max(ids.values(), default=0))
    earlier, cuts = array("i"), array("I")
    for place, (left, right) in enumerate(merges):
        number = ids[left + right]
        earlier.append(latest[number])
        cuts.append(len(left))
        latest[number] = place
    ranks: dict[str, int] = {}
    for token in sorted(ids, key=len):
        place = latest[ids[token]]
        if place >= 0 and len(token) <= LONGEST_TOKEN and (merge := last_merge(token, ranks)):
            while place >= 0 and cuts[place] != merge.index(" "):
                place = earlier[place]
            if place >= 0:
                ranks[token] = place
    return ranks


def may_repeat(ids: Mapping[str, int], merges: Iterable[str]) -> bool:
    """Return False if no merge is listed twice, which takes a tenth of the memory of a set of them.

    Each token has a bit for each place at which a merge cuts it. A few share a bit, so True is not certain.
    """
    cuts = array("Q", [0]) * len(ids)
    for merge in merges:
        number, bit = ids.get(merge.replace(" ", "", 1), 0) % len(cuts), 1 << merge.index(" ") % 64
        if cuts[number] & bit:
            return True
        cuts[number] |= bit
    return False
