"""The parts of a tokenizer.json that several kinds of vocabulary share."""

from collections.abc import Iterable
from typing import Any

import msgspec

Part = dict[str, Any]


class Framing(msgspec.Struct, frozen=True):
    """The tokens that go before and after every text."""

    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


def added_tokens(special: dict[str, int]) -> list[Part]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": number, "content": token, "special": True, **flags} for token, number in special.items()]


def byte_level(*, splits_as_gpt2: bool) -> Part:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": splits_as_gpt2}


def isolate(pattern: str) -> Part:
    """A pre-tokenizer that encodes each match, and each gap between them, by itself."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def post_processor(framing: Framing, ids: dict[str, int]) -> Part:
    def framed(text: str, segment: int) -> list[Part]:
        before = [{"SpecialToken": {"id": token, "type_id": segment}} for token in framing.before]
        after = [{"SpecialToken": {"id": token, "type_id": segment}} for token in framing.after]
        return [*before, {"Sequence": {"id": text, "type_id": segment}}, *after]

    used = (*framing.before, *framing.after)
    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in used},
    }


def json_list(items: Iterable[Any]) -> msgspec.Raw:
    """A list that is encoded an item at a time, and so takes a fraction of the memory of its items."""
    encoder, text = msgspec.json.Encoder(), bytearray(b"[")
    for number, item in enumerate(items):
        if number > 0:
            text += b","
        text += encoder.encode(item)
    text += b"]"
    return msgspec.Raw(text)
