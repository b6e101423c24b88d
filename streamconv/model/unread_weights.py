"""Weights in an input's folder that are not read: another model, or a part of this one that would be lost."""

import re
from collections.abc import Collection
from math import prod
from os.path import basename

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import ADAPTER, ADAPTER_CONFIG, Role, library_weights, names_of, role_of
from streamconv.core.files import Place
from streamconv.errors import ConfigError, ReadOptionError, ResourceError, SourceError
from streamconv.formats.detect import open_place
from streamconv.formats.discovery.trainer_state import is_weight
from streamconv.formats.index import SHARD
from streamconv.memory import guard
from streamconv.model.hints import is_peft_state
from streamconv.options import Options
from streamconv.storage.documents import read_document
from streamconv.storage.local import is_same_place, resolved
from streamconv.support.text import command_line, flag_for_each

# Of the source's parameters. Two saves of one model differ by a tied head, and a model's parts are far smaller.
WHOLE_MODEL = 0.75
_FEWEST_TENSORS = 8
# All that torchtune writes, apart from the base's name. PEFT writes dozens.
_TORCHTUNES_KEYS = {"r", "lora_alpha", "target_modules", "peft_type"}
_TORCHTUNES_FOLDER, _TORCHTUNES_FILES = re.compile(r"(epoch|step)_\d+"), (f"{ADAPTER}.pt", "original_repo_id.json")


class UnreadWeightsError(ReadOptionError):
    """Weights that may belong to the model would be neither applied nor copied."""


def peek(place: Place) -> Checkpoint | None:
    """The headers of a checkpoint, or None if there is none there that can be read."""
    try:
        with guard.limit_to(guard.limit()):
            return open_place(place, Options())
    except (SourceError, ConfigError, ResourceError):
        return None


def is_another_model(other: Checkpoint, source: Checkpoint) -> bool:
    """Whether it has about the source's parameters, in more than the few tensors of an embedding or a head."""
    (tensors, parameters), (own_tensors, own_parameters) = _extent(other), _extent(source)
    return parameters >= WHOLE_MODEL * own_parameters and tensors >= min(_FEWEST_TENSORS, own_tensors / 2)


def _extent(checkpoint: Checkpoint) -> tuple[int, int]:
    """Its tensors and its parameters. For one shard of several, an estimate for them all."""
    shard = SHARD.search(checkpoint.place.name)
    count = int(shard["count"]) if shard else 1
    return count * len(checkpoint.tensors), count * sum(prod(each.shape) for each in checkpoint.tensors.values())


def holds_weights(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint has weights, and not only token ids or a curve of losses."""
    tensors = checkpoint.tensors.items()
    return any(is_weight(name) or (each.dtype.floating and len(each.shape) > 1) for name, each in tensors)


def unread_error(folder: Place, names: Collection[str], way_out: str = "") -> UnreadWeightsError:
    """The refusal of these files in a folder, whose weights would be lost."""
    flags = command_line(flag_for_each("--ignore-file", names))
    cause = "these files contain weights that the model may need, but that would be missing from the output:"
    return UnreadWeightsError(folder, cause, f"{way_out}If the model does not need them, add {flags}", list(names))


def require_no_scales(source: Checkpoint, options: Options) -> None:
    """Meta's quantized releases keep codes in the ranks' files, and their scales in others."""
    if role_of(source.place.name) is not Role.EXPORT and not source.place.is_folder():
        return
    folder = source.folder
    names = folder.names() or filter(folder.has, names_of(Role.SCALES))
    if scales := [name for name in names if role_of(name) is Role.SCALES and not options.ignores(name)]:
        cause = "the weights are quantized, and their scales are in separate files that streamconv cannot apply:"
        advice = "Convert the unquantized release, or the same model's Hugging Face folder."
        raise UnreadWeightsError(folder, cause, advice, scales)


def require_all_of_the_adapter(adapter: Checkpoint, source: Checkpoint, options: Options) -> None:
    """Refuse other weights in the adapter's folder, unless they are a whole model or the adapter again."""
    folder, read = adapter.folder, {str(file) for file in (*adapter.files, *source.files)}

    def is_unread(name: str) -> bool:
        if role_of(name) is not Role.WEIGHTS or options.ignores(name):
            return False
        other = None if str(folder / name) in read else peek(folder / name)
        if other is None or is_another_model(other, source):
            return False
        is_a_copy = is_peft_state(list(other.tensors)) and len(other.tensors) <= len(adapter.tensors)
        return holds_weights(other) and not is_a_copy

    if unread := list(filter(is_unread, folder.names())):
        raise unread_error(
            folder,
            unread,
            "To include weights that were trained with the adapter, save them through PEFT's `modules_to_save`. ",
        )


def has_an_adapter(source: Checkpoint) -> bool:
    """Whether an adapter is in the same folder as these weights, which are not an adapter themselves."""
    names = library_weights(source.place.name)
    return not (names and names.stem == ADAPTER) and source.folder.has(ADAPTER_CONFIG)


def may_have_a_merged_adapter(source: Checkpoint) -> bool:
    """torchtune saves an adapter with the weights that include it. But people also write such a config by hand."""
    config = read_document((source.folder / ADAPTER_CONFIG).open()) if has_an_adapter(source) else {}
    return config.keys() - {"base_model_name_or_path"} == _TORCHTUNES_KEYS


def has_a_merged_adapter(source: Checkpoint) -> bool:
    """Whether the folder's name, or a file that only torchtune writes, confirms that."""
    folder = source.folder
    return may_have_a_merged_adapter(source) and (
        bool(_TORCHTUNES_FOLDER.fullmatch(basename(resolved(folder)))) or any(map(folder.has, _TORCHTUNES_FILES))
    )


def ignores_the_adapter(options: Options) -> bool:
    """Its files go together, since a loader fails on a config without weights."""
    return any(map(options.ignores, names_of(Role.ADAPTER)))


def has_an_unmerged_adapter(source: Checkpoint, options: Options) -> bool:
    """Whether transformers would load an adapter along with these weights, and --ignore-file does not leave it out."""
    return not ignores_the_adapter(options) and has_an_adapter(source) and not has_a_merged_adapter(source)


def require_no_unmerged_adapter(named: Place, source: Checkpoint, adapter: Checkpoint | None, options: Options) -> None:
    """For a result that has a place only for the `adapter` of --lora. Naming the weights' file asks for the base."""
    is_merged_now = adapter is not None and is_same_place(adapter.folder, source.folder)
    if named.is_folder() and not is_merged_now and has_an_unmerged_adapter(source, options):
        cause = (
            f"this folder has both a base model and an adapter ({ADAPTER_CONFIG}), and leaving out the adapter would "
            "change the model's outputs"
        )
        advice = (
            f"To merge the adapter, add --lora {command_line([str(source.folder)])}. To convert only the base model, "
            "or if the adapter is already merged (as in torchtune's epoch folders), add "
            + command_line(["--ignore-file", "adapter_*"])
        )
        raise UnreadWeightsError(source.folder, cause, advice)
