"""Which of the source's files are copied.

Of a library's folder, all that have no reason to be left out. Otherwise those that loaders look for by name.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from streamconv.core.config import as_ids
from streamconv.core.file_names import CONFIG, OF_A_TOKENIZER, Role, names_of, role_of
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.pipeline_index import listed_folders
from streamconv.errors import ConfigError
from streamconv.hf.custom_code import code_files
from streamconv.model.model import Model
from streamconv.outputs.folder_entries import FolderEntry, LeftOutReason, Lister
from streamconv.outputs.writer import WriteJob
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalPlace, is_same_place
from streamconv.support.text import counted
from streamconv.tokenizers.contents import TOKENIZER_CONFIG, VOCABULARIES
from streamconv.tokenizers.select import Tokenizer

SETTINGS = names_of(Role.PROCESSOR, Role.QUANTIZER)
_OF_A_LIBRARY = names_of(Role.CONFIG, Role.GENERATION, Role.PIPELINE, Role.SENTENCE, Role.ADAPTER, Role.PAPERS)
_OF_A_PART = names_of(Role.CONFIG, Role.PROCESSOR, *OF_A_TOKENIZER)


def _of_a_model(folder: Place, document: dict[str, Any]) -> dict[str, File]:
    """Processor and quantizer settings, and the modules that an `auto_map` names, with those they import."""
    settings = present(folder, SETTINGS)
    return settings | _own_code(folder, document, settings | present(folder, [TOKENIZER_CONFIG]))


def _of_a_library(folder: Place, document: dict[str, Any]) -> dict[str, File]:
    """Those of a model, the licence and the card, and what a library keeps in the subfolders that it lists."""
    return _of_a_model(folder, document) | present(folder, _OF_A_LIBRARY) | of_its_parts(folder)


def of_its_parts(folder: Place) -> dict[str, File]:
    """The configs and tokenizers in the subfolders that a pipeline or a sentence-transformers model lists."""
    return present(folder, (f"{path}/{name}" for path in listed_folders(folder) for name in _OF_A_PART))


def configs_folder(job: WriteJob) -> Place | None:
    """The folder of --config, if that is a Hugging Face model's config.json."""
    configs, path = job.model.source.configs, job.options.config
    names_the_class = path is not None and configs.class_config is not None and configs.class_config is configs.given
    return LocalPlace(str(path)).parent if names_the_class and LocalPlace(str(path)).name == CONFIG else None


def _of_the_given_config(job: WriteJob, own: Mapping[str, File]) -> dict[str, File]:
    """What the folder of --config adds to the source's `own` files: its processor's configs, and its code."""
    folder = configs_folder(job)
    if folder is None:
        return {}
    has_a_processor = any(role_of(name) is Role.PROCESSOR and "/" not in name for name in own)
    settings = {} if has_a_processor else present(folder, names_of(Role.PROCESSOR))
    files = settings | _own_code(folder, job.model.hf_config or {}, settings)
    return {name: file for name, file in files.items() if name not in own}


def present(folder: Place, names: Iterable[str]) -> dict[str, File]:
    """Those of these files that the folder has, opened."""
    return {name: (folder / name).open() for name in names if folder.has(name)}


def _own_code(folder: Place, document: dict[str, Any], settings: Mapping[str, File]) -> dict[str, File]:
    maps = [document.get("auto_map"), *(read_document(file).get("auto_map") for file in settings.values())]
    return {name: file for name, file in code_files(maps, folder).items() if file}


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
    files |= _of_the_given_config(job, files)

    def reason_for(name: str) -> LeftOutReason | None:
        role, is_at_the_top = role_of(name), "/" not in name
        if name in replaced or any(name.startswith(each) for each in replaced if each.endswith("/")):
            return LeftOutReason.REPLACED
        if tokenizer.replaces_own and role in OF_A_TOKENIZER and (is_at_the_top or role is Role.CHAT_TEMPLATE):
            return LeftOutReason.REPLACED
        was_cast = model.dtype and not model.source.quantized
        is_outdated = (role is Role.QUANTIZER and was_cast) or (role is Role.RECIPE and model.source.dequantized_from)
        return LeftOutReason.OUTDATED if is_outdated and is_at_the_top else None

    entries = [entry._replace(reason=reason_for(entry.name) or entry.reason) for entry in entries]
    left = {entry.name for entry in entries if entry.reason}
    return Carried({name: file for name, file in files.items() if name not in left and not reason_for(name)}, entries)


def _by_name(model: Model) -> dict[str, File]:
    checkpoint = model.source.checkpoint
    if model.library:
        return _of_a_library(checkpoint.folder, model.hf_config or {})
    files = _of_a_model(checkpoint.folder_with(CONFIG), model.hf_config or {})
    if checkpoint.enclosed:  # settings in its folder may be another model's
        files = {name: file for name, file in files.items() if name not in SETTINGS}
        files |= {name: file for name, file in checkpoint.enclosed.items() if name in SETTINGS}
    return files


_TEMPLATE, _PROCESSORS_TEMPLATE = "chat_template.jinja", "chat_template.json"
_PROCESSOR = "processor_config.json"
_PARTS = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
_STOPS = "eos_token_id"
_RESIZED = "The adapter resized the vocabulary, but has no tokenizer beside it. Give its own as --tokenizer."


class Brought(NamedTuple):
    """The files that come from an adapter's folder."""

    files: dict[str, File]  # but for its tokenizer's
    outdated: set[str]  # the base's files that must not be written beside them
    notes: list[Note]


def brought_by_adapter(model: Model, *, has_tokenizer: bool) -> Brought:
    """The processor and generation settings that were saved with a merged adapter.

    With `has_tokenizer`, the adapter or --tokenizer gives one, which has its own chat template.
    """
    if model.merge is None:
        return Brought({}, set(), [])
    folder = model.merge.adapter.checkpoint.folder
    names = [*names_of(Role.PROCESSOR, Role.GENERATION)]
    notes: list[Note] = []
    if not has_tokenizer:
        names += [_TEMPLATE, _PROCESSORS_TEMPLATE]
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
        notes.append(Note("adapter", f"From the adapter's folder, in place of the base's: {', '.join(files)}"))
    outdated = {*files, _PROCESSORS_TEMPLATE} if _TEMPLATE in files else set(files)
    if trained:
        outdated.update(f"{path}/" for path in listed_folders(model.source.checkpoint.folder))
    if _PROCESSOR in files:  # transformers 4 would prefer the base's separate files to the parts inside this one
        outdated.update(name for part, name in _PARTS.items() if part in read_document(files[_PROCESSOR]))
    return Brought(files, outdated, notes)


def require_tokens_for_new_rows(model: Model, tokenizer: Tokenizer) -> None:
    """Refuse the base's tokenizer for a vocabulary that the adapter has grown. It would split each new token."""
    if model.merge is None or model.merge.new_rows <= 0 or tokenizer.origin is None:
        return
    folder = model.merge.adapter.checkpoint.folder
    if not is_same_place(folder, model.source.checkpoint.folder):
        cause = f"adds {counted(model.merge.new_rows, 'row')} to the vocabulary, but its folder has no tokenizer"
        advice = (
            "Give the tokenizer that it was trained with as --tokenizer. That is the base's only if the new rows are "
            "padding. To write none, give --tokenizer none."
        )
        raise ConfigError(folder, cause, advice)


def with_old_stops(document: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """A generation config that still stops where the `old` one did, as Trainer leaves it after a change of token."""
    stops = list(dict.fromkeys([*as_ids(document.get(_STOPS)), *as_ids(old.get(_STOPS))]))
    return document if stops == as_ids(document.get(_STOPS)) else document | {_STOPS: stops}


def _require_none_above(adapter: Place, own_tokenizers: Place) -> None:
    """PEFT saves a named adapter in a subfolder, so a tokenizer above it may be its own, unless a model is there."""
    above = adapter.parent
    if not isinstance(above, LocalPlace) or str(above) == str(own_tokenizers) or above.has(CONFIG):
        return
    if any(map(above.has, VOCABULARIES)):
        advice = f"Give --tokenizer {above} if the adapter was trained with it, and else the base's tokenizer."
        raise ConfigError(adapter, "has no tokenizer beside it, but one is in the folder above", advice)
