"""Which file in a folder is the checkpoint."""

import re
from contextlib import suppress

from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats import index, llama2c, ranks, safetensors
from streamconv.formats.llmc import header as llmc
from streamconv.formats.torch import dcp
from streamconv.formats.torch import file as torch_file

# A folder's weights, most telling name first. Other names count only when nothing else could be meant.
_USUAL_NAMES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "consolidated.00.pth",
    "model.pt",
    "ckpt.pt",
)
_TRAINING_FILES = re.compile(
    r"(optim|optimizer|(lr_)?scheduler|scaler|rng_state|train(er|ing)?_(state|args)|tokenizer)\b|optimizer_|rng_state_"
)


def weights_in(folder: Place, names: list[str]) -> str:
    usual = next((name for name in _USUAL_NAMES if folder.has(name)), None)
    listing, single = _USUAL_NAMES[:2]
    if (
        usual == listing
        and folder.has(single)
        and single not in index.read_index((folder / listing).open()).weight_map.values()
    ):
        cause = f"holds two models: {single}, which loaders take, and the shards that {listing} lists"
        raise SourceError(folder, cause, "Name the one you mean as the source.")
    return usual or _only_candidate(folder, names)


def _only_candidate(folder: Place, names: list[str]) -> str:
    if any(name.endswith(".distcp") for name in names):
        raise SourceError(folder, f"has no {dcp.METADATA} file", "The save did not finish, or a copy left it out.")
    names = [name for name in names if not name.startswith(".") and not _TRAINING_FILES.match(name)]
    likely = [name for name in names if name.endswith((".safetensors", ".pt", ".pth", ".ckpt", ".bin"))]
    candidates = (
        [name for name in names if name.endswith(".index.json")]
        or [name for name in likely if _has_weights(folder / name)]
        or [name for name in names if _has_weights(folder / name)]
        or likely  # so that the error says what it is
    )
    if not candidates:
        raise SourceError(folder, "holds no checkpoint", "Name the weights file, or the folder that directly holds it.")
    if shard := re.search(r"-\d{5}-of-(\d+)\.", candidates[0]):
        cause = f"has {len(candidates)} of {int(shard[1])} shards but no index.json"
        raise SourceError(folder, cause, "Fetch the index and any missing shards.")
    if len(candidates) > 1 and not all(map(ranks.is_rank, candidates)):
        raise SourceError(folder, "holds several checkpoints", "Name the one you mean as the source.", candidates)
    return candidates[0]


def _has_weights(place: Place) -> bool:
    head = b""
    with suppress(SourceError):  # a folder, or a dangling link
        head = bytes(place.open().read(0, 32))
    tests = (safetensors.matches, torch_file.matches, llama2c.has_magic, llama2c.could_be_version_0)
    return llmc.magic(head) in (llmc.GPT2, llmc.LLAMA) or any(matches(head) for matches in tests)
