"""The table of readers. To add a format, write its file and give it a row here."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.tensors import Recipe
from streamconv.errors import LayoutError
from streamconv.formats import index, llama2c, ranks, safetensors
from streamconv.formats.candidate import Candidate
from streamconv.formats.deepspeed import reading as deepspeed
from streamconv.formats.flat import FlatTable
from streamconv.formats.fsdp import reading as fsdp
from streamconv.formats.llmc import gpt2 as llmc_gpt2
from streamconv.formats.llmc import llama as llmc_llama
from streamconv.formats.megatron import distributed as megatron_distributed
from streamconv.formats.megatron import legacy as megatron_legacy
from streamconv.formats.torch import file as torch_file

LayOut = Callable[[dict[str, Any], dict[str, Recipe]], tuple[bytes, FlatTable]]


class Format(Struct, frozen=True):
    """One reader: how to recognise its files, how to read their headers, and which options it takes."""

    name: str
    recognises: Callable[[Candidate], bool]
    read: Callable[[Candidate], Checkpoint]
    lay_out: LayOut | None = None  # for a flat file that we write: its header, and the order of its tensors
    takes_key: bool = False  # `read` uses --key
    has_master_weights: bool = False  # `read` uses --master-weights


# The first row that recognises a candidate reads it.
SINGLE_FILES = (
    Format("torch", torch_file.recognises, torch_file.read, takes_key=True),
    Format("llmc-gpt2", llmc_gpt2.recognises, llmc_gpt2.read, llmc_gpt2.lay_out, has_master_weights=True),
    Format("llmc-llama", llmc_llama.recognises, llmc_llama.read, llmc_llama.lay_out, has_master_weights=True),
    Format("llama2c", llama2c.recognises, llama2c.read),
    Format("safetensors", safetensors.recognises, safetensors.read_candidate),
)
FORMATS = (
    Format("megatron-legacy", megatron_legacy.recognises, megatron_legacy.read, takes_key=True),
    Format("dcp", megatron_distributed.recognises, megatron_distributed.read, takes_key=True),
    Format("deepspeed", deepspeed.recognises, deepspeed.read, takes_key=True, has_master_weights=True),
    Format("fsdp", fsdp.recognises, fsdp.read),
    Format("meta-ranks", ranks.recognises, ranks.read, takes_key=True),
    Format("index", index.recognises, index.read, takes_key=True),
    *SINGLE_FILES,
)


def format_of(candidate: Candidate) -> Format | None:
    """Return the first row that recognises the candidate, or None.

    A member of a larger checkpoint is matched only against single-file formats, so an index cannot list itself.
    """
    rows = SINGLE_FILES if candidate.is_member else FORMATS
    return next((row for row in rows if row.recognises(candidate)), None)


def lay_out(
    format: str, architecture: str, settings: dict[str, Any], tensors: dict[str, Recipe]
) -> tuple[bytes, FlatTable]:
    """Return the header of a flat file and the order of its tensors, from the row named FORMAT-ARCHITECTURE.

    `settings` and `tensors` use the layout's own names. A KeyError names one that the format needs and was not given.
    """
    for row in FORMATS:
        if row.name == f"{format}-{architecture}" and row.lay_out:
            return row.lay_out(settings, tensors)
    raise LayoutError("--to", f"the {format} format has no file for a {architecture} model", "Choose another target.")
