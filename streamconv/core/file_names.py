"""The names under which libraries look for a model's files."""

from __future__ import annotations

import re

from msgspec import Struct

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"  # PEFT
PIPELINE = "model_index.json"  # diffusers
MODULES = "modules.json"  # sentence-transformers
MANIFEST = "streamconv.json"
WEIGHTS_KEY = "transformers_weights"  # in config.json, the file to load in place of the usual one

MODEL = "model"
ADAPTER = "adapter_model"
DIFFUSION = "diffusion_pytorch_model"
# Each stem that a library looks for, and the stem of the same weights as safetensors.
_STEMS = {
    MODEL: MODEL,
    "pytorch_model": MODEL,
    "tf_model": MODEL,
    "flax_model": MODEL,
    ADAPTER: ADAPTER,
    DIFFUSION: DIFFUSION,
    "diffusion_flax_model": DIFFUSION,
}
_VARIANT = r"(?:\.(fp16|fp32|bf16|non_ema|ema))?"
_SHARD = r"(?:-\d+-of-\d+)?"
_WEIGHTS = re.compile(
    rf"({'|'.join(_STEMS)}){_SHARD}{_VARIANT}{_SHARD}\.(safetensors|bin|h5|msgpack)(?:\.index{_VARIANT}\.json)?"
)


class WeightNames(Struct, frozen=True):
    """How the safetensors files of one set of weights are called."""

    stem: str = MODEL
    variant: str = ""  # such as `.fp16`
    folder: str = ""  # such as `unet/`

    @property
    def single(self) -> str:
        return f"{self.folder}{self.stem}{self.variant}.safetensors"

    @property
    def index(self) -> str:
        return f"{self.folder}{self.stem}.safetensors.index{self.variant}.json"

    def shard(self, number: int, count: int) -> str:
        if count == 1:
            return self.single
        return f"{self.folder}{self.stem}{self.variant}-{number:05d}-of-{count:05d}.safetensors"


INDEX = WeightNames().index
TRAINED_VARIANTS = (".ema", ".non_ema")  # which are other weights, and no mere cast


def library_weights(name: str) -> WeightNames | None:
    """If a library looks for a weights file, a shard or an index of this name: the names of the set that it is in."""
    found = _WEIGHTS.fullmatch(name)
    if not found or (found[1], found[3]) == (MODEL, "bin"):  # model.bin is llm.c's and CTranslate2's
        return None
    variant = found[2] or found[4]
    return WeightNames(_STEMS[found[1]], f".{variant}" if variant else "")


def is_index(name: str) -> bool:
    return bool(re.search(r"\.index(\.\w+)?\.json\Z", name))


def is_pickled(name: str) -> bool:
    """Whether it is a library's name for weights in PyTorch's format."""
    found = _WEIGHTS.fullmatch(name)
    return found is not None and found[3] == "bin"
