"""nanoGPT's character tokenizer, meta.pkl, whose `stoi` gives each character's id. It is parsed, not unpickled."""

import os
import pickle
import re
from contextlib import suppress
from typing import Any

import msgspec

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import File, Place
from streamconv.errors import SourceError
from streamconv.formats.torch.objects import is_abridged
from streamconv.formats.torch.pickles import Unpickler
from streamconv.memory import costs
from streamconv.storage.local import LocalPlace
from streamconv.support.text import MiB
from streamconv.tokenizers.contents import META_PKL, Vocabulary, unreadable

_PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
FOLDERS_ABOVE = 3  # as for out/shakespeare/run-1/ckpt.pt
_LARGEST_JSON = MiB  # of characters: 50,000 of them fit


class _CharacterModel(msgspec.Struct):
    type: str
    vocab: dict[str, int]
    merges: tuple[()]


class _CharacterTokenizer(msgspec.Struct):
    """A tokenizer.json that does nothing but look characters up."""

    model: _CharacterModel
    added_tokens: tuple[()] = ()
    normalizer: None = None
    pre_tokenizer: None = None


def matches(file: File) -> bool:
    """Return whether the file starts as a pickle does."""
    return bytes(file.read(0, 2)) in _PROTOCOLS


def dataset_of(checkpoint: Checkpoint) -> str | None:
    """Return the folder under data/ that nanoGPT trained on, or None. A name that leads out of data/ is ignored."""
    for config in checkpoint.configs:
        name = config.values.get("dataset")
        if isinstance(name, str) and re.fullmatch(r"\w[\w .+-]{0,99}(/\w[\w .+-]{0,99}){0,3}", name):
            return name
    return None


def find(checkpoint: Checkpoint) -> list[File]:
    """Return up to two meta.pkl files: the one in the checkpoint's folder, and the one in its data set's folder."""
    files = [_first_in([checkpoint.folder, *checkpoint.nearby])]
    if dataset := dataset_of(checkpoint):
        files.append(_first_in([above / "data" / dataset for above in _and_above(checkpoint.folder)]))
    return [file for file in files if file]


def _first_in(folders: list[Place]) -> File | None:
    for folder in folders:
        file = None
        with suppress(SourceError):  # a parent folder may not be readable
            file = folder.find(META_PKL)
        if file and _has_a_table(file):
            return file
    return None


def read_vocabulary(file: File) -> Vocabulary:
    """Read the tokens and ids of a meta.pkl."""
    ids, memory = _read_table(file)
    if ids is None:
        raise unreadable(file, "the file is a pickle without nanoGPT's `stoi` table, so it contains no tokenizer")
    if not isinstance(ids, dict) or is_abridged(ids) or not all(type(n) is int and n >= 0 for n in ids.values()):
        raise unreadable(file, "the file's `stoi` is not a mapping from tokens to ids")
    if len(set(ids.values())) < len(ids):
        raise unreadable(file, "two tokens in this file have the same id")
    obstacle = None
    if not all(isinstance(token, str) and len(token) == 1 for token in ids):
        obstacle = "the tokens are not single characters, and the file does not record how text is split into them"
    return Vocabulary(
        ids={str(token): number for token, number in ids.items()},
        memory=memory + costs.CHARACTER_TOKEN * len(ids),
        loading_memory=costs.LOADED_TOKEN * len(ids),
        obstacle=obstacle,
    )


def tokenizer_json(file: File) -> bytes:
    """Convert a meta.pkl to tokenizer.json: BPE without merges or word splitting, so each character is a token."""
    model = {"type": "BPE", "vocab": read_vocabulary(file).ids, "merges": []}
    return msgspec.json.encode({"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}, "model": model})


def meta_pickle(file: File) -> bytes | None:
    """Convert a tokenizer.json of single characters to a meta.pkl. Return None for any other tokenizer."""
    if file.size > _LARGEST_JSON:
        return None
    try:
        model = msgspec.json.decode(file.read(0, file.size), type=_CharacterTokenizer).model
    except msgspec.DecodeError:
        return None
    ids = model.vocab
    if model.type != "BPE" or any(len(token) != 1 for token in ids):
        return None
    tokens = {number: token for token, number in ids.items()}
    return pickle.dumps({"vocab_size": len(ids), "itos": tokens, "stoi": ids}, protocol=4)


def _and_above(folder: Place) -> list[Place]:
    if not isinstance(folder, LocalPlace):  # for a remote source, look only where the user pointed
        return [folder]
    paths = [os.path.abspath(folder.path)]
    for _ in range(FOLDERS_ABOVE):
        paths.append(os.path.dirname(paths[-1]))
    return [LocalPlace(path) for path in dict.fromkeys(paths)]


def _has_a_table(file: File) -> bool:
    """Whether it has a `stoi`. Data prepared with another tokenizer may have a meta.pkl with only a size."""
    return _read_table(file)[0] is not None


def _read_table(file: File) -> tuple[Any, int]:
    """Return its `stoi` or None, and the memory that parsing took."""
    unpickler = Unpickler(file, 0, file.size)
    try:
        meta = unpickler.load()
    except SourceError as error:
        raise unreadable(file, error.cause) from None
    return meta.get("stoi") if isinstance(meta, dict) else None, unpickler.memory
