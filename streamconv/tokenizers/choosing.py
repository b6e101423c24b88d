"""Which tokenizer goes with the weights, and what the configs must take from it."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from streamconv.core.files import File, Place
from streamconv.core.plans import SideFile
from streamconv.tokenizers import finding
from streamconv.tokenizers.packaging import package

_GPT2_VOCABULARIES = range(50257, 50304 + 1)  # its own size, up to the usual padded one
_GPT2_IDS = {"bos_token_id": 50256, "eos_token_id": 50256}
_ADD_ONE = "To add one, convert again with --tokenizer PATH_OR_HUB_ID, or copy its files into the folder."


class Use(Enum):
    """What the weights become, which decides how much of the tokenizer is ours to write."""

    OWN = auto()  # a folder that a library loads
    JOINED = auto()  # weights joined with a Hugging Face config, or plain tensors
    BUILT = auto()  # we write a Hugging Face config for an architecture that we know
    FOREIGN = auto()  # a trainer's layout: no default from the hub, and no note when there is none


class Tokenizer(Struct, frozen=True, kw_only=True):
    origin: str | None
    files: list[SideFile]
    inputs: list[File]
    notes: list[str]
    memory: int
    token_ids: dict[str, int | list[int]]  # under config.json's keys; the configs must agree with these
    default_ids: dict[str, int]  # used only where the config has none
    replaces_own: bool  # the source folder's own tokenizer files must not be carried beside these


def choose_tokenizer(
    folder: Place,
    spec: str | None,
    use: Use,
    *,
    model_type: str | None,
    stated: Mapping[str, Any],
    rows: int | None,
    online: bool,
) -> Tokenizer:
    """The tokenizer that `spec` (--tokenizer) names, else the one in the source's `folder`, else GPT-2's.

    `stated` is the model's config, and `rows` the size of its embedding.
    """
    by_default = spec is None and use is not Use.FOREIGN
    carried = use in (Use.OWN, Use.JOINED)
    own = use is Use.OWN and spec is None
    found = finding.Found("none lies beside the source", {})
    if spec is None:
        found = finding.beside(folder, gpt2=model_type == "gpt2") or found
    elif spec != "none":
        found = finding.named(spec, online=online)
    default_ids, notes = {}, []
    if not found.usable and model_type == "gpt2" and stated.get("vocab_size") in _GPT2_VOCABULARIES:
        default_ids = {} if carried else _GPT2_IDS
        if by_default:
            default = finding.gpt2_default(online=online)
            found, own = default._replace(files=found.files | default.files), False
    if not found.usable and by_default and not own:
        notes.append(f"No tokenizer: {found.origin}. {_ADD_ONE}")
    complete = {finding.FAST, finding.SETTINGS} <= found.files.keys()
    verbatim = own or (carried and (complete or model_type not in (None, "gpt2", "llama")))
    made = package(found.files, rows=None if own else rows, stated=dict(stated), verbatim=verbatim)
    if found.usable and found.files and not carried and "eos_token_id" not in made.token_ids.keys() | stated.keys():
        notes.append(f"No end-of-text token is known in {found.origin}. If it has one, --set eos_token_id=N.")
    return Tokenizer(
        origin=found.origin if found.usable else None,
        files=made.files,
        inputs=list(found.files.values()),
        notes=notes,
        memory=made.memory,
        token_ids={} if verbatim and spec is None else dict(made.token_ids),
        default_ids=default_ids,
        replaces_own=not own,
    )
