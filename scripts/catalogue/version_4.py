"""Writes each class's default config, names and shapes to a file. It is run with transformers 4 first on the path."""

import contextlib
import json
import sys
from pathlib import Path

from .meta_device import model_classes, prepare
from .study import first_build


def main() -> None:
    prepare()
    found = {}
    for name, model_class in model_classes().items():
        found[name] = None
        with contextlib.suppress(Exception):
            _, built = first_build(model_class)
            shapes = {key: list(tensor.shape) for key, tensor in built.model.state_dict(keep_vars=True).items()}
            found[name] = {
                "config": json.loads(json.dumps(built.config, default=str)),
                "shapes": shapes,
                "buffers": [key for key, _ in built.model.named_buffers() if key in shapes],
            }
    Path(sys.argv[1]).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
