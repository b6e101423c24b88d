"""Find the weights that transformers, diffusers or PEFT would load from a folder."""

from contextlib import suppress

from streamconv.core.file_names import ADAPTER, DIFFUSION, MODEL, WeightNames, library_weights
from streamconv.core.files import Place
from streamconv.errors import SourceError
from streamconv.formats.index import read_index

_STEMS = (MODEL, DIFFUSION, ADAPTER)
_VARIANTS = (".fp16", ".bf16", ".fp32", ".non_ema", ".ema")


def library_files(folder: Place) -> dict[WeightNames, str]:
    """Return the file to open for each set of weights that a library would look for in this folder.

    A folder that cannot be listed is probed for each name. Variants such as `.fp16` take 60 requests, so they are
    probed for only if it has no other weights.
    """
    if names := folder.names():
        named = {found for found in map(library_weights, names) if found}
        return _entry_files(folder, sorted(named, key=lambda found: (_STEMS.index(found.stem), found.variant)))
    plain = _entry_files(folder, [WeightNames(stem) for stem in _STEMS])
    return plain or _entry_files(folder, [WeightNames(stem, variant) for stem in _STEMS for variant in _VARIANTS])


def refuse_two_models(folder: Place, weights: WeightNames) -> None:
    """Refuse a folder with both a single file and an index of other shards. One is left from an earlier save."""
    for index, single in _spellings(weights):
        has_index, has_single = folder.has(index), folder.has(single)
        if has_index and has_single and not _lists(folder / index, single):
            cause = f"the folder contains two sets of weights: {single}, and the shards that {index} lists"
            raise SourceError(folder, cause, "Pass the path of the one that you want as the source.")
        if has_index or has_single:
            return


def _entry_files(folder: Place, sets: list[WeightNames]) -> dict[WeightNames, str]:
    return {weights: name for weights in sets if (name := _entry_file(folder, weights))}


def _entry_file(folder: Place, weights: WeightNames) -> str | None:
    for index, single in _spellings(weights):
        if not folder.has(single):
            if folder.has(index):
                return index
            continue
        # Where the two disagree, diffusers takes the index, and transformers the single file.
        with suppress(SourceError):
            if folder.has(index) and (weights.stem == DIFFUSION or _lists(folder / index, single)):
                return index
        return single
    return None


def _spellings(weights: WeightNames) -> list[tuple[str, str]]:
    """The names of the index and of the single file for these weights: in safetensors, then in PyTorch's format."""
    stem = "pytorch_model" if weights.stem == MODEL else weights.stem
    pickled = (f"{stem}.bin.index{weights.variant}.json", f"{stem}{weights.variant}.bin")
    return [(weights.index, weights.single), pickled]


def _lists(index: Place, name: str) -> bool:
    return name in read_index(index.open()).shards
