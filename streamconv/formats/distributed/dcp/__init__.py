"""PyTorch's distributed checkpoints: `.metadata` places each chunk, and each chunk is a torch.save zip."""

from streamconv.formats.distributed.dcp.metadata_table import (
    UNFINISHED,
    is_listed,
    missing_metadata,
    refuse_missing_metadata,
)
from streamconv.formats.distributed.dcp.reader import DcpReader, recognises

__all__ = [
    "UNFINISHED",
    "DcpReader",
    "is_listed",
    "missing_metadata",
    "recognises",
    "refuse_missing_metadata",
]
