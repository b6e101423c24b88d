"""The table of readers. To add a format, write its file and give it a row here.

`recognises` usually looks only at `candidate.head`. `read` returns a `Checkpoint` from headers alone, and checks
every size that it takes from the file with support/limits.py. A format with a weak magic number or none, such as
torch's zip, llama2.c or safetensors, could claim a new format's files, so the new row must come before it.

A checkpoint of several files goes in `FORMATS`. Its reader is also shown folders, and reads each file with
`candidate.read_member`. flat.py helps with tensors in a fixed order. distributed/rank_set.py and
distributed/shards.py help with a file for each rank, and distributed/meta.py is a short example of that.
"""

from collections.abc import Callable

from msgspec import Struct

from streamconv.core.checkpoint import Checkpoint
from streamconv.formats import gguf, index, llama2c, safetensors
from streamconv.formats.candidate import Candidate
from streamconv.formats.distributed import meta
from streamconv.formats.distributed.deepspeed import reader as deepspeed
from streamconv.formats.distributed.fsdp import reader as fsdp
from streamconv.formats.distributed.megatron import legacy as megatron_legacy
from streamconv.formats.distributed.megatron import torch_dist as megatron_distributed
from streamconv.formats.distributed.safetensors import reader as safetensors_ranks
from streamconv.formats.llmc import gpt2 as llmc_gpt2
from streamconv.formats.llmc import llama as llmc_llama
from streamconv.formats.torch import file as torch_file


class Format(Struct, frozen=True):
    """One reader: how to recognise its files, how to read their headers, and which options it takes."""

    name: str
    recognises: Callable[[Candidate], bool]
    read: Callable[[Candidate], Checkpoint]
    takes_key: bool = False  # `read` uses --key
    has_master_weights: bool = False  # `read` uses --master-weights


# The first row that recognises a candidate reads it.
SINGLE_FILES = (
    Format("torch", torch_file.recognises, torch_file.read, takes_key=True),
    Format("llmc-gpt2", llmc_gpt2.recognises, llmc_gpt2.read, has_master_weights=True),
    Format("llmc-llama", llmc_llama.recognises, llmc_llama.read, has_master_weights=True),
    Format("gguf", gguf.recognises, gguf.read),
    Format("llama2c", llama2c.recognises, llama2c.read),
    Format("safetensors", safetensors.recognises, safetensors_ranks.read_file),
)
FORMATS = (
    Format("megatron-legacy", megatron_legacy.recognises, megatron_legacy.read, takes_key=True),
    Format("dcp", megatron_distributed.recognises, megatron_distributed.read, takes_key=True),
    Format("deepspeed", deepspeed.recognises, deepspeed.read, takes_key=True, has_master_weights=True),
    Format("fsdp", fsdp.recognises, fsdp.read),
    Format("safetensors-ranks", safetensors_ranks.recognises, safetensors_ranks.read),
    Format("meta-ranks", meta.recognises, meta.read, takes_key=True),
    Format("index", index.recognises, index.read, takes_key=True),
    *SINGLE_FILES,
)


def format_of(candidate: Candidate) -> Format | None:
    """Return the first row that recognises the candidate, or None.

    A member of a larger checkpoint is matched only against single-file formats, so an index cannot list itself.
    """
    rows = SINGLE_FILES if candidate.is_member else FORMATS
    return next((row for row in rows if row.recognises(candidate)), None)
