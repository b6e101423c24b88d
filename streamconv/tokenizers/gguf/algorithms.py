"""Match a tokenizer with one of llama.cpp's: byte-level BPE, SentencePiece's BPE, or a look-up of characters."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from streamconv.formats.gguf.header import KeyArray, Keys, ValueType
from streamconv.memory import costs, process
from streamconv.support.text import counted, listed
from streamconv.tokenizers.contents import TOKENIZER_CONFIG, TOKENIZER_MODEL
from streamconv.tokenizers.formats import sentencepiece, tiktoken
from streamconv.tokenizers.formats.hf_json import BYTE_TOKENS, LONGEST_TOKEN, last_merge, spell_bytes
from streamconv.tokenizers.formats.sentencepiece import SPACE, PieceType, SentencePiece
from streamconv.tokenizers.gguf import keys, pre_tokenizers
from streamconv.tokenizers.gguf.loaded import LoadedTokenizer, TokenizerStep
from streamconv.tokenizers.gguf.merge_order import ranks_of

_NEVER_IN_UTF8 = 0xFF
_BYTES_OF_TEXT = bytes([*b"\t\n\r", *range(0x20, 0x7F), *range(0x80, 0xC0), *range(0xC2, 0xF1)])
_PREFIX = "add_prefix_space"


class Encoding(NamedTuple):
    """The keys that say how llama.cpp encodes a text, and what else the choice of its algorithm decides."""

    keys: Keys
    types: dict[int, PieceType]  # of the tokens whose type is not implied by their being added or not
    impossible: str | None  # a token that no text gives. None if llama.cpp needs no end id


def encoding_of(loaded: LoadedTokenizer, tokens: list[str]) -> Encoding:
    """Choose the algorithm, or refuse. `tokens` has one for each row, and is respelled if the algorithm needs that."""
    if any(step.type == "ByteLevel" for step in loaded.splitters):
        encoding = _byte_level(loaded)
    elif not loaded.splitters and not loaded.merges:
        encoding = _characters(loaded, tokens)
    else:
        encoding = _sentencepiece(loaded, tokens)
    if others := [step.type for step in loaded.normalizers if step.type != "NFC"]:
        raise loaded.refusal(
            f"the tokenizer uses normalizers that llama.cpp lacks: {listed(list(dict.fromkeys(others)))}"
        )
    if loaded.normalizers:
        encoding.keys[keys.NFC] = True
        loaded.notes.append(
            "llama.cpp does not apply this tokenizer's NFC normalization, "
            "so text with decomposed accents gets different token ids."
        )
    return encoding


def _byte_level(loaded: LoadedTokenizer) -> Encoding:
    *splitters, last = loaded.splitters
    if last.type != "ByteLevel":
        raise loaded.refusal(f"the pre-tokenizer has a {last.type} step after ByteLevel")
    patterns = [_pattern(loaded, step) for step in splitters]
    if last.use_regex or not (patterns or loaded.merges):
        patterns.append(pre_tokenizers.GPT2_WORDS)  # without merges, it does not matter where words end
    follows_config = _PREFIX in loaded.assigned or loaded.has_class("GPT2Tokenizer", "Qwen2Tokenizer")
    if loaded.declared.get(_PREFIX) if follows_config else last.add_prefix_space:
        advice = f"Add --set {TOKENIZER_CONFIG}:{_PREFIX}=false, and begin each prompt with a space yourself."
        raise loaded.refusal(f"the tokenizer adds a space before each text ({_PREFIX}), and llama.cpp does not", advice)
    pre = pre_tokenizers.with_patterns(patterns, ignores_merges=loaded.ignores_merges)
    if pre is None:
        raise loaded.refusal(
            f"llama.cpp has no pre-tokenizer that splits by {' and then '.join(patterns) or 'nothing'}"
        )
    if pre.ignores_merges != loaded.ignores_merges:
        ranks = _ranks(loaded)
        if unmade := [token for token in _longer_tokens(loaded) if token not in ranks]:
            cause = f"the tokenizer's ignore_merges setting differs from that of llama.cpp's {pre.name} pre-tokenizer"
            raise loaded.refusal(f"{cause}, and no merge produces the tokens {listed(unmade)}")
    if pre.guesses_case:
        loaded.notes.append(
            "llama.cpp splits some words with combining marks or non-ASCII capitals differently from transformers."
        )
    if lacking := [token for token in spell_bytes(_BYTES_OF_TEXT) if token not in loaded.vocab]:
        loaded.notes.append(
            f"The vocabulary has no token for {counted(len(lacking), 'byte')}, "
            "so llama.cpp may tokenize text that contains one differently."
        )
    chosen: Keys = {keys.MODEL: keys.BYTE_LEVEL, keys.PRE: pre.name, keys.MERGES: loaded.merges}
    return Encoding(chosen, {}, spell_bytes(bytes([_NEVER_IN_UTF8])))


def _pattern(loaded: LoadedTokenizer, step: TokenizerStep) -> str:
    """The pattern whose matches this step isolates."""
    if step.type == "Digits" and step.individual_digits:
        return pre_tokenizers.DIGIT
    pattern = step.pattern.get("Regex")
    if step.type == "Split" and pattern:
        # Removing all but the matches is the same only if they cover the text, as those of a lone pattern do.
        keeps_matches = step.behavior == "Removed" and step.invert and len(loaded.splitters) == 2
        if step.behavior == "Isolated" or (keeps_matches and not loaded.splitters[-1].use_regex):
            return pattern
    raise loaded.refusal(
        f"llama.cpp has no pre-tokenizer with this tokenizer's {f'{step.type} {step.behavior}'.strip()} step"
    )


def _ranks(loaded: LoadedTokenizer) -> dict[str, int]:
    process.return_freed_memory()  # that of the file, which the ranks cannot reuse
    loaded.reserve(max(0, costs.GGUF_RANKED_TOKEN * len(loaded.vocab) - loaded.freed))
    return ranks_of(loaded.vocab, loaded.each_merge())


def _longer_tokens(loaded: LoadedTokenizer) -> Iterator[str]:
    """The tokens that only merging can give."""
    return (token for token, number in loaded.vocab.items() if len(token) > 1 and number not in loaded.added)


def _characters(loaded: LoadedTokenizer, tokens: list[str]) -> Encoding:
    if loaded.byte_fallback or any(_longer_tokens(loaded)):
        raise loaded.refusal("the tokenizer has no merges, and its tokens are not single characters")
    # Without an id for a character that it lacks, llama.cpp aborts.
    stand_in = next((each for each in (loaded.unknown, " ", *loaded.vocab) if each in loaded.vocab), None)
    if stand_in is None:
        raise loaded.refusal("the tokenizer has no tokens")
    if any(len(token.encode()) > 1 for token in tokens):  # it never gets past bytes that only begin a token
        loaded.notes.append(
            "In llama.cpp, prompt this model only with characters from its vocabulary. "
            "Any other character can make llama.cpp use all the RAM."
        )
    else:
        loaded.notes.append(
            f"For a character that is not in the vocabulary, llama.cpp reads each of its bytes as {stand_in!r}."
        )
    for number in {n for n in loaded.vocab.values() if n < len(tokens)} - loaded.added.keys():
        if not tokens[number].isascii() or not tokens[number].isprintable() or tokens[number] == "\\":
            tokens[number] = "".join(f"\\x{byte:02x}" for byte in tokens[number].encode())
    return Encoding({keys.MODEL: keys.LONGEST_MATCH, keys.IDS["unk"]: loaded.vocab[stand_in]}, {}, None)


def _sentencepiece(loaded: LoadedTokenizer, tokens: list[str]) -> Encoding:
    vocab, scheme = loaded.vocab, _prepend_scheme(loaded)
    # Gemma adds its runs of spaces as tokens, which a text gives only by merging. llama.cpp would print their marks.
    runs = {n for n, each in loaded.added.items() if not each.content.strip(SPACE) and each.content in vocab}
    runs = {n for n in runs if scheme == "never" and not loaded.added[n].special}
    pieces = None if runs and not _is_from_pieces(loaded) else _own_pieces(loaded)
    if not loaded.byte_fallback or not all(token in vocab for token in BYTE_TOKENS):
        raise loaded.refusal(
            "the tokenizer has no byte fallback, so llama.cpp would fail on a character that is not in the vocabulary"
        )
    types = {vocab[token]: PieceType.BYTE for token in BYTE_TOKENS} | dict.fromkeys(runs, PieceType.NORMAL)
    unknown = vocab.get(loaded.unknown or "", loaded.roles.get("unk"))  # transformers 5 names it only in the config
    if unknown is not None and unknown not in (loaded.roles.get("bos"), loaded.roles.get("eos")):
        types[unknown] = PieceType.UNKNOWN
    whole = {n: each.content for n, each in loaded.added.items() if not each.special and n not in runs}
    if pieces and _is_from_pieces(loaded):
        own = {n: each.text for n, each in enumerate(pieces) if each.kind is PieceType.USER_DEFINED and each.text[1:]}
        types |= dict.fromkeys(own, PieceType.USER_DEFINED)
        whole |= own
    # llama.cpp starts a new text after each of these, which suits only markup.
    if words := [text for text in whole.values() if SPACE in text or (scheme != "never" and text[0] not in "<[")]:
        raise loaded.refusal(
            f"llama.cpp treats the spaces around these user-defined tokens differently: {listed(words)}"
        )
    scores = [piece.score for piece in pieces] if pieces else _scores_from_merges(loaded, tokens)
    chosen: Keys = {
        keys.MODEL: keys.SENTENCEPIECE,
        keys.PRE: "default",
        keys.SCORES: KeyArray.of_numbers(ValueType.F32, (scores + [0.0] * len(tokens))[: len(tokens)]),
        keys.ADDS_SPACE: scheme != "never",
    }
    if scheme == "first":
        chosen[keys.PREPEND_SCHEME] = scheme
    may_differ = loaded.has_class("LlamaTokenizer") or bool(whole)
    if scheme != "never" and (scheme is not None or may_differ):
        loaded.notes.append(
            "Unlike transformers, llama.cpp may add a space after a special token, "
            "and before a text that already starts with a space."
        )
    return Encoding(chosen, types, BYTE_TOKENS[_NEVER_IN_UTF8])


def _is_from_pieces(loaded: LoadedTokenizer) -> bool:
    """Whether its tokenizer.json is one that we have made from a tokenizer.model."""
    return loaded.file is loaded.files.get(TOKENIZER_MODEL)


def _prepend_scheme(loaded: LoadedTokenizer) -> str | None:
    """Take out the steps that mark spaces. Return when a space is put first, or None if it is as in llama.cpp."""
    steps = [step for step in loaded.normalizers if step.type == "Prepend" and step.prepend == SPACE]
    scheme = None if steps else "never"
    marks = [step for step in loaded.normalizers if step.pattern == {"String": " "} and step.content == SPACE]
    trims = [step for step in loaded.normalizers if step.pattern.get("Regex") in sentencepiece.TRIMMING_PATTERNS]
    if trims:
        loaded.notes.append(
            "llama.cpp keeps leading, trailing and repeated spaces, which the original tokenizer removes."
        )
    loaded.normalizers = [step for step in loaded.normalizers if step not in (*steps, *marks, *trims)]
    # The steps that we make for a tokenizer.model only keep its user-defined pieces whole, as their type does.
    for step in [] if _is_from_pieces(loaded) else loaded.splitters:
        if marks and step.type == "Split" and step.pattern == {"String": " "} and not step.invert:
            continue  # Gemma's, which finds no space once they are marked
        if step.type != "Metaspace" or step.replacement != SPACE:
            raise loaded.refusal(
                f"the tokenizer has a {step.type} pre-tokenizer, which llama.cpp supports only for byte-level BPE"
            )
        if step.split and any(SPACE in token[1:] for token in _longer_tokens(loaded)):
            raise loaded.refusal("the Metaspace pre-tokenizer splits at spaces, but some tokens contain a space")
        marks.append(step)
        if step.add_prefix_space and not steps:
            scheme = step.prepend_scheme
    if not marks:
        raise loaded.refusal(f"the tokenizer is not byte-level, and does not mark spaces with {SPACE} either")
    wanted = loaded.declared.get(_PREFIX) if _PREFIX in loaded.assigned or loaded.has_class("LlamaTokenizer") else None
    if wanted is None or bool(wanted) == (scheme != "never"):
        return scheme
    return ("always" if loaded.declared.get("legacy") else "first") if wanted else "never"


def _own_pieces(loaded: LoadedTokenizer) -> list[SentencePiece] | None:
    """The pieces of tokenizer.model, if it has the same tokens as tokenizer.json and merges them in the same order."""
    file = loaded.files.get(TOKENIZER_MODEL)
    if file is None or tiktoken.matches(file):
        return None
    loaded.reserve(sentencepiece.memory_for(file, len(loaded.vocab)))
    pieces = sentencepiece.read_pieces(file)
    if _is_from_pieces(loaded):
        return pieces
    if loaded.vocab != {piece.text: number for number, piece in enumerate(pieces)} or loaded.ignores_merges:
        return None
    made = (pieces[loaded.vocab[left + right]] for left, right in loaded.each_merge())
    return pieces if all(one is other or one.score > other.score for one, other in pairwise(made)) else None


def _scores_from_merges(loaded: LoadedTokenizer, tokens: list[str]) -> list[float]:
    """Scores by which llama.cpp merges as the list does. It joins any two neighbours that together are a token."""
    ranks = _ranks(loaded)
    unmade = {token for token in _longer_tokens(loaded) if token not in ranks} - set(BYTE_TOKENS)
    if unlisted := sorted(token for token in unmade if len(token) > LONGEST_TOKEN or last_merge(token, ranks)):
        raise loaded.refusal(
            f"llama.cpp would produce tokens that none of the tokenizer's merges produce: {listed(unlisted)}"
        )
    if unmade and loaded.ignores_merges:
        raise loaded.refusal(
            f"the tokenizer sets ignore_merges, and no merge produces the tokens {listed(sorted(unmade))}"
        )
    return [-1.0 - ranks[token] if token in ranks else 0.0 for token in tokens]
