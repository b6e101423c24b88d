"""The command that looks for mistakes in a user's own layout, which no check of names or shapes can see."""

import json
import shlex
from collections.abc import Sequence

from streamconv.architectures import ARCHITECTURES
from streamconv.core.files import Place
from streamconv.core.notes import Note
from streamconv.mapping import finding
from streamconv.model.kinds import KnownModel, Model
from streamconv.options import Options
from streamconv.support.privacy import shown_value
from streamconv.support.text import without_credentials


def notes_on_own_layout(model: Model, named: Place) -> list[Note]:
    """`named` is the source as the user gave it."""
    source = model.source
    is_own = source.renaming is not None or any(each.name not in finding.builtin_names() for each in source.stated)
    can_run = isinstance(model, KnownModel) or source.configs.model_type in ARCHITECTURES
    if source.options.from_ is None or not is_own or not can_run:
        return []
    words = ["streamconv", "sample", str(named), "--diagnose", *_reading_flags(source.options)]
    command = shlex.join(map(without_credentials, words))
    return [Note("output", f"A layout's mistakes can pass every check. To look for them: {command}")]


def _reading_flags(options: Options) -> list[str]:
    settings = [f"{key}={json.dumps(shown_value(key, value))}" for key, value in options.set.items()]
    values: dict[str, Sequence[object]] = {
        "--from": [options.from_],
        "--config": [options.config],
        "--set": settings,
        "--ignore-key": options.ignore_key,
        "--ignore-file": options.ignore_file,
        "--key": [options.key],
        "--drop": options.drop,
        "--keep": options.keep,
        "--step": [options.step],
        "--lora": [options.lora],
        "--tokenizer": [None if options.tokenizer == "none" else options.tokenizer],
    }
    flags = [word for flag, given in values.items() for value in given if value is not None for word in (flag, value)]
    if options.master_weights:
        flags.append("--master-weights")
    return list(map(str, flags))
