"""Select the tokenizer that goes with the weights, and the token ids that the configs take from it."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import as_ids
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.tokenizers import search, supplied
from streamconv.tokenizers.contents import (
    LLMC_TOKENIZER,
    META_PKL,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    TOKENIZER_MODEL,
    VOCABULARIES,
    TokenizerFiles,
)
from streamconv.tokenizers.formats import chars
from streamconv.tokenizers.formats.llmc import GPT2_END_OF_TEXT
from streamconv.tokenizers.spare_tokens import Provenance
from streamconv.tokenizers.text_only import without_processor
from streamconv.tokenizers.write import Runnable, TokenizedModel, TokenizerOutput, plan_copy, plan_output

# GPT-2's own size, those below GPT-NeoX's 50,277, and the one that nanoGPT and llm.c pad it to.
GPT2_VOCABULARIES = (*range(50257, 50277), 50304)
_GPT2_IDS = {"bos_token_id": GPT2_END_OF_TEXT, "eos_token_id": GPT2_END_OF_TEXT}
_TEXT_MODELS = ("gpt2", "llama", "mistral", "mixtral")  # whose trainers' use of a tokenizer we know
_GIVE_FAST = f"Pass a {TOKENIZER_JSON} for this model as --tokenizer."
_ADD_ONE = "To add one, convert again with --tokenizer PATH_OR_HUB_ID."
_OR_THE_BASES = " For a fine-tune, --config BASE_MODEL (a folder or URL) supplies both the tokenizer and the configs."


class Use(Enum):
    """The kind of output, which decides whether the tokenizer is copied or rewritten."""

    OWN = auto()  # a folder that a library loads
    JOINED = auto()  # weights joined with a Hugging Face config, or plain tensors
    BUILT = auto()  # we write a Hugging Face config for an architecture that we know
    FOREIGN = auto()  # a trainer's layout: no default from the hub, and no note when there is none
    EMBEDDED = auto()  # a GGUF file, whose keys are made from the tokenizer.json that `BUILT` would give


_OF_AN_ARCHITECTURE = (Use.BUILT, Use.FOREIGN, Use.EMBEDDED)


class Tokenizer(Struct, frozen=True, kw_only=True):
    """The selected tokenizer: the files to write, the token ids for the configs, and notes for the summary."""

    origin: str | None
    absence: str | None  # why there is none
    files: list[SideFile]
    inputs: dict[str, File]  # that they are made from, by name
    notes: list[Note]
    memory: int
    token_ids: dict[str, int | list[int]]  # under config.json's keys; the configs must agree with these
    default_ids: dict[str, int]  # used only where the config has none
    is_default: bool  # no file gave one, so it is GPT-2's from the hub
    is_supplied: bool  # the source has none, so it is the one in the folder of --config
    size: int | None  # the number of its tokens, if it was read
    stops: list[int]  # its ids that end a text, whether or not the configs must agree with them
    runnable: Runnable | None
    replaces_own: bool  # the source folder's own tokenizer files must not be copied too


def choose_tokenizer(
    folder: Place,
    spec: str | Place | None,
    use: Use,
    *,
    model_type: str | None,
    stated: Mapping[str, Any],
    rows: int | None,
    online: bool,
    checkpoint: Checkpoint | None = None,
    supplier: Place | None = None,
    is_trimmed: bool = False,
    text_only: bool = False,
) -> Tokenizer:
    """Select a model's tokenizer, and plan its output files.

    The first of these is taken: the one that `spec` names (--tokenizer, or an adapter's folder), the one in `folder`,
    nanoGPT's meta.pkl for this `checkpoint`, the one in `supplier` (the folder of --config), and GPT-2's from the hub.
    For a GGUF file, its own takes the place of the second and third. `stated` is the model's config, and `rows` is the
    number of rows in its embedding. `is_trimmed` says that the source stores more, which were taken for padding.
    """
    is_gpt2 = model_type == "gpt2"
    may_be_gpt2s, is_supplied = is_gpt2 and stated.get("vocab_size") in GPT2_VOCABULARIES, False
    if spec == "none":
        found = TokenizerFiles("--tokenizer none was given", {})
    elif spec is not None:
        found = search.named(spec, online=online) if isinstance(spec, str) else search.in_folder(spec, gpt2=False)
    elif checkpoint and checkpoint.tokenizer_keys is not None:
        found = search.in_keys(checkpoint.files[0], checkpoint.tokenizer_keys)
        may_be_gpt2s = may_be_gpt2s and not found.obstacle
    else:
        found = search.in_folder(folder, gpt2=is_gpt2)
        may_be_characters = checkpoint and not found.usable and use in _OF_AN_ARCHITECTURE
        if checkpoint and may_be_characters and (table := _of_characters(checkpoint, rows, may_be_gpt2s=may_be_gpt2s)):
            found, may_be_gpt2s = table, False
    if spec is None and supplier and (offered := search.in_folder(supplier, gpt2=False)).usable:
        if found.usable:
            found = supplied.with_processors_templates(found, offered, supplier)
        else:
            found, folder, is_supplied = supplied.with_own_templates(offered, found), supplier, True

    provenance = None if is_trimmed else Provenance(folder=folder, is_named=isinstance(spec, str))
    model = TokenizedModel(
        model_type=model_type, stated=stated, rows=rows, appended=_appended(checkpoint), provenance=provenance
    )
    is_own = use is Use.OWN and spec is None and not is_supplied
    if spec is None and not is_supplied:
        found, output, notes = _plan_discovered(found, model, use)
    else:
        output, notes = _plan_named(found, model, use)

    default_ids, is_default = {}, False
    wants_one = spec is None and use is not Use.FOREIGN
    if not found.usable and may_be_gpt2s:
        if use in _OF_AN_ARCHITECTURE:
            default_ids = _GPT2_IDS
        if wants_one:
            default, is_default = search.gpt2_default(online=online), True
            found = replace(default, files=found.files | default.files)
            output = plan_output(found, model, rewrite=_rewrites(found, model, use))

    # A library's folder of another kind, such as an image model's, may need none.
    if wants_one and not found.usable and not notes and (not is_own or model_type in _TEXT_MODELS):
        notes.append(Note("tokenizer", f"No tokenizer: {found.origin}. {_ADD_ONE}{'' if supplier else _OR_THE_BASES}"))
    knows_end = "eos_token_id" in output.token_ids or "eos_token_id" in stated
    if use is Use.BUILT and found.main not in (None, META_PKL) and not knows_end and not found.is_rebuilt:
        notes.append(
            Note(
                "tokenizer",
                f"No end-of-text token was found in {found.origin}. If the model has one, add --set eos_token_id=N.",
            )
        )
    keeps_config_ids = is_own or (
        use in (Use.OWN, Use.JOINED) and spec is None and found.usable and not _rewrites(found, model, use)
    )
    return Tokenizer(
        origin=found.origin if found.usable else None,
        absence=None if found.usable else found.origin,
        files=without_processor(output.files, found.files) if text_only else output.files,
        inputs=found.files,
        notes=notes + found.notes + output.notes,
        memory=output.memory,
        token_ids={} if keeps_config_ids else output.token_ids,
        default_ids=default_ids,
        is_default=is_default,
        is_supplied=is_supplied,
        size=output.size,
        stops=[*as_ids(output.token_ids.get("eos_token_id"))],
        runnable=output.runnable,
        replaces_own=not is_own,
    )


def vocabulary_size(
    spec: str | None, model_type: str, stated: Mapping[str, Any], checkpoint: Checkpoint, *, online: bool
) -> int | None:
    """Return the number of tokens in --tokenizer, or None if it is unavailable or may be another model's."""
    if spec in (None, "none"):
        return None
    provenance = Provenance(folder=checkpoint.folder_with(*VOCABULARIES), is_named=True)
    model = TokenizedModel(
        model_type=model_type,
        stated=stated,
        rows=stated["vocab_size"],
        appended=_appended(checkpoint),
        provenance=provenance,
    )
    output = plan_output(search.named(str(spec), online=online), model, rewrite=True)
    return None if output.doubt else output.size


def _appended(checkpoint: Checkpoint | None) -> tuple[str, ...]:
    return tuple(token for config in (checkpoint.configs if checkpoint else ()) for token in config.appended_tokens)


def _of_characters(checkpoint: Checkpoint, rows: int | None, *, may_be_gpt2s: bool) -> TokenizerFiles | None:
    """Find nanoGPT's meta.pkl, or say why it cannot be used. None if nothing suggests a character-level model."""
    if files := chars.find(checkpoint):
        return _matching_meta(files, rows)
    dataset = chars.dataset_of(checkpoint)
    is_nanogpts = any("block_size" in config.values for config in checkpoint.configs)
    if dataset and is_nanogpts and (not may_be_gpt2s or "char" in re.split("[^a-z]", dataset)):
        return TokenizerFiles(
            f"none was found in the source's folder, and no parent folder has data/{dataset}/{META_PKL}", {}
        )
    return None


def _matching_meta(files: list[File], rows: int | None) -> TokenizerFiles:
    """Pick the meta.pkl that matches the embedding, or say why none is used.

    Preparing a data set again overwrites its meta.pkl, and a folder may hold one from an earlier run.
    """
    tables = [(file, chars.read_vocabulary(file)) for file in files]
    fitting = [(file, table.ids) for file, table in tables if table.size == rows]  # nanoGPT pads no such vocabulary
    if not fitting:
        file, table = tables[0]
        cause = (
            f"{file} has {table.size:,} tokens but the embedding has {rows:,} rows, so it may be from a different run"
        )
        return TokenizerFiles(cause, {})
    (first, first_ids), (last, last_ids) = fitting[0], fitting[-1]
    if first_ids != last_ids:
        return TokenizerFiles(f"{first} and {last} differ, and it is unclear which one belongs to this run", {})
    return search.of_characters(first)


def _plan_discovered(
    found: TokenizerFiles, model: TokenizedModel, use: Use
) -> tuple[TokenizerFiles, TokenizerOutput, list[Note]]:
    """Plan the tokenizer in the source's folder. One that would give wrong ids is left out, with a note."""
    if use is Use.OWN and found.main != LLMC_TOKENIZER:
        return found, plan_copy(found.files), []
    rewrite = _rewrites(found, model, use)
    output = plan_output(found, model, rewrite=rewrite, to_embed=use is Use.EMBEDDED)
    if output.doubt and rewrite:
        reason, output = f"it may belong to a different model: {output.doubt}", TokenizerOutput()
        advice = "To use it anyway, or to use another tokenizer, pass that one as --tokenizer."
    elif output.obstacle:
        reason, advice = (
            f"transformers would produce different token ids than in training: {output.obstacle}",
            _GIVE_FAST,
        )
    else:
        return found, output, _mismatch_notes(found, output)
    left_out = TokenizerFiles(f"{found.origin} was left out, because {reason}", {})
    return left_out, output, [Note("tokenizer", f"{left_out.origin}. {advice}")]


def _plan_named(found: TokenizerFiles, model: TokenizedModel, use: Use) -> tuple[TokenizerOutput, list[Note]]:
    """Plan the tokenizer that the user named. One that would give wrong ids is refused."""
    output = plan_output(found, model, rewrite=_rewrites(found, model, use), to_embed=use is Use.EMBEDDED)
    if output.obstacle:
        cause = f"transformers would produce different token ids than in training: {output.obstacle}"
        raise ConfigError(found.origin, cause, f"{_GIVE_FAST} To convert without a tokenizer, use --tokenizer none.")
    return output, _mismatch_notes(found, output)


def _mismatch_notes(found: TokenizerFiles, output: TokenizerOutput) -> list[Note]:
    return (
        [Note("tokenizer", f"Check that {found.origin} is this model's tokenizer: {output.doubt}.")]
        if output.doubt
        else []
    )


def _rewrites(found: TokenizerFiles, model: TokenizedModel, use: Use) -> bool:
    """Whether to rewrite the tokenizer, because transformers' own classes may not use it as the trainer did."""
    if use in (Use.BUILT, Use.EMBEDDED) or found.main == LLMC_TOKENIZER:
        return True
    if found.main == META_PKL:
        return use is not Use.FOREIGN
    if use is Use.FOREIGN:
        return found.main == TOKENIZER_JSON  # a trainer reads its own kinds of file as they are
    if found.main == TOKENIZER_MODEL:
        return model.model_type in _TEXT_MODELS
    is_complete = TOKENIZER_JSON in found.files and TOKENIZER_CONFIG in found.files
    return not is_complete and model.model_type in (None, "gpt2", "llama")
