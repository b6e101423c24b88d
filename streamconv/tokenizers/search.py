"""Search for a tokenizer's files: in a folder, in a GGUF file, where --tokenizer points, or GPT-2's on the hub."""

import os
from collections.abc import Mapping
from typing import Any

from streamconv.core.file_names import TEMPLATES
from streamconv.core.files import File, Place
from streamconv.errors import ConfigError
from streamconv.hf.custom_code import code_files
from streamconv.storage.documents import read_document
from streamconv.storage.locations import place_at
from streamconv.support import limits
from streamconv.tokenizers import hub_cache
from streamconv.tokenizers.contents import (
    LLMC_TOKENIZER,
    META_PKL,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    TOKENIZER_JSON,
    TOKENIZER_MODEL,
    VOCAB_JSON,
    TokenizerFiles,
)
from streamconv.tokenizers.formats import chars, llmc

GPT2_REPO = "openai-community/gpt2"
_SECONDS_IF_ASKED, _SECONDS_BY_DEFAULT = 120, 15


def in_folder(folder: Place, *, gpt2: bool) -> TokenizerFiles:
    """Return the tokenizer files in this folder.

    llm.c's gpt2_tokenizer.bin counts only if `gpt2` is set and there is no tokenizer.json or vocab.json. It is then
    preferred to any other vocabulary.
    """
    files = {name: (folder / name).open() for name in TOKENIZER_FILES if folder.has(name)}
    if files and folder.has(TEMPLATES):
        templates = folder / TEMPLATES
        names = (name for name in templates.names() if name.endswith(".jinja"))
        files |= {f"{TEMPLATES}/{name}": (templates / name).open() for name in names}
    files |= {name: file for name, file in own_code(files, folder).items() if file}
    if gpt2 and files.keys().isdisjoint((TOKENIZER_JSON, VOCAB_JSON)) and folder.has(LLMC_TOKENIZER):
        companions = files if TokenizerFiles("", files).main is None else {}
        files = companions | {LLMC_TOKENIZER: (folder / LLMC_TOKENIZER).open()}
    found = TokenizerFiles(
        f"{folder} has no vocabulary file" if files else "none was found in the source's folder", files
    )
    return TokenizerFiles(str(files[found.main or TOKENIZER_CONFIG]), files) if found.usable else found


def in_keys(file: File, keys: Mapping[str, Any]) -> TokenizerFiles:
    """Return the tokenizer in these keys of a GGUF file."""
    from streamconv.tokenizers.gguf.read import read_tokenizer

    return read_tokenizer(file, keys)


def own_code(files: dict[str, File], folder: Place) -> dict[str, File | None]:
    """Return the files of a custom tokenizer class, by name. A file that the folder lacks is None."""
    return code_files(auto_map_of(files), folder)


def auto_map_of(files: dict[str, File]) -> object:
    """Return the `auto_map` entry that names a custom tokenizer class, or None. In old configs it is a bare list."""
    if TOKENIZER_CONFIG not in files or b"auto_map" not in files[TOKENIZER_CONFIG].read(0, limits.CONFIG_BYTES):
        return None
    auto_map = read_document(files[TOKENIZER_CONFIG]).get("auto_map")
    return auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map


def of_characters(file: File) -> TokenizerFiles:
    """Return the tokenizer that consists of this meta.pkl."""
    return TokenizerFiles(str(file), {META_PKL: file})


def named(spec: str, *, online: bool) -> TokenizerFiles:
    """Return the tokenizer that --tokenizer names: a folder or a file, here or at a URL, or a repository on the hub."""
    place = place_at(spec)
    if place.is_folder():
        found = in_folder(place, gpt2=True)
        if not found.usable and (file := place.find(META_PKL)):
            found = of_characters(file)
        if not found.usable:
            advice = (
                f"Pass a {TOKENIZER_JSON}, its folder, or the name of a model on the Hugging Face hub as --tokenizer."
            )
            raise ConfigError(spec, "the folder contains no tokenizer files", advice)
        return found
    if place.remote or os.path.exists(spec):
        return _from_file(place)
    is_a_file_name = "/" not in spec and os.path.splitext(spec)[1][1:].isalpha()
    if is_a_file_name or not hub_cache.is_repo_id(spec):
        raise ConfigError(spec, "there is no such tokenizer file or folder", "Check the path passed as --tokenizer.")
    return _from_hub(spec, online=online)


def gpt2_default(*, online: bool) -> TokenizerFiles:
    """Return GPT-2's tokenizer from the hub's cache. If it is not there and we are `online`, download it first."""
    file, problem = _cached_gpt2(), ""
    if file is None and online:
        problem = hub_cache.download(GPT2_REPO, (TOKENIZER_JSON,), _SECONDS_BY_DEFAULT)
        file = _cached_gpt2()
    if file is not None:
        return TokenizerFiles(GPT2_REPO, {TOKENIZER_JSON: file})
    if online:
        return TokenizerFiles(f"the GPT-2 tokenizer could not be downloaded ({problem or 'no response'})", {})
    return _pending(GPT2_REPO)


def _cached_gpt2() -> File | None:
    snapshot = hub_cache.cached(GPT2_REPO)
    return snapshot.find(TOKENIZER_JSON) if snapshot else None


def _from_hub(repo_id: str, *, online: bool) -> TokenizerFiles:
    problem = hub_cache.download(repo_id, TOKENIZER_FILES, _SECONDS_IF_ASKED) if online else ""
    snapshot = hub_cache.cached(repo_id)
    # A download that was cut short may have left tokenizer.json without its tokenizer_config.json.
    if snapshot and (
        not problem or all(hub_cache.is_settled(snapshot, name) for name in (TOKENIZER_JSON, TOKENIZER_CONFIG))
    ):
        found, asked = in_folder(snapshot, gpt2=False), set[str]()
        while online and (wanted := own_code(found.files, snapshot).keys() - found.files.keys() - asked):
            hub_cache.download(repo_id, tuple(sorted(wanted)), _SECONDS_IF_ASKED)
            found, asked = in_folder(snapshot, gpt2=False), asked | wanted
        if found.usable:
            return TokenizerFiles(repo_id, found.files)
    if online:
        cause = (
            "this is not a local path, and no tokenizer could be downloaded from the Hugging Face hub under this "
            f"name ({problem or 'the repository has none'})"
        )
        raise ConfigError(
            repo_id, cause, "Check the name and your login (`hf auth login`), or pass a local path as --tokenizer."
        )
    return _pending(repo_id)


def _pending(repo_id: str) -> TokenizerFiles:
    return TokenizerFiles(f"{repo_id}, fetched when converting", {}, pending=True)


def _from_file(place: Place) -> TokenizerFiles:
    file = place.open()
    if llmc.matches(file):
        return TokenizerFiles(str(place), {LLMC_TOKENIZER: file})
    if file.read(0, 4) == b"GGUF":
        from streamconv.formats.gguf.header import read_header

        found = in_keys(file, read_header(file).keys)
        if not found.usable and not found.obstacle:
            advice = (
                f"Pass a {TOKENIZER_JSON}, its folder, or the name of a model on the Hugging Face hub as --tokenizer."
            )
            raise ConfigError(place, "this GGUF file contains no tokenizer", advice)
        return found
    if chars.matches(file):
        return of_characters(file)
    # A file with a standard name brings the other tokenizer files of its folder: special tokens and a chat template.
    if place.name in TOKENIZER_FILES:
        found = in_folder(place.parent, gpt2=False)
        if place.name != TOKENIZER_MODEL or TOKENIZER_CONFIG in found.files:
            return TokenizerFiles(str(place), found.files)
    return TokenizerFiles(str(place), {TOKENIZER_MODEL if place.name.endswith(".model") else TOKENIZER_JSON: file})
