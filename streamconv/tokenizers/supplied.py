"""What the folder of --config adds to the source's tokenizer files. Only a chat template may come from the other."""

from msgspec.structs import replace

from streamconv.core.file_names import Role, names_of, role_of
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.tokenizers.chat_templates import OWN_FILE, PROCESSORS_FILE, read_templates
from streamconv.tokenizers.contents import TokenizerFiles
from streamconv.tokenizers.tokenizer_config import read_declared


def with_own_templates(offered: TokenizerFiles, own: TokenizerFiles) -> TokenizerFiles:
    """Return the folder's tokenizer for a source that has no vocabulary, but may have a chat template."""
    templates = _template_files(own)
    hidden = _template_files(offered) if OWN_FILE in templates else {}
    return replace(
        offered, files={name: file for name, file in offered.files.items() if name not in hidden} | templates
    )


def with_processors_templates(own: TokenizerFiles, offered: TokenizerFiles, folder: Place) -> TokenizerFiles:
    """Return the source's tokenizer, with the chat template of the folder's processor if it has no file for one.

    A tokenizer saves its template with itself. A processor's is lost where a trainer saves only the tokenizer.
    """
    if _template_files(own) or not _has_a_template(offered):
        return own
    templates = _template_files(offered) if any(map(folder.has, names_of(Role.PROCESSOR))) else {}
    if _has_a_template(own):  # a .jinja file would hide it
        templates = {name: file for name, file in templates.items() if name == PROCESSORS_FILE}
    elif not templates:
        note = (
            f"The source's tokenizer has no chat template, but the one in {folder} does. "
            f"To use that one, add --tokenizer {folder}"
        )
        return replace(own, notes=[*own.notes, Note("tokenizer", note)])
    return replace(own, files=own.files | templates)


def _template_files(found: TokenizerFiles) -> dict[str, File]:
    return {name: file for name, file in found.files.items() if role_of(name) is Role.CHAT_TEMPLATE}


def _has_a_template(found: TokenizerFiles) -> bool:
    return bool(read_templates(found.origin, found.files, read_declared(found.files)))
