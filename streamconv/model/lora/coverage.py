"""The base's weights that an adapter's config targets, and that it has nothing for."""

import re

from streamconv.core.names import fold, skeleton
from streamconv.core.views import Shape
from streamconv.errors import MismatchError
from streamconv.model.lora.adapter import Adapter
from streamconv.model.lora.base import Base
from streamconv.model.lora.edits import Edit

_TARGETS = "target_modules"
_LAYER = re.compile(r"(.*?)\.([0-9]{1,9})\.")


def require_coverage(base: Base, adapter: Adapter, edits: dict[str, Edit]) -> None:
    """Refuse an adapter that lacks some of its targets. It is another base's, as distilgpt2's is, or has lost them."""
    if _TARGETS in base.model.source.options.ignore_key:
        return
    adapted = [name for name, edit in edits.items() if edit.product]
    passed = _passed_over(base, adapter, edits, adapted)
    if not passed:
        return
    last: dict[str, int] = {}
    for stack, layer in map(_layer_of, adapted):
        last[stack] = max(layer, last.get(stack, 0))
    if all(layer > last.get(stack, layer) for stack, layer in map(_layer_of, passed)):
        cause = f"is for a model with fewer layers than {base.model.source.where}"
    else:
        cause = f"is incomplete, or is for another model than {base.model.source.where}"
    advice = f"Name its own base. If they were left out on purpose, give --ignore-key {_TARGETS}"
    lines = fold((name, "") for name in passed)
    raise MismatchError(adapter.checkpoint.place, f"{cause}. It targets these, and lacks them:", advice, lines)


def _passed_over(base: Base, adapter: Adapter, edits: dict[str, Edit], adapted: list[str]) -> list[str]:
    """Only weights like an adapted one count, since a norm may have a name that is targeted."""

    def kind(name: str) -> tuple[str, Shape | None]:
        slot = base.slot(name)
        return skeleton(name), slot.shape if slot else None

    kinds, skeletons = set(map(kind, adapted)), set(map(skeleton, adapted))
    alike = (name for name in base.placing.names if name not in edits and skeleton(name) in skeletons)
    targeted = (name for name in alike if adapter.settings.targets(name.removesuffix(".weight")))
    return [name for name in targeted if kind(name) in kinds and not base.placing.is_draft_layer(name)]


def _layer_of(name: str) -> tuple[str, int]:
    """The list of layers that it is in, and its number there."""
    found = _LAYER.match(name)
    return (found[1], int(found[2])) if found else ("", 0)
