"""Lay a model out as one PyTorch file, in the shape in which its trainer saves."""

from collections.abc import Iterator, Mapping
from typing import Any

from streamconv.core.plans import WeightsFile
from streamconv.core.tensors import Recipe, Stored
from streamconv.errors import DestinationError
from streamconv.formats.torch.save import has_dtype, state_dict_pickle, torch_zip
from streamconv.mapping.rules import Saved


def torch_file(
    name: str, tensors: Mapping[str, Recipe], saved: Saved, settings: dict[str, Any], enclosed: Mapping[str, bytes]
) -> WeightsFile:
    """The file of these tensors, with what `saved` puts beside them. `settings` is the config in the trainer's keys."""
    for key, tensor in tensors.items():
        if not has_dtype(tensor.dtype):
            cause = f"cannot hold {key}, as PyTorch has no {tensor.dtype.name}"
            raise DestinationError(name, cause, "Name a .safetensors file or a folder.")
    shared = _shared(tensors)
    stored = tuple(tensor for key, tensor in tensors.items() if key not in shared)
    others = dict(saved.extras)
    if saved.config:
        others[saved.config] = settings
    if saved.adamw is not None:
        others["optimizer"] = _fresh_adamw(saved.adamw, stored)
    pickled = state_dict_pickle(_with_storages(tensors, shared), saved.weights, others)
    return torch_zip(name, pickled, enclosed, stored, shared)


def _with_storages(tensors: Mapping[str, Recipe], shared: dict[str, str]) -> Iterator[tuple[str, Recipe, int]]:
    """Each name and tensor with the number of its storage, which a shared one takes from its original."""
    originals = dict.fromkeys(shared.values(), 0)  # only their numbers are kept, to spare memory
    number = 0
    for name, tensor in tensors.items():
        if name in shared:
            yield name, tensor, originals[shared[name]]
            continue
        if name in originals:
            originals[name] = number
        yield name, tensor, number
        number += 1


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
