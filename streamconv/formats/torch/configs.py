"""The configs that were saved in a PyTorch file: transformers' objects anywhere, and settings under the usual keys."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamconv.core.checkpoint import PICKLED_CLASS, ConfigSource
from streamconv.core.files import File
from streamconv.core.notes import Note
from streamconv.errors import SourceError
from streamconv.formats.torch.objects import CONTAINERS, attributes, is_module
from streamconv.formats.torch.records import Record
from streamconv.formats.torch.state_dicts import WHOLE
from streamconv.formats.torch.tensors import is_tensor
from streamconv.formats.torch.values import Simplifier, TooLarge, is_transformers_config
from streamconv.support import limits

_USUAL_KEYS = ("model_args", "model_config", "hyper_parameters", "hparams", "config", "cfg", "args", "params")
# Levels of an object's state that its user never spells out: a module's children, and OmegaConf's.
_UNSPOKEN = ("_modules", "_content", "_val")
_MOST_CONFIGS = 10_000  # counting each layer's reference to its model's


class Saved(NamedTuple):
    configs: list[ConfigSource]
    notes: list[Note]  # on what they hold that could not be read
    generation: dict[str, Any] | None = None


class _Found(NamedTuple):
    path: str
    config: Record
    module: str | None  # the path of the nn.Module whose `.config` it is, with a dot after it
    owner: Any = None  # that module, or whatever else holds it


def pickled_configs(file: File, root: Any, weights_key: str) -> Saved:
    """transformers' config objects. `weights_key` says which weights were chosen, as each module has its own."""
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
            cause = f"its config `{path}` is nested too deeply, or has too many values"
            raise SourceError(file, cause, "Save the state dict alone, and the config as config.json.") from None
        if opaque := sorted(set(simplifier.opaque[known:])):
            notes.append(Note("config", f"{origin} holds objects that are not plain values: {', '.join(opaque)}."))
        if all(values != other.values for other in configs):
            configs.append(ConfigSource(origin, values))
    return Saved(configs, notes, generation)


def _is_pretrained_model(value: Any) -> bool:
    """Whether it is one of transformers' models or a subclass, and not a trainer's module that keeps a config."""
    return is_module(value) and "name_or_path" in value.fields


def _generation_config(values: Any) -> dict[str, Any] | None:
    if not isinstance(values, dict):
        return None
    return {key: value for key, value in values.items() if value is not None and not key.startswith("_")}


def saved_settings(root: Any) -> Saved:
    """What the trainer saved under the usual keys: dicts, Namespaces, dataclasses or OmegaConf's."""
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
    return Saved(configs, notes)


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
            if isinstance(member, Record) and is_transformers_config(member):
                yield _Found(path, member, module=prefix if is_module(value) else None, owner=value)
            else:
                seen.add(id(member))
                queue.append((prefix if key in _UNSPOKEN else f"{path}.", member))


def _describing(found: list[_Found], weights_key: str) -> list[_Found]:
    """Those that may describe the chosen weights, each object once.

    A module's config describes all that is in it, so the innermost module around the weights has the last word.
    Failing that, the outermost modules among the weights do; and failing those, whatever else was saved.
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
