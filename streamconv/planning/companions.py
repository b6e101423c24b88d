"""The other files that a model which passes through needs in order to load."""

import re
from typing import Any

from streamconv.core.plans import SideFile
from streamconv.model.quantization import SETTINGS_FILES
from streamconv.model.source import Source
from streamconv.storage.documents import json_bytes
from streamconv.support.privacy import scrubbed
from streamconv.tokenizers.finding import SETTINGS

_PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_MOST_NAMED = 12


def find(source: Source, config: dict[str, Any]) -> list[SideFile]:
    """Processor and quantizer settings, and the modules that an `auto_map` names, with those they import."""
    files, maps = [], [config.get("auto_map")]
    for name in (*_PROCESSORS, *(SETTINGS_FILES if source.quantized else ()), SETTINGS):
        if settings := source.configs.beside(name):
            files += [SideFile(name, json_bytes(scrubbed(settings.values)))] if name != SETTINGS else []
            maps.append(settings.values.get("auto_map"))
    pending, seen = sorted(set(re.findall(r"'(\w+)\.\w+'", str(maps)))), set()
    while pending:
        if (module := pending.pop()) not in seen and (file := source.checkpoint.folder.find(f"{module}.py")):
            files.append(SideFile(f"{module}.py", file))
            pending += re.findall(
                r"^\s*from \.(?: import )?(\w+)", file.read(0, 1 << 20).decode(errors="replace"), re.M
            )
        seen.add(module)
    return files


def left_behind(source: Source, written: list[str]) -> list[str]:
    """A note for someone who is about to delete the source's folder."""
    taken = {*written, *(str(file).replace("\\", "/").rpartition("/")[2] for file in source.checkpoint.files)}
    names = [name for name in source.checkpoint.folder.names() if name not in taken and not name.startswith(".")]
    shown = ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
    return [f"Not carried over from the source's folder: {shown}"] if names else []
