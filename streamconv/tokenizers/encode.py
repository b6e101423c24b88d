"""Encode texts to token ids and decode ids, with the `tokenizers` package.

A large BPE vocabulary, loaded whole, takes more than the default memory budget. But a text can only be made of tokens
that occur in it, so the package is given just those, and the merges among them.
"""

from array import array
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
from tokenizers import Tokenizer

from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError, StreamconvError
from streamconv.tokenizers.formats import hf_json

_END = 4  # a token is kept if this many characters at each of its ends occur in the texts

_Table = dict[str, msgspec.Raw]


class Detokenizer:
    """Turns ids back into text. It keeps all tokens in one string, which takes a tenth of a list's memory."""

    def __init__(self, ids: dict[str, int], special: Collection[int], decoder: Any) -> None:
        tokens = [""] * (1 + max(ids.values(), default=0))
        for token, number in ids.items():
            if number not in special:
                tokens[number] = token
        self._all, self._decoder = "".join(tokens), decoder
        self._starts = array("L", accumulate(map(len, tokens), initial=0))

    def text(self, ids: Iterable[int]) -> str:
        """Decode the ids, skipping special tokens and the ids of an embedding's padding rows."""
        spans = (self._starts[number : number + 2] for number in ids if number + 1 < len(self._starts))
        tokens = [self._all[start:stop] for start, stop in spans if start < stop]
        return self._decoder.decode(tokens) if self._decoder else " ".join(tokens)


class EncodedTexts(NamedTuple):
    """The token ids of several texts, and a detokenizer for the whole vocabulary."""

    ids: list[list[int]]  # of each text
    losses: list[float]  # at least this share of its characters gave no token, as happens where there is no <unk>
    spelling: Detokenizer


def encode(where: object, tokenizer_json: SideFile, texts: Sequence[str]) -> EncodedTexts:
    """Encode each text with this tokenizer.json. `where` names the tokenizer in an error."""
    try:
        content = bytearray()
        for block in tokenizer_json.blocks():
            content += block
        return _encode(msgspec.json.decode(hf_json.without_byte_order_mark(content), type=_Table), texts)
    except StreamconvError:
        raise
    except Exception as error:  # the package has no family of exceptions
        cause = f"the `tokenizers` package cannot load this tokenizer: {error}"
        raise ConfigError(where, cause, "Download the tokenizer again, or pass a different --tokenizer.") from None


def _encode(document: _Table, texts: Sequence[str]) -> EncodedTexts:
    model = msgspec.json.decode(document["model"], type=_Table)
    settings = {key: msgspec.json.decode(value) for key, value in model.items() if key not in ("vocab", "merges")}
    added = msgspec.json.decode(document.get("added_tokens", b"[]")) or []
    added_ids = {token["content"]: token["id"] for token in added}
    if not hf_json.can_be_pruned(msgspec.json.decode(document["model"], type=hf_json.BpeOptions)):
        tokenizer = _load(document)
        ids = tokenizer.get_vocab()
    else:
        ids = msgspec.json.decode(model["vocab"], type=dict[str, int])
        ids.update(added_ids)
        always = [token for token in (*added_ids, *hf_json.BYTE_TOKENS, settings.get("unk_token")) if token in ids]

        def with_tokens(tokens: Iterable[str], merges: msgspec.Raw) -> Tokenizer:
            kept = {token: ids[token] for token in (*always, *tokens)}
            pairs = [
                pair for pair in hf_json.each_merge(merges) if all(part in kept for part in (*pair, "".join(pair)))
            ]
            return _load(document | {"model": settings | {"type": "BPE", "vocab": kept, "merges": pairs}})

        # A tokenizer of single characters shows each text after normalization, as the merges see it.
        by_characters = with_tokens((token for token in ids if len(token) == 1), msgspec.Raw(b"[]"))
        seen = "".join(token for text in texts for token in by_characters.encode(text).tokens)
        runs = {seen[at : at + length] for at in range(len(seen)) for length in range(1, _END + 1)}
        likely = (token for token in ids if token[:_END] in runs and token[-_END:] in runs)
        tokenizer = with_tokens(likely, model["merges"])
    special = {token["id"] for token in added if token.get("special")}
    encodings = [tokenizer.encode(text) for text in texts]
    losses = [_lost_share(text, encoding.offsets) for text, encoding in zip(texts, encodings, strict=True)]
    return EncodedTexts([encoding.ids for encoding in encodings], losses, Detokenizer(ids, special, tokenizer.decoder))


def _lost_share(text: str, offsets: list[tuple[int, int]]) -> float:
    visible = sum(not character.isspace() for character in text)
    return max(0, visible - sum(stop - start for start, stop in offsets)) / max(1, visible)


def _load(document: dict[str, Any]) -> Tokenizer:
    return Tokenizer.from_buffer(msgspec.json.encode(document | {"truncation": None, "padding": None}))
