"""Records what transformers 4 makes of some classes: `python -m scripts.catalogue.version_4 FOLDER CLASS...`.

It must run with transformers 4 first on the path. Each class gets a file that holds `{CLASS: record}`, where the record
is null if the class does not build. The file holds `{}` if that release has no such class.
"""

import json
import sys
from pathlib import Path
from typing import Any

from .meta_device import model_classes, prepare
from .study import first_build


def _record(model_class: type) -> dict[str, Any] | None:
    try:
        _, built = first_build(model_class)
        shapes = {key: list(tensor.shape) for key, tensor in built.model.state_dict(keep_vars=True).items()}
        return {
            "config": json.loads(json.dumps(built.config, default=str)),
            "shapes": shapes,
            "buffers": [key for key, _ in built.model.named_buffers() if key in shapes],
        }
    except Exception:
        return None


def main(folder: Path, names: list[str]) -> None:
    """Write a file for each class, with its default config, its shapes and its stored buffers."""
    prepare()
    classes = model_classes()
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        partial = folder / "partial"
        partial.write_text(json.dumps({name: _record(classes[name])} if name in classes else {}))
        partial.replace(folder / f"{name}.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
