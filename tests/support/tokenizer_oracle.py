"""Tokenizers for tests, and what AutoTokenizer makes of a folder in transformers 4 and 5."""

import base64
import io
import json
import random
import sys
import unicodedata
from pathlib import Path

import sentencepiece

from streamconv.storage.local import LocalPlace
from streamconv.tokenizers.select import Use, choose_tokenizer
from tests.support.plain import write
from tests.support.transformers_4 import in_transformers_4

_ENGLISH = "the a of cat sat then there other The CAT it's WE'LL banana 12345 3.14 (x) ..."
_OTHER = "naïve café 가중치 日本語 Привет ﬁ ＡＢＣ ½ ｶﾞ नमस्ते น้ำ 🙂"  # noqa: RUF001
_WORDS = [
    *_ENGLISH.split(),
    *_OTHER.split(),
    "\u0631\u064e\u0628\u0651\u064e",  # marks that NFC would reorder
    unicodedata.normalize("NFD", "ệ가"),
]
_ODDITIES = [" " * 21, "  ", "\n", "\r\n", "\t", "▁", "\xa0", "\u200b", "\x01", "<0x41>", "<sep>", "<sep>x", "[MASK]"]
_ODDITIES += ["²\u20e3", "Ω", "👨\u200d👩"]

AS_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}


def corpus():
    chance = random.Random(0)
    return [chance.choice([" ", " ", "   "]).join(chance.choices(_WORDS, k=8)) for _ in range(400)]


def varied_texts(count=400):
    chance = random.Random(1)
    atoms = [*_WORDS, *_ODDITIES, *[" "] * 12]
    return ["".join(chance.choices(atoms, k=chance.randint(0, 6))) for _ in range(count)]


def train_sentencepiece(**options):

    model = io.BytesIO()
    size = 400 if options.get("byte_fallback") else 150
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=model,
        **{"vocab_size": size, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | options,
    )
    return model.getvalue()


def tiktoken_ranks():
    """Ranks in a random order, so that tokens overlap, come before their parts, or cannot be made by merging."""
    chance = random.Random(2)
    text = " ".join(varied_texts()).encode()
    starts = (chance.randrange(len(text) - 6) for _ in range(1500))
    longer = dict.fromkeys(text[start : start + chance.randint(2, 6)] for start in starts)
    return {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *longer])}


def tiktoken_table(ranks):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())


def choose(use=Use.BUILT, *, folder="in", spec=None, model_type="llama", rows=None, **stated):
    Path(folder).mkdir(exist_ok=True)
    place = LocalPlace(folder)
    return choose_tokenizer(place, spec, use, model_type=model_type, stated=stated, rows=rows, online=False)


def written(tokenizer, folder="out", model_type="llama"):
    for file in tokenizer.files:
        write(f"{folder}/{file.name}", b"".join(file.blocks()))
    write(f"{folder}/config.json", {"model_type": model_type})
    return folder


def describe(folder, texts):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer(text)["input_ids"] for text in texts]
    return {
        "ids": ids,
        "decoded": [tokenizer.decode(each, skip_special_tokens=True) for each in ids],
        "inputs": sorted(tokenizer("a")),
        "size": len(tokenizer),
        "length": tokenizer.model_max_length,
        **{role: getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk")},
    }


def in_both_versions(folders, texts):
    """`describe` of each folder, which must be the same in transformers 4 and 5."""
    Path("request.json").write_text(json.dumps([list(map(str, folders)), texts]))
    in_transformers_4(__name__, "request.json", "answer.json")
    described = [describe(folder, texts) for folder in folders]
    assert json.loads(Path("answer.json").read_text()) == described
    return described


if __name__ == "__main__":
    import transformers

    assert transformers.__version__.startswith("4.")
    folders, texts = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([describe(folder, texts) for folder in folders]))
