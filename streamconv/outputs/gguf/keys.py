"""A model's config as GGUF's keys, or a refusal of the settings with which llama.cpp would give different outputs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from streamconv.architectures.base import Architecture
from streamconv.core.config import Config
from streamconv.core.notes import Note
from streamconv.core.rope_spec import Rope
from streamconv.errors import LayoutError
from streamconv.formats.gguf.architectures import BY_MODEL_TYPE, WINDOW, GgufArchitecture
from streamconv.formats.gguf.config import ARCHITECTURE
from streamconv.formats.gguf.header import Keys
from streamconv.formats.gguf.rope_scaling import GgufScaling, to_gguf
from streamconv.support.text import set_flags

_WINDOW, _SCALING, _ACTIVATION = "sliding_window", "rope_scaling", "activation_function"
_MOST = {"block_count": 512, "expert_count": 512}  # that llama.cpp loads
_LARGEST_COUNT = (1 << 32) - 1
_ELSEWHERE = "Convert it to a Hugging Face folder, for transformers or vLLM."
_GELU = "llama.cpp computes GELU by its tanh approximation, which differs from this model's by at most 0.0005."


class ModelKeys(NamedTuple):
    """What a GGUF file says of its model's config."""

    keys: Keys
    rope_divisors: Sequence[float]  # which are a tensor, if there are any
    notes: list[Note]


class _Obstacle(NamedTuple):
    line: str
    changes: dict[str, Any] | None = None  # the --set with which it converts. None if the tensors forbid that
    same_up_to: int | None = None  # the length of text up to which those change nothing


def model_keys(architecture: Architecture, config: Config) -> ModelKeys:
    """Return the keys for this config, or refuse it if llama.cpp cannot compute the same model."""
    row = BY_MODEL_TYPE[architecture.name]
    config.require(*row.keys.values(), *(key for key in row.fixed if architecture.fields[key].computes))
    scaling = _scaling(row, config)
    if obstacles := list(_obstacles(architecture, row, config, scaling)):
        cause = "llama.cpp would give different outputs from this model:"
        raise LayoutError(config.where, cause, _advice(obstacles), [obstacle.line for obstacle in obstacles])
    assert scaling is not None
    own = {key: config[hf_key] for key, hf_key in row.keys.items()} | scaling.keys
    if row.name == "llama" and config.get(_WINDOW):
        own[WINDOW] = config[_WINDOW]
    for key, value in own.items():
        if isinstance(value, int) and value > (most := _MOST.get(key, _LARGEST_COUNT)):
            raise LayoutError(config.where, f"its {key} is {value:,}, and llama.cpp takes at most {most:,}", _ELSEWHERE)
    keys: Keys = {ARCHITECTURE: row.name} | {f"{row.name}.{key}": value for key, value in own.items()}
    return ModelKeys(keys, scaling.divisors, [Note("config", _GELU)] if config.get(_ACTIVATION) == "gelu" else [])


def _scaling(row: GgufArchitecture, config: Config) -> GgufScaling | None:
    scaling = config.get(_SCALING)
    if not scaling:
        return GgufScaling({})
    if scaling["rope_type"] not in row.scalings:
        return None
    try:
        return to_gguf(Rope(config["rope_theta"], config["head_dim"], scaling, config["max_position_embeddings"]))
    except (ArithmeticError, TypeError, ValueError):  # its entries are not numbers that make sense
        return None


def _obstacles(
    architecture: Architecture, row: GgufArchitecture, config: Config, scaling: GgufScaling | None
) -> Iterator[_Obstacle]:
    context_key = architecture.context_key
    for key, fixed in row.fixed.items():
        value = config.get(key)
        # The exact GELU is nearer to the approximation than llama.cpp's own float16 table of it is.
        if value in (None, fixed) or (key, value) == (_ACTIVATION, "gelu"):
            continue
        line = f"{config.describe(key)}, but llama.cpp's {row.name} always has {fixed}"
        if key != _WINDOW:
            yield _Obstacle(line, {key: fixed} if architecture.fields[key].computes else None)
        elif value < config[context_key]:
            line = f"{config.describe(key)}, but llama.cpp's {row.name} has no sliding window"
            yield _Obstacle(line, {context_key: value}, same_up_to=value)
    if not row.has_free_heads and config[architecture.query_width] != config[architecture.width_key]:
        yield _Obstacle(f"{config.describe('head_dim')}, but llama.cpp's {row.name} divides the width among its heads")
    if scaling is None:
        line = f"{config.describe(_SCALING)}, which llama.cpp's {row.name} lacks"
        is_dynamic = config[_SCALING]["rope_type"] == "dynamic"
        yield _Obstacle(line, {_SCALING: None}, same_up_to=config[context_key] if is_dynamic else None)


def _advice(obstacles: list[_Obstacle]) -> str:
    if any(obstacle.changes is None for obstacle in obstacles):
        return _ELSEWHERE
    flags = set_flags({key: value for obstacle in obstacles for key, value in (obstacle.changes or {}).items()})
    if length := min(obstacle.same_up_to or 0 for obstacle in obstacles):
        return f"For a model that takes up to {length:,} tokens, and gives the same outputs for those, give {flags}"
    return f"{_ELSEWHERE} To accept a model that gives different outputs, give {flags}"
