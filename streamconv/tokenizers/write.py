"""Plan a tokenizer's output files, and the token ids that the configs must agree with."""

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
from streamconv.memory import guard
from streamconv.storage.documents import json_bytes, read_document
from streamconv.support.text import MiB
from streamconv.tokenizers import tokenizer_config
from streamconv.tokenizers.contents import (
    ADDED_TOKENS,
    LLMC_TOKENIZER,
    MERGES,
    META_PKL,
    SPECIAL_TOKENS,
    TIKTOKEN_MODEL,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    TOKENIZER_MODEL,
    VOCAB_JSON,
    TokenizerFiles,
    Vocabulary,
)
from streamconv.tokenizers.formats import chars, hf_json, llmc, sentencepiece, tiktoken
from streamconv.tokenizers.formats.hf_json import Framing
from streamconv.tokenizers.search import auto_map_of
from streamconv.tokenizers.spare_tokens import Provenance, check_size
from streamconv.tokenizers.tokenizer_config import SPELLINGS, special_tokens

_READERS = {
    VOCAB_JSON: hf_json.read_plain_vocabulary,
    LLMC_TOKENIZER: llmc.read_vocabulary,
    META_PKL: chars.read_vocabulary,
}
_GPT2_END_OF_TEXT = "<|endoftext|>"
# An embedding is padded by up to this many rows, or this share of its rows. More suggests another tokenizer.
_USUAL_PADDING, _USUAL_PADDING_SHARE = 256, 1 / 8
_STANDING_IN = {"<PAD>": "pad", "<BOS>": "bos", "<EOS>": "eos"}  # appended only where the file has no such token
_LARGEST_TO_CHECK = 48 * MiB  # of a file that is only copied
_SHORTEST_ENTRY = 12  # the bytes of a token in any tokenizer's file, on average


class TokenizedModel(Struct, frozen=True, kw_only=True):
    """The facts about a model that its tokenizer is checked against and written for."""

    model_type: str | None
    stated: Mapping[str, Any]  # its config
    rows: int | None  # of its embedding
    appended: tuple[str, ...] = ()  # the tokens that its trainer put after the file's own
    provenance: Provenance | None = None  # None if rows were cut from its embedding, which may have been a token's

    @property
    def is_gpt2(self) -> bool:
        return self.model_type == "gpt2"

    @property
    def is_llama_3_1(self) -> bool:
        """Whether it is Llama 3.1 or later. Only its RoPE scaling distinguishes it from Llama 3."""
        tables = (self.stated.get(key) for key in ("rope_scaling", "rope_parameters"))
        return any(isinstance(table, dict) and table.get("rope_type") == "llama3" for table in tables)


class Runnable(Struct, frozen=True):
    """A tokenizer.json for `sample` to run. It gives the tokenizer's ids even if the output has no such file."""

    file: SideFile
    loading_memory: int
    found: TokenizerFiles  # what it is made from
    roles: dict[str, str]  # the tokens for "bos", "eos", "pad" and "unk"
    table: dict[str, int] | None  # its model's tokens, if they have been parsed and kept


class TokenizerOutput(Struct, frozen=True, kw_only=True):
    """The files to write for a tokenizer, and what was found when it was checked against the model."""

    files: list[SideFile] = []
    token_ids: dict[str, int | list[int]] = {}  # under config.json's keys
    size: int | None = None  # the number of its tokens, if it was read
    memory: int = 0
    notes: list[Note] = []
    obstacle: str | None = None  # why it cannot be written correctly; there are then no files
    doubt: str | None = None  # why it may be another model's
    runnable: Runnable | None = None


def plan_output(
    found: TokenizerFiles, model: TokenizedModel, *, rewrite: bool, to_embed: bool = False
) -> TokenizerOutput:
    """Check the tokenizer against its model, and plan its files.

    With `rewrite`, they are written in the form that transformers 4 and 5 read alike. Otherwise they are copied.
    `to_embed` is for a GGUF file, as in `hf_json.read_vocabulary`.
    """
    if found.obstacle:
        return TokenizerOutput(obstacle=found.obstacle)
    main, files = found.main, found.files
    readers = _READERS | {TOKENIZER_JSON: partial(hf_json.read_vocabulary, to_embed=to_embed)}
    if main == TIKTOKEN_MODEL and (
        kimi := tiktoken.kimi_rules(files[main], files, tokenizer_config.read_declared(files))
    ):
        readers[main] = partial(tiktoken.read_vocabulary, rules=kimi)
    can_check = main in readers and bool(model.rows)
    can_rewrite = main in readers or main == TOKENIZER_MODEL
    _require_its_code(found)
    if (
        found.has_own_code and main == TOKENIZER_MODEL and tiktoken.matches(files[TOKENIZER_MODEL])
    ):  # its special tokens are in that code
        can_rewrite = False
    if main is None or not (can_check or (rewrite and can_rewrite)):
        return plan_copy(files)

    file, notes = files[main], list[Note]()
    _require_room(main, file, model.rows, is_optional=not to_embed)
    if main != TOKENIZER_MODEL:
        vocabulary = readers[main](file)
    elif tiktoken.matches(file):
        vocabulary = tiktoken.read_vocabulary(file, tiktoken.llama3_rules(since_3_1=model.is_llama_3_1))
        if vocabulary.size != tiktoken.SIZE:
            if vocabulary.size != model.rows:
                cause = f"with Llama 3's special tokens, this tiktoken file would have {vocabulary.size:,}"
                return TokenizerOutput(
                    obstacle=f"{cause} tokens, which differs from the number of rows in the embedding"
                )
            notes.append(
                Note(
                    "tokenizer",
                    f"{file} does not record its special tokens or its pre-tokenizer, so Llama 3's were assumed.",
                )
            )
    else:
        vocabulary = sentencepiece.read_vocabulary(file)

    declared = tokenizer_config.read_declared(files)
    tokens = special_tokens(declared, vocabulary, model.stated)
    if model.rows:
        notes += check_size(found, vocabulary, tokens, model.rows, model.provenance)
    if found.has_own_code or (main == TOKENIZER_MODEL and _is_saved_by_transformers(files, declared)):
        rewrite = False
    obstacle = _obstacle(found, vocabulary, declared) if rewrite else None
    if obstacle:
        side_files = []
    elif rewrite:
        side_files = _rewritten(main, files, model, declared, tokens)
    else:
        side_files = _copies(files)
    runnable = None if vocabulary.obstacle else _runnable(main, files, model, declared, tokens)
    output = TokenizerOutput(
        files=side_files,
        token_ids=_token_ids(vocabulary, tokens, model),
        size=vocabulary.size,
        memory=max(vocabulary.memory + (file.size if found.is_rebuilt else 0), found.rebuilding_memory),
        notes=notes,
        obstacle=obstacle,
        doubt=None if found.is_rebuilt else _doubt(vocabulary, model.rows),
        runnable=Runnable(runnable, vocabulary.loading_memory, found, tokens, vocabulary.table) if runnable else None,
    )
    return _with_appended(output, file, vocabulary, model, rewritten=rewrite) if model.appended else output


def plan_copy(files: dict[str, File]) -> TokenizerOutput:
    """Plan a copy of the files. A damaged tokenizer.json is refused, if the memory budget allows parsing it."""
    fits = TOKENIZER_JSON in files and files[TOKENIZER_JSON].size <= min(_LARGEST_TO_CHECK, guard.room())
    if fits:
        hf_json.validate(files[TOKENIZER_JSON])
    return TokenizerOutput(files=_copies(files))


def _copies(files: dict[str, File]) -> list[SideFile]:
    """Copy the files, fixing only what transformers could not load."""
    copies = {name: SideFile(name, file) for name, file in files.items()}
    if TOKENIZER_JSON in files and hf_json.has_byte_order_mark(
        files[TOKENIZER_JSON]
    ):  # which the tokenizers package rejects
        copies[TOKENIZER_JSON] = SideFile(TOKENIZER_JSON, files[TOKENIZER_JSON], hf_json.read_without_byte_order_mark)
    try:
        saved = read_document(files[TOKENIZER_CONFIG]) if TOKENIZER_CONFIG in files else {}
    except StreamconvError:  # what we cannot read, we cannot fix
        saved = {}
    portable = tokenizer_config.portable(saved)
    if portable != saved:
        copies[TOKENIZER_CONFIG] = SideFile(TOKENIZER_CONFIG, json_bytes(portable))
    return list(copies.values())


def _require_its_code(found: TokenizerFiles) -> None:
    """Refuse a custom tokenizer whose code is missing, unless it has a tokenizer.json, which loads without it."""
    missing = [name for name in named_modules(auto_map_of(found.files)) if name not in found.files]
    if missing and TOKENIZER_JSON not in found.files:
        cause = f"the tokenizer needs the custom code in {missing[0]}, which is not in its folder"
        raise ConfigError(
            found.files[TOKENIZER_CONFIG], cause, "Download that file into the folder, or pass a different --tokenizer."
        )


def _with_appended(
    output: TokenizerOutput, file: File, vocabulary: Vocabulary, model: TokenizedModel, *, rewritten: bool
) -> TokenizerOutput:
    """Add the tokens that Megatron's SentencePieceTokenizer appends. They have embedding rows, and <EOD> is eos."""
    added: dict[str, int] = {}
    for token in model.appended:
        role = _STANDING_IN.get(token, "")
        has_its_own = vocabulary.roles.get(role, any(each in vocabulary.ids for each in SPELLINGS.get(role, ())))
        if token not in vocabulary.ids and not has_its_own:
            added[token] = vocabulary.size + len(added)
    size, ids = vocabulary.size + len(added), vocabulary.ids | added
    if model.rows and size > model.rows:
        cause = (
            f"the tokenizer has {size:,} tokens, counting those that Megatron appended, "
            f"but vocab_size is {model.rows:,}"
        )
        raise ConfigError(
            file, cause, f"Pass the tokenizer that the run used as --tokenizer, or add --set vocab_size={size}"
        )
    roles = {role: token for role, token in (("eos", "<EOD>"), ("pad", "<PAD>")) if token in ids}

    def extended(side: SideFile) -> SideFile:
        if side.name == TOKENIZER_JSON:
            return replace(side, make=partial(hf_json.with_added_tokens, side.make, added))
        if side.name == TOKENIZER_CONFIG:
            named = {f"{role}_token": token for role, token in roles.items()}
            return SideFile(TOKENIZER_CONFIG, json_bytes(json.loads(b"".join(side.blocks())) | named))
        return side

    runnable = output.runnable
    return replace(
        output,
        runnable=runnable and replace(runnable, file=extended(runnable.file), roles=runnable.roles | roles),
        files=list(map(extended, output.files)) if rewritten else output.files,
        token_ids=output.token_ids | {f"{role}_token_id": ids[token] for role, token in roles.items()},
        size=size,
    )


def _require_room(main: str, file: File, rows: int | None, *, is_optional: bool) -> None:
    """Refuse a budget that is too small to read the file. The embedding's rows estimate its number of tokens."""
    memory_for: Callable[[File, int], int] = hf_json.memory_for
    if main in (TOKENIZER_MODEL, TIKTOKEN_MODEL):
        memory_for = tiktoken.memory_for if tiktoken.matches(file) else sentencepiece.memory_for
    most = min(rows or file.size, file.size // _SHORTEST_ENTRY)
    fewest = int(most * (1 - _USUAL_PADDING_SHARE)) if rows else 0
    least = memory_for(file, fewest)
    other_way = ", or --tokenizer none" if is_optional else ""
    guard.require(file, least, later=memory_for(file, most) - least, other_way=other_way)


def _runnable(
    main: str, files: dict[str, File], model: TokenizedModel, declared: dict[str, Any], tokens: dict[str, str]
) -> SideFile | None:
    file, framing = files[main], _framing(model, declared, tokens)
    if main == TOKENIZER_JSON:
        return SideFile(
            TOKENIZER_JSON, file, hf_json.with_prefix_space if declared.get("add_prefix_space") is True else None
        )
    if main == TIKTOKEN_MODEL:  # its code puts nothing around a text
        rules = tiktoken.kimi_rules(file, files, declared)
        return rules and SideFile(
            TOKENIZER_JSON, file, partial(tiktoken.tokenizer_json, rules=rules, framing=Framing())
        )
    if main != VOCAB_JSON:
        return SideFile(TOKENIZER_JSON, file, _maker(main, file, model, framing))
    if str(model.model_type).startswith("qwen"):  # AutoTokenizer's choice, where no class is named
        declared = {tokenizer_config.CLASS: "Qwen2Tokenizer"} | declared
    if MERGES in files and hf_json.knows_word_splitting(declared):
        return SideFile(TOKENIZER_JSON, file, partial(hf_json.from_vocab_and_merges, files[MERGES], declared, tokens))
    return None


def _is_saved_by_transformers(files: dict[str, File], declared: dict[str, Any]) -> bool:
    """Whether transformers saved this tokenizer.model, with a class or added tokens. It then loads as it is."""
    return tokenizer_config.CLASS in declared or "added_tokens_decoder" in declared or ADDED_TOKENS in files


def _obstacle(found: TokenizerFiles, vocabulary: Vocabulary, declared: dict[str, Any]) -> str | None:
    if found.main == VOCAB_JSON and MERGES not in found.files and tokenizer_config.CLASS not in declared:
        return f"{MERGES} is missing from the tokenizer's folder"
    return vocabulary.obstacle


def _doubt(vocabulary: Vocabulary, rows: int | None) -> str | None:
    if rows and rows - vocabulary.size > max(_USUAL_PADDING, rows * _USUAL_PADDING_SHARE):
        return f"it has only {vocabulary.size:,} tokens, but the embedding has {rows:,} rows"
    return None


def _token_ids(vocabulary: Vocabulary, tokens: dict[str, str], model: TokenizedModel) -> dict[str, int | list[int]]:
    ids: dict[str, int | list[int]] = {}
    for role, token in tokens.items():
        if role != "unk" and (not model.rows or vocabulary.ids[token] < model.rows):
            ids[f"{role}_token_id"] = vocabulary.ids[token]
    end, stated_end = ids.get("eos_token_id"), model.stated.get("eos_token_id")
    is_chosen = end == stated_end or (isinstance(stated_end, list) and end in stated_end)
    if end in vocabulary.stops and not is_chosen:
        ids["eos_token_id"] = list(vocabulary.stops)
    return ids


def _rewritten(
    main: str, files: dict[str, File], model: TokenizedModel, declared: dict[str, Any], tokens: dict[str, str]
) -> list[SideFile]:
    file = files[main]
    if model.is_gpt2:
        declared = declared | _gpt2_length(model)
        if tokens.get("eos") == _GPT2_END_OF_TEXT and "unk" not in tokens:  # as GPT-2's own has it
            tokens = tokens | {"unk": _GPT2_END_OF_TEXT}
    replaced = {LLMC_TOKENIZER, META_PKL, SPECIAL_TOKENS}
    if main == TOKENIZER_MODEL and tiktoken.matches(
        file
    ):  # under that name, other tools take it for SentencePiece's and fail
        replaced.add(TOKENIZER_MODEL)
    written = {name: SideFile(name, source) for name, source in files.items() if name not in replaced}
    if main == VOCAB_JSON:
        written[TOKENIZER_CONFIG] = SideFile(
            TOKENIZER_CONFIG, json_bytes(tokenizer_config.for_vocab_json(declared, tokens))
        )
    else:
        written[TOKENIZER_CONFIG] = SideFile(
            TOKENIZER_CONFIG, json_bytes(tokenizer_config.for_tokenizer_json(declared, tokens))
        )
        written[TOKENIZER_JSON] = SideFile(
            TOKENIZER_JSON, file, _maker(main, file, model, _framing(model, declared, tokens))
        )
    return list(written.values())


def _gpt2_length(model: TokenizedModel) -> dict[str, int]:
    """The `model_max_length` setting. Without it, truncation does nothing and a long text overruns the positions."""
    length = model.stated.get("n_positions")
    return {"model_max_length": length} if isinstance(length, int) else {}


def _framing(model: TokenizedModel, declared: dict[str, Any], tokens: dict[str, str]) -> Framing:
    """The bos and eos tokens around each text, which tokenizer.model does not record. By default, GPT-2 has none."""
    begins = "bos" in tokens and declared.get("add_bos_token", not model.is_gpt2)
    ends = "eos" in tokens and declared.get("add_eos_token")
    return Framing(before=(tokens["bos"],) if begins else (), after=(tokens["eos"],) if ends else ())


def _maker(main: str, file: File, model: TokenizedModel, framing: Framing) -> Callable[[File], bytes | bytearray]:
    """The function that converts the main file to tokenizer.json. It runs only on writing, so planning stays fast."""
    if main == TOKENIZER_JSON:
        return hf_json.with_string_merges
    if main == LLMC_TOKENIZER:
        return llmc.tokenizer_json
    if main == META_PKL:
        return chars.tokenizer_json
    if tiktoken.matches(file):
        rules = tiktoken.llama3_rules(since_3_1=model.is_llama_3_1)
        return partial(tiktoken.tokenizer_json, rules=rules, framing=framing)
    return partial(sentencepiece.tokenizer_json, framing=framing)
