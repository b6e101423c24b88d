"""Read llama2.c's exports: version 0, which has no magic number, and version 1."""

import struct

from streamconv.core.checkpoint import Checkpoint, ConfigSource
from streamconv.core.dtypes import F32
from streamconv.core.files import File
from streamconv.errors import SourceError
from streamconv.formats.candidate import Candidate
from streamconv.formats.flat import FlatRow, FlatTable, read_table, require_dimensions, wrong_size

_FIELDS = struct.Struct("<7i")
_KEYS = ("dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "max_seq_len")
_VERSION_1_HEADER = 256
_ROPE_TABLES = "rope.freqs"


def recognises(candidate: Candidate) -> bool:
    """Return whether the file has version 1's magic number, or begins with sizes that are plausible for version 0."""
    return _has_magic(candidate.head) or _could_be_version_0(candidate.head)


def _has_magic(head: bytes) -> bool:
    return head.startswith(b"24ka")


def _could_be_version_0(head: bytes) -> bool:
    if len(head) < _FIELDS.size:
        return False
    width, mlp, layers, heads, kv_heads, vocab, positions = _FIELDS.unpack_from(head)
    in_range = all(0 < size < 1 << 24 for size in (width, mlp, layers, heads, kv_heads, abs(vocab), positions))
    return in_range and width % (2 * heads) == 0 and heads % kv_heads == 0


def read(candidate: Candidate) -> Checkpoint:
    """Read the header of a llama2.c export, and locate its tensors under Meta's names."""
    file = candidate.file
    head = bytes(file.read(0, _VERSION_1_HEADER))
    if _has_magic(head):
        _require_version_1(file, head)
        version, start = 1, _VERSION_1_HEADER
        values = dict(zip(_KEYS, _FIELDS.unpack_from(head, 8), strict=True))
        tied = bool(head[8 + _FIELDS.size])
    else:
        version, start = 0, _FIELDS.size
        values = dict(zip(_KEYS, _FIELDS.unpack_from(head), strict=True))
        tied = values["vocab_size"] > 0  # the sign is the flag
        values["vocab_size"] = abs(values["vocab_size"])
    width, mlp, layers, heads, kv_heads, vocab, positions = values.values()
    require_dimensions(file, layers, width, heads, kv_heads, MLP=mlp, vocabulary=vocab, positions=positions)

    head_size = width // heads
    embedding = FlatRow("tok_embeddings.weight", (vocab, width), F32)
    attention_norm = FlatRow("layers.{i}.attention_norm.weight", (width,), F32)
    attention = [
        FlatRow("layers.{i}.attention.wq.weight", (width, width), F32),
        FlatRow("layers.{i}.attention.wk.weight", (kv_heads * head_size, width), F32),
        FlatRow("layers.{i}.attention.wv.weight", (kv_heads * head_size, width), F32),
        FlatRow("layers.{i}.attention.wo.weight", (width, width), F32),
    ]
    ffn_norm = FlatRow("layers.{i}.ffn_norm.weight", (width,), F32)
    ffn = [
        FlatRow("layers.{i}.feed_forward.w1.weight", (mlp, width), F32),
        FlatRow("layers.{i}.feed_forward.w2.weight", (width, mlp), F32),
        FlatRow("layers.{i}.feed_forward.w3.weight", (mlp, width), F32),
    ]
    norm = FlatRow("norm.weight", (width,), F32)
    rope = FlatRow(_ROPE_TABLES, (2, positions, head_size // 2), F32)
    output = [] if tied else [FlatRow("output.weight", (vocab, width), F32)]
    if version == 1:
        rows = [attention_norm, ffn_norm, norm, embedding, *attention, *ffn, *output]
    else:
        rows = [embedding, attention_norm, *attention, ffn_norm, *ffn, norm, rope, *output]
    return Checkpoint(
        place=candidate.place,
        format=f"llama2.c, version {version}",
        tensors=read_table(file, start, FlatTable(layers, rows)),
        files=[file],
        layout="meta",
        configs=[ConfigSource("the header", values | {"tie_word_embeddings": tied})],
    )


def _require_version_1(file: File, head: bytes) -> None:
    if len(head) < _VERSION_1_HEADER:
        raise wrong_size(file, _VERSION_1_HEADER)
    version = int.from_bytes(head[4:8], "little")
    if version != 1:
        what = "version 2, which is quantized to int8" if version == 2 else f"the unknown version {version}"
        cause = f"the file is a llama2.c export of {what}, and streamconv reads only versions 0 and 1"
        advice = "Convert the run's ckpt.pt instead, or export the model again with --version 0 or --version 1."
        raise SourceError(file, cause, advice)
