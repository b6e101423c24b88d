"""Lay a model out as one PyTorch file, in the shape in which its trainer saves."""

from collections.abc import Mapping
from typing import Any

from streamconv.core.plans import WeightsFile
from streamconv.core.tensors import Recipe, Stored
from streamconv.errors import DestinationError
from streamconv.formats.torch.pickle_writing import has_dtype, state_dict_pickle
from streamconv.formats.torch.zip_writing import torch_zip
from streamconv.mapping.rules import Saved


def torch_file(
    name: str, tensors: Mapping[str, Recipe], saved: Saved, settings: dict[str, Any], enclosed: Mapping[str, bytes]
) -> WeightsFile:
    """`settings` is the config in the trainer's keys."""
    for key, tensor in tensors.items():
        if not has_dtype(tensor.dtype):
            cause = f"cannot hold {key}, as PyTorch has no {tensor.dtype.name}"
            raise DestinationError(name, cause, "Name a .safetensors file or a folder.")
    shared = _shared(tensors)
    stored = tuple(tensor for key, tensor in tensors.items() if key not in shared)
    originals = set(shared.values())
    numbers = {tensor.name: n for n, tensor in enumerate(stored) if tensor.name in originals}
    unshared = iter(range(len(stored)))
    entries = ((key, t, numbers[shared[key]] if key in shared else next(unshared)) for key, t in tensors.items())

    others = dict(saved.extras)
    if saved.config:
        others[saved.config] = settings
    if saved.adamw is not None:
        others["optimizer"] = _fresh_adamw(saved.adamw, stored)
    return torch_zip(name, state_dict_pickle(entries, saved.weights, others), enclosed, stored, shared)


def _shared(tensors: Mapping[str, Recipe]) -> dict[str, str]:
    """The tensors that are made of the same bytes as an earlier one, such as a tied head, each with that one's name."""
    first: dict[int, Recipe] = {}  # by a hash, which takes less memory than what it is of
    shared = {}
    for name, tensor in tensors.items():
        if not tensor.parts or not tensor.nbytes:  # zeros that stand for two biases must not become one bias
            continue
        source, pair = tensor.parts[0].tensor, tensor.parts[0].pair
        origin = source.chunks[0] if isinstance(source, Stored) else tensor.parts[0].name
        earlier = first.setdefault(hash((origin, pair)), tensor)
        if earlier is not tensor and _making(earlier) == _making(tensor):
            shared[name] = earlier.name
    return shared


def _making(tensor: Recipe) -> object:
    return tensor.dtype, tensor.shape, [(part.tensor, part.pair) for part in tensor.parts]


def _fresh_adamw(settings: dict[str, Any], parameters: tuple[Recipe, ...]) -> dict[str, Any]:
    """The state of an AdamW before its first step, with matrices in a group that decays and vectors in another."""
    matrices = sum(len(parameter.shape) > 1 for parameter in parameters)
    decayed = settings | {"params": list(range(matrices))}
    others = settings | {"weight_decay": 0.0, "params": list(range(matrices, len(parameters)))}
    return {"state": {}, "param_groups": [decayed, others]}
