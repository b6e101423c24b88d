"""What a trainer needs of a distributed checkpoint apart from its tensors. writer.py has the table of trainers."""

from collections.abc import Callable

from msgspec import Struct

from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.formats.distributed.dcp.save import SavedObjects
from streamconv.layout.schema import Layout
from streamconv.model.model import Model
from streamconv.outputs.side_files import SideFiles
from streamconv.outputs.target import Target, make_target
from streamconv.outputs.writer import WriteJob


class Setup(Struct, frozen=True, kw_only=True):
    """What lets a trainer start from one model."""

    side_files: list[SideFile] = []  # named from DST. Each takes the place of a usual one of its name
    objects: tuple[SavedObjects, ...] = ()  # the checkpoint's entries that are no tensors
    settings: list[str] = []  # with which it computes the same model. The summary wraps each one at its spaces
    run: str | None = None  # how to start training
    notes: list[Note] = []


class Trainer(Struct, frozen=True, kw_only=True):
    """A program that loads distributed checkpoints."""

    name: str
    is_for: Callable[[Layout], bool]  # whether that is one of its layouts
    set_up: Callable[[WriteJob, SideFiles], Setup]  # which refuses a model that it cannot express
    subfolder: str = ""  # of DST, for the checkpoint and the usual side files, such as `release/`
    target_of: Callable[[Model, list[Layout]], Target] = make_target  # to choose among a layout's alternatives
    # By a tensor's name: the axes of its matrices along which ranks divide it, the most usual one first.
    divided_axes: Callable[[str], tuple[int, ...]] = lambda _: (0,)
