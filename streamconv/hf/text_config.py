"""The config of a multimodal model's language model, for its text class alone."""

from msgspec import UNSET

from streamconv.architectures.base import Architecture
from streamconv.core.config import TOKEN_IDS, as_ids
from streamconv.hf.config import DTYPE_KEYS, HfConfig
from streamconv.hf.derived_keys import as_loaded, given_to_text


def nested_text_config(config: HfConfig) -> HfConfig | None:
    """The language model's config as transformers loads it, and so with its model type."""
    text = as_loaded(config.without("auto_map")).text
    return text | {"model_type": text.architecture.name} if text and text.architecture else text


def flat_text_config(config: HfConfig, text: HfConfig, text_class: str) -> HfConfig:
    """That config for its class alone, with what only the config around it states."""
    own = (config.text or HfConfig()).without("auto_map", "_name_or_path", *DTYPE_KEYS)
    rows = text.get("vocab_size") or text.default("vocab_size")  # a multimodal class's default id may be beyond them
    ids = {key: config[key] for key in TOKEN_IDS if _are_tokens(config.get(key), rows)}
    shared = {key: config[key] for key in (*DTYPE_KEYS, "transformers_version") if key in config}
    identity = HfConfig(architectures=[text_class], model_type=text.model_type)
    return identity | own | identity | given_to_text(config) | ids | shared


def left_out(text: HfConfig, architecture: Architecture) -> HfConfig:
    """The architecture's values that are its class's defaults, which transformers leaves out of a nested config."""
    stated, omitted = architecture.normalised(text), text.omitted
    defaults = {key: omitted.get(key, field.transformers) for key, field in architecture.fields.items()}
    return HfConfig({key: value for key, value in defaults.items() if key not in stated and value not in (UNSET, None)})


def _are_tokens(ids: object, rows: object) -> bool:
    return ids is not None and isinstance(rows, int) and all(number in range(rows) for number in as_ids(ids))
