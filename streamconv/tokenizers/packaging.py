"""The tokenizer's files in the output, and the token ids that the configs must agree with."""

from typing import Any, NamedTuple

from streamconv.documents import json_bytes, read_document, without_local_paths
from streamconv.errors import ConfigError
from streamconv.files import File
from streamconv.plans import SideFile
from streamconv.tokenizers import fast, llmc
from streamconv.tokenizers.finding import FAST, LLMC, SETTINGS, SPECIAL_TOKENS, Found

# The one class that takes tokenizer.json at its word in transformers 4 and 5. Others add or change tokens.
_GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
_USUAL_TOKENS = {
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]", "<|bos|>", "<|startoftext|>", "<|endoftext|>"),
    "eos": ("</s>", "<|end_of_text|>", "<eos>", "[EOS]", "<|eos|>", "<|endoftext|>"),
    "pad": ("<pad>", "[PAD]", "<|pad|>", "<|padding|>"),
    "unk": ("<unk>", "[UNK]", "<|unk|>"),
}
_BYTES_A_TOKEN = 200


class Package(NamedTuple):
    files: list[SideFile]
    token_ids: dict[str, int]  # under config.json's keys; none where the tokenizer leaves the config as it is
    memory: int


def package(found: Found, *, rows: int | None, stated_ids: dict[str, Any], verbatim: bool) -> Package:
    """`verbatim` keeps a complete tokenizer as it is, for a folder that loaders already read."""
    files = dict(found.files)
    settings = _document(files.get(SETTINGS))
    main = files.get(FAST) or files.get(LLMC)
    unchanged = main is None or (verbatim and SETTINGS in files and FAST in files)
    vocabulary, memory = fast.Vocabulary({}, {}), 0
    if main and (rows or not unchanged):
        vocabulary = fast.read_vocabulary(main) if FAST in files else _llmc_vocabulary(main)
        memory = 2 * main.size + _BYTES_A_TOKEN * len(vocabulary.ids) * (1 if FAST in files else 2)
    size = 1 + max(vocabulary.ids.values(), default=-1)
    if rows and size > rows:
        cause = f"the tokenizer has {size:,} tokens, but the embedding has only {rows:,} rows"
        raise ConfigError(main, cause, "Give the model's own --tokenizer, or --tokenizer none.")

    side_files = {name: SideFile(name, file) for name, file in files.items() if name != LLMC}
    if main is None or unchanged:
        if (mended := _portable(settings)) != settings:
            side_files[SETTINGS] = SideFile(SETTINGS, json_bytes(mended))
        return Package(list(side_files.values()), {}, memory)
    settings = _document(files.get(SPECIAL_TOKENS)) | {
        key: value for key, value in settings.items() if value is not None
    }
    tokens = _special_tokens(settings, vocabulary, stated_ids)
    kept = {key: value for key, value in _portable(settings).items() if key.removesuffix("_token") not in _USUAL_TOKENS}
    kept.pop("auto_map", None)
    document = (
        {"clean_up_tokenization_spaces": False} | kept | _GENERIC | {f"{role}_token": t for role, t in tokens.items()}
    )
    side_files.pop(SPECIAL_TOKENS, None)
    side_files[SETTINGS] = SideFile(SETTINGS, json_bytes(document))
    side_files[FAST] = SideFile(FAST, main, fast.with_string_merges if FAST in files else llmc.tokenizer_json)
    ids = {f"{role}_token_id": vocabulary.ids[token] for role, token in tokens.items() if role != "unk"}
    return Package(list(side_files.values()), ids, memory)


def _document(file: File | None) -> dict[str, Any]:
    return read_document(file) if file else {}


def _llmc_vocabulary(file: File) -> fast.Vocabulary:
    tokens, end_of_text = llmc.read_tokens(file)
    special = {llmc.spell(tokens[end_of_text]): end_of_text}
    return fast.Vocabulary({str(n): n for n in range(len(tokens))} | special, special)


def _portable(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the saver's paths, and without what transformers 5 saves and 4 cannot read."""
    settings = without_local_paths(settings)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings = {"model_input_names": _GENERIC["model_input_names"]} | settings
        settings["tokenizer_class"] = _GENERIC["tokenizer_class"]
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings


def _special_tokens(
    settings: dict[str, Any], vocabulary: fast.Vocabulary, stated_ids: dict[str, Any]
) -> dict[str, str]:
    """By the tokenizer's own settings; for a bare one, by the usual spellings and then by the config's ids."""
    declared = {role: settings.get(f"{role}_token") for role in _USUAL_TOKENS}
    declared = {role: token.get("content") if isinstance(token, dict) else token for role, token in declared.items()}
    if any(declared.values()):
        return {role: token for role, token in declared.items() if isinstance(token, str) and token in vocabulary.ids}
    by_id = {number: token for token, number in vocabulary.special.items()}
    tokens = {}
    for role, spellings in _USUAL_TOKENS.items():
        stated = stated_ids.get(f"{role}_token_id")
        usual = next((token for token in spellings if token in (vocabulary.special or vocabulary.ids)), None)
        if token := usual or (by_id.get(stated) if isinstance(stated, int) else None):
            tokens[role] = token
    return tokens
