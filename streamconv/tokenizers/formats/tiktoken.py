"""A tiktoken table, such as Llama 3's tokenizer.model, with a line for each token that gives its bytes and its rank.

The rule that splits a text into words, and the 256 special tokens that follow the table, are only in its model's code.
"""

import binascii
import io
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from streamconv.core.files import File
from streamconv.memory import costs
from streamconv.support import limits
from streamconv.tokenizers.contents import TOKENIZER_CONFIG, Vocabulary, unreadable
from streamconv.tokenizers.formats import hf_json
from streamconv.tokenizers.formats.hf_json import LONGEST_TOKEN, last_merge, spell_bytes

SIZE = 128_256  # of Meta's own, with the special tokens

_SPECIAL_COUNT = 256
_BEGIN, _END = "<|begin_of_text|>", "<|end_of_text|>"
_END_OF_MESSAGE, _END_OF_TURN = "<|eom_id|>", "<|eot_id|>"
# By their place after the table. The others are reserved, and numbered in order.
_NAMED_IN_3 = {0: _BEGIN, 1: _END, 6: "<|start_header_id|>", 7: "<|end_header_id|>", 9: _END_OF_TURN}
_NAMED_SINCE_3_1 = _NAMED_IN_3 | {4: "<|finetune_right_pad_id|>", 8: _END_OF_MESSAGE, 10: "<|python_tag|>"}
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NO_HAN = r"\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_WORDS = (
    r"[\p{Han}]+"
    rf"|[^\r\n\p{{L}}\p{{N}}]?[\p{{Lu}}\p{{Lt}}{_NO_HAN}*[\p{{Ll}}{_NO_HAN}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?[\p{{Lu}}\p{{Lt}}{_NO_HAN}+[\p{{Ll}}{_NO_HAN}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LINE = re.compile(rb"([A-Za-z0-9+/]+={0,2}) (\d{1,9})\r?(?:\n|\Z)")


class _NamedToken(msgspec.Struct):
    content: str


class TiktokenRules(NamedTuple):
    """What a model's code adds to its table."""

    words: str
    special: list[str]  # in order, after the table
    roles: Mapping[str, str] = {}
    stops: tuple[str, ...] = ()


def llama3_rules(*, since_3_1: bool) -> TiktokenRules:
    """Return those of Llama 3, or those of Llama 3.1 and later."""
    named = _NAMED_SINCE_3_1 if since_3_1 else _NAMED_IN_3
    tokens = [f"<|reserved_special_token_{number}|>" for number in range(_SPECIAL_COUNT - len(named))]
    for place, token in sorted(named.items()):
        tokens.insert(place, token)
    return TiktokenRules(LLAMA3_WORDS, tokens, {"bos": _BEGIN, "eos": _END}, (_END, _END_OF_MESSAGE, _END_OF_TURN))


def kimi_rules(table: File, files: Mapping[str, File], declared: Mapping[str, Any]) -> TiktokenRules | None:
    """Return Kimi's, or None unless the code among the tokenizer's files splits words as Kimi's does.

    That code spells its pattern as a list of alternatives, and takes its special tokens from `declared`.
    """
    code = b"".join(file.read_all(limits.CONFIG_BYTES) for name, file in files.items() if name.endswith(".py"))
    if b"|".join(re.findall(rb'^\s*r"""(.+)""",$', code, re.MULTILINE)) != KIMI_WORDS.encode() or not matches(table):
        return None
    try:
        named = msgspec.convert(declared.get("added_tokens_decoder", {}), dict[int, _NamedToken], str_keys=True)
    except msgspec.ValidationError as error:
        raise unreadable(files[TOKENIZER_CONFIG], f"the file's added tokens are malformed: {error}") from None
    first = len(table.read_all(limits.TOKENIZER_BYTES).split()) // 2
    numbers = range(first, first + _SPECIAL_COUNT)
    return TiktokenRules(KIMI_WORDS, [named[n].content if n in named else f"<|reserved_token_{n}|>" for n in numbers])


def matches(file: File) -> bool:
    """Return whether the file's first line is that of a tiktoken table."""
    return _LINE.match(file.read(0, 2 * LONGEST_TOKEN)) is not None


def memory_for(file: File, tokens: int) -> int:
    """Estimate the peak bytes for reading and converting a table with this many tokens."""
    return costs.TIKTOKEN_FILE_COPIES * file.size + costs.TIKTOKEN_TOKEN * tokens


def read_vocabulary(file: File, rules: TiktokenRules) -> Vocabulary:
    """Read the table, and append the special tokens."""
    ids = _read_ranks(file)
    special = {token: len(ids) + place for place, token in enumerate(rules.special)}
    obstacle = None
    if not all(spell_bytes(bytes([byte])) in ids for byte in range(256)):
        obstacle = "the tiktoken file lacks tokens for some single bytes"
    if not ids.keys().isdisjoint(special):
        obstacle = "the tiktoken file already lists some of the special tokens as ordinary ones"
    ids.update(special)
    return Vocabulary(
        ids=ids,
        special=special,
        roles=dict(rules.roles),
        stops=tuple(special[token] for token in rules.stops if token in special),
        obstacle=obstacle,
        memory=memory_for(file, len(ids)),
    )


def tokenizer_json(file: File, *, rules: TiktokenRules, framing: hf_json.Framing) -> bytes:
    """Convert the table to a tokenizer.json."""
    vocabulary = read_vocabulary(file, rules)
    ranks, special = vocabulary.ids, vocabulary.special
    for token in special:  # in place, as a copy of the table would double the memory
        del ranks[token]
    merges = hf_json.json_list(merge for token in ranks if (merge := last_merge(token, ranks)))
    byte_level = hf_json.byte_level(splits_as_gpt2=False)
    return msgspec.json.encode(
        {
            "version": "1.0",
            "added_tokens": hf_json.added_tokens(special),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [hf_json.isolate(rules.words), byte_level]},
            "post_processor": hf_json.post_processor(framing, special),
            "decoder": byte_level,
            # tiktoken looks a whole word up before it merges, and so finds tokens that merging never makes.
            "model": {"type": "BPE", "ignore_merges": True, "vocab": ranks, "merges": merges},
        }
    )


def _read_ranks(file: File) -> dict[str, int]:
    ranks: dict[str, int] = {}
    for number, line in enumerate(io.BytesIO(file.read_all(limits.TOKENIZER_BYTES)), start=1):
        if line.isspace():
            continue
        fields = _LINE.fullmatch(line)
        if fields is None or len(fields[1]) % 4 != 0 or int(fields[2]) != len(ranks):
            raise unreadable(file, f"line {number:,} is not a base64 token followed by the rank {len(ranks)}")
        token = spell_bytes(binascii.a2b_base64(fields[1]))
        limits.enforce(file, "the length of a token", len(token), LONGEST_TOKEN)
        if token in ranks:
            raise unreadable(file, f"line {number:,} repeats a token")
        ranks[token] = len(ranks)
    return ranks
