"""The settings that were saved beside a merged adapter. The model was trained with them, so they replace the base's."""

from typing import Any, NamedTuple

from streamconv.core.config import as_ids
from streamconv.core.file_names import CONFIG, GENERATION_CONFIG
from streamconv.core.files import File, Place
from streamconv.errors import ConfigError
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
_RESIZED = "The adapter resized the vocabulary, but has no tokenizer beside it. Give its own as --tokenizer."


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
        _require_none_above(folder, model.source.checkpoint.folder_with(*VOCABULARIES))
        if model.merge.resizes:
            notes.append(_RESIZED)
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


def _require_none_above(adapter: Place, own_tokenizers: Place) -> None:
    """PEFT saves a named adapter in a subfolder, so a tokenizer above it may be its own, unless a model lies there."""
    above = adapter.parent
    if not isinstance(above, LocalPlace) or str(above) == str(own_tokenizers) or above.has(CONFIG):
        return
    if any(map(above.has, VOCABULARIES)):
        advice = f"Give --tokenizer {above} if the adapter was trained with it, and else the base's tokenizer."
        raise ConfigError(adapter, "has no tokenizer beside it, but one lies in the folder above", advice)
