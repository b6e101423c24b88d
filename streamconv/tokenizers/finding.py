"""Which files are the tokenizer: those named, else those beside the source, else GPT-2's from the hub."""

import os
from typing import NamedTuple

from streamconv.core.files import File, Place
from streamconv.errors import ConfigError
from streamconv.storage.local import LocalPlace
from streamconv.tokenizers import hub, llmc

FAST = "tokenizer.json"
VOCABULARY = "vocab.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
LLMC = "gpt2_tokenizer.bin"
GPT2_REPO = "openai-community/gpt2"
TEMPLATES = "additional_chat_templates"
VOCABULARIES = (
    FAST,
    VOCABULARY,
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
    "qwen.tiktoken",
    "bpe.codes",
)
NAMES = (*VOCABULARIES, SETTINGS, SPECIAL_TOKENS, "added_tokens.json", "chat_template.jinja", "chat_template.json")
_SECONDS_IF_ASKED, _SECONDS_BY_DEFAULT = 120, 15


class Found(NamedTuple):
    origin: str  # or why there is none
    files: dict[str, File]
    pending: bool = False  # still on the hub

    @property
    def usable(self) -> bool:
        return self.pending or not self.files.keys().isdisjoint((*VOCABULARIES, LLMC))


def beside(folder: Place, *, gpt2: bool) -> Found | None:
    files = {name: (folder / name).open() for name in NAMES if folder.has(name)}
    if files and folder.has(TEMPLATES):
        templates = folder / TEMPLATES
        files |= {f"{TEMPLATES}/{n}": (templates / n).open() for n in templates.names() if n.endswith(".jinja")}
    if gpt2 and files.keys().isdisjoint((FAST, VOCABULARY)) and folder.has(LLMC):
        files[LLMC] = (folder / LLMC).open()
    main = next((files[name] for name in (LLMC, *VOCABULARIES) if name in files), f"{folder} has no vocabulary")
    return Found(str(main), files) if files else None


def named(spec: str, *, online: bool) -> Found:
    if os.path.isdir(spec):
        if (found := beside(LocalPlace(spec), gpt2=True)) and found.usable:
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
    return Found(spec, found.files) if found else _pending(spec)


def gpt2_default(*, online: bool) -> Found:
    snapshot, problem = hub.cached(GPT2_REPO), ""
    if online and not (snapshot and snapshot.has(FAST)):
        problem, snapshot = hub.download(GPT2_REPO, (FAST,), _SECONDS_BY_DEFAULT), hub.cached(GPT2_REPO)
    if file := snapshot and snapshot.find(FAST):
        return Found(GPT2_REPO, {FAST: file})
    return Found(f"GPT-2's could not be fetched ({problem or 'no answer'})", {}) if online else _pending(GPT2_REPO)


def _pending(repo_id: str) -> Found:
    return Found(f"{repo_id}, fetched when converting", {}, pending=True)


def _from_file(place: Place) -> Found:
    file = place.open()
    if llmc.matches(file):
        return Found(str(place), {LLMC: file})
    # Under a standard name it brings its companions, which hold its special tokens and chat template.
    companions = beside(place.parent, gpt2=False) if place.name in NAMES else None
    name = "tokenizer.model" if place.name.endswith(".model") else FAST
    return Found(str(place), companions.files if companions else {name: file})
