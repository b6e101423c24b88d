"""A file that encloses its configs, in a folder where its loader reads another copy of them."""

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint, ConfigSource
from streamconv.core.file_names import CONFIG, MANIFEST, library_weights
from streamconv.errors import ConfigError
from streamconv.mapping.rules import Layout
from streamconv.storage.documents import read_document


def in_its_folder(checkpoint: Checkpoint) -> Checkpoint:
    """Under transformers' name and beside a config.json it is that folder's, and its own config only has to agree."""
    own = checkpoint.enclosed.get(CONFIG)
    if own is None or MANIFEST in checkpoint.enclosed:
        return checkpoint
    if not (library_weights(checkpoint.place.name) and checkpoint.folder.has(CONFIG)):
        return checkpoint
    return replace(checkpoint, enclosed={}, configs=[*checkpoint.configs, ConfigSource(str(own), read_document(own))])


def require_unchanged_copy(checkpoint: Checkpoint, layout: Layout) -> None:
    """Refuse a config that we wrote beside the file, if it has since been edited, or replaced by another model's."""
    own = checkpoint.enclosed.get(layout.config_file)
    copy = checkpoint.folder.find(layout.config_file) if own and layout.saved.beside else None
    if own is None or copy is None:
        return
    ours, theirs = read_document(own), read_document(copy)
    changed = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    if changed:
        details = [f"{key} is {theirs.get(key)}, and was {ours.get(key)}" for key in changed]
        advice = f"If it is right, give --config {copy}. To go by the config inside the file, move this one away."
        raise ConfigError(copy, f"is not the config that {checkpoint.place.name} was written with:", advice, details)
