"""Read and write llm.c's Llama 3 model file.

Three variants share one magic number. A is from llm.c's master branch, has a slot 14 that is not 0, and truncates its
floats to integers. B is from the llama3 branch, has 3 in slot 10, and stores biases of zeros. C is B with a flag for a
tied head in slot 10, and 3 in slot 11.
"""

import struct
from math import isfinite
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint, ConfigSource
from streamconv.core.dtypes import DType
from streamconv.core.files import File
from streamconv.core.tensors import Recipe
from streamconv.errors import SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.flat import FlatRow, FlatTable, read_table, require_dimensions, wrong_size
from streamconv.formats.llmc import header as llmc
from streamconv.formats.llmc import state

VOCABULARY = 128256
_KEYS = ("max_seq_len", "vocab_size", "num_layers", "num_heads", "num_kv_heads", "channels")  # from slot 2 on
_TWO_HEADERS = 2 * llmc.HEADER
_EXPORT_AGAIN = "Export the model again with a current llm.c."


class _Sizes(NamedTuple):
    dtype: DType
    vocab: int
    layers: int
    heads: int
    kv_heads: int
    width: int

    @property
    def qkv(self) -> int:
        return (self.heads + 2 * self.kv_heads) * (self.width // self.heads)

    def table(self, shapes: dict[str, tuple[int, ...]]) -> FlatTable:
        return FlatTable(self.layers, [FlatRow(name, shape, self.dtype) for name, shape in shapes.items()])

    def mlp_width(self, multiplier: float, multiple: int, *, single_precision: bool = False) -> int:
        """Llama's rule: 8/3 of the width, times the multiplier, rounded up to the multiple."""
        scaled = multiplier * (8 * self.width // 3)
        if single_precision:
            scaled = _float32(scaled)
        return -(-int(scaled) // multiple) * multiple


def _table_a(sizes: _Sizes, mlp: int) -> FlatTable:
    width = sizes.width
    return sizes.table(
        {
            "wte": (sizes.vocab, width),
            "ln1w.{i}": (width,),
            "qkvw.{i}": (sizes.qkv, width),
            "attprojw.{i}": (width, width),
            "ln2w.{i}": (width,),
            "upw.{i}": (mlp, width),
            "gatew.{i}": (mlp, width),
            "fcprojw.{i}": (width, mlp),
            "lnfw": (width,),
            "lm_head": (sizes.vocab, width),
        }
    )


def _table_bc(sizes: _Sizes, mlp: int, tied: bool) -> FlatTable:
    width = sizes.width
    return sizes.table(
        {
            "wte": (sizes.vocab, width),
            **({} if tied else {"lm_head": (sizes.vocab, width)}),
            "ln1w.{i}": (width,),
            "ln1b.{i}": (width,),
            "qkvw.{i}": (sizes.qkv, width),
            "qkvb.{i}": (sizes.qkv,),
            "attprojw.{i}": (width, width),
            "attprojb.{i}": (width,),
            "ln2w.{i}": (width,),
            "ln2b.{i}": (width,),
            "fcw.{i}": (2 * mlp, width),
            "fcb.{i}": (2 * mlp,),
            "fcprojw.{i}": (width, mlp),
            "fcprojb.{i}": (width,),
            "lnfw": (width,),
            "lnfb": (width,),
        }
    )


def recognises(candidate: Candidate) -> bool:
    """Return whether the file has the magic number of llm.c's Llama, which all variants share."""
    return llmc.magic(candidate.head) == llmc.LLAMA


def read(candidate: Candidate) -> Checkpoint:
    """Read the header of a Llama file. With --master-weights, take the tensors from its step's state files."""
    file = candidate.file
    slots = llmc.read_slots(file)
    _, version, positions, vocab, layers, heads, kv_heads, width = slots[:8]
    if not any(slots[5:8]):
        cause = "this is a Llama debug state (test inputs and gradients) from llm.c, not a model"
        raise SourceError(file, cause, llmc.NAME_THE_MODEL)
    if version not in llmc.DTYPES:
        raise SourceError(file, f"this llm.c Llama file has the unknown version {version}", _EXPORT_AGAIN)
    require_dimensions(file, layers, width, heads, kv_heads, positions=positions, vocabulary=vocab)
    sizes = _Sizes(llmc.DTYPES[version], vocab=vocab, layers=layers, heads=heads, kv_heads=kv_heads, width=width)
    if slots[14]:
        start = llmc.HEADER
        variant, body, own = _read_a(file, slots, sizes)
    else:
        start = _TWO_HEADERS
        variant, body, own = _read_bc(file, slots, sizes)
    common = llmc.settings_in(slots, _KEYS)
    model = Checkpoint(
        place=candidate.place,
        format=f"llm.c Llama 3, variant {variant}",
        tensors=read_table(file, start, body),
        files=[file],
        layout="llmc-llama",
        configs=[replace(own, values=own.values | common.values, origins=own.origins | common.origins)],
    )
    return state.master_weights(model) if candidate.options.master_weights else model


def _read_a(file: File, slots: tuple[int, ...], sizes: _Sizes) -> tuple[str, FlatTable, ConfigSource]:
    multiplier, multiple, _, theta, scaled = slots[8:13]
    fixed = _table_a(sizes, 0).nbytes
    mlp, rest = divmod(file.size - llmc.HEADER - fixed, _table_a(sizes, 1).nbytes - fixed)
    # Without these tests a cut file could pass for a narrower model. One fork stores the width itself in slot 8.
    is_whole = mlp > 0 and multiple > 0 and not rest and not mlp % multiple
    if not is_whole or not (mlp == multiplier or _is_within_truncation(sizes, mlp, multiplier, multiple)):
        cause = (
            "the file is truncated or too long: "
            f"its size of {file.size:,} bytes matches no MLP width that its header allows"
        )
        raise SourceError(file, cause, "Download or save the file again.")
    values = {"ffn_channels": mlp, "norm_eps": 1e-5, "rope_theta": theta, "use_scaled_rope": bool(scaled)}
    origins = {
        "ffn_channels": "computed from the file's size, because the header truncates the multiplier to an integer",
        "norm_eps": "llm.c's constant, because the header truncates the value to 0",
        "rope_theta": "header slot 11, an integer",
    }
    settings = ConfigSource("the header", values | {"tied_weights": False}, origins, assumed=frozenset({"norm_eps"}))
    return "A", _table_a(sizes, mlp), settings


def _is_within_truncation(sizes: _Sizes, mlp: int, multiplier: int, multiple: int) -> bool:
    """Whether some multiplier that truncates to this integer gives this MLP width."""
    return sizes.mlp_width(multiplier, multiple) <= mlp <= sizes.mlp_width(multiplier + 1, multiple)


def _read_bc(file: File, slots: tuple[int, ...], sizes: _Sizes) -> tuple[str, FlatTable, ConfigSource]:
    multiple, scaled = slots[8:10]
    if slots[10] == 3:
        variant, tied = "B", False
    elif slots[10] in (0, 1) and slots[11] == 3:
        variant, tied = "C", slots[10] == 1
    else:
        raise SourceError(
            file, "the header matches none of the known variants (A, B and C) of llm.c's Llama file", _EXPORT_AGAIN
        )
    if file.size < _TWO_HEADERS:
        raise wrong_size(file, _TWO_HEADERS)
    multiplier, eps, theta = floats = struct.unpack("<3f", file.read(llmc.HEADER, 12))
    if multiple < 1 or not all(isfinite(value) and 0 < value < 1e20 for value in floats):
        cause = (
            "the header has impossible values: "
            f"multiple_of {multiple}, multiplier {multiplier}, eps {eps}, theta {theta}"
        )
        raise SourceError(file, cause, _EXPORT_AGAIN)
    # Python sizes the MLP in doubles and CUDA in floats. They can disagree, and then the file's size decides.
    widths = [
        sizes.mlp_width(_as_typed(multiplier), multiple),
        sizes.mlp_width(multiplier, multiple, single_precision=True),
    ]
    body = file.size - _TWO_HEADERS
    if variant == "B" and any(_table_a(sizes, mlp).nbytes == body for mlp in widths):
        cause = (
            "this is variant B0 of llm.c's Llama file, which only one llm.c commit wrote and streamconv does not read"
        )
        raise SourceError(file, cause, _EXPORT_AGAIN)
    mlp = next((mlp for mlp in widths if _table_bc(sizes, mlp, tied).nbytes == body), widths[0])
    values = {"ffn_channels": mlp, "norm_eps": _as_typed(eps), "rope_theta": _as_typed(theta)}
    flags = {"use_scaled_rope": bool(scaled), "tied_weights": tied}
    return variant, _table_bc(sizes, mlp, tied), ConfigSource("the header", values | flags)


def _float32(value: float) -> float:
    return float(struct.unpack("<f", struct.pack("<f", value))[0])


def _as_typed(value: float) -> float:
    """The shortest decimal that gives this float32: 1e-05, not 9.99999974e-06."""
    decimals = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next(decimal for decimal in decimals if _float32(decimal) == value)


def lay_out(config: dict[str, Any], tensors: dict[str, Recipe]) -> tuple[bytes, FlatTable]:
    """Return the header and the tensor order of a variant C file. Readers of B load it too, unless it is tied."""
    version = llmc.version_for({tensor.dtype for tensor in tensors.values()})
    positions, *counts = (config[key] for key in _KEYS)
    tied, scaled = bool(config["tied_weights"]), bool(config.get("use_scaled_rope"))
    release = (3, 2) if tied else (3, 1)  # of Llama: 3.2 is the one that ties its head
    slots = (positions, *counts, config["multiple_of"], int(scaled), int(tied), *release)
    floats = struct.pack("<3f", config["ffn_dim_multiplier"], config["norm_eps"], config["rope_theta"])
    header = llmc.pack_slots(llmc.LLAMA, version, *slots) + floats.ljust(llmc.HEADER, b"\0")
    return header, _table_bc(_Sizes(llmc.DTYPES[version], *counts), config["ffn_channels"], tied)
