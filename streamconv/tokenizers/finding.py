"""Which files are the tokenizer: those named, else those beside the source, else GPT-2's from the hub."""

import os
from typing import NamedTuple

from streamconv.errors import ConfigError
from streamconv.files import File, LocalPlace, Place
from streamconv.tokenizers import hub, llmc

FAST = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
LLMC = "gpt2_tokenizer.bin"
GPT2_REPO = "openai-community/gpt2"
TEMPLATES = "additional_chat_templates"
VOCABULARIES = (
    FAST,
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "source.spm",
    "target.spm",
    "tekken.json",
    "tiktoken.model",
)
NAMES = (*VOCABULARIES, SETTINGS, SPECIAL_TOKENS, "added_tokens.json", "chat_template.jinja", "chat_template.json")
_SECONDS_IF_ASKED, _SECONDS_BY_DEFAULT = 120, 15


class Found(NamedTuple):
    origin: str
    files: dict[str, File]  # empty if they are still on the hub, or if `origin` says why they could not be had


def beside(folder: Place, *, gpt2: bool) -> Found | None:
    files = {name: (folder / name).open() for name in NAMES if folder.has(name)}
    if files and folder.has(TEMPLATES):
        templates = folder / TEMPLATES
        files |= {f"{TEMPLATES}/{n}": (templates / n).open() for n in templates.names() if n.endswith(".jinja")}
    if gpt2 and files.keys().isdisjoint(VOCABULARIES) and folder.has(LLMC):
        files[LLMC] = (folder / LLMC).open()
    return Found(str(next(iter(files.values()))), files) if files else None


def named(spec: str, *, online: bool) -> Found:
    if os.path.isdir(spec):
        if found := beside(LocalPlace(spec), gpt2=True):
            return found
        raise ConfigError(spec, "holds no tokenizer files", f"Name a {FAST}, its folder, or a model on the hub.")
    if os.path.exists(spec):
        return _from_file(LocalPlace(spec))
    if not hub.is_repo_id(spec):
        raise ConfigError(spec, "there is no such tokenizer file or folder", "Check the path given as --tokenizer.")
    problem = hub.download(spec, NAMES, _SECONDS_IF_ASKED) if online else ""
    snapshot = hub.cached(spec)
    found = beside(snapshot, gpt2=False) if snapshot else None
    if online and not found:
        cause = f"is no file here, and no tokenizer came from the hub ({problem or 'the repository has none'})"
        raise ConfigError(spec, cause, "Check the name and your login, or give a local path as --tokenizer.")
    return Found(spec, found.files) if found else Found(f"{spec}, fetched when converting", {})


def gpt2_default(*, online: bool) -> Found:
    snapshot, origin = hub.cached(GPT2_REPO), f"{GPT2_REPO}, fetched when converting"
    if online and not (snapshot and snapshot.has(FAST)):
        origin = hub.download(GPT2_REPO, (FAST,), _SECONDS_BY_DEFAULT) or "the hub cannot be reached"
        snapshot = hub.cached(GPT2_REPO)
    file = snapshot.find(FAST) if snapshot else None
    return Found(GPT2_REPO, {FAST: file}) if file else Found(origin, {})


def _from_file(place: Place) -> Found:
    file = place.open()
    if llmc.matches(file):
        return Found(str(place), {LLMC: file})
    # Under a standard name it brings its companions, which hold its special tokens and chat template.
    companions = beside(place.parent, gpt2=False) if place.name in NAMES else None
    name = "tokenizer.model" if place.name.endswith(".model") else FAST
    return Found(str(place), companions.files if companions else {name: file})
