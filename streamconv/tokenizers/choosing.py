"""Which tokenizer goes with the weights, and what the configs must take from it."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.tokenizers import characters, finding
from streamconv.tokenizers.characters import META
from streamconv.tokenizers.finding import FAST, LLMC, MODEL, SETTINGS, Found
from streamconv.tokenizers.llmc import GPT2_END_OF_TEXT
from streamconv.tokenizers.packaging import Owner, Package, Runnable, packaged, unread

# Its own size, those below GPT-NeoX's 50,277, and the one that nanoGPT and llm.c pad it to.
GPT2_VOCABULARIES = (*range(50257, 50277), 50304)
_GPT2_IDS = {"bos_token_id": GPT2_END_OF_TEXT, "eos_token_id": GPT2_END_OF_TEXT}
_TEXT_MODELS = ("gpt2", "llama", "mistral", "mixtral")  # whose trainers' use of a tokenizer we know
_GIVE_FAST = f"Give a {FAST} for this model as --tokenizer."
_ADD_ONE = "To add one, convert again with --tokenizer PATH_OR_HUB_ID, or copy its files into the folder."


class Use(Enum):
    """What the weights become, which decides how much of the tokenizer is ours to write."""

    OWN = auto()  # a folder that a library loads
    JOINED = auto()  # weights joined with a Hugging Face config, or plain tensors
    BUILT = auto()  # we write a Hugging Face config for an architecture that we know
    FOREIGN = auto()  # a trainer's layout: no default from the hub, and no note when there is none


class Tokenizer(Struct, frozen=True, kw_only=True):
    origin: str | None
    absence: str | None  # why there is none
    files: list[SideFile]
    inputs: list[File]
    notes: list[Note]
    memory: int
    token_ids: dict[str, int | list[int]]  # under config.json's keys; the configs must agree with these
    default_ids: dict[str, int]  # used only where the config has none
    is_default: bool  # no file gave one, so it is GPT-2's from the hub
    runnable: Runnable | None
    replaces_own: bool  # the source folder's own tokenizer files must not be carried beside these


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
) -> Tokenizer:
    """The tokenizer that `spec` (--tokenizer, or an adapter's folder) names, else the one in `folder`, else GPT-2's.

    `stated` is the model's config, and `rows` the size of its embedding. The `checkpoint` may lead to a meta.pkl.
    """
    owner = Owner(model_type=model_type, stated=stated, rows=rows, appended=_appended(checkpoint))
    is_own = use is Use.OWN and spec is None
    may_be_gpt2s = owner.is_gpt2 and stated.get("vocab_size") in GPT2_VOCABULARIES
    if spec is None:
        found = finding.beside(folder, gpt2=owner.is_gpt2)
        if checkpoint and not found.usable and use in (Use.BUILT, Use.FOREIGN):
            of_characters = _of_characters(checkpoint, rows, may_be_gpt2s=may_be_gpt2s)
            if of_characters:
                found, may_be_gpt2s = of_characters, False
        found, made, notes = _unasked(found, owner, use)
    elif spec == "none":
        found, made, notes = Found("none was wanted", {}), Package(), []
    else:
        found = finding.named(spec, online=online) if isinstance(spec, str) else finding.beside(spec, gpt2=False)
        made, notes = _asked_for(found, owner, use)

    default_ids, is_default = {}, False
    wants_one = spec is None and use is not Use.FOREIGN
    if not found.usable and may_be_gpt2s:
        if use in (Use.BUILT, Use.FOREIGN):
            default_ids = _GPT2_IDS
        if wants_one:
            default, is_default = finding.gpt2_default(online=online), True
            found = replace(default, files=found.files | default.files)
            made = packaged(found, owner, rewrite=_rewrites(found, owner, use))

    # A library's folder of another kind, such as an image model's, may need none.
    if wants_one and not found.usable and not notes and (not is_own or model_type in _TEXT_MODELS):
        notes.append(Note("tokenizer", f"No tokenizer: {found.origin}. {_ADD_ONE}"))
    knows_end = "eos_token_id" in made.token_ids or "eos_token_id" in stated
    if use is Use.BUILT and found.main not in (None, META) and not knows_end:
        notes.append(
            Note("tokenizer", f"No end-of-text token is known in {found.origin}. If it has one, --set eos_token_id=N.")
        )
    keeps_config_ids = is_own or (
        use is Use.JOINED and spec is None and found.usable and not _rewrites(found, owner, use)
    )
    return Tokenizer(
        origin=found.origin if found.usable else None,
        absence=None if found.usable else found.origin,
        files=made.files,
        inputs=list(found.files.values()),
        notes=notes + made.notes,
        memory=made.memory,
        token_ids={} if keeps_config_ids else made.token_ids,
        default_ids=default_ids,
        is_default=is_default,
        runnable=made.runnable,
        replaces_own=not is_own,
    )


def vocabulary_size(
    spec: str | None, model_type: str, stated: Mapping[str, Any], checkpoint: Checkpoint, *, online: bool
) -> int | None:
    """How many tokens --tokenizer has. None if there is none at hand, or if it may be another model's."""
    if spec in (None, "none"):
        return None
    owner = Owner(model_type=model_type, stated=stated, rows=stated["vocab_size"], appended=_appended(checkpoint))
    made = packaged(finding.named(str(spec), online=online), owner, rewrite=True)
    return None if made.doubt else made.size


def _appended(checkpoint: Checkpoint | None) -> tuple[str, ...]:
    return tuple(token for config in (checkpoint.configs if checkpoint else ()) for token in config.appended_tokens)


def _of_characters(checkpoint: Checkpoint, rows: int | None, *, may_be_gpt2s: bool) -> Found | None:
    """nanoGPT's meta.pkl, or why it cannot be had. None if nothing suggests a model of characters."""
    if files := characters.find(checkpoint):
        return _the_runs_own(files, rows)
    dataset = characters.dataset_of(checkpoint)
    is_nanogpts = any("block_size" in config.values for config in checkpoint.configs)
    if dataset and is_nanogpts and (not may_be_gpt2s or "char" in re.split("[^a-z]", dataset)):
        return Found(f"none lies beside the source, and no data/{dataset}/{META} above it has one", {})
    return None


def _the_runs_own(files: list[File], rows: int | None) -> Found:
    """The meta.pkl that fits, or why none is taken. Preparing data again rewrites one, and a folder outlives a run."""
    tables = [(file, characters.read_vocabulary(file)) for file in files]
    fitting = [(file, table.ids) for file, table in tables if table.size == rows]  # nanoGPT pads no such vocabulary
    if not fitting:
        file, table = tables[0]
        cause = f"{file} has {table.size:,} tokens for the embedding's {rows:,} rows, so it may be another run's"
        return Found(cause, {})
    (first, first_ids), (last, last_ids) = fitting[0], fitting[-1]
    if first_ids != last_ids:
        return Found(f"{first} and {last} differ, and either may be this run's", {})
    return finding.of_characters(first)


def _unasked(found: Found, owner: Owner, use: Use) -> tuple[Found, Package, list[Note]]:
    """What becomes of the files beside the source. One that would be wrong is left out, with a note."""
    if use is Use.OWN and found.main != LLMC:
        return found, unread(found.files), []
    rewrite = _rewrites(found, owner, use)
    made = packaged(found, owner, rewrite=rewrite)
    left_out = Found(f"{found.origin} was left out", {})
    if made.doubt and rewrite:
        advice = "If it is this model's, name it with --tokenizer; if not, name the model's own."
        return (
            left_out,
            Package(),
            [Note("tokenizer", f"{left_out.origin}, as it may be another model's: {made.doubt}. {advice}")],
        )
    if made.obstacle:
        note = f"{left_out.origin}, as transformers would give other ids than the trainer: {made.obstacle}."
        return left_out, made, [Note("tokenizer", f"{note} {_GIVE_FAST}")]
    return found, made, _doubts(found, made)


def _asked_for(found: Found, owner: Owner, use: Use) -> tuple[Package, list[Note]]:
    made = packaged(found, owner, rewrite=_rewrites(found, owner, use))
    if made.obstacle:
        cause = f"transformers would give other ids than the trainer: {made.obstacle}"
        raise ConfigError(found.origin, cause, f"{_GIVE_FAST} Or give --tokenizer none.")
    return made, _doubts(found, made)


def _doubts(found: Found, made: Package) -> list[Note]:
    return (
        [Note("tokenizer", f"Check that {found.origin} is this model's tokenizer: {made.doubt}.")] if made.doubt else []
    )


def _rewrites(found: Found, owner: Owner, use: Use) -> bool:
    """Whether we know better than transformers' own classes how this tokenizer is used."""
    if found.main == LLMC or use is Use.BUILT or (found.main == META and use is not Use.FOREIGN):
        return True
    if use is Use.FOREIGN:
        return found.main == FAST  # a trainer reads its own kinds of file as they are
    if found.main == MODEL:
        return owner.model_type in _TEXT_MODELS
    is_complete = FAST in found.files and SETTINGS in found.files
    return not is_complete and owner.model_type in (None, "gpt2", "llama")
