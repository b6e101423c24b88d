"""The files that a trainer saves beside a model, and that must never be taken for it."""

import re

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.tensors import Tensor
from streamconv.errors import SourceError

NAME_THE_MODEL = "Name the file with the model's weights, or its folder."
_WHAT = (
    r"optim|optimi[sz]ers?|(lr_?)?schedulers?|(grad_)?scaler|rng|random"
    r"|train(er|ing)?_(state|args|progress)|latest_train_state|extra_state|args|common|custom_checkpoint"
    r"|data|dataset|(train_)?data_?loader|dl|sampler|recipe_state|tokenizer"
)
# What may follow says only whose or which it is, so that `optimized.pt` and `data2vec.pt` are models.
_WHOSE = r"(?:[-_.](?:states?|dict|checkpoint|ckpt|world|size|(?:dp|tp|pp|mp)?rank\d*|step\d*|\d+))*"
_NAME = re.compile(rf"(?:(?:{_WHAT}){_WHOSE}|.*_optim_states|distrib_optim)(?:\.[a-z]+)?")


class NoWeightsError(SourceError):
    """The file is sound, but what it holds is no model."""


def is_bookkeeping(name: str) -> bool:
    """Whether a trainer gives this name to a file or folder of its own state, such as `rng_state_3.pth`."""
    return bool(_NAME.fullmatch(name))


def is_weight(tensor_name: str) -> bool:
    return tensor_name.endswith(("weight", "bias"))


def is_placeholder(name: str, tensor: Tensor) -> bool:
    """Whether it is what ZeRO-3 leaves where a weight was not gathered."""
    return tensor.shape == (0,) and name.endswith("weight")


def marked_if_bookkeeping(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint of a file that the user named, called incomplete if nothing in it belies a bookkeeping name."""
    name = checkpoint.place.name
    if not is_bookkeeping(name) or checkpoint.layout or any(map(is_weight, checkpoint.tensors)):
        return checkpoint
    why = f"{name} is a trainer's own state or data, not a model"
    return replace(checkpoint, incomplete=why, notes=[*checkpoint.notes, f"{why}."])
