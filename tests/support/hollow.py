"""Checkpoints of real sizes that take no disk, for planning."""

import json
import os
import struct
from math import prod

from tests.support.plain import write


def hollow_safetensors(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + 2 * prod(shape)]}
        end += 2 * prod(shape)
    text = json.dumps(header).encode()
    os.truncate(write(path, struct.pack("<Q", len(text)) + text), 8 + len(text) + end)
