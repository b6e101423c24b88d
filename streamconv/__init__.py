"""Convert huge model checkpoints on small machines. docs/python.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING

from streamconv.api import convert, diff, draft_layout, inspect, layouts, load_into, plan, sample, verify
from streamconv.api import open as open  # not in __all__, where `import *` would hide Python's own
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

if TYPE_CHECKING:
    from streamconv.core.config import Value
    from streamconv.core.plans import Plan
    from streamconv.core.report import Report
    from streamconv.engine.comparison import Statistics
    from streamconv.engine.quantization_error import QuantizationLoss
    from streamconv.inference.diagnose.fix_search import Diagnosis
    from streamconv.inference.reference import Agreement
    from streamconv.inference.sampling import Sample
    from streamconv.options import ConvertOptions, DiffOptions, DraftOptions, ReadOptions, SampleOptions
    from streamconv.verbs.convert import Conversion
    from streamconv.verbs.diff import Difference
    from streamconv.verbs.draft import Draft
    from streamconv.verbs.inspect import Inspection
    from streamconv.verbs.load_into import LoadReport
    from streamconv.verbs.open import LazyTensor, OpenModel
    from streamconv.verbs.verify import Verification
else:
    _HOMES = {
        "Value": "core.config",
        "Plan": "core.plans",
        "Report": "core.report",
        "Statistics": "engine.comparison",
        "QuantizationLoss": "engine.quantization_error",
        "ConvertOptions": "options",
        "DiffOptions": "options",
        "DraftOptions": "options",
        "ReadOptions": "options",
        "Conversion": "verbs.convert",
        "Difference": "verbs.diff",
        "Draft": "verbs.draft",
        "Inspection": "verbs.inspect",
        "LoadReport": "verbs.load_into",
        "LazyTensor": "verbs.open",
        "OpenModel": "verbs.open",
        "Sample": "inference.sampling",
        "SampleOptions": "options",
        "Agreement": "inference.reference",
        "Diagnosis": "inference.diagnose.fix_search",
        "Verification": "verbs.verify",
    }

    def __getattr__(name: str) -> type:
        """The types, imported when first asked for, so that `--help` starts at once."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


__all__ = [
    "Agreement",
    "ConfigError",
    "Conversion",
    "ConvertOptions",
    "DataError",
    "DestinationError",
    "Diagnosis",
    "DiffOptions",
    "Difference",
    "Draft",
    "DraftOptions",
    "Inspection",
    "LayoutError",
    "LazyTensor",
    "LoadReport",
    "MismatchError",
    "OpenModel",
    "Plan",
    "QuantizationLoss",
    "ReadOptions",
    "Report",
    "ResourceError",
    "Sample",
    "SampleOptions",
    "SourceChangedError",
    "SourceError",
    "Statistics",
    "StreamconvError",
    "UsageError",
    "Value",
    "Verification",
    "VerificationError",
    "convert",
    "diff",
    "draft_layout",
    "inspect",
    "layouts",
    "load_into",
    "plan",
    "sample",
    "verify",
]
