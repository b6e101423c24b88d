"""The base as PEFT saw it: a loaded model, with its tensors' names in memory and its ties."""

import re

from streamconv.hf.catalogue import Slot
from streamconv.hf.config import TEXT_CONFIG, HfConfig
from streamconv.model.adapter.open_adapter import Adapter
from streamconv.model.model import Model

VOCABULARY = "vocab_size"
_IN_A_LAYER = re.compile(r"\.[0-9]+\.")
_BODY = "model."  # of a model with a head
_EMBEDDING = "embed_tokens.weight"
_LANGUAGE_CONFIGS = (f"{TEXT_CONFIG}.", "llm_config.", "language_config.")


class LoraBase:
    """A model, as an adapter's keys address it.

    With `submodel`, the adapter was trained on a class that loads only a part of the model. Its `model.` is then that
    module, such as `model.language_model.`, and its other names, such as `lm_head`, are in the modules around that one.
    """

    def __init__(self, model: Model, adapter: Adapter, submodel: str = "") -> None:
        self.model, self.submodel = model, submodel
        self.config = model.class_config or HfConfig()
        keys = [spelling for name in adapter.contents.names for spelling in self._spellings(name)]
        self.binding = model.binding.for_keys(keys)
        self.ties = self.binding.ties
        # The language model's config, and what comes before its keys, such as `thinker_config.text_config.`.
        texts = (each for each in self.config.walk() if each[0].endswith(_LANGUAGE_CONFIGS))
        self.text_path, self.text_config = next(texts, ("", self.config))

    @property
    def submodels(self) -> list[str]:
        """The language models inside a multimodal model, and the modules around them. A vision tower is not one."""
        if not self.text_path:
            return []
        bodies = [name.removesuffix(_EMBEDDING) for name in self.binding.names if name.endswith(f".{_EMBEDDING}")]
        return list(dict.fromkeys(module for body in bodies for module in _outwards(body)))

    def name_of(self, key: str) -> str | None:
        """The name in memory of the tensor that the adapter calls so. None if the class has no such."""
        return next(filter(None, map(self.binding.name_of, self._spellings(key))), None)

    def _spellings(self, key: str) -> list[str]:
        if self.submodel and key.startswith(_BODY):
            return [self.submodel + key.removeprefix(_BODY)]
        return [*(module + key for module in _outwards(self.submodel)), key]

    @property
    def vocabulary_size(self) -> int | None:
        """That of the language model's config. Gemma 3's leaves it to its default."""
        values = [self.text_config.get(VOCABULARY), self.binding.value(self.text_path + VOCABULARY)]
        values += [self.config.get(VOCABULARY), self.binding.value(VOCABULARY)]
        return next((value for value in values if isinstance(value, int)), None)

    def spare_rows(self, stored: str) -> int:
        """The rows that the class gives an embedding beyond the vocabulary's, as Mllama does for its image token."""
        size = self.vocabulary_size
        if not (size and self.binding.knows_class and stored.endswith(f".{_EMBEDDING}")):
            return 0
        return max(0, self.model.tensors[stored].shape[0] - size)

    def tied_with(self, name: str) -> list[str]:
        """The names that share its values, the original first. It is among them."""
        original = self.ties.get(name, name)
        return [original, *(copy for copy, own in self.ties.items() if own == original and copy != original)]

    def own_slot(self, name: str) -> Slot | None:
        """Where its values are stored, unless that is only under a name that it is tied to."""
        if self.binding.may_be_transposed(name):
            return Slot(self.model.tensors[name].shape, name)
        return self.binding.slot(name)

    def slot(self, name: str) -> Slot | None:
        """Where its values are stored, which may be under a name that it is tied to."""
        return self.own_slot(name) or next(filter(None, map(self.binding.slot, self.tied_with(name))), None)


def _outwards(module: str) -> list[str]:
    """The module's path and those of the modules around it, each with its final dot: `a.b.` and `a.`."""
    return [module[: at + 1] for at in reversed(range(len(module))) if module[at] == "."]


def is_in_a_layer(name: str) -> bool:
    """Whether the name has a layer's number in it."""
    return bool(_IN_A_LAYER.search(name))
