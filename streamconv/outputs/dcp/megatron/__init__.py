"""Megatron's `torch_dist` folder. Its modules are imported only to write one."""

import re

from streamconv.core.file_names import RELEASE
from streamconv.layout.schema import Layout
from streamconv.model.model import Model
from streamconv.model.trainers import is_for_megatron
from streamconv.outputs.dcp.trainer import Setup, Trainer
from streamconv.outputs.side_files import SideFiles
from streamconv.outputs.target import Target
from streamconv.outputs.writer import WriteJob

_ROW_PARALLEL = re.compile(r"\.(linear_proj|linear_fc2|out_proj)\.weight$")


def _target_of(model: Model, layouts: list[Layout]) -> Target:
    from streamconv.outputs.dcp.megatron.tensors import target_of

    return target_of(model, layouts)


def _set_up(job: WriteJob, side: SideFiles) -> Setup:
    from streamconv.outputs.dcp.megatron.folder import set_up

    return set_up(job, side)


MEGATRON = Trainer(
    name="Megatron",
    is_for=is_for_megatron,
    set_up=_set_up,
    subfolder=f"{RELEASE}/",
    target_of=_target_of,
    divided_axes=lambda name: (1,) if _ROW_PARALLEL.search(name) else (0,),
)
