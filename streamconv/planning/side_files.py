"""What a folder needs beside its weights: the configs and the tokenizer, agreeing with each other."""

import re
from typing import Any

from streamconv.architectures.base import TIED, TOKEN_IDS
from streamconv.architectures.llama import with_classic_rope
from streamconv.documents import document_bytes, json_bytes, without_local_paths
from streamconv.dtypes import CAST_TARGETS, DType
from streamconv.errors import ConfigError
from streamconv.layouts.model import Model
from streamconv.layouts.rules import Layout
from streamconv.layouts.settings import OVERRIDE, overridden, write_settings
from streamconv.planning.configs import manifest
from streamconv.planning.source import Source
from streamconv.plans import CONFIG, GENERATION_CONFIG, SideFile
from streamconv.tensors import main_dtype
from streamconv.tokenizers import finding
from streamconv.tokenizers.packaging import package

_GPT2_VOCABULARIES = range(50257, 50304 + 1)  # its own size, up to the usual padded one
_GPT2_END_OF_TEXT = 50256
_DTYPE_KEYS = ("torch_dtype", "dtype")  # transformers 4 and MLX read the first, transformers 5 the second
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_ADD_ONE = "To add one, convert again with --tokenizer PATH_OR_HUB_ID, or copy its files into the folder."


class SideFiles:
    """`carried` means that the tensors keep their names, so the source's own files stay as they are where they can."""

    def __init__(self, source: Source, model: Model, *, carried: bool) -> None:
        self.source, self.model, self.config, self.carried = source, model, model.config, carried
        self.files: list[SideFile] = []
        self.notes: list[str] = []
        self.tokenizer: str | None = None
        self.token_ids: dict[str, int] = {}
        self.memory = 0

    def add_tokenizer(self, *, online: bool, hub_default: bool) -> None:
        stated = {**(self.source.hf_config or {}), **self.config.values}
        model_type = self.model.architecture.name if self.model.architecture else stated.get("model_type")
        gpt2_vocabulary = model_type == "gpt2" and stated.get("vocab_size") in _GPT2_VOCABULARIES
        spec, found = self.source.options.tokenizer, None
        if spec is None:
            found = finding.beside(self.source.checkpoint.folder, gpt2=model_type == "gpt2")
        elif spec != "none":
            found = finding.named(spec, online=online)
        if found is None and gpt2_vocabulary:
            for key in TOKEN_IDS[:2] if not self.carried else ():
                self.config.default(key, _GPT2_END_OF_TEXT, "GPT-2's vocabulary")
            found = finding.gpt2_default(online=online) if spec is None and hub_default else None
        if found and (found.files or not online):
            self.tokenizer = found.origin
        elif spec is None and hub_default:
            why = f"GPT-2's could not be fetched ({found.origin})" if found else "none lies beside the source"
            self.notes.append(f"No tokenizer: {why}. {_ADD_ONE}")
        if found and found.files:
            made = package(found, rows=self.config.get("vocab_size"), stated_ids=stated, verbatim=self.carried)
            self.files += made.files
            self.token_ids, self.memory = made.token_ids, made.memory
            if not self.carried and not any(file.name == finding.FAST for file in made.files):
                self.notes.append(f"{found.origin} is copied as it is, without a {finding.FAST}. {_ADD_ONE}")
        self._settle_token_ids()

    def _settle_token_ids(self) -> None:
        config = self.config
        for key, number in self.token_ids.items():
            if key in self.source.options.set:
                config.put(key, self.source.options.set[key], OVERRIDE)
            elif number not in _as_list(config.get(key)):
                config.put(key, number, "the tokenizer")
        for key in TOKEN_IDS if not self.carried else ():
            if not all(0 <= number < config["vocab_size"] for number in _as_list(config.get(key))):
                if config.origins[key] == OVERRIDE:
                    raise ConfigError(OVERRIDE, f"{key} = {config[key]} lies outside the vocabulary", "Mend the value.")
                config.put(key, None, f"{config[key]} ({config.origins[key]}) lies outside the vocabulary")

    def add_hf_configs(self, cast: DType | None) -> None:
        document = self._carried_config() if self.carried else self._built_config()
        if document is None:
            self.notes.append(f"No {CONFIG}: none came with the source. To add one, convert again with --config FILE.")
            return
        document = _with_dtype(without_local_paths(document), cast, main_dtype(self.model.tensors.values()))
        self.files.append(SideFile(CONFIG, json_bytes(document)))
        self._add_generation_config(document)
        if self.carried and not self.source.checkpoint.layout:
            self._add_companions(document)

    def add_layout_configs(self, layout: Layout) -> None:
        document = write_settings(layout, self.config)
        self.files.append(SideFile(layout.config_file, document_bytes(layout.config_file, document)))
        unrecorded = (key for key in layout.model.fields if key not in layout.config or not layout.config[key].key)
        self.files.append(manifest(layout, {key: self.config[key] for key in unrecorded if key in self.config}))
        self._add_generation_config(self.config.values)

    def _built_config(self) -> dict[str, Any]:
        architecture = self.model.architecture
        assert architecture is not None
        original = self.source.hf_config if self.source.configs.model_type == architecture.name else None
        extras = {
            key: value
            for key, value in (original or {}).items()
            if key not in ("auto_map", "rope_parameters", *_DTYPE_KEYS)
        }
        extras |= {key: value for key, value in self.source.options.set.items() if key in extras}
        identity = {"architectures": [architecture.model_class], "model_type": architecture.name}
        return identity | extras | identity | architecture.hf_config(self.config)

    def _carried_config(self) -> dict[str, Any] | None:
        options, document = self.source.options, self.source.hf_config
        if document is None:
            if options.config or options.set:
                cause = "fits no layout, so only a Hugging Face config.json can be carried over or changed"
                raise ConfigError(self.source.where, cause, "Give one as --config, or name a layout with --from.")
            return None
        document = with_classic_rope(document)
        known = [*document, *(self.model.architecture.fields if self.model.architecture else ())]
        changes = overridden(document, options.set, known)
        for key, value in (document | changes).items():
            self.config.default(key, value, OVERRIDE if key in changes else "the source's config")
        settled = [*changes, *self.token_ids, *([TIED] if self.model.architecture else [])]
        document = document | {key: self.config[key] for key in settled}
        if changes.keys() & {"rope_theta", "rope_scaling"}:
            document.pop("rope_parameters", None)  # it would overrule them in transformers 5
        return document

    def _add_generation_config(self, model_config: dict[str, Any]) -> None:
        ids = {key: model_config[key] for key in TOKEN_IDS if model_config.get(key) is not None}
        theirs = self.source.configs.beside(GENERATION_CONFIG)
        if theirs is None:
            if "model_type" in model_config:
                self.files.append(SideFile(GENERATION_CONFIG, json_bytes(ids)))
            return
        # Its own lists of stop tokens stay, so long as they include what the tokenizer or --set says.
        settled = ids.keys() & {*self.token_ids, *self.source.options.set}
        stale = [
            key
            for key in ids
            if key in settled and not all(n in _as_list(theirs.values.get(key)) for n in _as_list(ids[key]))
        ]
        document = without_local_paths(theirs.values) | {key: ids[key] for key in stale}
        self.files.append(SideFile(GENERATION_CONFIG, json_bytes(document)))

    def _add_companions(self, document: dict[str, Any]) -> None:
        """Processor settings, and the modules that `auto_map` names with those that they import. None is run."""
        folder = self.source.checkpoint.folder
        for name in _PROCESSOR_FILES:
            if settings := self.source.configs.beside(name):
                self.files.append(SideFile(name, json_bytes(without_local_paths(settings.values))))
                document = document | {name: settings.values.get("auto_map")}
        tokenizer = self.source.configs.beside(finding.SETTINGS)
        maps = [document.get(key) for key in ("auto_map", *_PROCESSOR_FILES)] + [
            tokenizer and tokenizer.values.get("auto_map")
        ]
        pending, seen = sorted(set(re.findall(r"'(\w+)\.\w+'", str(maps)))), set()
        while pending:
            if (module := pending.pop()) not in seen and (file := folder.find(f"{module}.py")):
                self.files.append(SideFile(f"{module}.py", file))
                code = file.read(0, 1 << 20).decode(errors="replace")
                pending += re.findall(r"^\s*from \.(?: import )?(\w+)", code, re.MULTILINE)
            seen.add(module)


def _as_list(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _with_dtype(document: dict[str, Any], cast: DType | None, stored: DType) -> dict[str, Any]:
    stated = document.get("dtype") or document.get("torch_dtype")
    usable = stored.name if stored in CAST_TARGETS.values() else None  # loaders reject a float8 config
    name = cast.name if cast else stated or usable
    nested = {
        key: _with_dtype(value, cast, stored)
        for key, value in document.items()
        if cast and isinstance(value, dict) and "model_type" in value and not value.keys().isdisjoint(_DTYPE_KEYS)
    }
    return document | nested | (dict.fromkeys(_DTYPE_KEYS, name) if name else {})
