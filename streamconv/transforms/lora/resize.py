"""A vocabulary that an adapter has resized."""

from typing import Any

from msgspec.structs import replace

from streamconv.core import reshape
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.tensors import Recipe
from streamconv.hf import catalogue
from streamconv.hf.quirks import LOGITS_BIAS
from streamconv.model.adapter.open_adapter import Adapter
from streamconv.transforms.lora.base import VOCABULARY, LoraBase, is_in_a_layer
from streamconv.transforms.lora.heads import Advice, advice_on_headless

_SAVE_BOTH = (
    "Save the adapter again with save_embedding_layers=True, or with the embedding and the head in modules_to_save."
)


def resized(
    base: LoraBase, tensors: dict[str, Recipe], config: dict[str, Any], adapter: Adapter
) -> tuple[dict[str, Recipe], dict[str, Any]]:
    """The merged tensors, all of one vocabulary; and the config's keys that change with its size."""
    before = base.model.tensors
    changed = [name for name, recipe in tensors.items() if name in before and recipe.shape != before[name].shape]
    if not changed:
        changed = [name for name in tensors if name not in before and _was_resized(base, name, tensors[name])]
    if not changed:
        return tensors, {}
    spare = {name: count for name in before if (count := base.spare_rows(name))}
    changed.sort(key=spare.__contains__)
    new = tensors[changed[0]].shape[0]
    old = before[changed[0]].shape[0] - spare.get(changed[0], 0) if changed[0] in before else base.vocabulary_size
    rows = {name: new + spare.get(name, 0) for name in tensors}
    # Resizing takes away an embedding's spare rows, and loading wants them back. No token reaches them.
    tensors = tensors | {name: _padded(tensors[name], rows[name]) for name in spare if tensors[name].shape[0] == new}
    biases = (name for name in tensors if name.endswith(LOGITS_BIAS))
    tensors |= {name: _padded(tensors[name].transposed(), new).transposed() for name in biases}
    new_config = _with_size(config, base.text_path, old, new)

    left = [name for name, recipe in tensors.items() if old in recipe.shape and not is_in_a_layer(name)]
    left = [name for name in left if tensors[name].shape[0] != rows[name]] + list(spare)
    if left and base.binding.knows_class:  # another size may happen to equal the vocabulary's
        shapes = {name: recipe.shape for name, recipe in tensors.items()}
        fit = catalogue.fit(
            new_config | {"architectures": [base.binding.model_class]}, shapes, library=True, quantized=False
        )
        left = [name for name in left if fit is None or name in fit.wrong_shape]
    left += [name for name in changed if tensors[name].shape[0] != rows[name]]
    report = Report(
        marked(TensorStatus.WRONG_SHAPE, {name: f"would have shape {list(tensors[name].shape)}" for name in left})
    )
    cause = (
        f"the adapter resizes {changed[0]} to {new:,} rows, but not these tensors, which also depend on the "
        "vocabulary size:"
    )
    report.require_clean(adapter.checkpoint.place, cause, *advice_on_headless(base, adapter) or Advice(_SAVE_BOTH))
    return tensors, {key: value for key, value in new_config.items() if value != config.get(key)}


def _was_resized(base: LoraBase, stored: str, recipe: Recipe) -> bool:
    """For a tensor that the base had only as a tie."""
    slot = base.slot(base.binding.name_of(stored) or stored)
    return slot is not None and slot.shape != recipe.shape


def _padded(matrix: Recipe, rows: int) -> Recipe:
    """Cut to so many rows, or filled up with zeros."""
    length, width = matrix.shape
    if rows <= length:
        return reshape.rows(matrix, 0, rows)
    zeros = replace(matrix, shape=(rows - length, width), parts=(), zeros=(rows - length) * width)
    return reshape.with_rows(matrix, {length: zeros})


def _with_size(config: dict[str, Any], text_path: str, old: int | None, new: int) -> dict[str, Any]:
    """A model with a text part keeps its size there, and perhaps a copy in the configs around that."""
    if not text_path:
        return config | {VOCABULARY: new} if config else config
    key, _, rest = text_path.partition(".")
    changed = config | {key: _with_size(config[key], rest, old, new)}
    return changed | {VOCABULARY: new} if config.get(VOCABULARY) == old else changed
