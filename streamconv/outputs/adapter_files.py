"""The settings that were saved beside a merged adapter. The model was trained with them, so they replace the base's."""

from typing import Any, NamedTuple

from streamconv.core.config import as_ids
from streamconv.core.file_names import CONFIG
from streamconv.core.file_roles import Role, names_of
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.pipeline_index import listed_folders
from streamconv.errors import ConfigError
from streamconv.model.model import Model
from streamconv.outputs.copied_files import of_its_parts, present
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalPlace, is_same_place
from streamconv.support.text import counted
from streamconv.tokenizers.contents import VOCABULARIES
from streamconv.tokenizers.select import Tokenizer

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
