"""The folder in which verl saves one of a step's models with Megatron, such as `actor/`.

From 0.9 the two folders below are in its `model/`. Either may hold the weights.
"""

from streamconv.core.files import File, Place
from streamconv.formats.discovery.subfolders import has_own_weights

VERLS_HF_FOLDER = "huggingface"  # the config and the tokenizer, and the weights if verl exported them
_DCP, _MODEL = "dist_ckpt", "model"
_CONTENTS, _SETTINGS = "ckpt_contents.json", "transformer_config.json"


def weights_folder(folder: Place, names: list[str]) -> str | None:
    """Return the subfolder that leads to the weights, if this folder is verl's.

    Exported weights come first, since `dist_ckpt` may then have only the optimizer's state or an adapter.
    """
    found = [name for name in (_MODEL, VERLS_HF_FOLDER, _DCP) if name in names and (folder / name).is_folder()]
    if _MODEL in found:
        return _MODEL if weights_folder(folder / _MODEL, (folder / _MODEL).names()) else None
    if VERLS_HF_FOLDER in found and has_own_weights(folder / VERLS_HF_FOLDER):
        return VERLS_HF_FOLDER if _DCP in found or _is_marked(folder) else None
    return _DCP if _DCP in found and is_verls(folder / _DCP) else None


def is_verls(dcp_folder: Place) -> bool:
    """Return whether verl saved this distributed checkpoint."""
    return dcp_folder.name == _DCP and (dcp_folder.parent.has(VERLS_HF_FOLDER) or _is_marked(dcp_folder.parent))


def verls_settings(dcp_folder: Place) -> File | None:
    """Return the file in which verl recorded Megatron's settings for this distributed checkpoint, if it did."""
    return _top(dcp_folder.parent).find(_SETTINGS)


def _is_marked(folder: Place) -> bool:
    return any(map(_top(folder).has, (_CONTENTS, _SETTINGS)))


def _top(folder: Place) -> Place:
    return folder.parent if folder.name == _MODEL else folder
