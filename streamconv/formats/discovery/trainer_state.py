"""The files that a trainer saves beside a model, and that must never be taken for it."""

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_roles import is_bookkeeping
from streamconv.core.notes import Note
from streamconv.core.tensors import Tensor
from streamconv.errors import SourceError

NAME_THE_MODEL = "Name the file with the model's weights, or its folder."


class NoWeightsError(SourceError):
    """The file is sound, but what it holds is no model."""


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
    return replace(checkpoint, incomplete=why, notes=[*checkpoint.notes, Note("source", f"{why}.")])
