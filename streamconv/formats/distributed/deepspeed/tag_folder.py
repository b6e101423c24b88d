"""The names of the files in a DeepSpeed tag folder, such as global_step100/, and what those names rule out."""

import re
from typing import NamedTuple

from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats.discovery.run_table import folders_of_the_run
from streamconv.formats.discovery.subfolders import LATEST
from streamconv.formats.distributed.rank_set import ONE_SAVE, resolve_link
from streamconv.formats.torch import one_rank

WHOLE_MODEL = "mp_rank_00_model_states.pt"  # of stages 0 to 2
BF16 = "bf16_"
_MODEL = re.compile(r"(?:zero_pp_rank_(?P<rank>\d{1,9})_)?mp_rank_(?P<mp>\d{1,9})_model_states\.pt")
_OPTIMIZER = re.compile(r"(?P<bf16>bf16_)?zero_pp_rank_(?P<rank>\d{1,9})_?mp_rank_(?P<mp>\d{1,9})_optim_states\.pt")
_EXPERT = re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_\d+_model_states\.pt|expp_rank_\d+_mp_rank_\d+_optim_states\.pt")
_LAYER = re.compile(r"layer_\d+(-model_\d+)?-model_states\.pt")
_USUAL_TAG = re.compile(r"global_step\d+|checkpoint|pytorch_model(_\d+)?")


class TagFolder(NamedTuple):
    """The folder of one DeepSpeed save, and the names in it. `names` is empty if it cannot be listed."""

    folder: Place
    names: list[str]

    @property
    def model_files(self) -> list[str]:
        """The names of stage 3's model files, of which each rank has one."""
        return [found[0] for found in map(_MODEL.fullmatch, self.names) if found and found["rank"]]

    @property
    def optimizer_files(self) -> list[str]:
        return list(filter(_OPTIMIZER.fullmatch, self.names))

    def is_stage_3(self) -> bool:
        is_split = bool(self.model_files) or self.folder.has(model_name(0))
        if is_split and self.folder.has(WHOLE_MODEL):
            cause = f"holds files of different runs: ZeRO stage 3's, and {WHOLE_MODEL}, which is an earlier stage's"
            raise SourceError(self.folder, cause, ONE_SAVE)
        return is_split

    def optimizer_prefix(self) -> str:
        """What the names of its optimizer files begin with."""
        prefixes = {found["bf16"] or "" for found in map(_OPTIMIZER.fullmatch, self.names) if found}
        if len(prefixes) > 1:
            cause = f"holds *_optim_states.pt of different runs: some begin with {BF16}, and some do not"
            raise SourceError(self.folder, cause, ONE_SAVE)
        if prefixes:
            return prefixes.pop()
        return BF16 if self.folder.has(optimizer_name(BF16, 0)) else ""


def model_name(rank: int) -> str:
    """Return the name of a rank's model file under ZeRO stage 3."""
    return f"zero_pp_rank_{rank}_{WHOLE_MODEL}"


def optimizer_name(prefix: str, rank: int) -> str:
    """Return the name of a rank's optimizer file. `prefix` is `bf16_` or empty."""
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def is_own_name(name: str) -> bool:
    """Tell whether DeepSpeed gives this name to a model, optimizer, expert or layer file."""
    return any(pattern.fullmatch(name) for pattern in (_MODEL, _OPTIMIZER, _EXPERT, _LAYER))


def is_tag(folder: Place) -> bool:
    """Tell whether the folder has any DeepSpeed model file. Optimizer files alone are only training state."""
    if names := folder.names():
        has_model = any(name.endswith("model_states.pt") and is_own_name(name) for name in names)
        return has_model or ("zero" in names and is_universal(folder))
    return folder.has(WHOLE_MODEL) or folder.has(model_name(0))


def is_universal(folder: Place) -> bool:
    """Tell whether the folder is a universal checkpoint, with zero/NAME/fp32.pt for each parameter."""
    parameters = folder / "zero"
    return parameters.is_folder() and any((parameters / name).has("fp32.pt") for name in parameters.names()[:4])


def refuse_other_forms(tag: TagFolder) -> None:
    """Refuse a folder whose file names show pipeline, expert or tensor parallelism."""
    for pattern, cause in ((_EXPERT, one_rank.EXPERTS), (_LAYER, one_rank.PIPELINE)):
        if name := next(filter(pattern.fullmatch, tag.names), None):
            raise one_rank.OneRankError(tag.folder, f"{cause}, such as {name}", one_rank.MERGE_FIRST)
    for name in tag.names:
        found = _MODEL.fullmatch(name) or _OPTIMIZER.fullmatch(name)
        if found and int(found["mp"]):
            cause = f"is of a tensor-parallel run, in which each mp_rank is one rank of several: it has {name}"
            raise one_rank.OneRankError(tag.folder, cause, one_rank.MERGE_FIRST)


def nearby(folder: Place) -> list[Place]:
    """Return the folders that may hold the config and tokenizer: the one above the tag, and then the run's."""
    tag = resolve_link(folder)
    above = tag.parent
    if not (_USUAL_TAG.fullmatch(tag.name) or above.has(LATEST) or above.has("zero_to_fp32.py")):
        return []
    if above.name.endswith(".ckpt"):  # Lightning's, which stands where a file would
        return [above, above.parent]
    return [above, *folders_of_the_run(above)]
