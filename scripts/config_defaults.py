"""Record what each of transformers' config classes takes for a key that config.json omits. `diff` reads the result.

Only declared defaults are recorded. A value that a class works out from other keys is declared as None, or not at all.
"""

import dataclasses
import json
import zipfile
from pathlib import Path

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

DATA = Path(__file__).parents[1] / "streamconv" / "model" / "catalogue" / "config_defaults.zip"


def declared(config_class):
    defaults = {}
    for field in dataclasses.fields(config_class):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        try:
            defaults[field.name] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError):  # it has no default, or none that a config.json could state
            continue
    return defaults


lines = []
for model_type in sorted(CONFIG_MAPPING.keys()):
    config_class = CONFIG_MAPPING[model_type]
    entry = {"defaults": declared(config_class), "aliases": config_class.attribute_map}
    lines.append(f"{model_type} {json.dumps(entry, separators=(',', ':'), sort_keys=True)}\n")
with zipfile.ZipFile(DATA, "w") as archive:
    archive.comment = f"transformers {transformers.__version__}".encode()
    archive.writestr(zipfile.ZipInfo("defaults.txt"), "".join(lines), zipfile.ZIP_DEFLATED, 9)
print(f"{len(lines)} model types in {DATA.stat().st_size:,} bytes")
