"""vocab.json and merges.txt, as a tokenizer.json. They do not say how words are split, so their class must."""

from typing import Any

import msgspec

from streamconv.core.files import File
from streamconv.support import limits
from streamconv.tokenizers import fast, parts
from streamconv.tokenizers.settings import CLASS

_GPT2, _QWEN2 = "GPT2Tokenizer", "Qwen2Tokenizer"
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def is_known(declared: dict[str, Any]) -> bool:
    return _class_of(declared) in (_GPT2, _QWEN2)


def tokenizer_json(merges: File, declared: dict[str, Any], tokens: dict[str, str], vocabulary: File) -> bytes:
    ids = fast.read_plain_vocabulary(vocabulary).ids
    lines = merges.read_all(limits.TOKENIZER_BYTES).decode("utf-8-sig").splitlines()
    special = {token: ids[token] for token in tokens.values() if token in ids}
    for number, added in declared.get("added_tokens_decoder", {}).items():
        special[added["content"]] = int(number)
    is_gpt2 = _class_of(declared) == _GPT2
    byte_level = parts.byte_level(splits_as_gpt2=is_gpt2) | {"add_prefix_space": bool(declared.get("add_prefix_space"))}
    splitters = [byte_level] if is_gpt2 else [parts.isolate(_QWEN2_WORDS), byte_level]
    framing = parts.Framing(before=(tokens["bos"],) if declared.get("add_bos_token") and "bos" in tokens else ())
    document = {
        "added_tokens": parts.added_tokens(special),
        "normalizer": None if is_gpt2 else {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "post_processor": parts.post_processor(framing, special),
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": [line for line in lines if line and line[:8] != "#version"]},
    }
    return msgspec.json.encode(document)


def _class_of(declared: dict[str, Any]) -> str:
    return str(declared.get(CLASS) or _GPT2).removesuffix("Fast")
