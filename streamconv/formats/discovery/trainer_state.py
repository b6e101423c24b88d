"""Tell a model's weights from the state that a trainer saves with them, such as an optimizer's."""

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import is_bookkeeping
from streamconv.core.notes import Note
from streamconv.core.tensors import Tensor
from streamconv.errors import SourceError

NAME_THE_MODEL = "Pass the file with the model's weights, or its folder, as the source."


class NoWeightsError(SourceError):
    """The file is valid, but holds no model."""


def is_weight(tensor_name: str) -> bool:
    """Return whether a tensor is named like a model's parameter."""
    return tensor_name.endswith(("weight", "bias"))


def is_placeholder(name: str, tensor: Tensor) -> bool:
    """Return whether the tensor is the empty one that ZeRO-3 leaves where a weight was not gathered."""
    return tensor.shape == (0,) and name.endswith("weight")


def marked_if_bookkeeping(checkpoint: Checkpoint) -> Checkpoint:
    """Mark a file such as optimizer.pt as no model, unless it has tensors named weight or bias."""
    name = checkpoint.place.name
    if not is_bookkeeping(name) or checkpoint.layout or any(map(is_weight, checkpoint.tensors)):
        return checkpoint
    why = f"{name} contains training state or data, not a model"
    return replace(checkpoint, incomplete=why, notes=[*checkpoint.notes, Note("source", f"{why}.")])
