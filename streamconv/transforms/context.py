"""What a transform is given beside the model."""

from typing import Literal

from msgspec import Struct

from streamconv.model.open_source import OpenedSource
from streamconv.model.resolve import Purpose
from streamconv.options import Options

# `where possible` leaves alone a source whose quantizer streamconv does not know, where `yes` would refuse it.
Dequantizing = Literal["no", "yes", "where possible"]


class TransformContext(Struct, frozen=True, kw_only=True):
    """The command's options and inputs, and what the verb asks of the transforms."""

    options: Options
    opened: OpenedSource
    purpose: Purpose = Purpose.WRITE  # which the pipeline sets, for a transform that resolves its result
    writes: bool = False  # the model goes to files. Any other verb computes with its values
    online: bool = False  # a tokenizer may be fetched
    dequantize: Dequantizing = "no"
