"""The base as PEFT saw it: a loaded model, with its tensors' names in memory and its ties."""

import re

from streamconv.hf.catalogue import Slot
from streamconv.hf.config import TEXT_CONFIG, HfConfig
from streamconv.model.adapter.open_adapter import Adapter
from streamconv.model.model import Model

VOCABULARY = "vocab_size"
_IN_A_LAYER = re.compile(r"\.[0-9]+\.")


class LoraBase:
    """A model, as an adapter's keys address it."""

    def __init__(self, model: Model, adapter: Adapter) -> None:
        self.model = model
        self.config = model.class_config or HfConfig()
        contents = adapter.contents
        keys = [f"{each.module}.weight" for each in contents.factors] + [each.name for each in contents.saved]
        self.binding = model.binding.for_keys(keys)
        self.ties = self.binding.ties

    @property
    def vocabulary_size(self) -> int | None:
        text = self.config.text
        sizes = [self.config.get(VOCABULARY), self.binding.value(VOCABULARY)]
        if text is not None:  # Gemma 3's leaves its size to the default
            sizes = [text.get(VOCABULARY), self.binding.value(f"{TEXT_CONFIG}.{VOCABULARY}"), *sizes]
        return next((size for size in sizes if isinstance(size, int)), None)

    def tied_with(self, name: str) -> list[str]:
        """The names that share its values, the original first. It is among them."""
        original = self.ties.get(name, name)
        return [original, *(copy for copy, own in self.ties.items() if own == original and copy != original)]

    def slot(self, name: str) -> Slot | None:
        """Where its values are stored, which may be under a name that it is tied to."""
        own = self.binding.slot(name)
        return own or next(filter(None, map(self.binding.slot, self.tied_with(name))), None)


def is_in_a_layer(name: str) -> bool:
    """Whether the name has a layer's number in it."""
    return bool(_IN_A_LAYER.search(name))
