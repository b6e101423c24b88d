"""PyTorch's distributed checkpoints: `.metadata` places each chunk, and each chunk is a torch.save zip."""

from streamconv.formats.torch.dcp.files import CHUNKS_SUFFIX, METADATA, is_listed, missing_metadata
from streamconv.formats.torch.dcp.listing import Listing, read, recognises

__all__ = ["CHUNKS_SUFFIX", "METADATA", "Listing", "is_listed", "missing_metadata", "read", "recognises"]
