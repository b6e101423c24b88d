"""The masks and RoPE tables that code keeps in its state dict. They are known by name, and masks are written anew."""

import re
from collections.abc import Mapping
from math import prod

from streamconv.core.config import Config
from streamconv.core.names import Template
from streamconv.core.ops.elementwise import Triangle
from streamconv.core.tensors import Computed, Recipe, Tensor, copy_of
from streamconv.core.views import Shape
from streamconv.mapping.rules import Layout

_MASK = re.compile(r"(?:^|[._])(?:(?:att|attn|attention)\.bias|mask|tril)$")
_ROPE_TABLE = re.compile(
    r"(?:^|[._])(?:inv_freqs?|freqs(?:_cis|_complex)?|(?:cos|sin)(?:_cached?|_table)?|rope[._]cache)$"
)


def causal_masks(layout: Layout, config: Config, weights: Mapping[str, Recipe]) -> dict[str, Recipe]:
    architecture, masks = layout.architecture, {}
    embedding = weights[architecture.embedding]
    length = config[architecture.context_key]
    for stored, mask in layout.masks.items():
        if mask.optional:
            continue
        shape = (1,) * (mask.axes - 2) + (length, length)
        tensor = Computed(shape, Triangle(embedding, is_upper=mask.ones == "hidden"), embedding.dtype)
        for indices in Template(stored).each(architecture.counts_in(config)):
            name = Template(stored).format(indices)
            masks[name] = copy_of(name, tensor)
    return masks


def is_mask(layout: Layout, name: str, shape: Shape) -> bool:
    """Whether a stored tensor is an attention mask, by a usual name or by one that the layout gives."""
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < 2:
        return False
    return bool(_MASK.search(name)) or any(Template(f"*{stored}").covers(name) for stored in layout.masks)


def is_rope_table(name: str, tensor: Tensor) -> bool:
    is_of_numbers = tensor.dtype.floating or tensor.dtype.code == "C64"
    return bool(_ROPE_TABLE.search(name)) and is_of_numbers and prod(tensor.shape) > 1
