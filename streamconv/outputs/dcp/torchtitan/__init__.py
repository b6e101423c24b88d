"""A folder from which torchtitan starts training: the checkpoint, and a recipe that builds its model.

torchtitan 0.4 is configured in Python. So the model's values stay in the layout's model_args.json, and two fixed texts
from this folder, which streamconv itself never runs, make torchtitan's configs from them.
"""

import json
import shlex
from itertools import groupby
from pathlib import Path
from typing import Any

from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.errors import LayoutError
from streamconv.layout import registry
from streamconv.layout.config.write import config_document
from streamconv.layout.schema import Layout
from streamconv.model.torchtitan import names_a_model
from streamconv.outputs.dcp.trainer import Setup, Trainer
from streamconv.outputs.side_files import SideFiles
from streamconv.outputs.writer import WriteJob
from streamconv.tokenizers.contents import TOKENIZER_JSON

_RECIPE, _BUILDER = "recipe.py", "model_config.py"
_COMMAND = "torchrun --nproc-per-node gpu -m torchtitan.train --module recipe --config train"
_ROW_PARALLEL = (".wo.weight", ".out_proj.weight", "feed_forward.w2.weight", "shared_experts.w2.weight")


def _set_up(job: WriteJob, side: SideFiles) -> Setup:
    layout = job.target.layout
    assert layout is not None
    _require_the_recipes_keys(layout)
    document, notes = config_document(layout, side.config), []
    if not any(file.name == TOKENIZER_JSON for file in side.files):
        text = (
            f"DST has no {TOKENIZER_JSON}. Add --tokenizer, or set hf_assets_path in {_RECIPE} to a folder that has "
            "one."
        )
        notes.append(Note("tokenizer", text))
    return Setup(
        side_files=[
            SideFile(name, Path(__file__).with_name(f"{name}.txt").read_bytes(), is_editable=name == _RECIPE)
            for name in (_RECIPE, _BUILDER)
        ],
        settings=[
            _assignments({key: value for key, value in document.items() if value}),
            f"All settings are in {layout.config_file}. Choose the data and the parallelism in {_RECIPE}.",
        ],
        run=f"PYTHONPATH={shlex.quote(job.destination or 'DST')} {_COMMAND}",
        notes=notes,
    )


def _require_the_recipes_keys(layout: Layout) -> None:
    """The recipe reads only the keys of our own layouts. It would ignore any that a user's copy adds or renames."""
    ours = registry.serving(registry.builtins(), layout.architecture)
    if not any(
        (each.keys, each.requires, each.config_file) == (layout.keys, layout.requires, layout.config_file)
        for each in ours
    ):
        cause = (
            "this layout's config keys differ from those of the built-in torchtitan layouts, and the generated "
            f"{_BUILDER} reads only the built-in keys"
        )
        advice = (
            "Use --to torchtitan. For a fork of torchtitan, remove torchtitan_model from the layout's [requires]; "
            "recipe.py is then not written."
        )
        raise LayoutError(layout.name, cause, advice)


def _in_brief(value: Any) -> str:
    """A table as `{a=1 b=2}`, and a list, which may have an entry for each of many layers, as `[a*3,b]*12`."""
    if isinstance(value, dict):
        return f"{{{_assignments(value)}}}"
    if not (isinstance(value, list) and value):
        return json.dumps(value).strip('"')
    period = next(n for n in range(1, len(value) + 1) if value[:n] * (len(value) // n) == value)
    runs = ",".join(_times(_in_brief(entry), len(list(run))) for entry, run in groupby(value[:period]))
    return _times(f"[{runs}]", len(value) // period)


def _assignments(table: dict[str, Any]) -> str:
    return " ".join(f"{key}={_in_brief(table[key])}" for key in sorted(table))


def _times(text: str, count: int) -> str:
    return text if count == 1 else f"{text}*{count}"


TORCHTITAN = Trainer(
    name="torchtitan",
    is_for=names_a_model,
    set_up=_set_up,
    # FSDP divides every matrix by its rows. So does tensor parallelism, but for these.
    divided_axes=lambda name: (0, 1) if name.endswith(_ROW_PARALLEL) else (0,),
)
