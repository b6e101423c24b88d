"""A tokenizer's files in the output, and the token ids that the configs must agree with."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.files import File
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError, StreamconvError
from streamconv.hf.custom_code import named_modules
from streamconv.storage.documents import json_bytes, read_document
from streamconv.support import allowance
from streamconv.support.text import MiB
from streamconv.tokenizers import byte_pairs, characters, fast, llama3, llmc, sentencepiece, settings
from streamconv.tokenizers.characters import META
from streamconv.tokenizers.finding import (
    ADDED_TOKENS,
    FAST,
    LLMC,
    MERGES,
    MODEL,
    SETTINGS,
    SPECIAL_TOKENS,
    VOCABULARY,
    Found,
    auto_map_of,
)
from streamconv.tokenizers.parts import Framing
from streamconv.tokenizers.special import SPELLINGS, special_tokens
from streamconv.tokenizers.vocabulary import Vocabulary

_READERS = {
    FAST: fast.read_vocabulary,
    VOCABULARY: fast.read_plain_vocabulary,
    LLMC: llmc.read_vocabulary,
    META: characters.read_vocabulary,
}
_GPT2_END_OF_TEXT = "<|endoftext|>"
# An embedding is padded by up to this many rows, or this share of its rows. More suggests another tokenizer.
_USUAL_PADDING, _USUAL_PADDING_SHARE = 256, 1 / 8
_STANDING_IN = {"<PAD>": "pad", "<BOS>": "bos", "<EOS>": "eos"}  # appended only where the file has no such token
_LARGEST_TO_CHECK = 48 * MiB  # of a file that is only copied
_SHORTEST_ENTRY = 12  # the bytes of a token in any tokenizer's file, on average


class Owner(Struct, frozen=True, kw_only=True):
    """What a tokenizer must know of the model that it goes with."""

    model_type: str | None
    stated: Mapping[str, Any]  # its config
    rows: int | None  # of its embedding
    appended: tuple[str, ...] = ()  # the tokens that its trainer put after the file's own

    @property
    def is_gpt2(self) -> bool:
        return self.model_type == "gpt2"

    @property
    def is_llama_3_1(self) -> bool:
        """Or later. Its scaled RoPE is all that tells it from Llama 3."""
        tables = (self.stated.get(key) for key in ("rope_scaling", "rope_parameters"))
        return any(isinstance(table, dict) and table.get("rope_type") == "llama3" for table in tables)


class Runnable(Struct, frozen=True):
    """A tokenizer.json that gives a tokenizer's ids, whether or not one is written."""

    file: SideFile
    loading_memory: int


class Package(Struct, frozen=True, kw_only=True):
    files: list[SideFile] = []
    token_ids: dict[str, int | list[int]] = {}  # under config.json's keys
    size: int | None = None  # the number of its tokens, if it was read
    memory: int = 0
    notes: list[Note] = []
    obstacle: str | None = None  # why it cannot be written rightly; there are then no files
    doubt: str | None = None  # why it may be another model's
    runnable: Runnable | None = None


def as_they_are(files: dict[str, File]) -> list[SideFile]:
    """Copies of the files, with only that fixed which transformers could not load."""
    copies = {name: SideFile(name, file) for name, file in files.items()}
    if FAST in files and fast.has_byte_order_mark(files[FAST]):  # which the tokenizers package rejects
        copies[FAST] = SideFile(FAST, files[FAST], fast.unmarked)
    try:
        saved = read_document(files[SETTINGS]) if SETTINGS in files else {}
    except StreamconvError:  # what we cannot read, we cannot mend
        saved = {}
    portable = settings.portable(saved)
    if portable != saved:
        copies[SETTINGS] = SideFile(SETTINGS, json_bytes(portable))
    return list(copies.values())


def packaged(found: Found, owner: Owner, *, rewrite: bool) -> Package:
    """The tokenizer, held against its model. With `rewrite`, in the form that transformers 4 and 5 read alike."""
    main, files = found.main, found.files
    can_check = main in _READERS and bool(owner.rows)
    can_rewrite = main in _READERS or main == MODEL
    _require_its_code(found)
    if found.has_own_code and main == MODEL and llama3.matches(files[MODEL]):  # its special tokens are in that code
        can_rewrite = False
    if main is None or not (can_check or (rewrite and can_rewrite)):
        return unread(files)

    file, notes = files[main], list[Note]()
    _require_room(main, file, owner.rows)
    if main != MODEL:
        vocabulary = _READERS[main](file)
    elif llama3.matches(file):
        vocabulary = llama3.read_vocabulary(file, since_3_1=owner.is_llama_3_1)
        if vocabulary.size != llama3.SIZE:
            if vocabulary.size != owner.rows:
                cause = f"it is a tiktoken table, and with Llama 3's special tokens it would have {vocabulary.size:,}"
                return Package(obstacle=f"{cause} tokens, which is not the embedding's size")
            notes.append(
                Note(
                    "tokenizer",
                    f"{file} records no special tokens and no rule for splitting words: Llama 3's were assumed.",
                )
            )
    else:
        vocabulary = sentencepiece.read_vocabulary(file)

    declared = settings.read_declared(files)
    tokens = special_tokens(declared, vocabulary, owner.stated)
    notes += _check_size(file, vocabulary, tokens, owner.rows)
    if found.has_own_code or (main == MODEL and _is_saved_by_transformers(files, declared)):
        rewrite = False
    obstacle = _obstacle(found, vocabulary, declared) if rewrite else None
    if obstacle:
        side_files = []
    elif rewrite:
        side_files = _rewritten(main, files, owner, declared, tokens)
    else:
        side_files = as_they_are(files)
    runnable = None if vocabulary.obstacle else _runnable(main, files, owner, declared, tokens)
    package = Package(
        files=side_files,
        token_ids=_token_ids(vocabulary, tokens, owner),
        size=vocabulary.size,
        memory=vocabulary.memory,
        notes=notes,
        obstacle=obstacle,
        doubt=_doubt(vocabulary, owner.rows),
        runnable=Runnable(runnable, vocabulary.loading_memory) if runnable else None,
    )
    return _with_appended(package, file, vocabulary, owner, rewritten=rewrite) if owner.appended else package


def unread(files: dict[str, File]) -> Package:
    """The files as they are. A tokenizer.json must still be whole, where the budget has room to see that."""
    fits = FAST in files and files[FAST].size <= min(_LARGEST_TO_CHECK, allowance.room())
    if fits:
        fast.require_sound(files[FAST])
    return Package(files=as_they_are(files))


def _require_its_code(found: Found) -> None:
    """Without it, only a tokenizer.json can be loaded."""
    missing = [name for name in named_modules(auto_map_of(found.files)) if name not in found.files]
    if missing and FAST not in found.files:
        cause = f"names the tokenizer's own code, {missing[0]}, which is not in its folder"
        raise ConfigError(found.files[SETTINGS], cause, "Fetch that file too, or give another --tokenizer.")


def _with_appended(package: Package, file: File, vocabulary: Vocabulary, owner: Owner, *, rewritten: bool) -> Package:
    """With the tokens that Megatron's SentencePieceTokenizer appends. They have rows, and one ends documents."""
    added: dict[str, int] = {}
    for token in owner.appended:
        role = _STANDING_IN.get(token, "")
        has_its_own = vocabulary.roles.get(role, any(each in vocabulary.ids for each in SPELLINGS.get(role, ())))
        if token not in vocabulary.ids and not has_its_own:
            added[token] = vocabulary.size + len(added)
    size, ids = vocabulary.size + len(added), vocabulary.ids | added
    if owner.rows and size > owner.rows:
        cause = f"has {size:,} tokens with those that Megatron appended, but vocab_size is {owner.rows:,}"
        raise ConfigError(file, cause, f"Give the run's own --tokenizer, or --set vocab_size={size}")
    roles = {role: token for role, token in (("eos", "<EOD>"), ("pad", "<PAD>")) if token in ids}

    def extended(side: SideFile) -> SideFile:
        if side.name == FAST:
            return replace(side, make=partial(fast.with_added_tokens, side.make, added))
        if side.name == SETTINGS:
            named = {f"{role}_token": token for role, token in roles.items()}
            return SideFile(SETTINGS, json_bytes(json.loads(b"".join(side.blocks())) | named))
        return side

    return replace(
        package,
        files=list(map(extended, package.files)) if rewritten else package.files,
        token_ids=package.token_ids | {f"{role}_token_id": ids[token] for role, token in roles.items()},
        size=size,
    )


def _require_room(main: str, file: File, rows: int | None) -> None:
    """Refuse a budget that reading it would pass. It has about as many tokens as the embedding has rows."""
    memory_for: Callable[[File, int], int] = fast.memory_for
    if main == MODEL:
        memory_for = llama3.memory_for if llama3.matches(file) else sentencepiece.memory_for
    most = min(rows or file.size, file.size // _SHORTEST_ENTRY)
    fewest = int(most * (1 - _USUAL_PADDING_SHARE)) if rows else 0
    least = memory_for(file, fewest)
    allowance.require(file, least, later=memory_for(file, most) - least, other_way=", or --tokenizer none")


def _runnable(
    main: str, files: dict[str, File], owner: Owner, declared: dict[str, Any], tokens: dict[str, str]
) -> SideFile | None:
    file, framing = files[main], _framing(owner, declared, tokens)
    if main == FAST:
        return SideFile(FAST, file, fast.with_prefix_space if declared.get("add_prefix_space") is True else None)
    if main != VOCABULARY:
        return SideFile(FAST, file, _maker(main, file, owner, framing))
    if MERGES in files and byte_pairs.is_known(declared):
        return SideFile(FAST, file, partial(byte_pairs.tokenizer_json, files[MERGES], declared, tokens))
    return None


def _is_saved_by_transformers(files: dict[str, File], declared: dict[str, Any]) -> bool:
    """Its class and its added tokens then say how a tokenizer.model was used, and it loads as it is."""
    return settings.CLASS in declared or "added_tokens_decoder" in declared or ADDED_TOKENS in files


def _obstacle(found: Found, vocabulary: Vocabulary, declared: dict[str, Any]) -> str | None:
    if found.main == VOCABULARY and MERGES not in found.files and settings.CLASS not in declared:
        return f"it has no {MERGES} beside it"
    return vocabulary.obstacle


def _check_size(file: File, vocabulary: Vocabulary, tokens: dict[str, str], rows: int | None) -> list[Note]:
    """Refuses tokens past the embedding, except one that only pads, of which it returns a note."""
    if not rows or vocabulary.size <= rows:
        return []
    beyond = [token for token, number in vocabulary.ids.items() if number >= rows]
    if beyond == [tokens.get("pad")] and list(tokens.values()).count(beyond[0]) == 1:
        return [
            Note(
                "tokenizer",
                f"The tokenizer's pad token lies past the embedding's {rows:,} rows, so the model cannot take it.",
            )
        ]
    cause = f"the tokenizer has {vocabulary.size:,} tokens, but the embedding has only {rows:,} rows"
    raise ConfigError(file, cause, "Give the model's own --tokenizer, or --tokenizer none.")


def _doubt(vocabulary: Vocabulary, rows: int | None) -> str | None:
    if rows and rows - vocabulary.size > max(_USUAL_PADDING, rows * _USUAL_PADDING_SHARE):
        return f"it has only {vocabulary.size:,} tokens for the embedding's {rows:,} rows"
    return None


def _token_ids(vocabulary: Vocabulary, tokens: dict[str, str], owner: Owner) -> dict[str, int | list[int]]:
    ids: dict[str, int | list[int]] = {}
    for role, token in tokens.items():
        if role != "unk" and (not owner.rows or vocabulary.ids[token] < owner.rows):
            ids[f"{role}_token_id"] = vocabulary.ids[token]
    end, stated_end = ids.get("eos_token_id"), owner.stated.get("eos_token_id")
    is_chosen = end == stated_end or (isinstance(stated_end, list) and end in stated_end)
    if end in vocabulary.stops and not is_chosen:
        ids["eos_token_id"] = list(vocabulary.stops)
    return ids


def _rewritten(
    main: str, files: dict[str, File], owner: Owner, declared: dict[str, Any], tokens: dict[str, str]
) -> list[SideFile]:
    file = files[main]
    if owner.is_gpt2:
        declared = declared | _gpt2_length(owner)
        if tokens.get("eos") == _GPT2_END_OF_TEXT and "unk" not in tokens:  # as GPT-2's own has it
            tokens = tokens | {"unk": _GPT2_END_OF_TEXT}
    replaced = {LLMC, META, SPECIAL_TOKENS}
    if main == MODEL and llama3.matches(file):  # under that name, other tools take it for SentencePiece's and fail
        replaced.add(MODEL)
    written = {name: SideFile(name, source) for name, source in files.items() if name not in replaced}
    if main == VOCABULARY:
        written[SETTINGS] = SideFile(SETTINGS, json_bytes(settings.for_vocab_json(declared, tokens)))
    else:
        written[SETTINGS] = SideFile(SETTINGS, json_bytes(settings.for_tokenizer_json(declared, tokens)))
        written[FAST] = SideFile(FAST, file, _maker(main, file, owner, _framing(owner, declared, tokens)))
    return list(written.values())


def _gpt2_length(owner: Owner) -> dict[str, int]:
    """Without it, truncation does nothing, and a long text runs past the position embedding."""
    length = owner.stated.get("n_positions")
    return {"model_max_length": length} if isinstance(length, int) else {}


def _framing(owner: Owner, declared: dict[str, Any], tokens: dict[str, str]) -> Framing:
    """A tokenizer.model does not say what frames a text. Llama's trainers begin each with a token, and GPT-2's none."""
    begins = "bos" in tokens and declared.get("add_bos_token", not owner.is_gpt2)
    ends = "eos" in tokens and declared.get("add_eos_token")
    return Framing(before=(tokens["bos"],) if begins else (), after=(tokens["eos"],) if ends else ())


def _maker(main: str, file: File, owner: Owner, framing: Framing) -> Callable[[File], bytes | bytearray]:
    """What makes tokenizer.json from the main file. It runs only when that is written, so that plans stay quick."""
    if main == FAST:
        return fast.with_string_merges
    if main == LLMC:
        return llmc.tokenizer_json
    if main == META:
        return characters.tokenizer_json
    if llama3.matches(file):
        return partial(llama3.tokenizer_json, since_3_1=owner.is_llama_3_1, framing=framing)
    return partial(sentencepiece.tokenizer_json, framing=framing)
