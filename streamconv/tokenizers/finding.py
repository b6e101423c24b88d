"""The files of a tokenizer: in a folder, as --tokenizer names them, or GPT-2's from the hub."""

import os

from msgspec import Struct

from streamconv.core.file_roles import OF_A_TOKENIZER, TEMPLATES, Role, names_of
from streamconv.core.files import File, Place
from streamconv.errors import ConfigError
from streamconv.hf.custom_code import code_files
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalPlace
from streamconv.support import limits
from streamconv.tokenizers import characters, hub, llmc
from streamconv.tokenizers.characters import META

FAST = "tokenizer.json"
VOCABULARY = "vocab.json"
MERGES = "merges.txt"
MODEL = "tokenizer.model"
ADDED_TOKENS = "added_tokens.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
LLMC = "gpt2_tokenizer.bin"
GPT2_REPO = "openai-community/gpt2"
VOCABULARIES = names_of(Role.VOCABULARY)
NAMES = names_of(*OF_A_TOKENIZER)
_SECONDS_IF_ASKED, _SECONDS_BY_DEFAULT = 120, 15


class Found(Struct, frozen=True):
    origin: str  # or why there is none
    files: dict[str, File]  # by their standard names
    pending: bool = False  # still on the hub

    @property
    def main(self) -> str | None:
        """The file that holds the tokens."""
        return _main_file(self.files)

    @property
    def usable(self) -> bool:
        return self.pending or self.main is not None or self.has_own_code

    @property
    def has_own_code(self) -> bool:
        """Whether its class is in a module among its files. Only that code knows how the others are read."""
        return any(name.endswith(".py") for name in self.files)


def beside(folder: Place, *, gpt2: bool) -> Found:
    """The tokenizer in this folder. llm.c's file counts only for a GPT-2, and then rules out other kinds of file."""
    files = {name: (folder / name).open() for name in NAMES if folder.has(name)}
    if files and folder.has(TEMPLATES):
        templates = folder / TEMPLATES
        names = (name for name in templates.names() if name.endswith(".jinja"))
        files |= {f"{TEMPLATES}/{name}": (templates / name).open() for name in names}
    files |= {name: file for name, file in own_code(files, folder).items() if file}
    if gpt2 and files.keys().isdisjoint((FAST, VOCABULARY)) and folder.has(LLMC):
        companions = files if _main_file(files) is None else {}
        files = companions | {LLMC: (folder / LLMC).open()}
    found = Found(f"{folder} has no vocabulary" if files else "none lies beside the source", files)
    return Found(str(files[found.main or SETTINGS]), files) if found.usable else found


def own_code(files: dict[str, File], folder: Place) -> dict[str, File | None]:
    """The files of a tokenizer's own class, each None if the folder lacks it."""
    return code_files(auto_map_of(files), folder)


def auto_map_of(files: dict[str, File]) -> object:
    """Where its settings say that the tokenizer's class is. An old config lists the classes without a table."""
    if SETTINGS not in files or b"auto_map" not in files[SETTINGS].read(0, limits.CONFIG_BYTES):
        return None
    auto_map = read_document(files[SETTINGS]).get("auto_map")
    return auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map


def of_characters(file: File) -> Found:
    return Found(str(file), {META: file})


def named(spec: str, *, online: bool) -> Found:
    """The tokenizer that --tokenizer names: a folder, a file, or a repository on the hub."""
    if os.path.isdir(spec):
        found = beside(LocalPlace(spec), gpt2=True)
        if not found.usable and (file := LocalPlace(spec).find(META)):
            found = of_characters(file)
        if not found.usable:
            raise ConfigError(spec, "holds no tokenizer files", f"Name a {FAST}, its folder, or a model on the hub.")
        return found
    if os.path.exists(spec):
        return _from_file(LocalPlace(spec))
    if not hub.is_repo_id(spec):
        raise ConfigError(spec, "there is no such tokenizer file or folder", "Check the path given as --tokenizer.")
    return _from_hub(spec, online=online)


def gpt2_default(*, online: bool) -> Found:
    file, problem = _cached_gpt2(), ""
    if file is None and online:
        problem = hub.download(GPT2_REPO, (FAST,), _SECONDS_BY_DEFAULT)
        file = _cached_gpt2()
    if file is not None:
        return Found(GPT2_REPO, {FAST: file})
    if online:
        return Found(f"GPT-2's could not be fetched ({problem or 'no answer'})", {})
    return _pending(GPT2_REPO)


def _main_file(files: dict[str, File]) -> str | None:
    return next((name for name in (LLMC, *VOCABULARIES, META) if name in files and name != MERGES), None)


def _cached_gpt2() -> File | None:
    snapshot = hub.cached(GPT2_REPO)
    return snapshot.find(FAST) if snapshot else None


def _from_hub(repo_id: str, *, online: bool) -> Found:
    problem = hub.download(repo_id, NAMES, _SECONDS_IF_ASKED) if online else ""
    snapshot = hub.cached(repo_id)
    # A download that was cut short may have left the tokens without the settings that say how to use them.
    if snapshot and (not problem or all(hub.is_settled(snapshot, name) for name in (FAST, SETTINGS))):
        found, asked = beside(snapshot, gpt2=False), set[str]()
        while online and (wanted := own_code(found.files, snapshot).keys() - found.files.keys() - asked):
            hub.download(repo_id, tuple(sorted(wanted)), _SECONDS_IF_ASKED)
            found, asked = beside(snapshot, gpt2=False), asked | wanted
        if found.usable:
            return Found(repo_id, found.files)
    if online:
        cause = f"is no file here, and no tokenizer came from the hub ({problem or 'the repository has none'})"
        raise ConfigError(repo_id, cause, "Check the name and your login, or give a local path as --tokenizer.")
    return _pending(repo_id)


def _pending(repo_id: str) -> Found:
    return Found(f"{repo_id}, fetched when converting", {}, pending=True)


def _from_file(place: Place) -> Found:
    file = place.open()
    if llmc.matches(file):
        return Found(str(place), {LLMC: file})
    if characters.matches(file):
        return of_characters(file)
    # Under a standard name it brings its companions, which hold its special tokens and chat template.
    if place.name in NAMES:
        found = beside(place.parent, gpt2=False)
        if place.name != MODEL or SETTINGS in found.files:
            return Found(str(place), found.files)
    return Found(str(place), {MODEL if place.name.endswith(".model") else FAST: file})
