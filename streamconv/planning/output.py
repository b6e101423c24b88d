"""The files of a plan, however they were laid out."""

from collections.abc import Sequence
from typing import NamedTuple

from streamconv.core.config import Config
from streamconv.core.files import File
from streamconv.core.plans import SideFile, WeightsFile


class Output(NamedTuple):
    files: list[WeightsFile]
    config: Config
    notes: list[str]
    side_files: list[SideFile]
    inputs: list[File]
    enclosed: Sequence[str] = ()  # the configs inside a single file
    tokenizer: str | None = None
    default_tokenizer: bool = False
    memory: int = 0  # that making the side files takes
