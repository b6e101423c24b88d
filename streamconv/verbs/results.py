"""What `convert`, `verify` and `sample` return."""

from msgspec import Struct

from streamconv.core.plans import Plan


class Conversion(Struct):
    plan: Plan
    seconds: float
    bytes_written: int
    bytes_resumed: int  # which an earlier run had written
    peak_rss: int  # of the whole process, since it started
    url: str | None = None  # on the hub


class Values(Struct):
    """Of one tensor. The last two are of a cast that can lose precision."""

    nan: int = 0
    infinite: int = 0
    largest_error: float = 0.0
    flushed_to_zero: int = 0


class Verification(Struct):
    plan: Plan
    seconds: float
    peak_rss: int
    values: dict[str, Values]  # of the tensors that have something to report
    notes: list[str]


class Sample(Struct):
    prompt: str
    continuation: str
    perplexity: float  # of a fixed paragraph
    device: str
