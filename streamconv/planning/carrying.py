"""Which of the source's files are copied. Of a library's folder, all that have no reason to be left out."""

from typing import NamedTuple

from streamconv.core.file_names import CONFIG
from streamconv.core.file_roles import OF_A_TOKENIZER, Role, role_of
from streamconv.core.files import File, Place
from streamconv.model.kinds import HeldWeights, LibraryFolder, Model, with_components
from streamconv.planning import companions
from streamconv.planning.listing import Entry, Lister, Reason
from streamconv.tokenizers.choosing import Tokenizer


class Carried(NamedTuple):
    files: dict[str, File]
    entries: list[Entry]  # of the source's folder, as far as they were looked at


def carried_files(
    model: Model, tokenizer: Tokenizer, replaced: set[str], named: Place, destination: str | None
) -> Carried:
    """`replaced` has the names that others take. One that ends with a slash stands for all in that folder."""
    if not isinstance(model, HeldWeights):
        return Carried({}, [])
    lister, folder = Lister(model, destination), model.source.checkpoint.folder
    read = {str(file) for each in with_components(model) for file in each.source.checkpoint.files}
    if isinstance(model, LibraryFolder) and named.is_folder() and folder.names():
        entries = lister.everything(model)
        files = {each.name: each.place.open() for each in entries if not each.reason and str(each.place) not in read}
    else:
        files = {name: file for name, file in _by_name(model).items() if str(file) not in read}
        own = (name for name, file in files.items() if str(file) == str(folder / name))
        entries = [Entry(name, folder / name, lister.reason_for(name)) for name in own]
    files |= companions.of_the_given_config(model, files)

    def reason_for(name: str) -> Reason | None:
        role, is_at_the_top = role_of(name), "/" not in name
        if name in replaced or any(name.startswith(each) for each in replaced if each.endswith("/")):
            return Reason.REPLACED
        if tokenizer.replaces_own and role in OF_A_TOKENIZER and (is_at_the_top or role is Role.CHAT_TEMPLATE):
            return Reason.REPLACED
        was_cast = model.source.options.cast and not model.source.quantized
        is_outdated = (role is Role.QUANTIZER and was_cast) or (role is Role.RECIPE and model.source.dequantized_from)
        return Reason.OUTDATED if is_outdated and is_at_the_top else None

    entries = [entry._replace(reason=reason_for(entry.name) or entry.reason) for entry in entries]
    left = {entry.name for entry in entries if entry.reason}
    return Carried({name: file for name, file in files.items() if name not in left and not reason_for(name)}, entries)


def _by_name(model: HeldWeights) -> dict[str, File]:
    checkpoint = model.source.checkpoint
    if isinstance(model, LibraryFolder):
        return companions.of_a_library(checkpoint.folder, model.document or {})
    files = companions.of_a_model(checkpoint.folder_with(CONFIG), model.document or {})
    if checkpoint.enclosed:  # settings in its folder may be another model's
        files = {name: file for name, file in files.items() if name not in companions.SETTINGS}
        files |= {name: file for name, file in checkpoint.enclosed.items() if name in companions.SETTINGS}
    return files
