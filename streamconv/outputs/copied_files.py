"""Which of the source's files are copied.

Of a library's folder, all that have no reason to be left out. Otherwise those that loaders look for by name.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from streamconv.core.config import as_ids
from streamconv.core.file_names import CONFIG, GENERATION_CONFIG, OF_A_TOKENIZER, Role, names_of, role_of
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.pipeline_index import listed_folders
from streamconv.errors import ConfigError
from streamconv.hf.config import HfConfig
from streamconv.hf.custom_code import code_files
from streamconv.model.model import Model
from streamconv.options import Options
from streamconv.outputs.folder_entries import FolderEntry, LeftOutReason, Lister
from streamconv.outputs.writer import WriteJob
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalPlace, is_same_place
from streamconv.support.text import counted
from streamconv.tokenizers.chat_templates import OWN_FILE, PROCESSORS_FILE
from streamconv.tokenizers.contents import TOKENIZER_CONFIG, VOCABULARIES
from streamconv.tokenizers.select import Tokenizer

SETTINGS = names_of(Role.PROCESSOR, Role.QUANTIZER)
_PROCESSORS = names_of(Role.PROCESSOR)
_OF_A_LIBRARY = names_of(Role.CONFIG, Role.GENERATION, Role.PIPELINE, Role.SENTENCE, Role.ADAPTER, Role.PAPERS)
_OF_A_PART = names_of(Role.CONFIG, Role.PROCESSOR, *OF_A_TOKENIZER)


def of_its_parts(folder: Place) -> dict[str, File]:
    """The configs and tokenizers in the subfolders that a pipeline or a sentence-transformers model lists."""
    return present(folder, (f"{path}/{name}" for path in listed_folders(folder) for name in _OF_A_PART))


def present(folder: Place, names: Iterable[str]) -> dict[str, File]:
    """Those of these files that the folder has, opened."""
    return {name: (folder / name).open() for name in names if folder.has(name)}


def _own_code(document: dict[str, Any], settings: Iterable[File], *folders: Place) -> dict[str, File]:
    """The modules that an `auto_map` names, with those they import, each from the first folder that has it."""
    maps = [document.get("auto_map"), *(read_document(file).get("auto_map") for file in settings)]
    return {name: file for name, file in code_files(maps, *folders).items() if file}


class Carried(NamedTuple):
    """The files that are copied, by their names in the output."""

    files: dict[str, File]
    entries: list[FolderEntry]  # of the source's folder, as far as they were looked at


def carried_files(job: WriteJob, tokenizer: Tokenizer, replaced: set[str]) -> Carried:
    """The files to copy. `replaced` has the names that others take; one that ends with a slash stands for a folder."""
    model = job.model
    if not model.keeps_its_files:
        return Carried({}, [])
    lister, folder = Lister(model, job.options, job.destination), model.source.checkpoint.folder
    read = {str(file) for each in model.parts.values() for file in each.source.checkpoint.files}
    if model.library and job.named.is_folder() and folder.names():
        entries = lister.everything()
        files = {each.name: each.place.open() for each in entries if not each.reason and str(each.place) not in read}
    else:
        files = {name: file for name, file in _by_name(model).items() if str(file) not in read}
        own = (name for name, file in files.items() if str(file) == str(folder / name))
        entries = [FolderEntry(name, folder / name, lister.reason_for(name)) for name in own]
    files |= {name: file for name, file in _supplied(model, files, tokenizer).items() if not job.options.ignores(name)}

    trained = model.merge.adapter.checkpoint.folder if model.merge else None
    is_the_adapters = trained and any(str(file) == str(trained / name) for name, file in tokenizer.inputs.items())

    def reason_for(name: str) -> LeftOutReason | None:
        role, is_at_the_top = role_of(name), "/" not in name
        if role is Role.PROCESSOR and is_text_only(job.options):
            return LeftOutReason.NOT_FOR_TEXT
        if name == PROCESSORS_FILE and is_text_only(job.options):  # the tokenizer has its template now
            return LeftOutReason.REPLACED
        if tokenizer.replaces_own and role in OF_A_TOKENIZER and (is_at_the_top or role is Role.CHAT_TEMPLATE):
            return LeftOutReason.IN_THE_ADAPTER if is_the_adapters else LeftOutReason.REPLACED
        if name in replaced or any(name.startswith(each) for each in replaced if each.endswith("/")):
            return LeftOutReason.REPLACED
        was_cast = model.dtype and not model.source.quantized
        is_outdated = (role is Role.QUANTIZER and was_cast) or (role is Role.RECIPE and model.source.dequantized_from)
        return LeftOutReason.OUTDATED if is_outdated and is_at_the_top else None

    entries = [entry._replace(reason=reason_for(entry.name) or entry.reason) for entry in entries]
    left = {entry.name for entry in entries if entry.reason}
    return Carried({name: file for name, file in files.items() if name not in left and not reason_for(name)}, entries)


def is_text_only(options: Options) -> bool:
    """Whether the result is only the language model of a multimodal one, and so has no processor."""
    return bool(options.for_transforms.get("text_only"))


def _by_name(model: Model) -> dict[str, File]:
    """Processor and quantizer settings, and code. Of a library's folder also the licence, the card and the parts."""
    checkpoint = model.source.checkpoint
    folder = checkpoint.folder if model.library else checkpoint.folder_with(CONFIG)
    files = present(folder, SETTINGS)
    code = _own_code(model.hf_config or {}, (files | present(folder, [TOKENIZER_CONFIG])).values(), folder)
    if model.library:
        return files | code | present(folder, _OF_A_LIBRARY) | of_its_parts(folder)
    if checkpoint.enclosed:  # settings in its folder may be another model's
        files = {name: file for name, file in checkpoint.enclosed.items() if name in SETTINGS}
    return code | files


def _supplied(model: Model, own: Mapping[str, File], tokenizer: Tokenizer) -> dict[str, File]:
    """What the folder of --config adds to the source's `own` files: a whole processor, and any code that is lacking."""
    folder = model.source.configs.folder
    if folder is None:
        return {}
    settings = {name: own[name] for name in _PROCESSORS if name in own} or present(folder, _PROCESSORS)
    naming_code = [*settings.values(), *(file for name, file in tokenizer.inputs.items() if name == TOKENIZER_CONFIG)]
    code = _own_code(model.hf_config or {}, naming_code, model.source.checkpoint.folder_with(CONFIG), folder)
    return {name: file for name, file in (settings | code).items() if name not in own}


_PROCESSOR = "processor_config.json"
_PARTS = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
STOPS = "eos_token_id"
_RESIZED = (
    "The adapter resized the vocabulary, but its folder has no tokenizer. Pass the one it was trained with as "
    "--tokenizer."
)


class Brought(NamedTuple):
    """The files that come from an adapter's folder."""

    files: dict[str, File]  # but for its tokenizer's
    outdated: set[str]  # the base's files that must not be written with them
    notes: list[Note]


def brought_by_adapter(model: Model, options: Options, *, has_tokenizer: bool) -> Brought:
    """The processor and generation settings that were saved with a merged adapter.

    With `has_tokenizer`, the adapter or --tokenizer gives one, which has its own chat template.
    """
    if model.merge is None:
        return Brought({}, set(), [])
    folder = model.merge.adapter.checkpoint.folder
    names = [*(() if is_text_only(options) else _PROCESSORS), GENERATION_CONFIG]
    notes: list[Note] = []
    if not has_tokenizer:
        names += [OWN_FILE, PROCESSORS_FILE]
        _require_none_above(folder, model.source.checkpoint.folder_with(*VOCABULARIES))
        if model.merge.new_rows:
            notes.append(Note("adapter", _RESIZED))
    trained = model.merge.adapter.sentence_folder if model.library else None
    if trained:
        names += names_of(Role.SENTENCE)
    if is_same_place(folder, model.source.checkpoint.folder):
        return Brought({}, set(), notes)
    files = present(folder, names) | (of_its_parts(trained) if trained else {})
    if files:
        notes.append(
            Note("adapter", f"Taken from the adapter's folder instead of the base model's: {', '.join(files)}")
        )
    outdated = {*files, PROCESSORS_FILE} if OWN_FILE in files else set(files)
    if trained:
        outdated.update(f"{path}/" for path in listed_folders(model.source.checkpoint.folder))
    if _PROCESSOR in files:  # transformers 4 would prefer the base's separate files to the parts inside this one
        outdated.update(name for part, name in _PARTS.items() if part in read_document(files[_PROCESSOR]))
    return Brought(files, outdated, notes)


def require_tokens_for_new_rows(model: Model, tokenizer: Tokenizer) -> None:
    """Refuse the base's tokenizer for a vocabulary that has grown since. It would split each new token."""
    configs, where, new_rows = model.source.configs, model.source.where, 0
    if model.merge and not is_same_place(model.merge.adapter.checkpoint.folder, model.source.checkpoint.folder):
        where, new_rows = model.merge.adapter.checkpoint.folder, model.merge.new_rows
    is_padded_by_its_trainer = model.layout is not None and not model.layout.is_hf
    if tokenizer.is_supplied and new_rows <= 0 and not is_padded_by_its_trainer:
        rows, bases = _rows(model.class_config), _rows(configs.folders_config)
        where, new_rows = model.source.where, rows - max(bases, tokenizer.size or 0) if bases else 0
    if new_rows > 0 and tokenizer.origin:
        cause = (
            f"the base model's vocabulary was extended by {counted(new_rows, 'row')}, but this folder has no "
            "tokenizer for the new tokens"
        )
        advice = (
            "Pass the tokenizer that was used in training as --tokenizer. The base model's tokenizer is right only if "
            "the new rows are padding. To write no tokenizer, add --tokenizer none."
        )
        raise ConfigError(where, cause, advice)


def _rows(config: HfConfig | None) -> int:
    """The size of the vocabulary that a config states, or 0."""
    rows = (config.text or config).get("vocab_size") if config else None
    return rows if isinstance(rows, int) else 0


def with_stops(document: dict[str, Any], others: Iterable[Any]) -> dict[str, Any]:
    """A generation config that also stops at these ids, as Trainer leaves it after a change of token."""
    stops = list(dict.fromkeys([*as_ids(document.get(STOPS)), *others]))
    return document if stops == as_ids(document.get(STOPS)) else document | {STOPS: stops}


def _require_none_above(adapter: Place, own_tokenizers: Place) -> None:
    """PEFT saves a named adapter in a subfolder, so a tokenizer above it may be its own, unless a model is there."""
    above = adapter.parent
    if not isinstance(above, LocalPlace) or str(above) == str(own_tokenizers) or above.has(CONFIG):
        return
    if any(map(above.has, VOCABULARIES)):
        advice = (
            f"If the adapter was trained with that tokenizer, add --tokenizer {above}. Otherwise pass the base "
            "model's tokenizer as --tokenizer."
        )
        cause = "the adapter's folder has no tokenizer, but its parent folder has one that may belong to the adapter"
        raise ConfigError(adapter, cause, advice)
