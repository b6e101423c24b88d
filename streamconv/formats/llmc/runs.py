"""An llm.c run folder: numbered models, and the markers that say which are complete."""

import re

from streamconv.core.files import Place
from streamconv.formats.runs import Run, Step

MODEL = re.compile(r"model_(\d{8})\.bin")
_MARKER = re.compile(r"DONE_(\d{8})")


def find(folder: Place, names: list[str]) -> Run | None:
    models = {int(found[1]): found[0] for found in map(MODEL.fullmatch, names) if found}
    marked = {int(found[1]) for found in map(_MARKER.fullmatch, names) if found}
    listed = {number: Step(None, lacks="no model file") for number in marked}
    for number, name in models.items():
        listed[number] = Step(name) if number in marked else Step(name, lacks="no DONE marker")
    return Run(listed, is_surveyed=False) if listed else None
