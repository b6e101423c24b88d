"""The tokenizer's files in the output, and the token ids that the configs must agree with."""

from typing import Any, NamedTuple

from streamconv.core.files import File
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.storage.documents import json_bytes, read_document
from streamconv.support.privacy import scrubbed
from streamconv.tokenizers import fast, llmc
from streamconv.tokenizers.finding import FAST, LLMC, SETTINGS, SPECIAL_TOKENS, VOCABULARY
from streamconv.tokenizers.special import SPELLINGS, special_tokens

# The one class that takes tokenizer.json at its word in transformers 4 and 5. Others add or change tokens.
_GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
_READERS = {FAST: fast.read_vocabulary, LLMC: llmc.read_vocabulary, VOCABULARY: fast.read_plain_vocabulary}
_MAKERS = {FAST: fast.with_string_merges, LLMC: llmc.tokenizer_json}
_BYTES_A_TOKEN = {FAST: 200, LLMC: 400, VOCABULARY: 200}


class Package(NamedTuple):
    files: list[SideFile]
    token_ids: dict[str, int]  # under config.json's keys
    memory: int


def package(files: dict[str, File], *, rows: int | None, stated: dict[str, Any], verbatim: bool) -> Package:
    """`rows` is the embedding's size, and `stated` the model's config. `verbatim` changes only what would not load."""
    settings = read_document(files[SETTINGS]) if SETTINGS in files else {}
    side_files = {name: SideFile(name, file) for name, file in files.items() if name != LLMC}
    if (portable := _portable(settings)) != settings:
        side_files[SETTINGS] = SideFile(SETTINGS, json_bytes(portable))
    main = next((name for name in _READERS if name in files), None)
    if main is None or (verbatim and not rows and main != LLMC):
        return Package(list(side_files.values()), {}, 0)

    vocabulary = _READERS[main](files[main])
    size = 1 + max(vocabulary.ids.values(), default=-1)
    if rows and size > rows:
        cause = f"the tokenizer has {size:,} tokens, but the embedding has only {rows:,} rows"
        raise ConfigError(files[main], cause, "Give the model's own --tokenizer, or --tokenizer none.")
    declared = read_document(files[SPECIAL_TOKENS]) if SPECIAL_TOKENS in files else {}
    declared |= {key: value for key, value in portable.items() if value is not None or key not in declared}
    tokens = special_tokens(declared, vocabulary, stated)
    if main == LLMC or (main == FAST and not verbatim):
        side_files.pop(SPECIAL_TOKENS, None)
        side_files[SETTINGS] = SideFile(SETTINGS, json_bytes(_settings(declared, tokens)))
        side_files[FAST] = SideFile(FAST, files[main], _MAKERS[main])
    ids = {f"{role}_token_id": vocabulary.ids[token] for role, token in tokens.items() if role != "unk"}
    return Package(list(side_files.values()), ids, 2 * files[main].size + _BYTES_A_TOKEN[main] * len(vocabulary.ids))


def _settings(declared: dict[str, Any], tokens: dict[str, str]) -> dict[str, Any]:
    kept = {key: value for key, value in declared.items() if key.removesuffix("_token") not in (*SPELLINGS, "auto_map")}
    # Only a model's own class acts on these flags, so a tokenizer that relies on them keeps its class.
    own_class = "tokenizer_class" in kept and (kept.get("add_bos_token") or kept.get("add_eos_token"))
    named = {f"{role}_token": token for role, token in tokens.items()}
    return {"clean_up_tokenization_spaces": False} | kept | ({} if own_class else _GENERIC) | named


def _portable(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the saver's paths, and without what transformers 5 saves and 4 cannot read."""
    settings = scrubbed(settings)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings = {"model_input_names": _GENERIC["model_input_names"]} | settings
        settings["tokenizer_class"] = _GENERIC["tokenizer_class"]
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings
