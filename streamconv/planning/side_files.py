"""What a folder needs beside its weights: the tokenizer and the configs, agreeing with each other."""

from typing import Any

from msgspec import Struct

from streamconv.architectures.base import TOKEN_IDS, Config, as_ids
from streamconv.core.file_names import CONFIG, GENERATION_CONFIG
from streamconv.core.files import File
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.mapping.expressing import write_settings
from streamconv.mapping.settings import OVERRIDE
from streamconv.model.config_files import manifest
from streamconv.model.source import Source
from streamconv.planning import companions, hf_configs
from streamconv.planning.target import Target
from streamconv.storage.documents import document_bytes
from streamconv.tokenizers import finding
from streamconv.tokenizers.packaging import package

_GPT2_VOCABULARIES = range(50257, 50304 + 1)  # its own size, up to the usual padded one
_GPT2_END_OF_TEXT = 50256
_ADD_ONE = "To add one, convert again with --tokenizer PATH_OR_HUB_ID, or copy its files into the folder."


class Side(Struct):
    files: list[SideFile] = []
    inputs: list[File] = []
    notes: list[str] = []
    tokenizer: str | None = None
    memory: int = 0

    def add(self, name: str, document: dict[str, Any]) -> None:
        self.files.append(SideFile(name, document_bytes(name, document)))


def plan_side_files(source: Source, target: Target, *, online: bool) -> Side:
    side, config, layout = Side(), target.model.config, target.layout
    token_ids = _add_tokenizer(side, source, target, online=online)
    _settle_token_ids(config, token_ids, source.options.set, check=layout is not None)
    if layout and not layout.is_hf:
        document: dict[str, Any] | None = write_settings(layout, config)
        if document:
            side.add(layout.config_file, document)
        unrecorded = (key for key in layout.model.fields if key not in layout.config or not layout.config[key].key)
        side.files.append(manifest(layout, {key: config[key] for key in unrecorded if key in config}))
    elif (document := hf_configs.model_config(source, target, token_ids.keys())) is not None:
        side.add(CONFIG, document)
    else:
        side.notes.append(f"No {CONFIG}: none came with the source. To add one, convert again with --config FILE.")
    if (generation := hf_configs.generation_config(source, config, token_ids.keys(), document or {})) is not None:
        side.add(GENERATION_CONFIG, generation)
    if layout is None and document is not None:
        side.files += companions.find(source, document)
        side.notes += companions.left_behind(source, [file.name for file in side.files])
    if target.renaming:
        side.files.append(manifest(target.renaming, {}))
    return side


def _add_tokenizer(side: Side, source: Source, target: Target, *, online: bool) -> dict[str, int]:
    """Returns the token ids that the configs must take from it."""
    model, spec, carried = target.model, source.options.tokenizer, target.layout is None
    stated = {**(source.hf_config or {}), **model.config.values, **source.options.set}
    model_type = model.architecture.name if model.architecture else stated.get("model_type")
    by_default = spec is None and (target.layout is None or target.layout.is_hf)
    found = finding.Found("none lies beside the source", {})
    if spec is None:
        found = finding.beside(source.checkpoint.folder, gpt2=model_type == "gpt2") or found
    elif spec != "none":
        found = finding.named(spec, online=online)
    if not found.usable and model_type == "gpt2" and stated.get("vocab_size") in _GPT2_VOCABULARIES:
        for key in TOKEN_IDS[:2] if not carried else ():
            model.config.default(key, _GPT2_END_OF_TEXT, "GPT-2's vocabulary")
        if by_default:
            default = finding.gpt2_default(online=online)
            found = default._replace(files=found.files | default.files)
    if found.usable:
        side.tokenizer = found.origin
    elif by_default:
        side.notes.append(f"No tokenizer: {found.origin}. {_ADD_ONE}")

    # Loaders already read a folder that passes through, and another architecture's classes know its special tokens.
    complete = {finding.FAST, finding.SETTINGS} <= found.files.keys()
    verbatim = carried and (complete or model_type not in (None, "gpt2", "llama"))
    made = package(found.files, rows=model.config.get("vocab_size"), stated=stated, verbatim=verbatim)
    side.files += made.files
    side.inputs += found.files.values()
    side.memory = made.memory
    if found.usable and found.files and not carried and "eos_token_id" not in made.token_ids.keys() | stated.keys():
        side.notes.append(f"No end-of-text token is known in {found.origin}. If it has one, --set eos_token_id=N.")
    return {} if verbatim and spec is None else made.token_ids


def _settle_token_ids(config: Config, token_ids: dict[str, int], overrides: dict[str, Any], *, check: bool) -> None:
    for key, number in token_ids.items():
        if key in overrides:
            config.put(key, overrides[key], OVERRIDE)
        elif number not in as_ids(config.get(key)):
            config.put(key, number, "the tokenizer")
    for key in TOKEN_IDS if check else ():
        if not all(0 <= number < config["vocab_size"] for number in as_ids(config.get(key))):
            if config.origins[key] == OVERRIDE:
                raise ConfigError(OVERRIDE, f"{key} = {config[key]} lies outside the vocabulary", "Mend the value.")
            config.put(key, None, f"{config[key]} ({config.origins[key]}) lies outside the vocabulary")
