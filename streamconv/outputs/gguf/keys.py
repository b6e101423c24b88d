"""A model's config as GGUF's keys, or a refusal of the settings with which llama.cpp would give different outputs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from streamconv.architectures.base import Architecture
from streamconv.core.config import Config
from streamconv.core.notes import Note
from streamconv.core.rope_spec import YARN_DEFAULTS, Rope
from streamconv.errors import LayoutError
from streamconv.formats.gguf.architectures import BY_MODEL_TYPE, GgufArchitecture
from streamconv.formats.gguf.config import ARCHITECTURE
from streamconv.formats.gguf.features import BLOCKS, WINDOW, Values
from streamconv.formats.gguf.header import Keys
from streamconv.formats.gguf.own_keys import MOST_LAYERS
from streamconv.formats.gguf.rope_scaling import GgufScaling, to_deepseeks, to_gguf
from streamconv.support.text import set_flags

_WINDOW, _SCALING = "sliding_window", "rope_scaling"
_MOST = {BLOCKS: MOST_LAYERS, "expert_count": 512}  # that llama.cpp loads
_LARGEST_COUNT = (1 << 32) - 1
_ELSEWHERE = "Convert the model to a Hugging Face folder instead, and run it with transformers or vLLM."
_GELU = "llama.cpp uses the tanh approximation of GELU, which differs from this model's exact GELU by at most 0.0005."


class ModelKeys(NamedTuple):
    """What a GGUF file says of its model's config."""

    keys: Keys
    rope_divisors: Sequence[float]  # which are a tensor, if there are any
    notes: list[Note]


class _Obstacle(NamedTuple):
    line: str
    changes: dict[str, Any] | None = None  # the --set with which it converts. None if the tensors forbid that
    same_up_to: int | None = None  # the length of text up to which those change nothing
    options: str = ""  # of llama.cpp's programs, with which those change nothing


def values_of(architecture: Architecture, config: Config) -> Values:
    """Return the value of each of the architecture's keys, or None."""
    return {key: config.get(key) for key in architecture.fields}


def model_keys(architecture: Architecture, config: Config) -> ModelKeys:
    """Return the keys for this config, or refuse it if llama.cpp cannot compute the same model."""
    row = BY_MODEL_TYPE[architecture.name]
    fixed = (key for key in row.fixed if architecture.fields[key].computes)
    config.require(*row.keys.values(), *fixed, *architecture.computing)
    scaling, values = _scaling(architecture, row, config), values_of(architecture, config)
    if obstacles := list(_obstacles(architecture, row, config, scaling)):
        cause = "llama.cpp does not support these settings, and would give different outputs:"
        raise LayoutError(config.where, cause, _advice(obstacles), [obstacle.line for obstacle in obstacles])
    assert scaling is not None
    own = {key: config[hf_key] for key, hf_key in row.keys.items()} | scaling.keys
    notes = [_GELU for key, value in row.fixed.items() if _is_exact_gelu(config.get(key), value)]
    for feature in row.features:
        own |= feature.to_gguf(values)
        notes += feature.notes(values)
    if row.name == "llama" and config.get(_WINDOW):
        own[WINDOW] = config[_WINDOW]
    for key, value in own.items():
        if isinstance(value, int) and value > (most := _MOST.get(key, _LARGEST_COUNT)):
            raise LayoutError(config.where, f"{key} is {value:,}, but llama.cpp supports at most {most:,}", _ELSEWHERE)
    keys: Keys = {ARCHITECTURE: row.name} | {f"{row.name}.{key}": value for key, value in own.items()}
    return ModelKeys(keys, scaling.divisors, [Note("config", note) for note in notes])


def _is_exact_gelu(value: Any, fixed: Any) -> bool:
    """That is nearer to the approximation than llama.cpp's own float16 table of it is."""
    return (value, fixed) == ("gelu", "gelu_new")


def _scaling(architecture: Architecture, row: GgufArchitecture, config: Config) -> GgufScaling | None:
    scaling = config.get(_SCALING)
    if not scaling:
        return GgufScaling({})
    if scaling["rope_type"] not in row.scalings:
        return None
    rope = Rope(config["rope_theta"], architecture.head_size(config), scaling, config["max_position_embeddings"])
    try:
        return to_deepseeks(rope) if row.yarn_scales_scores else to_gguf(rope)
    except (ArithmeticError, TypeError, ValueError):  # its entries are not numbers that make sense
        return None


def _obstacles(
    architecture: Architecture, row: GgufArchitecture, config: Config, scaling: GgufScaling | None
) -> Iterator[_Obstacle]:
    context_key = architecture.context_key
    for key, fixed in row.fixed.items():
        value = config.get(key)
        if value in (None, fixed) or _is_exact_gelu(value, fixed):
            continue
        line = f"{config.describe(key)}, but llama.cpp's {row.name} always uses {fixed}"
        if key != _WINDOW:
            yield _Obstacle(line, {key: fixed} if architecture.fields[key].computes else None)
        elif value < config[context_key]:
            line = f"{config.describe(key)}, but llama.cpp's {row.name} has no sliding window"
            yield _Obstacle(line, {context_key: value}, same_up_to=value)
    if not row.has_free_heads and config[architecture.query_width] != config[architecture.width_key]:
        yield _Obstacle(
            f"{config.describe('head_dim')}, but llama.cpp's {row.name} always uses the hidden size divided by the "
            "number of heads"
        )
    for feature in row.features:
        for key, reason, nearest in feature.obstacles(values_of(architecture, config)):
            yield _Obstacle(f"{config.describe(key)}, but llama.cpp's {row.name} {reason}", nearest and {key: nearest})
    if scaling and scaling.keys and config[_SCALING]["rope_type"] == "yarn":
        for entry, fixed in YARN_DEFAULTS.items():
            if (value := config[_SCALING].get(entry)) not in (None, fixed):
                line = f"{_SCALING}.{entry} = {value}, but llama.cpp uses {fixed}, whatever the file says"
                options = f"--yarn-{entry.replace('_', '-')} {value}" if entry.startswith("beta") else ""
                yield _Obstacle(line, {f"{_SCALING}.{entry}": fixed}, options=options)
    if scaling is None:
        line = f"{config.describe(_SCALING)}, which llama.cpp's {row.name} does not support"
        is_dynamic = config[_SCALING]["rope_type"] == "dynamic"
        yield _Obstacle(line, {_SCALING: None}, same_up_to=config[context_key] if is_dynamic else None)


def _advice(obstacles: list[_Obstacle]) -> str:
    if any(obstacle.changes is None for obstacle in obstacles):
        return _ELSEWHERE
    flags = set_flags({key: value for obstacle in obstacles for key, value in (obstacle.changes or {}).items()})
    if length := min(obstacle.same_up_to or 0 for obstacle in obstacles):
        return f"To limit the context to {length:,} tokens, within which the outputs are the same, add {flags}"
    if all(obstacle.options for obstacle in obstacles):
        options = " ".join(obstacle.options for obstacle in obstacles)
        return f"To write a file that is correct only if llama.cpp is run with {options}, add {flags}"
    return f"{_ELSEWHERE} To convert anyway, and get a model with different outputs, add {flags}"
