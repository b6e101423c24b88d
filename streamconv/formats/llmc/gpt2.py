"""Read and write llm.c's GPT-2 model file."""

from typing import Any

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.dtypes import BF16, F32, DType
from streamconv.core.tensors import Recipe
from streamconv.errors import LayoutError, SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.flat import FlatRow, FlatTable, read_table, require_dimensions
from streamconv.formats.llmc import header as llmc
from streamconv.formats.llmc import llama as llmc_llama
from streamconv.formats.llmc import state

_KEYS = ("max_seq_len", "vocab_size", "num_layers", "num_heads", "channels")  # from slot 2 on
_DTYPES = {1: (F32, F32), 3: (F32, F32), 4: (BF16, F32), 5: (BF16, BF16)}  # of the weights, and of the norms
_EXPORT_AGAIN = "Export the model again with a current llm.c, which writes version 3 or 5."


def table(positions: int, padded_vocab: int, layers: int, width: int, dtype: DType, norms: DType) -> FlatTable:
    """Return the tensors of a GPT-2 file with these sizes, in the order in which they are stored."""
    rows = [
        FlatRow("wte", (padded_vocab, width), dtype),
        FlatRow("wpe", (positions, width), dtype),
        FlatRow("ln1w.{i}", (width,), norms),
        FlatRow("ln1b.{i}", (width,), norms),
        FlatRow("qkvw.{i}", (3 * width, width), dtype),
        FlatRow("qkvb.{i}", (3 * width,), dtype),
        FlatRow("attprojw.{i}", (width, width), dtype),
        FlatRow("attprojb.{i}", (width,), dtype),
        FlatRow("ln2w.{i}", (width,), norms),
        FlatRow("ln2b.{i}", (width,), norms),
        FlatRow("fcw.{i}", (4 * width, width), dtype),
        FlatRow("fcb.{i}", (4 * width,), dtype),
        FlatRow("fcprojw.{i}", (width, 4 * width), dtype),
        FlatRow("fcprojb.{i}", (width,), dtype),
        FlatRow("lnfw", (width,), norms),
        FlatRow("lnfb", (width,), norms),
    ]
    return FlatTable(layers, rows)


def recognises(candidate: Candidate) -> bool:
    """Return whether the file has the magic number of llm.c's GPT-2."""
    return llmc.magic(candidate.head) == llmc.GPT2


def read(candidate: Candidate) -> Checkpoint:
    """Read the header of a GPT-2 file. With --master-weights, take the tensors from its step's state files."""
    file = candidate.file
    slots = llmc.read_slots(file)
    # Later slots go unread: some CUDA builds left garbage in them.
    _, version, positions, vocab, layers, heads, width, padded_vocab = slots[:8]
    if version == 2 or (version == 3 and padded_vocab == 0):
        cause = (
            f"this early llm.c file (version {version}) is ambiguous: "
            "llm.c used two different tensor orders with the same header"
        )
        raise SourceError(file, cause, _EXPORT_AGAIN)
    if version not in _DTYPES:
        raise SourceError(file, f"this llm.c GPT-2 file has the unknown version {version}", _EXPORT_AGAIN)
    if version == 1:
        padded_vocab = vocab
    require_dimensions(file, layers, width, heads, heads, positions=positions, vocabulary=vocab)
    if padded_vocab < vocab:
        cause = f"the header has impossible sizes: a vocabulary of {vocab} padded to {padded_vocab}"
        raise SourceError(file, cause, _EXPORT_AGAIN)
    body = table(positions, padded_vocab, layers, width, *_DTYPES[version])
    if vocab == padded_vocab == llmc_llama.VOCABULARY and llmc.HEADER + body.nbytes != file.size:
        cause = (
            "this is a Llama 3 checkpoint with a GPT-2 header (variant D), "
            "which does not record the number of KV heads or the MLP width"
        )
        raise SourceError(file, cause, "Save it again with llm.c's llama3 branch from May 2025 or later.")
    model = Checkpoint(
        place=candidate.place,
        format=f"llm.c GPT-2, version {version}",
        tensors=read_table(file, llmc.HEADER, body),
        files=[file],
        layout="llmc-gpt2",
        configs=[llmc.settings_in(slots, _KEYS)],
    )
    return state.master_weights(model) if candidate.options.master_weights else model


def lay_out(config: dict[str, Any], tensors: dict[str, Recipe]) -> tuple[bytes, FlatTable]:
    """Return the header and the tensor order of a GPT-2 file: version 5 for bfloat16, or version 3 for float32."""
    version = llmc.version_for({tensor.dtype for tensor in tensors.values()})
    positions, vocab, layers, heads, width = (config[key] for key in _KEYS)
    padded_vocab, mlp_width = tensors["wte"].shape[0], tensors["fcb.0"].shape[0]
    if mlp_width != 4 * width:
        cause = f"llm.c supports only an MLP width of 4 x {width}, but this model has n_inner = {mlp_width}"
        raise LayoutError(
            "--to llmc", cause, "This model cannot be written for llm.c. Choose another --to, or leave it out."
        )
    header = llmc.pack_slots(llmc.GPT2, version, positions, vocab, layers, heads, width, padded_vocab)
    return header, table(positions, padded_vocab, layers, width, *_DTYPES[version])
