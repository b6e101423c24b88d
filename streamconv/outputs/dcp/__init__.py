"""--format dcp: PyTorch's distributed checkpoint. Its modules are imported only for that, as GGUF's are."""

from streamconv.core.plans import Plan
from streamconv.layout.schema import Layout, Renaming
from streamconv.model.model import Model
from streamconv.outputs.target import Target
from streamconv.outputs.writer import LaidOut, Reopened, WriteJob, Writer


def _target_of(model: Model, to: list[Layout] | Renaming) -> Target:
    from streamconv.outputs.dcp.writer import target_of

    return target_of(model, to)


def _lay_out(job: WriteJob) -> LaidOut:
    from streamconv.outputs.dcp.writer import lay_out

    return lay_out(job)


def _reopen(plan: Plan, path: str) -> Reopened:
    from streamconv.outputs.dcp.reopen import reopen

    return reopen(plan, path)


DCP_FOLDER = Writer(
    "distributed checkpoint",
    lambda *_: True,
    _lay_out,
    _reopen,
    is_folder=True,
    target_of=_target_of,
    if_different=(
        "Run verify with the same DST and options as convert, or convert again. To compare a checkpoint that another "
        "program saved, use `streamconv diff`."
    ),
)
