"""The tokenizer with which a model is run: by `sample`, or by llama.cpp from the keys of a GGUF file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from streamconv.core.config import TOKEN_IDS, Basis, Config, as_ids
from streamconv.core.file_names import CONFIG
from streamconv.core.files import File
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.model.model import Model
from streamconv.options import Options
from streamconv.outputs.copied_files import Brought, brought_by_adapter, require_tokens_for_new_rows
from streamconv.outputs.side_file_edits import redacted_files
from streamconv.outputs.side_files import generation_file, tokenizer_of, tokenizer_spec, with_token_ids
from streamconv.outputs.writer import WriteJob
from streamconv.storage.documents import read_document
from streamconv.support.text import suggestion
from streamconv.tokenizers import chat_templates
from streamconv.tokenizers.contents import TOKENIZER_CONFIG, TOKENIZER_JSON, VOCABULARIES
from streamconv.tokenizers.select import Tokenizer, Use
from streamconv.tokenizers.write import Runnable

if TYPE_CHECKING:
    from streamconv.formats.gguf.header import Keys

GIVE_A_TOKENIZER = (
    f"Set --tokenizer to the model's {TOKENIZER_JSON}, its folder or a model id on the hub. Or set --config to the "
    "base model's folder or URL, which also supplies the generation config."
)
# The keys of tokenizer_config.json that have a counterpart in a GGUF file, and the types that --set may give them.
_SETTABLE: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("add_bos_token", "add_eos_token", "add_prefix_space"), (bool,)),
    **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), (str, type(None))),
    chat_templates.KEY: (str, list, dict, type(None)),
}


class ModelsTokenizer(NamedTuple):
    """The tokenizer with which a model is run."""

    origin: str
    runnable: Runnable
    size: int | None  # the number of its tokens
    memory: int  # that parsing it takes
    ids: dict[str, Any]  # under config.json's keys
    notes: list[Note]


class EmbeddedTokenizer(NamedTuple):
    """A tokenizer as the keys of a GGUF file."""

    keys: Keys
    origin: str
    config: Config  # the model's, with the tokenizer's ids
    inputs: list[File]
    notes: list[Note]
    memory: int  # the peak bytes for making it


class _ChosenTokenizer(NamedTuple):
    tokenizer: Tokenizer
    config: Config  # the model's, with the tokenizer's ids
    brought: Brought
    generation: File | None
    is_named: bool  # by --tokenizer, or by an adapter's folder

    def stops(self) -> list[Any]:
        """The ids at which the generation config stops."""
        return as_ids(read_document(self.generation).get("eos_token_id")) if self.generation else []


def runnable_tokenizer(model: Model, options: Options) -> ModelsTokenizer:
    """Return the tokenizer for `sample`, and refuse a model that has none."""
    choice = _choose(model, options, Use.BUILT, online=True)
    tokenizer, runnable = choice.tokenizer, _runnable(model, choice.tokenizer)
    ids = {key: [*as_ids(choice.config.get(key))] for key in TOKEN_IDS}
    ids["eos_token_id"] += choice.stops()
    return ModelsTokenizer(runnable.found.origin, runnable, tokenizer.size, tokenizer.memory, ids, tokenizer.notes)


def embedded_tokenizer(job: WriteJob) -> EmbeddedTokenizer:
    """Return the `tokenizer.*` keys of a GGUF file. Refuse a model that has no tokenizer that llama.cpp can run."""
    from streamconv.tokenizers.gguf.loaded import LoadedTokenizer
    from streamconv.tokenizers.gguf.write import StatedIds, tokenizer_keys

    model, assigned = job.model, _assigned(job.options)
    if unchanged := None if assigned else _passed_through(job):
        return unchanged
    choice = _choose(model, job.options, Use.EMBEDDED, online=job.online)
    tokenizer, config, brought = choice.tokenizer, choice.config, choice.brought
    if not choice.is_named:
        with advising(
            "Pass the tokenizer that was used in training as --tokenizer. If the new rows are padding, pass the base "
            "model's."
        ):
            require_tokens_for_new_rows(model, tokenizer)
    if tokenizer.origin and not tokenizer.inputs:
        if job.scans_in_full:  # `verify`, which fetches nothing either
            cause = f"the tokenizer is not available locally: {tokenizer.origin}"
            raise ConfigError(model.source.where, cause, GIVE_A_TOKENIZER)
        note = Note("tokenizer", "The size does not include the tokenizer, which convert will download.")
        return EmbeddedTokenizer({}, tokenizer.origin, config, [], [note], 0)

    loaded = LoadedTokenizer(_runnable(model, tokenizer), assigned, config["vocab_size"])
    files = {name: file for name, file in loaded.files.items() if name not in brought.outdated} | brought.files
    if chat_templates.KEY in assigned:
        templates = chat_templates.by_name("--set", assigned[chat_templates.KEY])
    else:
        templates = chat_templates.read_templates(loaded.origin, files, loaded.declared)
    _require_no_credential(loaded.origin, templates)
    by_role = {key.removesuffix("_token_id"): [as_ids(config.get(key))] for key in TOKEN_IDS}
    by_user = frozenset(role for role in by_role if config.basis(f"{role}_token_id") is Basis.SET)
    if "eos" not in by_user:
        by_role["eos"].append(choice.stops())
    written = tokenizer_keys(loaded, config["vocab_size"], StatedIds(by_role, by_user), templates)
    inputs = [*tokenizer.inputs.values(), *brought.files.values(), *filter(None, [choice.generation])]
    notes = tokenizer.notes + brought.notes + written.notes
    memory = max(tokenizer.memory, loaded.memory)
    return EmbeddedTokenizer(written.keys, loaded.origin, config, list(dict.fromkeys(inputs)), notes, memory)


def _choose(model: Model, options: Options, use: Use, *, online: bool) -> _ChosenTokenizer:
    checkpoint, spec = model.source.checkpoint, tokenizer_spec(model, options)
    folder, is_named = checkpoint.folder_with(*VOCABULARIES), spec is not None
    brought = brought_by_adapter(model, options, has_tokenizer=is_named)
    is_hf_folder = model.hf_config and model.layout and model.layout.is_hf and checkpoint.tokenizer_keys is None
    if spec is None and is_hf_folder and any(map(folder.has, VOCABULARIES)):
        spec = folder  # transformers would take it, whatever its size
    with advising(GIVE_A_TOKENIZER):
        tokenizer = tokenizer_of(model, spec, use, online=online)
    generation = generation_file(model, brought)
    return _ChosenTokenizer(tokenizer, with_token_ids(model.config, tokenizer), brought, generation, is_named)


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """Replace advice that is for a folder, which can do without a tokenizer."""
    try:
        yield
    except ConfigError as error:
        error.advice = advice
        raise


def _runnable(model: Model, tokenizer: Tokenizer) -> Runnable:
    if tokenizer.origin is None:
        raise ConfigError(model.source.where, f"the model has no tokenizer: {tokenizer.absence}", GIVE_A_TOKENIZER)
    if tokenizer.runnable is None:
        cause = f"the tokenizers package cannot load this kind of tokenizer ({tokenizer.origin})"
        raise ConfigError(model.source.where, cause, GIVE_A_TOKENIZER)
    return tokenizer.runnable


def _passed_through(job: WriteJob) -> EmbeddedTokenizer | None:
    """The keys of a GGUF source, unless it has no tokenizer or an option changes that."""
    from streamconv.tokenizers.gguf.keys import TokenizerKeys

    model, checkpoint = job.model, job.model.source.checkpoint
    if checkpoint.tokenizer_keys is None or tokenizer_spec(model, job.options) is not None:
        return None
    given = TokenizerKeys(checkpoint.files[0], checkpoint.tokenizer_keys)
    is_changed = any(model.config.basis(key) is Basis.SET for key in TOKEN_IDS)
    if (
        is_changed
        or brought_by_adapter(model, job.options, has_tokenizer=False).files
        or given.size() != model.config["vocab_size"]
    ):
        return None
    _require_no_credential(given.origin, given.templates())
    return EmbeddedTokenizer(given.writable(), given.origin, model.config, [], [], 0)


def _assigned(options: Options) -> Mapping[str, Any]:
    """What --set changes in tokenizer_config.json. The model's config has taken what it changes in config.json."""
    if others := options.set_in_files.keys() - {TOKENIZER_CONFIG, CONFIG}:
        advice = (
            f"Use --set KEY=VALUE for a key of the model's config, or --set {TOKENIZER_CONFIG}:KEY=VALUE for the "
            "tokenizer's."
        )
        raise ConfigError("--set", f"a GGUF file does not store {min(others)}", advice)
    assigned = options.set_in_files.get(TOKENIZER_CONFIG, {})
    for key, value in assigned.items():
        if key not in _SETTABLE:
            advice = suggestion(key, _SETTABLE) + f"These keys can be set: {', '.join(_SETTABLE)}."
            raise ConfigError("--set", f"a GGUF file does not store {TOKENIZER_CONFIG}:{key}", advice)
        if not isinstance(value, _SETTABLE[key]):
            wanted = "true or false" if bool in _SETTABLE[key] else "a string or null"
            raise ConfigError("--set", f"{TOKENIZER_CONFIG}:{key} must be {wanted}", "Correct the value.")
    return assigned


def _require_no_credential(origin: str, templates: Mapping[str, str]) -> None:
    for name, text in templates.items():
        try:
            redacted_files([SideFile(chat_templates.file_name(name), text.encode())], None, in_full=True)
        except ConfigError as error:
            error.where = f"the {name} chat template of {origin}"
            raise
