"""A SentencePiece model as a tokenizer.json that gives the same ids.

transformers' own conversion differs between its versions, and from SentencePiece, in the begin token, in leading and
repeated spaces, and around user-defined pieces.
"""

import base64
import itertools

import msgspec

from streamconv.core.files import File
from streamconv.tokenizers import parts
from streamconv.tokenizers.merges import last_merge
from streamconv.tokenizers.parts import Part
from streamconv.tokenizers.sentencepiece_model import Algorithm, Kind, Piece, PieceModel, read_model
from streamconv.tokenizers.vocabulary import BYTES_A_LOADED_TOKEN, Vocabulary, unreadable

_FILE_COPIES, _BYTES_A_PIECE = 7, 340
_SPACE = "▁"
_NFKC_RULES = ("nmt_nfkc", "nfkc", "nmt_nfkc_cf", "nfkc_cf")  # the last two also fold case
_PRIVATE_CHARACTERS = range(0x100000, 0x10FFFE)
_BARRIER = "\U000e0000"  # unassigned, and nothing combines with it or across it
_BETWEEN_MARKS = r"(?<=\p{M})(?=\p{M})(?![\x{300}-\x{36f}])"  # but for the accents that compose in pairs
_INSIDE_A_CLUSTER = r"(?<=\r)(?=\n)|(?<=.)(?=[\p{M}\p{Cf}\x{e33}\x{eb3}\x{ff9e}\x{ff9f}])"
# A look-up would otherwise take the text "<0x41>" for the piece that stands for that byte.
_BYTE_NAME_SPLITTER = parts.isolate(r"(?<=<0x[0-9A-F]{2})>") | {"behavior": "MergedWithNext"}


def memory_for(file: File, pieces: int) -> int:
    return _FILE_COPIES * file.size + _BYTES_A_PIECE * pieces


def read_vocabulary(file: File) -> Vocabulary:
    model = read_model(file)
    ids = _ids(file, model)
    controls = {piece.text for piece in model.of_kind(Kind.CONTROL)}
    roles = {role: token if token in controls else None for role, token in model.roles.items()}
    return Vocabulary(
        ids=ids,
        special=_special(model, ids),
        roles=roles | {"unk": _unknown(model)},
        obstacle=_obstacle(model, ids),
        memory=memory_for(file, len(ids)),
        loading_memory=0 if model.algorithm is Algorithm.BPE else BYTES_A_LOADED_TOKEN * len(ids),
    )


def tokenizer_json(file: File, *, framing: parts.Framing) -> bytes:
    model = read_model(file)
    ids = _ids(file, model)
    is_bpe = model.algorithm is Algorithm.BPE
    return msgspec.json.encode(
        {
            "version": "1.0",
            "added_tokens": parts.added_tokens(_special(model, ids)),
            "normalizer": {"type": "Sequence", "normalizers": _normalizers(model)},
            "pre_tokenizer": _user_piece_splitter(model) if is_bpe else _BYTE_NAME_SPLITTER,
            "post_processor": parts.post_processor(framing, ids),
            "decoder": _decoder(model),
            "model": _bpe(model, ids) if is_bpe else _unigram(model, ids),
        }
    )


def _ids(file: File, model: PieceModel) -> dict[str, int]:
    ids = {piece.text: number for number, piece in enumerate(model.pieces)}
    if len(ids) < len(model.pieces):
        raise unreadable(file, "lists a piece twice")
    return ids


def _special(model: PieceModel, ids: dict[str, int]) -> dict[str, int]:
    return {piece.text: ids[piece.text] for piece in model.of_kind(Kind.UNKNOWN, Kind.CONTROL)}


def _unknown(model: PieceModel) -> str:
    return next(model.of_kind(Kind.UNKNOWN)).text


def _user_pieces(model: PieceModel) -> list[str]:
    """The longest first, which is the one that SentencePiece prefers."""
    return sorted((piece.text for piece in model.of_kind(Kind.USER_DEFINED)), key=len, reverse=True)


def _obstacle(model: PieceModel, ids: dict[str, int]) -> str | None:
    """What the model does that a tokenizer.json cannot."""
    if model.algorithm not in (Algorithm.BPE, Algorithm.UNIGRAM):
        return f"it is a SentencePiece model of the type {model.algorithm.name.lower()}"
    if model.space_as_suffix or not model.escapes_spaces:
        return f"it does not mark a space by {_SPACE} at the start of a word"
    if any(model.of_kind(Kind.UNUSED)):
        return "some of its pieces are switched off"
    if any(len(piece.text) == 1 for piece in model.of_kind(Kind.CONTROL)):
        return "a single character is a control piece"
    if model.rules and model.rule_name not in _NFKC_RULES:
        return "it has normalization rules of its own"
    if model.rules and len(_user_pieces(model)) > len(_PRIVATE_CHARACTERS):
        return "it has too many user-defined pieces"
    if model.algorithm is Algorithm.UNIGRAM:
        return None
    merged = _merged_pieces(model)
    if not all(character in ids for piece in merged for character in piece.text):
        return "some of its pieces hold characters that it lacks"
    for _, group in itertools.groupby(merged, key=lambda piece: piece.score):
        if not _can_be_ordered([piece.text for piece in group]):
            return "several of its merges have the same score"
    return None


def _merged_pieces(model: PieceModel) -> list[Piece]:
    """The pieces that BPE makes by merging, the first to be made first."""
    merged = (piece for piece in model.of_kind(Kind.NORMAL) if len(piece.text) > 1 and " " not in piece.text)
    return sorted(merged, key=lambda piece: (-piece.score, -len(piece.text)))


def _can_be_ordered(tied: list[str]) -> bool:
    """Whether preferring the longest of these pieces of one score is the same as preferring the leftmost.

    SentencePiece does the latter, and a tokenizer.json can say only the former. They agree on runs of one character
    of every length from two up, such as Llama's runs of spaces.
    """
    return len(tied) == 1 or tied == [tied[0][0] * length for length in range(len(tied) + 1, 1, -1)]


def _bpe(model: PieceModel, ids: dict[str, int]) -> Part:
    ranks = {piece.text: -piece.score for piece in _merged_pieces(model)}
    return {
        "type": "BPE",
        "unk_token": _unknown(model),
        "fuse_unk": True,
        "byte_fallback": model.byte_fallback,
        "ignore_merges": bool(_user_pieces(model)),  # no merge makes them, so they are looked up whole
        "vocab": ids,
        "merges": parts.json_list(merge for token in ranks if (merge := last_merge(token, ranks))),
    }


def _user_piece_splitter(model: PieceModel) -> Part | None:
    """Keeps user-defined pieces whole. As added tokens, each would give the text after it a leading space."""
    escaped = ("".join(f"\\x{{{ord(character):x}}}" for character in piece) for piece in _user_pieces(model))
    pattern = "|".join(escaped)
    if not pattern:
        return None
    return {"type": "Sequence", "pretokenizers": [parts.isolate(pattern), _BYTE_NAME_SPLITTER]}


def _unigram(model: PieceModel, ids: dict[str, int]) -> Part:
    lowest = min((piece.score for piece in model.of_kind(Kind.NORMAL)), default=0.0)

    def score(piece: Piece) -> float:
        if piece.kind is Kind.NORMAL:
            return piece.score
        if piece.kind is Kind.USER_DEFINED:
            return 0.1 * (len(piece.text.encode()) - 1)  # SentencePiece's bonus, by which it beats any other spelling
        return lowest  # unknown text is scored from the lowest, so these must not go below it

    return {
        "type": "Unigram",
        "unk_id": ids[_unknown(model)],
        "byte_fallback": model.byte_fallback,
        "vocab": parts.json_list((piece.text, score(piece)) for piece in model.pieces),
    }


def _normalizers(model: PieceModel) -> list[Part]:
    steps = _replacing_steps(model) if model.rules else []
    prefix = [{"type": "Prepend", "prepend": _SPACE}] if model.adds_space else []
    escape = _replace({"String": " "}, _SPACE)
    if not model.trims_spaces:
        return [*prefix, *steps, escape]
    trim = _replace({"Regex": rf"\A +|[ {_SPACE}]+\z|(?<= ) +"}, "")
    return [*steps, trim, *prefix, escape]


def _replacing_steps(model: PieceModel) -> list[Part]:
    """The model's table of replacements. User-defined pieces are exempt, so they hide behind private characters."""
    exposed = [piece for piece in _user_pieces(model) if not _survives_rules(piece, model.rule_name)]
    disguises = {piece: chr(code) for piece, code in zip(exposed, _PRIVATE_CHARACTERS, strict=False)}
    hide = [_replace({"String": piece}, disguise) for piece, disguise in disguises.items()]
    reveal = [_replace({"String": disguise}, piece) for piece, disguise in disguises.items()]
    table = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(model.rules).decode()}
    # `tokenizers` replaces a whole cluster by the rule for its first character, and misses the rules that compose
    # characters. So the table is shown one character at a time, and NFC composes, kept from reordering marks.
    return [
        *hide,
        _replace({"Regex": _BETWEEN_MARKS}, _BARRIER),
        {"type": "NFC"},
        _replace({"Regex": _INSIDE_A_CLUSTER}, _BARRIER),
        table,
        _replace({"Regex": _BARRIER + r"(?=[\x{3099}\x{309a}])"}, ""),  # half-width kana compose once they are wide
        {"type": "NFC"},
        _replace({"String": _BARRIER}, ""),
        *reveal,
    ]


def _survives_rules(piece: str, rule_name: str) -> bool:
    if not piece.isascii() or not piece.isprintable():
        return False
    return piece == piece.lower() or not rule_name.endswith("_cf")


def _decoder(model: PieceModel) -> Part:
    steps: list[Part] = [_replace({"String": _SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if model.adds_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _replace(pattern: dict[str, str], content: str) -> Part:
    return {"type": "Replace", "pattern": pattern, "content": content}
