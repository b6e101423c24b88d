"""Convert huge model checkpoints on small machines. docs/python.md describes these names."""

from streamconv.api import convert, inspect, layouts, load_into, plan, sample, verify
from streamconv.errors import (
    ConfigError,
    DataError,
    DestinationError,
    LayoutError,
    MismatchError,
    ResourceError,
    SourceChangedError,
    SourceError,
    StreamconvError,
    UsageError,
    VerificationError,
)

__all__ = [
    "ConfigError",
    "DataError",
    "DestinationError",
    "LayoutError",
    "MismatchError",
    "ResourceError",
    "SourceChangedError",
    "SourceError",
    "StreamconvError",
    "UsageError",
    "VerificationError",
    "convert",
    "inspect",
    "layouts",
    "load_into",
    "plan",
    "sample",
    "verify",
]
