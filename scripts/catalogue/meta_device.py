"""Builds transformers' classes on the meta device, and notes which config keys they read."""

import contextlib
import copy
import functools
import gc
import re
import signal
import sys
import warnings
from collections import defaultdict
from types import FrameType
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel

Settings = dict[str, Any]  # by dotted key, such as `text_config.hidden_size`
_LONGEST_BUILD = 10  # seconds of CPU: an odd value can ask for millions of modules


class BuiltModel(NamedTuple):
    """A model on the meta device, with its config and the config keys that its construction read."""

    model: PreTrainedModel
    config: dict[str, Any]  # as config.json would hold it
    reads: dict[str, set[tuple[str, int]]]  # for each dotted key, the lines of source that read it


def prepare() -> None:
    """Silence transformers and skip initialisation, which takes most of the time even on the meta device."""
    warnings.filterwarnings("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for layer in (torch.nn.Linear, torch.nn.Embedding, torch.nn.LayerNorm, torch.nn.modules.conv._ConvNd):
        layer.reset_parameters = lambda self: None
    PreTrainedModel.initialize_weights = lambda self, *args, **kwargs: None
    PretrainedConfig.__getattribute__ = _watched_attribute
    transformers.GenerationConfig.from_model_config = classmethod(lambda cls, config: None)
    PretrainedConfig.__repr__ = object.__repr__
    for name in ("TimmWrapperModel", "TimmWrapperForImageClassification"):
        getattr(transformers.models.timm_wrapper, name).__init__ = _stand_in
    gc.set_threshold(50_000)
    signal.signal(signal.SIGVTALRM, _give_up)


def _stand_in(self: PreTrainedModel, config: PretrainedConfig) -> None:
    """timm's names depend on its own code, so they stay unknown. This lets the models around them be built."""
    PreTrainedModel.__init__(self, config)
    self.timm_model = torch.nn.Linear(1, 1)
    self.post_init()


def _give_up(*_: object) -> None:
    raise TimeoutError


def model_classes() -> dict[str, type[PreTrainedModel]]:
    """Return every model class that transformers exports and whose own dependencies are installed, by name."""
    classes = {}
    for name, module in sorted(transformers._class_to_module.items()):
        if ".modeling_" not in module or ".auto." in module or re.search("(?i)pretrained|^timm", name):
            continue
        with contextlib.suppress(ImportError, AttributeError):
            found = getattr(transformers, name)
            if isinstance(found, type) and issubclass(found, PreTrainedModel) and found.config_class:
                classes[name] = found
    _skip_position_tables()
    return classes


def _skip_position_tables() -> None:
    """Arithmetic is slow on the meta device, and these tables are not stored."""
    transformers.models.videomae.modeling_videomae.get_sinusoid_encoding_table = lambda *size: torch.empty(1, *size)
    for module in torch.nn.Module.__subclasses__():
        if "compute_default_rope_parameters" in vars(module) and "persistent" in str(
            module.__init__.__code__.co_consts
        ):
            module.compute_default_rope_parameters = staticmethod(lambda *args, **kwargs: (torch.empty(64), 1.0))


def nest(settings: Settings) -> dict[str, Any]:
    """Turn dotted keys into nested dicts. Keys under a null table are dropped."""
    nested: dict[str, Any] = {}
    nulls = tuple(f"{key}." for key, value in settings.items() if value is None)
    for key, value in sorted(settings.items()):
        if key.startswith(nulls):
            continue
        *path, last = key.split(".")
        table = nested
        for step in path:
            table = table.setdefault(step, {})
        table[last] = copy.deepcopy(value)
    return nested


def flatten(config: dict[str, Any], prefix: str = "") -> Settings:
    """Turn a nested config into dotted keys. Each table is kept as `{}`, and `id2label` becomes `num_labels`."""
    flat: Settings = {}
    for key, value in config.items():
        if key == "id2label":
            flat[f"{prefix}num_labels"] = len(value or ())
        elif isinstance(value, dict) and key != "label2id":
            flat[f"{prefix}{key}"] = {}
            flat |= flatten(value, f"{prefix}{key}.")
        elif key != "label2id":
            flat[f"{prefix}{key}"] = list(value) if isinstance(value, tuple) else value
    return flat


def nested_configs(config: PretrainedConfig, prefix: str = "") -> dict[str, PretrainedConfig]:
    """Return the config and all the configs inside it, by the prefix of their keys."""
    found = {prefix: config}
    for key, value in vars(config).items():
        if isinstance(value, PretrainedConfig):
            found |= nested_configs(value, f"{prefix}{key}.")
    return found


def build(model_class: type[PreTrainedModel], settings: Settings) -> BuiltModel:
    """Build a class on the meta device. Raise whatever the class raises, or TimeoutError if it takes too long."""
    signal.setitimer(signal.ITIMER_VIRTUAL, _LONGEST_BUILD)
    try:
        config = model_class.config_class(**nest(settings))
        written = config.to_dict()
        with _KeyReads(config) as watch, torch.device("meta"):
            model = model_class(config)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return BuiltModel(model, written, watch.reads)


class _KeyReads:
    """Notes the reads of a config and of its copies, which models hand to their parts."""

    current: "_KeyReads | None" = None

    def __init__(self, config: PretrainedConfig) -> None:
        self.reads: dict[str, set[tuple[str, int]]] = defaultdict(set)
        self._by_identity = {}
        self._by_class = defaultdict(list)
        for prefix, nested in nested_configs(config).items():
            self._by_identity[id(nested)] = [prefix]
            self._by_class[type(nested)].append(prefix)

    def __enter__(self) -> "_KeyReads":
        _KeyReads.current = self
        return self

    def __exit__(self, *_: object) -> None:
        _KeyReads.current = None

    def note(self, config: PretrainedConfig, key: str, frame: FrameType) -> None:
        while frame.f_code.co_name in ("__getattribute__", "__getattr__"):
            frame = frame.f_back
        stored = type(config).attribute_map.get(key, key)
        for prefix in self._by_identity.get(id(config)) or self._by_class.get(type(config), ()):
            self.reads[prefix + stored].add((frame.f_code.co_filename, frame.f_lineno))


@functools.wraps(PretrainedConfig.__getattribute__)
def _watched_attribute(config: PretrainedConfig, key: str) -> Any:
    if _KeyReads.current and (key[0] != "_" or key.startswith("_remove")):
        _KeyReads.current.note(config, key, sys._getframe(1))
    return _watched_attribute.__wrapped__(config, key)
