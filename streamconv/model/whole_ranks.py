"""Refuse ranks whose number is not recorded, if nothing shows that their tensors are a whole model."""

from collections.abc import Callable

from streamconv.core.tensors import shapes_of
from streamconv.errors import ReadOptionError
from streamconv.formats.distributed.rank_set import ONE_SAVE
from streamconv.layout.matcher import fitting
from streamconv.model.detect_layout import Detected
from streamconv.model.model import Model
from streamconv.model.source import Source

_UNCOUNTED = "no file records the number of ranks, and streamconv cannot confirm that the tensors form a whole model"


def require_all_ranks(model: Model, detect: Callable[[Source], Detected]) -> None:
    """A check against the class outweighs any doubt. A known layout is enough where there is no sign of a gap."""
    source, checkpoint = model.source, model.source.checkpoint
    if not model.unchecked and (model.model_class or model.architecture):
        return
    if checkpoint.doubt or (checkpoint.may_lack_ranks and not _fills_its_layout(detect(source))):
        way_out = (
            "add --unchecked"
            if model.hf_config
            else "pass the base model's folder or config.json as --config, or add --unchecked"
        )
        advice = f"{ONE_SAVE} If no file is missing, {way_out}."
        cause = f"the files of some ranks may be missing: {checkpoint.doubt or _UNCOUNTED}"
        raise ReadOptionError(source.where, cause, advice)


def _fills_its_layout(detected: Detected) -> bool:
    """Whether it has every kind of weight that its architecture needs, in shapes that agree with one another."""
    source, found = detected
    shapes = shapes_of(source.tensors)
    return found is not None and not found.lacking and fitting(found, shapes) == found.shapes_by_rule(shapes).total()
