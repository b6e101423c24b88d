"""PyTorch's distributed checkpoints: `.metadata` places each chunk, and each chunk is a torch.save zip."""

from streamconv.formats.distributed.dcp.files import METADATA, is_listed, missing_metadata, refuse_missing_metadata
from streamconv.formats.distributed.dcp.listing import Listing, recognises

__all__ = ["METADATA", "Listing", "is_listed", "missing_metadata", "recognises", "refuse_missing_metadata"]
