"""The config files that go with a checkpoint."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint, ConfigSource
from streamconv.core.file_names import CONFIG, MANIFEST
from streamconv.core.files import File
from streamconv.core.plans import SideFile
from streamconv.errors import ConfigError
from streamconv.mapping import parsing
from streamconv.mapping.rules import Layout
from streamconv.storage.documents import json_bytes, read_document
from streamconv.storage.local import LocalFile

_USUAL_FILES = (CONFIG, "config.yaml", "config.yml", "params.json")
_MANIFEST_VERSION = 1


class _Manifest(msgspec.Struct):
    """Written beside weights in any layout but Hugging Face's, so that they can be read again with no options."""

    version: int
    layout: dict[str, Any]  # its TOML, parsed
    config: dict[str, Any]  # under Hugging Face's keys, for what the layout's own config cannot record


def manifest(layout: Layout, config: dict[str, Any]) -> SideFile:
    table = {key: value for key, value in layout.table.items() if key != "description"}
    return SideFile(MANIFEST, json_bytes(msgspec.to_builtins(_Manifest(_MANIFEST_VERSION, table, config))))


class Configs:
    """Remembers which files it read."""

    def __init__(self, checkpoint: Checkpoint, given: str | None) -> None:
        self.checkpoint, self.files = checkpoint, list[File]()
        self.given = self._read(LocalFile(given)) if given else None
        self.json = self.given if given and given.lower().endswith(".json") else None if given else self.beside(CONFIG)
        self.saved_layout: Layout | None = None
        self.saved_values: list[ConfigSource] = []
        if "safetensors" in checkpoint.format and (found := self.beside(MANIFEST)):
            self._read_manifest(found)

    @property
    def hf(self) -> dict[str, Any] | None:
        """The document to carry over as config.json."""
        saved = (s.values for s in self.checkpoint.configs if "model_type" in s.values and "architectures" in s.values)
        return self.json.values if self.json else next(saved, None)

    @property
    def model_type(self) -> str | None:
        """By any config, since names alone cannot tell Llama from the models that share them."""
        others = [self.given or self._other, *self.checkpoint.configs]
        documents = [self.hf or {}, *(settings.values for settings in others if settings)]
        return next((found for document in documents if isinstance(found := document.get("model_type"), str)), None)

    @cached_property
    def _other(self) -> ConfigSource | None:
        """A config that no layout may need, so a fault in it counts only once one does."""
        with suppress(ConfigError):
            return None if self.json else self.beside(*_USUAL_FILES[1:])
        return None

    def beside(self, *names: str) -> ConfigSource | None:
        """A header that is the whole config has nothing to do with the files that happen to lie beside it."""
        file = None if self.checkpoint.layout else self.checkpoint.folder.find(*names)
        return self._read(file) if file else None

    def for_layout(self, layout: Layout) -> list[ConfigSource]:
        """In order of precedence."""
        if self.given:
            return [self.given, *self.checkpoint.configs, *self.saved_values]
        names = dict.fromkeys((layout.config_file, *_USUAL_FILES))
        found = (self.json if name == CONFIG else self.beside(name) for name in names)
        first = next(filter(None, found), None)
        return [*self.checkpoint.configs, *(replace(s, beside=True) for s in (first, *self.saved_values) if s)]

    def _read(self, file: File) -> ConfigSource:
        self.files.append(file)
        return ConfigSource(str(file), read_document(file))

    def _read_manifest(self, found: ConfigSource) -> None:
        if found.values.get("version") != _MANIFEST_VERSION:
            raise ConfigError(found.origin, "is of a version that this streamconv does not know", "Upgrade streamconv.")
        try:
            saved = msgspec.convert(found.values, _Manifest)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise ConfigError(found.origin, f"is damaged: {error}", "Remove it, and give --from.") from None
        self.saved_layout = parsing.from_table(saved.layout, found.origin)
        self.saved_values = [ConfigSource(found.origin, saved.config)]
