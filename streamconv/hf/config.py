"""A transformers config.json: what it says of its class, and the edits that we make to it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.base import HEAD, Architecture
from streamconv.architectures.key_words import as_number
from streamconv.architectures.rope_config import nested_configs, portable_rope, with_rope_settings
from streamconv.core.config import TIED, TOKEN_IDS
from streamconv.core.dtypes import CAST_TARGETS, DType
from streamconv.core.file_names import WEIGHTS_KEY
from streamconv.core.tensors import Tensor, main_dtype
from streamconv.hf import catalogue
from streamconv.hf.custom_code import named_model_classes
from streamconv.hf.quirks import SCALES_DECODER, Quirk, quirks_of
from streamconv.layout.config.overrides import overridden

TEXT_CONFIG = "text_config"
DTYPE_KEYS = ("torch_dtype", "dtype")  # transformers 4 and MLX read the first, transformers 5 the second
_IN_ANY_CONFIG = (TIED, *TOKEN_IDS, "architectures")  # --set may add these
_WHOLE = re.compile(r"^(num|n|d)_|_(size|layers?|heads?|dim|embeddings|positions|window|token_id)$")
_REAL = re.compile(r"(^|_)(eps|epsilon|theta|dropout|pdrop|prob|range|factor)$")


class HfConfig(dict[str, Any]):
    """The keys and values of a config.json, in their order. It is never changed in place: `|` gives an edited copy."""

    def __or__(self, changes: Mapping[str, Any]) -> HfConfig:  # type: ignore[override]
        return HfConfig({**self, **changes})

    __ior__ = __or__  # type: ignore[assignment]  # dict's own would change it in place

    def without(self, *keys: str) -> HfConfig:
        return HfConfig({key: value for key, value in self.items() if key not in keys})

    @property
    def model_type(self) -> str | None:
        found = self.get("model_type")
        return found if isinstance(found, str) else None

    @property
    def architecture(self) -> Architecture | None:
        """The known architecture that its model type names, by its own name or by another, such as Kimi K2's."""
        return next(
            (each for each in ARCHITECTURES.values() if self.model_type in (each.name, *each.other_types)), None
        )

    @property
    def model_class(self) -> str | None:
        """The class that it names under `architectures`."""
        return catalogue.named_class(self)

    @property
    def type_of_its_class(self) -> str | None:
        """The model type that `model_class` belongs to, if transformers has that class."""
        return catalogue.type_of_class(self.model_class or "")

    @property
    def has_custom_code(self) -> bool:
        """Whether its class comes from Python files in the model's folder, and not from transformers."""
        return "auto_map" in self

    @property
    def text(self) -> HfConfig | None:
        """The config of a multimodal model's language model."""
        found = self.get(TEXT_CONFIG)
        return HfConfig(found) if isinstance(found, dict) else None

    def nested(self) -> dict[str, HfConfig]:
        """The configs directly inside it, by key."""
        return {key: HfConfig(values) for key, values in nested_configs(self).items()}

    def submodels(self) -> dict[str, HfConfig]:
        """Those of the nested configs that describe a model, such as a vision tower."""
        return {key: config for key, config in self.nested().items() if "model_type" in config}

    def walk(self, path: str = "") -> Iterator[tuple[str, HfConfig]]:
        """It, and the configs at any depth inside it, each with what comes before its keys in a dotted path."""
        yield path, self
        for key, config in self.nested().items():
            yield from config.walk(f"{path}{key}.")

    @property
    def model_types(self) -> set[str]:
        """Its own model type, and those of the models inside it."""
        return {config.model_type for _, config in self.walk() if config.model_type}

    @property
    def quirks(self) -> frozenset[Quirk]:
        """Those of its own model type, and of the models inside it."""
        return quirks_of(*self.model_types)

    def default(self, key: str) -> Any:
        """What transformers takes for a dotted key that the config lacks; `msgspec.UNSET` where that is not known."""
        return catalogue.default_of(self, key)

    @property
    def omitted(self) -> dict[str, Any]:
        """The keys of its class that it does not state, each with its default."""
        return catalogue.omitted(self)

    def with_dtype(self, dtype: DType) -> HfConfig:
        """The config of the model cast to `dtype`. A submodel's config changes only if it has a dtype of its own."""
        typed = {key: each for key, each in self.submodels().items() if not each.keys().isdisjoint(DTYPE_KEYS)}
        nested = {key: each.with_dtype(dtype) for key, each in typed.items()}
        return self | nested | dict.fromkeys(DTYPE_KEYS, dtype.name)

    def with_overrides(self, overrides: dict[str, Any], architecture: Architecture | None) -> HfConfig:
        """The config after --set, with RoPE spelled so that transformers 4 and 5 read it alike."""
        config = HfConfig(portable_rope(self.without(WEIGHTS_KEY)))._with_defaults_for(overrides)
        known = [*config, *_IN_ANY_CONFIG, *(() if "id2label" in config else ["num_labels"])]
        if "rope_theta" in config or "rope_parameters" in config:
            known += ["rope_scaling", "rope_theta"]
        if architecture is None:
            return HfConfig(with_rope_settings(config | overridden(config, overrides, known), overrides))
        overrides = {architecture.own_name(path): value for path, value in overrides.items()}
        changed = architecture.with_own_keys(config | overridden(config, overrides, [*known, *architecture.fields]))
        return HfConfig(with_rope_settings(architecture.after_set(changed, overrides), overrides))

    def _with_defaults_for(self, paths: Collection[str]) -> HfConfig:
        """With the default of each omitted key that one of these dotted paths names, so that --set finds the key."""
        if not paths:
            return self
        defaults = {key: value for key, value in self.omitted.items() if key in paths}
        for key, nested in self.nested().items():
            inner = [path.removeprefix(f"{key}.") for path in paths if path.startswith(f"{key}.")]
            defaults[key] = nested._with_defaults_for(inner)
        return self | defaults

    def as_known_class(self) -> HfConfig:
        """The config naming transformers' class, where a release of a known architecture names the same one otherwise.

        Kimi K2 has a model type of its own. It and DeepSeek-V3 came with code, before transformers had their class.
        """
        architecture = self.architecture
        if architecture is None:
            return self
        known = self | {"model_type": architecture.name}
        is_its_code = architecture.model_class in named_model_classes(self.get("auto_map"))
        return known.without("auto_map") if architecture.has_irregular_releases and is_its_code else known

    def with_model_type(self) -> HfConfig:
        """With its class's model type, if it has none. Without one no Auto class loads the folder."""
        found = None if "model_type" in self else self.type_of_its_class
        return self | {"model_type": found} if found and catalogue.has_model_type(found) else self

    def with_its_texts_tie(self, names: Collection[str]) -> HfConfig:
        """Tied at the top too, if no head is stored and only its text part ties. transformers 4 reads that part."""
        generates = (self.model_class or "").endswith(("ForConditionalGeneration", "ForCausalLM"))
        if TIED in self or self.has_custom_code or not (generates and self.text and self.text.get(TIED)):
            return self
        is_needed = self.default(TIED) is False and not any(name.endswith(HEAD) for name in names)
        return self | {TIED: True} if is_needed else self

    def with_plain_numbers(self) -> HfConfig:
        """With a number wherever a key says that one is meant. transformers rejects "48" and 48.0 for 48."""
        return HfConfig({key: _plain_number(key, value) for key, value in self.items()})


def normalized(
    config: HfConfig, tensors: Mapping[str, Tensor], *, quantized: bool, overridden: Collection[str]
) -> HfConfig:
    """A config that is joined with a state dict, fixed where typing or transformers' own records would mislead.

    The `overridden` keys are the user's, and keep their values.
    """
    config = _without_fsdp_class(config.with_plain_numbers()).with_model_type()
    changes: dict[str, Any] = {}
    padding, rows = config.omitted.get("pad_token_id"), config.get("vocab_size")
    if isinstance(padding, int) and isinstance(rows, int) and padding >= rows:
        changes["pad_token_id"] = None  # the class could not build its embedding with that default
    if _only_seems_tied(config) and _has_its_own_head(tensors):
        changes[TIED] = False
    # A config keeps the dtype that it was loaded in, and transformers 5 would round the weights to that.
    stored = main_dtype(tensors.values())
    if not quantized and stored in CAST_TARGETS.values():
        is_uniform = all(tensor.dtype == stored for tensor in tensors.values() if tensor.dtype.floating)
        changes |= _dtype_changes(config, stored.name, nested=is_uniform)
    return config | {key: value for key, value in changes.items() if key not in overridden}


def _without_fsdp_class(config: HfConfig) -> HfConfig:
    """Without the `FSDP` that fully_shard puts before the name of a model's class."""
    name = config.model_class or ""
    if config.get("architectures") == [name] and catalogue.type_of_class(name.removeprefix("FSDP")):
        return config | {"architectures": [name.removeprefix("FSDP")]}
    return config


def _dtype_changes(config: HfConfig, name: str, *, nested: bool) -> dict[str, Any]:
    """The dtype keys that it has, and if `nested` those of its submodels, in which transformers 4 loads each part."""
    changes: dict[str, Any] = {key: name for key in DTYPE_KEYS if config.get(key)}
    if nested:
        changes |= {key: each | _dtype_changes(each, name, nested=True) for key, each in config.submodels().items()}
    return changes


def _only_seems_tied(config: HfConfig) -> bool:
    """Whether its tie is a class's habit: transformers 5 calls every T5 tied, and 4 every model with a text part."""
    if config.text and config.text.get(TIED) is False:
        return True
    return config.get(SCALES_DECODER) is False or Quirk.ALWAYS_SAYS_TIED in quirks_of(config.model_type)


def _has_its_own_head(tensors: Mapping[str, Tensor]) -> bool:
    stored = list(tensors.values())
    return any(name.endswith(HEAD) and stored.count(tensor) == 1 for name, tensor in tensors.items())


def _plain_number(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {inner: _plain_number(inner, each) for inner, each in value.items()}
    number = as_number(value)
    if type(number) not in (int, float) or not abs(number) < 1e30:
        return value
    if _WHOLE.search(key) and number == int(number):
        return int(number)
    return float(number) if _REAL.search(key) and isinstance(value, str) else value
