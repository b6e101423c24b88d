"""The base as PEFT saw it: a loaded model, with its tensors' names in memory and its ties."""

import re
from typing import Any

from streamconv.hf import catalogue
from streamconv.hf.catalogue.placing import Placing, Slot
from streamconv.model.kinds import HeldWeights, KnownModel, Model
from streamconv.model.lora.adapter import Adapter

VOCABULARY, TEXT_PART = "vocab_size", "text_config"
_IN_A_LAYER = re.compile(r"\.[0-9]+\.")


class Base:
    def __init__(self, model: Model, adapter: Adapter) -> None:
        self.model = model
        self.config = config_of(model)
        self.model_class = _class_of(model, self.config)
        contents = adapter.contents
        asked = [f"{each.module}.weight" for each in contents.factors] + [each.name for each in contents.saved]
        shapes = {name: recipe.shape for name, recipe in model.tensors.items()}
        self.placing = Placing(self.model_class, self.config, shapes, asked)
        self.ties = self.placing.ties()

    @property
    def vocabulary_size(self) -> int | None:
        text = self.config.get(TEXT_PART)
        sizes = [self.config.get(VOCABULARY), self.placing.value(VOCABULARY)]
        if isinstance(text, dict):  # Gemma 3's leaves its size to the default
            sizes = [text.get(VOCABULARY), self.placing.value(f"{TEXT_PART}.{VOCABULARY}"), *sizes]
        return next((size for size in sizes if isinstance(size, int)), None)

    def tied_with(self, name: str) -> list[str]:
        """The names that share its values, the original first. It is among them."""
        original = self.ties.get(name, name)
        return [original, *(copy for copy, own in self.ties.items() if own == original and copy != original)]

    def slot(self, name: str) -> Slot | None:
        """Where its values are stored, which may be under a name that it is tied to."""
        own = self.placing.slot(name)
        return own or next(filter(None, map(self.placing.slot, self.tied_with(name))), None)


def config_of(model: Model) -> dict[str, Any]:
    """Its config under Hugging Face's keys, whether or not it will be written so."""
    if isinstance(model, KnownModel):
        return model.config.values | {"model_type": model.layout.architecture.name}
    return (model.document if isinstance(model, HeldWeights) else None) or {}


def is_in_a_layer(name: str) -> bool:
    return bool(_IN_A_LAYER.search(name))


def _class_of(model: Model, config: dict[str, Any]) -> str | None:
    if isinstance(model, KnownModel):
        return model.layout.architecture.model_class
    if not isinstance(model, HeldWeights) or not config:
        return None
    if model.model_class or "auto_map" in config:
        return model.model_class
    fit = catalogue.fit(
        config, {name: each.shape for name, each in model.tensors.items()}, library=True, quantized=False
    )
    return fit.model_class if fit else None
