"""What leads nanoGPT's sample.py to a model's characters.

It reads data/DATASET/meta.pkl, where the checkpoint gives DATASET. Without that file it decodes with GPT-2's tokenizer.
"""

import os
from pathlib import Path
from typing import NamedTuple

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.files import File
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.outputs.side_files import SideFiles
from streamconv.tokenizers.contents import META_PKL, TOKENIZER_JSON
from streamconv.tokenizers.formats import chars
from streamconv.tokenizers.select import GPT2_VOCABULARIES

_SCRIPT = "sample.py"


class Dataset(NamedTuple):
    """The data set that a nanoGPT checkpoint names, and the file that goes with it."""

    name: str | None = None
    table: SideFile | None = None  # the meta.pkl that goes in the same folder as the weights
    notes: tuple[Note, ...] = ()


def dataset_for(source: Checkpoint, side: SideFiles, destination: str) -> Dataset:
    """The source's own data set; or, for characters from elsewhere, the way from data/ to the destination's folder."""
    own, table = chars.dataset_of(source), _table(side)
    if own and (table is None or Path(str(side.tokenizer.origin)).match(f"data/{own}/{META_PKL}")):
        return Dataset(own)
    if table:
        folder = _from_the_script(Path(destination).parent.resolve())
        note = f"{_SCRIPT} will read the character vocabulary from {folder}/{META_PKL}, relative to its own folder."
        return Dataset(f"../{folder}", table, (Note("tokenizer", note),))
    if side.config["vocab_size"] in GPT2_VOCABULARIES:
        return Dataset()
    note = (
        f"{_SCRIPT} will use GPT-2's tokenizer, which does not match this model. For a character-level model, add "
        f"--tokenizer {META_PKL}"
    )
    return Dataset(notes=(Note("tokenizer", note),))


def _table(side: SideFiles) -> SideFile | None:
    """The tokenizer as a meta.pkl, if it is one of characters."""
    for file in side.tokenizer.files:
        if file.name == META_PKL:
            return file
        if (
            file.name == TOKENIZER_JSON
            and isinstance(file.source, File)
            and (pickled := chars.meta_pickle(file.source))
        ):
            return SideFile(META_PKL, pickled)
    return None


def _from_the_script(folder: Path) -> str:
    """The folder's path in the nanoGPT checkout that holds it. With none, its name: it will be in one as out/ does."""
    for above in [folder, *folder.parents][: chars.FOLDERS_ABOVE + 1]:
        if os.path.isfile(above / _SCRIPT):
            return folder.relative_to(above).as_posix()
    return folder.name
