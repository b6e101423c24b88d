"""What a transform is given with the model, and what it must keep right.

A transform changes recipes and config values, and reads no tensor. An assumption about values goes in `model.checks`.

- `weight_names` and `binding` are worked out again for the edited model, but `ties` and `checks` are not.
- `with_config` changes only the keys that it is given. Correct those that depend on them, such as `layer_types`.
- A tensor that is left out must be marked as dropped in `model.report`.
- A source stays quantized unless --dtype is given, so refuse to change values if `model.source.quantized` is set.
- Only `resolve_again` validates a transform's result, and `verify` uses the same plan. So call it if the class or the
  shapes change, and test the transform by loading its output in transformers.

Further checkpoints are opened in model/open_source.py and added to its `sources`, which the memory budget, the CRC
checks and the resume fingerprint all use.
"""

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
