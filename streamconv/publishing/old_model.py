"""The model that a destination already holds: all that --overwrite may delete."""

from collections.abc import Collection
from posixpath import basename, join, normpath

from streamconv.core.file_names import is_index
from streamconv.core.file_roles import TEMPLATES
from streamconv.core.pipeline_index import PIPELINE_INDEXES, component_paths, inner_path
from streamconv.errors import StreamconvError
from streamconv.formats import index
from streamconv.publishing.destination import Destination
from streamconv.publishing.model_files import is_model_file, is_weights_file
from streamconv.storage.local import LocalFile


def old_model(destination: Destination, folder: str, ignored: Collection[str]) -> set[str]:
    """The files of the model in this folder. Without weights there is no model, whatever else lies there.

    A subfolder counts only if the model's own model_index.json or modules.json names it: `checkpoint-5` does not.
    """
    weights, others = _parts(destination, folder, ignored)
    return weights | others if weights else set()


def model_files_in(destination: Destination, folder: str) -> list[str]:
    """The files that a loader of this one folder reads."""
    names = destination.names_in(folder) + destination.names_in(join(folder, TEMPLATES))
    return [name for name in names if is_model_file(name) and destination.has_file(name)]


def _parts(destination: Destination, folder: str, ignored: Collection[str]) -> tuple[set[str], set[str]]:
    """The weights, and the other model files, of a folder and of the components that it names."""
    weights, others = set(), set()
    for name in model_files_in(destination, folder):
        if name in ignored:
            continue
        if is_weights_file(name) and not is_index(name):
            weights.add(name)
        else:
            others.add(name)
        if is_index(name):
            weights |= {shard for shard in _shards(destination, folder, name) if shard not in ignored}
        for component in _components(destination, folder, name):
            if destination.has_folder(component):
                inner_weights, inner_others = _parts(destination, component, ignored)
                weights |= inner_weights
                others |= inner_others
            elif destination.has_file(component) and destination.home(component).is_symlink():
                others.add(component)  # the link is the model's, and what it leads to is not
    return weights, others


def _shards(destination: Destination, folder: str, listing: str) -> list[str]:
    """The safetensors files that an index lists, whatever they are called."""
    try:
        listed = set(index.read_index(LocalFile(str(destination.home(listing)))).shards)
    except StreamconvError:
        return []
    shards = [name for name in destination.names_in(folder) if basename(name) in listed]
    return [name for name in shards if name.endswith(".safetensors") and destination.has_file(name)]


def _components(destination: Destination, folder: str, name: str) -> list[str]:
    """The subfolders that this file lists, if it is a pipeline's index. A damaged index lists none."""
    if basename(name) not in PIPELINE_INDEXES:
        return []
    try:
        paths = component_paths(LocalFile(str(destination.home(name))), basename(name))
    except StreamconvError:
        return []
    return [join(folder, normpath(path)) for path in paths if inner_path(path)]
