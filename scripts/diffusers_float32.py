"""Record which modules each of diffusers' classes keeps in float32. Run it after upgrading diffusers."""

import json
from pathlib import Path

import diffusers

classes = {name: getattr(diffusers.models, name) for name in sorted(dir(diffusers.models))}
kept = {name: modules for name, found in classes.items() if (modules := getattr(found, "_keep_in_fp32_modules", None))}
lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(list(modules))}" for name, modules in kept.items())
path = Path(__file__).parents[1] / "streamconv/planning/diffusers_float32.json"
path.write_text(f'{{"version": "{diffusers.__version__}", "classes": {{\n{lines}\n}}}}\n')
