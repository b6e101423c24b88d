"""Extract the configs that were saved in a PyTorch file, as the plain values that JSON would hold.

transformers' config objects are found anywhere in the pickle, and a trainer's settings under the usual keys.
"""

import json
import re
import struct
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamconv.core.checkpoint import PICKLED_CLASS, ConfigSource
from streamconv.core.files import File
from streamconv.core.notes import Note
from streamconv.errors import SourceError
from streamconv.formats.torch.objects import (
    CONTAINERS,
    MOST_OBJECTS,
    SKIPPED,
    PickleRecord,
    attributes,
    is_abridged,
    is_module,
)
from streamconv.formats.torch.state_dicts import WHOLE
from streamconv.formats.torch.tensor_records import is_tensor
from streamconv.support import limits

_USUAL_KEYS = ("model_args", "model_config", "hyper_parameters", "hparams", "config", "cfg", "args", "params")
# Levels of an object's state that its user never spells out: a module's children, and OmegaConf's.
_UNSPOKEN = ("_modules", "_content", "_val")
_MOST_CONFIGS = 10_000  # counting each layer's reference to its model's
_TRANSFORMERS_CONFIG = re.compile(r"transformers\.(models\.[\w.]+\.)?configuration_\w+\.\w+Config")
# PretrainedConfig gives these to every instance, so they identify a subclass of the user's own.
_CONFIG_FIELDS = ("_name_or_path", "id2label", "is_encoder_decoder")
# The state of a running process, which a config's own `to_dict` leaves out too.
_TRANSIENT_FIELDS = re.compile(
    r"_(auto_class|commit_hash|\w+_internal|attn_implementation_autoset|is_quantized|post_init_done|has_(en|de)coder)"
    r"|ignore_keys_at_rope_validation|base_model_\w+_plan|distributed_config"
)
_BEHIND_PROPERTIES = ("_output_attentions", "_out_features", "_out_indices")
_INTERPOLATION = re.compile(r"\$\{(\.*)(\w+(?:\.\w+)*)\}")
_NUMPY_CODES = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "i2": "h", "i1": "b", "b1": "?"}
_NUMPY_CODES |= {"u8": "Q", "u4": "I", "u2": "H", "u1": "B"}


class SavedConfigs(NamedTuple):
    """The configs that were found in one pickle."""

    configs: list[ConfigSource]
    notes: list[Note]  # on what they hold that could not be read
    generation: dict[str, Any] | None = None


class _Found(NamedTuple):
    path: str
    config: PickleRecord
    module: str | None  # the path of the nn.Module whose `.config` it is, with a dot after it
    owner: Any = None  # that module, or whatever else holds it


def pickled_configs(file: File, root: Any, weights_key: str) -> SavedConfigs:
    """Return the transformers configs in the pickle that describe the weights under `weights_key`."""
    found = list(_transformers_configs(root))
    limits.enforce(file, "the number of configs in the pickle", len(found), _MOST_CONFIGS)
    simplifier = Simplifier()
    configs: list[ConfigSource] = []
    notes: list[Note] = []
    generation = None
    for path, config, _, owner in _describing(found, weights_key):
        origin = f"`{path}` in the checkpoint"
        known = len(simplifier.opaque)
        try:
            values = simplifier.plain(config)
            if _is_pretrained_model(owner):
                # Its config still names the class of the folder that it was loaded from.
                values["architectures"] = [owner.name.rpartition(".")[2]]
                generation = _generation_config(simplifier.plain(owner.fields.get("generation_config")))
        except TooLarge:
            cause = f"the config `{path}` in this file is nested too deeply, or has too many values"
            raise SourceError(
                file, cause, "Save only the state dict in this file, and save the config as config.json."
            ) from None
        if opaque := sorted(set(simplifier.opaque[known:])):
            notes.append(
                Note("config", f"{origin} contains objects that cannot be written as JSON values: {', '.join(opaque)}.")
            )
        if all(values != other.values for other in configs):
            configs.append(ConfigSource(origin, values))
    return SavedConfigs(configs, notes, generation)


def _is_pretrained_model(value: Any) -> bool:
    """Whether it is one of transformers' models or a subclass, and not a trainer's module that keeps a config."""
    return is_module(value) and "name_or_path" in value.fields


def _generation_config(values: Any) -> dict[str, Any] | None:
    if not isinstance(values, dict):
        return None
    return {key: value for key, value in values.items() if value is not None and not key.startswith("_")}


def saved_settings(root: Any) -> SavedConfigs:
    """Return the settings under keys such as `model_args`: dicts, Namespaces, dataclasses or OmegaConf nodes."""
    simplifier = Simplifier()
    configs, notes = [], list[Note]()
    for key in _USUAL_KEYS:
        saved = attributes(root).get(key)
        if saved is None or is_transformers_config(saved):
            continue
        origin = f"`{key}` in the checkpoint"
        try:
            values = simplifier.plain(saved)
        except TooLarge:
            notes.append(Note("config", f"{origin} was not read: it is nested too deeply, or has too many values."))
            continue
        if isinstance(values, dict):
            configs.append(ConfigSource(origin, _without_pickled_configs(values), saved_under=key))
    return SavedConfigs(configs, notes)


def _without_pickled_configs(values: dict[str, Any]) -> dict[str, Any]:
    """The settings without transformers' objects, each of which is a source of its own."""
    kept = {}
    for key, value in values.items():
        if not isinstance(value, dict):
            kept[key] = value
        elif PICKLED_CLASS not in value:
            kept[key] = _without_pickled_configs(value)
    return kept


def _transformers_configs(root: Any) -> Iterator[_Found]:
    """Every config object that is not inside another, the shallowest first. No container is entered twice."""
    queue, seen = deque([("", root)]), {id(root)}
    while queue:
        prefix, value = queue.popleft()
        members = enumerate(value) if isinstance(value, list | tuple) else attributes(value).items()
        for key, member in members:
            if not isinstance(member, CONTAINERS) or id(member) in seen or is_tensor(member):
                continue
            path = f"{prefix}{key}"[: limits.NAME_LENGTH]
            if isinstance(member, PickleRecord) and is_transformers_config(member):
                yield _Found(path, member, module=prefix if is_module(value) else None, owner=value)
            else:
                seen.add(id(member))
                queue.append((prefix if key in _UNSPOKEN else f"{path}.", member))


def _describing(found: list[_Found], weights_key: str) -> list[_Found]:
    """The configs that may describe the chosen weights, each object once.

    A module's config describes all that is in the module, so the innermost module around the weights decides. Failing
    that, the outermost modules among the weights do; and failing those, any other config that was saved.
    """
    chosen = "" if weights_key == WHOLE else f"{weights_key}."
    around = [each for each in found if each.module is not None and chosen.startswith(each.module)]
    if around:
        return [max(around, key=lambda each: len(each.module or ""))]
    among = [each for each in found if each.module is not None and each.module.startswith(chosen)]
    kept: dict[int, _Found] = {}
    modules: list[str] = []
    for each in among or found:
        if not each.path.startswith(tuple(modules)):
            kept.setdefault(id(each.config), each)
            if each.module is not None:
                modules.append(each.module)
    return list(kept.values())


class TooLarge(Exception):
    """The values are nested too deeply, or expand to too many."""


def is_transformers_config(value: Any) -> bool:
    """Return whether the value is a pickled PretrainedConfig, judging by its class name or its fields."""
    if not isinstance(value, PickleRecord) or not isinstance(value.state, dict) or is_module(value):
        return False
    if _TRANSFORMERS_CONFIG.fullmatch(value.name):
        return True
    is_bag = value.entries is not None or value.name.endswith("Namespace")  # which may hold a copy of such fields
    return not is_bag and all(field in value.state for field in _CONFIG_FIELDS)


class Simplifier:
    """Turns records into plain values. An object that has no plain form becomes the string `<its class>`.

    Use one instance for a whole file: it counts the values, since shared references let a small pickle expand without
    end.
    """

    def __init__(self) -> None:
        self.visited = 0
        self.opaque: list[str] = []  # the classes of the objects that had no plain form

    def plain(self, value: Any, enclosing: tuple[int, ...] = ()) -> Any:
        self.visited += 1 + (len(value) // 16 if isinstance(value, str) else 0)
        if self.visited > MOST_OBJECTS or len(enclosing) > limits.NESTING // 2:
            raise TooLarge
        if value is None or isinstance(value, str | int | float):
            return value
        if id(value) in enclosing:
            return self._opaque("a reference to itself")
        if is_abridged(value):
            return self._opaque(SKIPPED.name)
        enclosing = (*enclosing, id(value))
        if isinstance(value, dict):
            return {self._key(key, enclosing): self.plain(item, enclosing) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.plain(item, enclosing) for item in value]
        if is_transformers_config(value):
            return self.plain(_config_fields(value), enclosing)
        simpler = _simpler(value) if isinstance(value, PickleRecord) else value
        if simpler is value:
            return self._opaque(value.name if isinstance(value, PickleRecord) else "bytes")
        return self.plain(simpler, enclosing)

    def _key(self, key: Any, enclosing: tuple[int, ...]) -> str:
        plain = self.plain(key, enclosing)
        return plain if isinstance(plain, str) else json.dumps(plain)

    def _opaque(self, name: str) -> str:
        self.opaque.append(name)
        return f"<{name}>"


def _config_fields(config: PickleRecord) -> dict[Any, Any]:
    """Its class and its state, under the keys that config.json has for them."""
    fields: dict[Any, Any] = {PICKLED_CLASS: config.name}
    for key, value in config.fields.items():
        if key in _BEHIND_PROPERTIES:
            fields[key.removeprefix("_")] = value
        elif key == "_heterogeneity_spec":  # the values that differ from layer to layer
            fields["per_layer_config"] = attributes(value).get("per_layer_overrides", value)
        elif key != PICKLED_CLASS and not _TRANSIENT_FIELDS.fullmatch(str(key)):
            fields[key] = value
    return fields


def _simpler(record: PickleRecord) -> Any:
    """What the record stands for, one step nearer to plain values; or the record itself, if that is not known."""
    name, args = record.name, record.args
    if is_tensor(record) or is_module(record):
        return record
    if args is None:  # a class, a function or a constant
        return name.removeprefix("torch.") if re.fullmatch(r"torch\.[a-z][a-z0-9_]*", name) else record
    if name.startswith("omegaconf."):
        return _omegaconf_value(record)
    if name.endswith("multiarray.scalar"):
        return _numpy_scalar(record)
    if name.startswith("pathlib.") and all(isinstance(part, str) for part in args):
        return "/".join(args).replace("//", "/", 1)
    if fields := attributes(record):
        return fields
    if not args and name.endswith(("Dict", "Namespace")):
        return {}
    if len(args) == 1:  # an enum's value, the items of a set or a torch.Size, or a device's name
        return args[0]
    return record


def _omegaconf_value(node: PickleRecord) -> Any:
    """A node's content, or the node that it refers to if it is one plain interpolation, such as `${model.width}`."""
    fields = node.fields
    content = fields.get("_content", fields.get("_val", node))
    found = _INTERPOLATION.fullmatch(content) if isinstance(content, str) else None
    if not found:
        return content
    dots, path = found.groups()
    target = node
    for _ in range(min(len(dots) or limits.NESTING, limits.NESTING)):  # a level for each dot, or up to the root
        parent = attributes(target).get("_parent")
        if not isinstance(parent, PickleRecord):
            break
        target = parent
    for key in path.split("."):
        children = attributes(attributes(target).get("_content"))
        if key not in children:
            return content
        target = children[key]
    return target


def _numpy_scalar(record: PickleRecord) -> Any:
    match record.args:
        case (PickleRecord(args=(str(code), *_)), bytes(data)):
            pass
        case (PickleRecord(args=(str(code), *_)), PickleRecord(name="_codecs.encode", args=(str(text), "latin1"))):
            data = text.encode("latin1", errors="replace")  # protocol 2 stores bytes as text
        case _:
            return record
    if code not in _NUMPY_CODES or struct.calcsize(f"<{_NUMPY_CODES[code]}") != len(data):
        return record
    return struct.unpack(f"<{_NUMPY_CODES[code]}", data)[0]
