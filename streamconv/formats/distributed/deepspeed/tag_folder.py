"""The names of the files in a DeepSpeed tag folder, such as global_step100/, and what those names rule out.

An mp_rank above 0 usually means tensor parallelism, where each mp_rank has its own ZeRO ranks from 0. But from 0.18.2
to 0.19.5, Ulysses wrote a rank's place among those that share a sequence there, though they hold one model together:

    tensor parallelism    zero_pp_rank_0_mp_rank_00, _0_mp_rank_01, _1_mp_rank_00, _1_mp_rank_01
    Ulysses               zero_pp_rank_0_mp_rank_00, _1_mp_rank_01, _2_mp_rank_00, _3_mp_rank_01
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import count

from msgspec import Struct

from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats.discovery.run_table import folders_of_the_run
from streamconv.formats.discovery.subfolders import LATEST
from streamconv.formats.distributed.rank_set import MOST_RANKS, ONE_SAVE, resolve_link
from streamconv.formats.torch import one_rank

WHOLE_MODEL = "mp_rank_00_model_states.pt"  # of stages 0 to 2
FIRST_RANK = f"zero_pp_rank_0_{WHOLE_MODEL}"  # of stage 3
BF16 = "bf16_"
_MODEL = re.compile(r"(?:zero_pp_rank_(?P<rank>\d{1,9})_)?mp_rank_(?P<mp>\d{1,9})_model_states\.pt")
_OPTIMIZER = re.compile(r"(?P<bf16>bf16_)?zero_pp_rank_(?P<rank>\d{1,9})_?mp_rank_(?P<mp>\d{1,9})_optim_states\.pt")
_EXPERT = re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_\d+_model_states\.pt|expp_rank_\d+_mp_rank_\d+_optim_states\.pt")
_LAYER = re.compile(r"layer_\d+(-model_\d+)?-model_states\.pt")
_USUAL_TAG = re.compile(r"global_step\d+|checkpoint|pytorch_model(_\d+)?")


class TagFolder(Struct, frozen=True, dict=True):
    """The folder of one DeepSpeed save, and the names in it. `names` is empty if it cannot be listed."""

    folder: Place
    names: list[str]

    @cached_property
    def mp_ranks(self) -> int:
        """How many mp_ranks its names have. A folder that cannot be listed is asked for those that Ulysses writes."""
        if self.names:
            return 1 + max((int(found["mp"]) for found in _ranks_files(self.names)), default=0)
        prefix = self.optimizer_prefix()
        return next(n for n in count(1) if n == MOST_RANKS or not self.folder.has(_optimizer_name(prefix, n, n)))

    def model_name(self, rank: int) -> str:
        """Return the name of a rank's model file under ZeRO stage 3."""
        return f"zero_pp_rank_{rank}_mp_rank_{rank % self.mp_ranks:02}_model_states.pt"

    def optimizer_name(self, prefix: str, rank: int) -> str:
        """Return the name of a rank's optimizer file. `prefix` is `bf16_` or empty."""
        return _optimizer_name(prefix, rank, rank % self.mp_ranks)

    @property
    def model_files(self) -> list[str]:
        """The names of stage 3's model files, of which each rank has one."""
        return [found[0] for found in map(_MODEL.fullmatch, self.names) if found and found["rank"]]

    @property
    def optimizer_files(self) -> list[str]:
        return list(filter(_OPTIMIZER.fullmatch, self.names))

    def is_stage_3(self) -> bool:
        is_split = bool(self.model_files) or self.folder.has(FIRST_RANK)
        if is_split and self.folder.has(WHOLE_MODEL):
            cause = (
                "the folder contains files from different runs: "
                f"ZeRO stage 3 files, and {WHOLE_MODEL} from a lower stage"
            )
            raise SourceError(self.folder, cause, ONE_SAVE)
        return is_split

    def optimizer_prefix(self) -> str:
        """What the names of its optimizer files begin with."""
        prefixes = {found["bf16"] or "" for found in map(_OPTIMIZER.fullmatch, self.names) if found}
        if len(prefixes) > 1:
            cause = (
                f"the *_optim_states.pt files are from different runs: some names begin with {BF16}, and some do not"
            )
            raise SourceError(self.folder, cause, ONE_SAVE)
        if prefixes:
            return prefixes.pop()
        return BF16 if self.folder.has(_optimizer_name(BF16, 0, 0)) else ""


def _optimizer_name(prefix: str, rank: int, mp_rank: int) -> str:
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_{mp_rank:02}_optim_states.pt"


def _ranks_files(names: list[str]) -> Iterator[re.Match[str]]:
    return filter(None, (_MODEL.fullmatch(name) or _OPTIMIZER.fullmatch(name) for name in names))


def is_own_name(name: str) -> bool:
    """Tell whether DeepSpeed gives this name to a model, optimizer, expert or layer file."""
    return any(pattern.fullmatch(name) for pattern in (_MODEL, _OPTIMIZER, _EXPERT, _LAYER))


def is_tag(folder: Place) -> bool:
    """Tell whether the folder has any DeepSpeed model file. Optimizer files alone are only training state."""
    if names := folder.names():
        has_model = any(name.endswith("model_states.pt") and is_own_name(name) for name in names)
        return has_model or ("zero" in names and is_universal(folder))
    return folder.has(WHOLE_MODEL) or folder.has(FIRST_RANK)


def is_universal(folder: Place) -> bool:
    """Tell whether the folder is a universal checkpoint, with zero/NAME/fp32.pt for each parameter."""
    parameters = folder / "zero"
    return parameters.is_folder() and any((parameters / name).has("fp32.pt") for name in parameters.names()[:4])


def refuse_other_forms(tag: TagFolder) -> None:
    """Refuse a folder whose file names show pipeline, expert or tensor parallelism."""
    for pattern, cause in ((_EXPERT, one_rank.EXPERTS), (_LAYER, one_rank.PIPELINE)):
        if name := next(filter(pattern.fullmatch, tag.names), None):
            raise one_rank.OneRankError(tag.folder, f"{cause}, such as {name}", one_rank.MERGE_FIRST)
    for found in _ranks_files(tag.names):
        if int(found["mp"]) > int(found["rank"] or 0):
            cause = (
                "this checkpoint is from a tensor-parallel run, in which each mp_rank has a slice of the weights: "
                f"it has {found[0]}"
            )
            raise one_rank.OneRankError(tag.folder, cause, one_rank.MERGE_FIRST)


def require_one_model(tag: TagFolder, mp_world_size: object) -> None:
    """Refuse several mp_ranks unless the model file records that the weights were not divided among them."""
    if mp_world_size != 1 and tag.mp_ranks > 1:
        cause = (
            "the folder has several mp_ranks and mp_world_size is not 1, "
            "so the checkpoint seems to be tensor-parallel (not just Ulysses sequence-parallel)"
        )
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
