"""The causal masks that a layout's code keeps in its state dict: checked when read, and made anew when written."""

from collections.abc import Mapping
from typing import Literal

from streamconv.core.config import Config
from streamconv.core.names import Template, covering
from streamconv.core.tensors import Check, Computed, Recipe, copy_of
from streamconv.core.triangles import Triangle
from streamconv.mapping.rules import Layout


def causal_masks(layout: Layout, config: Config, weights: Mapping[str, Recipe]) -> dict[str, Recipe]:
    architecture, masks = layout.architecture, {}
    embedding = weights[architecture.embedding]
    length = config.get("n_positions") or config["max_position_embeddings"]
    for stored, mask in layout.masks.items():
        if mask.optional:
            continue
        shape = (1,) * (mask.axes - 2) + (length, length)
        tensor = Computed(shape, Triangle(embedding, is_upper=mask.ones == "hidden"), embedding.dtype)
        for indices in Template(stored).each(architecture.counts_in(config)):
            name = Template(stored).format(indices)
            masks[name] = copy_of(name, tensor)
    return masks


def mask_check(layout: Layout, bare_name: str, tensor: Recipe) -> Check | None:
    """The test that a stored mask is the causal one, since edited code may keep a window there. None for no mask."""
    stored = covering(map(Template, layout.masks), bare_name)
    if stored is None or len(tensor.shape) < 2:
        return None
    cause = f"is not as in a causal mask, the only kind that {layout.architecture.model_class} has"
    advice = (
        "--from none writes plain tensors. Only if the model's code let each token see all earlier ones and no others, "
        f"give --drop '*{stored.format(dict.fromkeys(stored.indices, '*'))}'"
    )
    relation: Literal["upper", "lower"] = "upper" if layout.masks[stored.text].ones == "hidden" else "lower"
    return Check(relation, tensor, other=None, cause=cause, advice=advice)
