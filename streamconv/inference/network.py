"""A known model as the forward passes see it."""

from math import prod
from typing import Any

from msgspec import Struct

from streamconv.architectures import experts
from streamconv.architectures.tables import HEAD, Architecture
from streamconv.core.config import Config
from streamconv.core.names import LAYER
from streamconv.core.tensors import Recipe


class Network(Struct, frozen=True):
    architecture: Architecture
    config: Config
    tensors: dict[str, Recipe]  # under Hugging Face's names, in the order of use; without the head, when it is tied

    @property
    def embedding(self) -> Recipe:
        return self.tensors[self.architecture.embedding]

    @property
    def head(self) -> Recipe:
        return self.tensors.get(HEAD, self.embedding)

    @property
    def vocabulary(self) -> int:
        return self.embedding.shape[0]

    @property
    def width(self) -> int:
        return self.embedding.shape[1]

    @property
    def layers(self) -> int:
        return self.architecture.counts_in(self.config)[LAYER]

    @property
    def context(self) -> int:
        """The most tokens that it takes."""
        return int(self.config[self.architecture.context_key])

    @property
    def widest(self) -> int:
        """The most features that a token has at once inside a layer."""
        return self.architecture.widest(self.config)

    @property
    def active_parameters(self) -> int:
        """How many weights one token meets."""
        expert_count = self.architecture.counts_in(self.config).get(experts.EXPERT)
        share = self.config[experts.TOP_K] / expert_count if expert_count else 1
        sizes = (prod(recipe.shape) * (share if ".experts." in name else 1) for name, recipe in self.tensors.items())
        return int(sum(sizes))

    def settings(self) -> dict[str, Any]:
        """Its config.json. This asks for any value that changes the output and that no config gives."""
        return self.architecture.hf_config(self.config)
