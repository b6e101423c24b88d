"""Find and open the adapter that --lora names, from its headers."""

from collections.abc import Iterable
from functools import cached_property
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.checksums import Checksums
from streamconv.core.file_names import ADAPTER, ADAPTER_CONFIG, CONFIG, MODULES, Role, WeightNames, names_of
from streamconv.core.files import File, Place
from streamconv.core.ops.lora import memory_for_gains
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.sources import Sources
from streamconv.errors import ReadOptionError, UsageError
from streamconv.formats.detect import locate, open_place
from streamconv.formats.discovery.library import library_files
from streamconv.formats.discovery.run_table import require_not_stale
from streamconv.formats.discovery.subfolders import NoModelError
from streamconv.formats.discovery.trainer_state import NoWeightsError
from streamconv.hf.config import HfConfig
from streamconv.memory import costs
from streamconv.model.adapter.keys import PREFIX, AdapterContents, sort_keys
from streamconv.model.adapter.settings import AdapterSettings, read_settings
from streamconv.model.source import asked_to_drop
from streamconv.options import Options
from streamconv.storage.documents import read_document

_STEP = "checkpoint-"
_NAME_ONE = f"Set --lora to the folder in which PEFT saved {ADAPTER_CONFIG} and {ADAPTER}.safetensors."
_NOT_GATHERED = (
    "The adapter was saved under ZeRO-3 or FSDP without gathering its weights. Gather them, and save it again."
)


class Adapter(Struct, frozen=True, kw_only=True, dict=True):
    """A PEFT adapter's tensors and settings."""

    checkpoint: Checkpoint
    config_file: File
    settings: AdapterSettings
    contents: AdapterContents
    trained_config_file: File | None  # the base's config.json, as the trainer saved it with the adapter

    @property
    def sources(self) -> Sources:
        """Its checkpoint, charged with the memory that merging it takes, and its configs."""
        checkpoint = replace(self.checkpoint, parsing_memory=self.checkpoint.parsing_memory + self._merging_memory)
        return Sources([checkpoint], [self.config_file, *filter(None, [self.trained_config_file])])

    @cached_property
    def trained_config(self) -> HfConfig | None:
        return None if self.trained_config_file is None else HfConfig(read_document(self.trained_config_file))

    @property
    def sentence_folder(self) -> Place | None:
        """Its folder, if sentence-transformers saved there the modules that it trained along with the adapter."""
        return self.checkpoint.folder if self.checkpoint.folder.has(MODULES) else None

    def has_a_match_for(self, pattern: str) -> bool:
        """Whether a pattern of --drop matches one of its tensors."""
        return bool(_asked_to_drop(list(self.checkpoint.tensors), [pattern]))

    @property
    def _merging_memory(self) -> int:
        """What planning holds for it. A stack of experts becomes an op for each, or for each of their halves."""
        ops = 0
        for factors in self.contents.factors:
            is_stack = bool(self.settings.target_parameters) and factors.a.shape[0] > self.settings.r
            ops += 2 * factors.a.shape[0] // self.settings.r if is_stack else 1
        ops += sum(len(tokens.rows) for tokens in self.contents.tokens)
        gains = memory_for_gains(prod(each.magnitudes.shape) for each in self.contents.factors if each.magnitudes)
        tables = costs.ADAPTER_TENSOR * len(self.checkpoint.tensors) + costs.ADAPTER_OP * ops
        return tables + gains


def open_adapter(location: str, options: Options) -> Adapter:
    """The adapter in a folder, in the newest step of a run's folder, or in the folder of one of its files."""
    if not location:  # as an unset variable of a shell gives it
        raise UsageError("--lora", "the path is empty", _NAME_ONE)
    place = locate(location)
    if place.name == ADAPTER_CONFIG:
        place = place.parent
    if place.is_folder() and place.has(ADAPTER_CONFIG):
        # Its config may rule it out, which says more than that its weights have another form.
        read_settings((place / ADAPTER_CONFIG).open(), options.ignore_key)
    if options.step is not None and place.is_folder() and any(name.startswith(_STEP) for name in place.names()):
        advice = f"To choose the adapter's step, use --lora {place / f'{_STEP}{options.step}'}"
        raise UsageError("--step", "this option selects a step of the source model, not of the adapter", advice)
    checkpoint = _with_trained_weights(_open_weights(place), options)
    config_file = checkpoint.folder.find(ADAPTER_CONFIG)
    if config_file is None:
        cause = f"there is no {ADAPTER_CONFIG} in the same folder, so this is not a PEFT adapter"
        raise ReadOptionError(checkpoint.place, cause, _NAME_ONE)
    settings = read_settings(config_file, options.ignore_key)
    dropped = _asked_to_drop(list(checkpoint.tensors), options.drop)
    contents = sort_keys({key: each for key, each in checkpoint.tensors.items() if key not in dropped}, settings)
    contents.statuses.update(marked(TensorStatus.DROPPED, dropped))
    _require_whole(checkpoint, contents)
    trained_config = None if options.ignores(CONFIG) else checkpoint.folder.find(CONFIG)
    return Adapter(
        checkpoint=checkpoint,
        config_file=config_file,
        settings=settings,
        contents=contents,
        trained_config_file=trained_config,
    )


def _with_trained_weights(adapter: Checkpoint, options: Options) -> Checkpoint:
    """With the whole tensors that its trainer keeps in another file. Where both have a key, the adapter wins."""
    for name in names_of(Role.TRAINED_WITH_ADAPTER):
        if options.ignores(name) or not adapter.folder.has(name):
            continue
        try:
            trained = open_place(adapter.folder / name, Options())
        except NoWeightsError:  # nothing else was trained
            adapter = replace(adapter, files=[*adapter.files, (adapter.folder / name).open()])
            continue
        adapter = replace(
            adapter,
            tensors=trained.tensors | adapter.tensors,
            unreadable=trained.unreadable | adapter.unreadable,
            files=[*adapter.files, *trained.files],
            checksums=Checksums(adapter.checksums, trained.checksums),
            parsing_memory=max(adapter.parsing_memory, trained.parsing_memory),
        )
    return adapter


def _asked_to_drop(keys: list[str], patterns: Iterable[str]) -> dict[str, str]:
    """A pattern may leave out PEFT's prefix."""
    return asked_to_drop(keys, [spelling for pattern in patterns for spelling in (PREFIX + pattern, pattern)], "")


def _open_weights(place: Place) -> Checkpoint:
    """In a folder, the adapter's own file wins over a base or the steps in the same folder."""
    if place.is_folder() and (name := library_files(place).get(WeightNames(ADAPTER))):
        require_not_stale(place, place)
        return open_place(place / name, Options())
    if place.is_folder() and place.has(ADAPTER_CONFIG) and library_files(place):
        raise ReadOptionError(place, f"this folder has no {ADAPTER}.safetensors or {ADAPTER}.bin", _NAME_ONE)
    try:
        return open_place(place, Options())
    except NoModelError as error:
        cause = (
            "there is no adapter directly in this folder, but it contains these:"
            if error.details
            else "no adapter was found here"
        )
        raise ReadOptionError(place, cause, _NAME_ONE, error.details) from None


def _require_whole(checkpoint: Checkpoint, contents: AdapterContents) -> None:
    where = checkpoint.place
    shapes = {key: tensor.shape for key, tensor in checkpoint.tensors.items()}
    factors = (factor for each in contents.factors for factor in (each.a, each.b))
    pieces = [key for key, shape in shapes.items() if 0 in shape]
    pieces += [factor.name for factor in factors if len(factor.shape) < 2]
    report = Report(marked(TensorStatus.WRONG_SHAPE, {key: f"has shape {list(shapes[key])}" for key in pieces}))
    report.require_clean(
        where, "the adapter has empty placeholders or flattened shards instead of weights:", _NOT_GATHERED
    )
    report = Report(contents.statuses | marked(TensorStatus.UNREADABLE, checkpoint.unreadable))
    advice = f"Check that the weights and {ADAPTER_CONFIG} come from the same training run."
    report.require_clean(where, f"the adapter's tensors do not match its {ADAPTER_CONFIG}:", advice)
    if not contents.factors and not contents.tokens:
        raise ReadOptionError(where, "this checkpoint has no LoRA weights", _NAME_ONE)
