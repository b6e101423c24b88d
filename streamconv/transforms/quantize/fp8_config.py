"""The `quantization_config` of an FP8 folder, which tells transformers and vLLM which modules have scales."""

import re
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from streamconv.transforms.quantize.linear_layers import LinearModule

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_OUTSIDE_THE_LAYERS = r"re:^(?!.*\.\d+\.).*"  # such as a tied head of a class whose ties are unknown


def by_channel(quantized: list[LinearModule], others: list[LinearModule]) -> dict[str, Any]:
    """Return compressed-tensors' settings for a scale in each row, and activations that are scaled as they come."""
    group = {
        "targets": ["Linear"],
        "weights": _FP8 | {"dynamic": False, "strategy": "channel"},
        "input_activations": _FP8 | {"dynamic": True, "strategy": "token"},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [*_names(others), *_patterns(quantized, others), _OUTSIDE_THE_LAYERS],
    }


def by_block(side: int, quantized: list[LinearModule], others: list[LinearModule]) -> dict[str, Any]:
    """Return DeepSeek's settings for square blocks. transformers reads one of the two lists, and vLLM the other."""
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [side, side],
        "modules_to_not_convert": _outermost(quantized, others),
        "ignored_layers": _names(others),
    }


def _names(modules: Iterable[LinearModule]) -> list[str]:
    """Each one's name in memory, and its name on disk, by which transformers 4 and vLLM may go."""
    names = (name for module in modules for name in (module.name, *module.stored_names))
    return list(dict.fromkeys(names))


def _outermost(quantized: list[LinearModule], others: list[LinearModule]) -> list[str]:
    """The largest modules with nothing quantized in them, such as a tower. transformers is slow with a long list."""
    taken = {path for name in _names(quantized) for path in _paths(name)}
    return list(
        dict.fromkeys(next((path for path in _paths(name) if path not in taken), name) for name in _names(others))
    )


def _paths(name: str) -> Iterable[str]:
    return accumulate(name.split("."), "{}.{}".format)


def _patterns(quantized: list[LinearModule], others: list[LinearModule]) -> list[str]:
    """A pattern for each of the `others`: the first part of its name that no quantized module has, such as `visual`.

    These still match when a loader puts another prefix before the names, or builds a tower in its own way.
    """
    names = (name for module in quantized for name in (module.name, *module.weights))
    taken = {part for name in names for part in name.split(".")}
    own = ([part for part in name.split(".") if part not in taken and not part.isdigit()] for name in _names(others))
    return [rf"re:(.*\.)?{re.escape(part)}(\..*)?$" for part in dict.fromkeys(parts[0] for parts in own if parts)]
