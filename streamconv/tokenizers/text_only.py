"""A multimodal model's tokenizer for --text-only, where there is no processor."""

import json

from streamconv.core.files import File
from streamconv.core.plans import SideFile
from streamconv.storage.documents import json_bytes
from streamconv.tokenizers import chat_templates
from streamconv.tokenizers.contents import TOKENIZER_CONFIG
from streamconv.tokenizers.tokenizer_config import read_declared


def without_processor(written: list[SideFile], read: dict[str, File]) -> list[SideFile]:
    """Return the tokenizer's files with no mention of a processor, which the Auto classes would then try to load.

    A chat template that only the processor had becomes the tokenizer's. `written` was made from the files in `read`.
    """
    files = {file.name: file for file in written}
    if TOKENIZER_CONFIG in files:
        saved = json.loads(b"".join(files[TOKENIZER_CONFIG].blocks()))
        settings = {key: value for key, value in saved.items() if key != "processor_class"}
        if isinstance(auto_map := settings.get("auto_map"), dict):
            settings["auto_map"] = {key: value for key, value in auto_map.items() if key == "AutoTokenizer"}
        if settings != saved:
            files[TOKENIZER_CONFIG] = SideFile(TOKENIZER_CONFIG, json_bytes(settings))
    if files.pop(chat_templates.PROCESSORS_FILE, None):
        where = read[chat_templates.PROCESSORS_FILE]
        for name, text in chat_templates.read_templates(where, read, read_declared(read)).items():
            files.setdefault(chat_templates.file_name(name), SideFile(chat_templates.file_name(name), text.encode()))
    return list(files.values())
