"""Check that an adapter has a LoRA for every layer of the base that its config targets."""

import re
from collections.abc import Iterator

from streamconv.core.names import fold, skeleton
from streamconv.core.views import Shape
from streamconv.errors import MismatchError
from streamconv.model.adapter.open_adapter import Adapter
from streamconv.transforms.lora.base import LoraBase
from streamconv.transforms.lora.edits import LoraProduct, TensorEdit

_TARGETS = "target_modules"
_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_LAYER = re.compile(r"(.*?)\.([0-9]{1,9})\.")


def require_coverage(base: LoraBase, adapter: Adapter, edits: dict[str, TensorEdit]) -> None:
    """Refuse an adapter that lacks some of its targets. It is another base's, as distilgpt2's is, or has lost them."""
    if _TARGETS in base.model.source.ignored_keys:
        return
    adapted = {name: edit.product for name, edit in edits.items() if edit.product}
    lacking = _unadapted(base, adapter, edits, adapted)
    if not lacking:
        return
    last: dict[str, int] = {}
    for stack, layer in map(_layer_of, adapted):
        last[stack] = max(layer, last.get(stack, 0))
    if all(layer > last.get(stack, layer) for stack, layer in map(_layer_of, lacking)):
        cause = f"the adapter is for a model with fewer layers than {base.model.source.where}"
    else:
        cause = f"the adapter is incomplete, or is not for {base.model.source.where}"
    advice = (
        "Set SRC to the base model that the adapter was trained on. If these modules were left out on purpose, add "
        f"--ignore-key {_TARGETS}"
    )
    lines = fold((name, "") for name in lacking)
    raise MismatchError(
        adapter.checkpoint.place,
        f"{cause}. Its config targets these modules, but it has no LoRA weights for them:",
        advice,
        lines,
    )


def _unadapted(
    base: LoraBase, adapter: Adapter, edits: dict[str, TensorEdit], adapted: dict[str, LoraProduct]
) -> list[str]:
    """Only weights like an adapted one count, since a norm may have a name that is targeted."""

    settings = adapter.settings
    if settings.exclude_modules or settings.layers_to_transform is not None:
        return []

    def kind(name: str) -> tuple[str, Shape | None]:
        slot = base.slot(name)
        return skeleton(name), slot.shape if slot else None

    def is_targeted(name: str, like: LoraProduct) -> bool:
        indices = iter(_INDEX.findall(name))
        target = _INDEX.sub(lambda index: next(indices, index[0]), like.target)  # as the adapter's class spells it
        is_module = like.target == like.factors.module
        return settings.targets(target) if is_module else settings.targets_parameter(target)

    products, skeletons = {kind(name): product for name, product in adapted.items()}, set(map(skeleton, adapted))
    alike = (name for name in base.binding.names if name not in edits and skeleton(name) in skeletons)
    targeted = (name for name in alike if (like := products.get(kind(name))) and is_targeted(name, like))
    lacking = [name for name in targeted if not (base.binding.is_draft_layer(name) or base.binding.is_borrowed(name))]
    return lacking + [module for module in _unadapted_experts(base, edits) if settings.targets(module)]


def _unadapted_experts(base: LoraBase, edits: dict[str, TensorEdit]) -> Iterator[str]:
    """Where each expert of a stack was a module, the modules that have no LoRA."""
    for name, edit in edits.items():
        if edit.by_expert and (slot := base.slot(name)):
            modules = next(iter(edit.by_expert.values())).target.rpartition(".")[0]
            yield from (f"{modules}.{number}" for number in range(slot.shape[0]) if number not in edit.by_expert)


def _layer_of(name: str) -> tuple[str, int]:
    """The list of layers that it is in, and its number there."""
    found = _LAYER.match(name)
    return (found[1], int(found[2])) if found else ("", 0)
