"""Whether the tokenizers of two models give each token the same id."""

from array import array
from typing import NamedTuple

from streamconv.core.files import File
from streamconv.memory import guard
from streamconv.model.model import Model
from streamconv.support.text import MiB
from streamconv.tokenizers import search
from streamconv.tokenizers.contents import MERGES, TOKENIZER_JSON, VOCAB_JSON, VOCABULARIES
from streamconv.tokenizers.formats import hf_json

_READERS = {TOKENIZER_JSON: hf_json.read_vocabulary, VOCAB_JSON: hf_json.read_plain_vocabulary}


class VocabularyDifference(NamedTuple):
    """Two tokenizer files that disagree."""

    ours: File
    theirs: File
    token_id: int | None  # the first that they give to different tokens; None for files that we compare only whole


def vocabulary_files(model: Model) -> dict[str, File]:
    """The files that list the tokens of a model's own tokenizer, by their standard names."""
    checkpoint = model.source.checkpoint
    if checkpoint.tokenizer_keys is not None:
        found = search.in_keys(checkpoint.files[0], checkpoint.tokenizer_keys)
    else:
        found = search.in_folder(checkpoint.folder_with(*VOCABULARIES), gpt2=False)
    return {name: found.files[name] for name in VOCABULARIES if name in found.files and name != MERGES}


def vocabulary_difference(ours: dict[str, File], theirs: dict[str, File], rows: int) -> VocabularyDifference | None:
    """How two sets of `vocabulary_files` differ, if they have a kind of file in common. `rows` is their usual size."""
    name = next((name for name in ours if name in theirs), None)
    if name is None or _have_the_same_bytes(ours[name], theirs[name]):
        return None
    if name not in _READERS:
        return VocabularyDifference(ours[name], theirs[name], None)
    first, second = (_hashes_by_id(name, files[name], rows) for files in (ours, theirs))
    if first == second:
        return None
    differing = (number for number, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return VocabularyDifference(ours[name], theirs[name], next(differing, min(len(first), len(second))))


def _have_the_same_bytes(ours: File, theirs: File) -> bool:
    offsets = range(0, 0 if str(ours) == str(theirs) else ours.size, MiB)
    return ours.size == theirs.size and all(ours.read(offset, MiB) == theirs.read(offset, MiB) for offset in offsets)


def _hashes_by_id(name: str, file: File, rows: int) -> "array[int]":
    """A hash of each token in the order of their ids, so that only one vocabulary is in memory at a time."""
    guard.require_for_document(file, hf_json.memory_for(file, rows))
    ids = _READERS[name](file).ids
    return array("q", map(hash, sorted(ids, key=ids.__getitem__)))
