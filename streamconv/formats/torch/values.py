"""Pickled settings as JSON would hold them."""

import json
import re
import struct
from typing import Any

from streamconv.core.checkpoint import PICKLED_CLASS
from streamconv.formats.torch.objects import MOST_OBJECTS, attributes, is_module
from streamconv.formats.torch.pickles import SKIPPED, is_abridged
from streamconv.formats.torch.records import Record
from streamconv.formats.torch.tensors import is_tensor
from streamconv.support import limits

_TRANSFORMERS_CONFIG = re.compile(r"transformers\.(models\.[\w.]+\.)?configuration_\w+\.\w+Config")
# PretrainedConfig gives these to every instance, so they betray a subclass of the user's own.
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


class TooLarge(Exception):
    """The values are nested too deeply, or expand to too many."""


def is_transformers_config(value: Any) -> bool:
    """Whether it is an instance of PretrainedConfig, by its class's name or by its fields."""
    if not isinstance(value, Record) or not isinstance(value.state, dict) or is_module(value):
        return False
    if _TRANSFORMERS_CONFIG.fullmatch(value.name):
        return True
    is_bag = value.entries is not None or value.name.endswith("Namespace")  # which may hold a copy of such fields
    return not is_bag and all(field in value.state for field in _CONFIG_FIELDS)


class Simplifier:
    """Turns records into plain values. An object that has no plain form becomes `<its class>`, which no key takes.

    One serves a whole file, since shared references let a small pickle expand without end.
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
        simpler = _simpler(value) if isinstance(value, Record) else value
        if simpler is value:
            return self._opaque(value.name if isinstance(value, Record) else "bytes")
        return self.plain(simpler, enclosing)

    def _key(self, key: Any, enclosing: tuple[int, ...]) -> str:
        plain = self.plain(key, enclosing)
        return plain if isinstance(plain, str) else json.dumps(plain)

    def _opaque(self, name: str) -> str:
        self.opaque.append(name)
        return f"<{name}>"


def _config_fields(config: Record) -> dict[Any, Any]:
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


def _simpler(record: Record) -> Any:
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


def _omegaconf_value(node: Record) -> Any:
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
        if not isinstance(parent, Record):
            break
        target = parent
    for key in path.split("."):
        children = attributes(attributes(target).get("_content"))
        if key not in children:
            return content
        target = children[key]
    return target


def _numpy_scalar(record: Record) -> Any:
    match record.args:
        case (Record(args=(str(code), *_)), bytes(data)):
            pass
        case (Record(args=(str(code), *_)), Record(name="_codecs.encode", args=(str(text), "latin1"))):
            data = text.encode("latin1", errors="replace")  # protocol 2 stores bytes as text
        case _:
            return record
    if code not in _NUMPY_CODES or struct.calcsize(f"<{_NUMPY_CODES[code]}") != len(data):
        return record
    return struct.unpack(f"<{_NUMPY_CODES[code]}", data)[0]
