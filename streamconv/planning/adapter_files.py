"""The settings that were saved beside a merged adapter. The model was trained with them, so they replace the base's."""

from typing import Any, NamedTuple

from streamconv.core.config import as_ids
from streamconv.core.file_names import GENERATION_CONFIG
from streamconv.core.files import File
from streamconv.model.kinds import Model
from streamconv.planning.companions import PROCESSORS
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalPlace
from streamconv.tokenizers.finding import VOCABULARIES

_TEMPLATE, _PROCESSORS_TEMPLATE = "chat_template.jinja", "chat_template.json"
_PROCESSOR = "processor_config.json"
_PARTS = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
_STOPS = "eos_token_id"


class Brought(NamedTuple):
    files: dict[str, File]  # but for its tokenizer's
    outdated: set[str]  # the base's files that must not be written beside them
    notes: list[str]


def brought_by_adapter(model: Model, *, has_tokenizer: bool) -> Brought:
    """`has_tokenizer`: the adapter or --tokenizer gives one, which has its own chat template."""
    if model.merge is None:
        return Brought({}, set(), [])
    folder = model.merge.adapter.checkpoint.folder
    names = [*PROCESSORS, GENERATION_CONFIG]
    notes = []
    if not has_tokenizer:
        names += [_TEMPLATE, _PROCESSORS_TEMPLATE]
        notes += _without_a_tokenizer(model)
    is_the_sources = str(folder) == str(model.source.checkpoint.folder)
    files = {name: (folder / name).open() for name in names if not is_the_sources and folder.has(name)}
    if files:
        notes.append(f"From the adapter's folder, in place of the base's: {', '.join(files)}")
    outdated = {*files, _PROCESSORS_TEMPLATE} if _TEMPLATE in files else set(files)
    if _PROCESSOR in files:  # transformers 4 would prefer the base's separate files to the parts inside this one
        outdated.update(name for part, name in _PARTS.items() if part in read_document(files[_PROCESSOR]))
    return Brought(files, outdated, notes)


def with_old_stops(document: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """A generation config that still stops where the `old` one did, as Trainer leaves it after a change of token."""
    stops = list(dict.fromkeys([*as_ids(document.get(_STOPS)), *as_ids(old.get(_STOPS))]))
    return document if stops == as_ids(document.get(_STOPS)) else document | {_STOPS: stops}


def _without_a_tokenizer(model: Model) -> list[str]:
    """PEFT saves a named adapter in a subfolder, but the folder above may as well be another model's."""
    assert model.merge is not None
    folder, source = model.merge.adapter.checkpoint.folder, model.source.checkpoint.folder_with(*VOCABULARIES)
    above = folder.parent
    if isinstance(above, LocalPlace) and str(above) != str(source) and any(map(above.has, VOCABULARIES)):
        return [f"The tokenizer above the adapter was not taken. If it is the adapter's, give --tokenizer {above}"]
    if model.merge.resizes:
        return ["The adapter resized the vocabulary, but has no tokenizer beside it. Give its own as --tokenizer."]
    return []
