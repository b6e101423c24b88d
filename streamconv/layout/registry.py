"""The built-in layouts, and the layout that a name or a path stands for."""

import json
import os
from functools import cache

from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.architectures.base import HEAD, Architecture
from streamconv.errors import LayoutError
from streamconv.layout.schema import Layout, Renaming, in_memory_rules, saved_rules
from streamconv.layout.toml_format import builtin_file, builtin_file_names, line_of, parse, parse_builtin
from streamconv.options import FORMATS
from streamconv.storage.local import LocalFile
from streamconv.support import limits
from streamconv.support.text import suggestion

HF, GGUF = "hf", "gguf"
NO_LAYOUT = "none"
# Each stands for the layouts whose names begin with it, and the model picks among them.
GROUPS = (HF, "llmc", "megatron", "torchtitan", "torchtune")


def builtin_names() -> list[str]:
    """Return the names of the built-in layouts: each file in builtin/, and `hf-NAME` for each architecture."""
    return sorted([*builtin_file_names(), *(f"{HF}-{name}" for name in ARCHITECTURES)])


@cache
def builtin(name: str) -> Layout:
    """Return the built-in layout with this name."""
    group, _, architecture = name.partition("-")
    if group == HF:
        return parse_builtin(_hf_text(ARCHITECTURES[architecture]), name)
    if group == GGUF:  # these are not listed, since only that format's reader and writer choose them
        from streamconv.layout.gguf import gguf_text

        return parse_builtin(gguf_text(ARCHITECTURES[architecture]), name)
    return builtin_file(name)


def builtins() -> list[Layout]:
    """Return every built-in layout."""
    return [builtin(name) for name in builtin_names()]


def hf_layout(architecture: Architecture) -> Layout:
    """Return Hugging Face's own layout for an architecture."""
    return builtin(f"{HF}-{architecture.name}")


def load(spec: str) -> list[Layout] | Renaming:
    """Return the layouts that a name, a group such as `llmc` or a file's path stands for, or the file's renaming."""
    names = builtin_names()
    if spec in GROUPS:
        return [builtin(name) for name in names if f"{name}-".startswith(f"{spec}-")]
    if spec in names:
        return [builtin(spec)]
    if os.path.isfile(spec):
        parsed = parse(LocalFile(spec).read_all(limits.CONFIG_BYTES), spec)
        return [parsed] if isinstance(parsed, Layout) else parsed
    advice = suggestion(spec, [*GROUPS, *names]) + "`streamconv layouts` lists the built-in layouts."
    if spec.lower().startswith(GGUF):
        advice = (
            "Remove this option. A GGUF source is detected automatically, and GGUF is written if DST ends with .gguf."
        )
    if spec.lower() in FORMATS:
        advice = f"To write this format, use --format {spec.lower()}. A source's format is detected automatically."
    raise LayoutError(spec, "there is no built-in layout or file with this name", advice)


def serving(layouts: list[Layout], architecture: Architecture) -> list[Layout]:
    """Return those of the layouts that can store this architecture, each adapted to it, the nearest relative's first.

    An `hf` layout serves only its own architecture.
    """
    candidates = [layout for layout in layouts if layout.architecture is architecture or not layout.is_hf]
    candidates.sort(key=lambda layout: -len(layout.architecture.ancestors))
    return [made for layout in candidates if (made := layout.for_member(architecture))]


def for_every_member(layouts: list[Layout]) -> list[Layout]:
    """Return each of the layouts once for every architecture that it serves."""
    return [made for architecture in ARCHITECTURES.values() for made in serving(layouts, architecture)]


def _hf_text(architecture: Architecture) -> str:
    """Hugging Face's layout, in which every name maps to itself, as a user would write it."""
    lines = [f'description = "Hugging Face\'s {architecture.model_class}"', f'architecture = "{architecture.name}"']
    if architecture.optional_prefix:
        lines.append(f'optional_prefix = "{architecture.optional_prefix}"')
    lines.append(f"drop = {json.dumps(architecture.buffers)}")
    if architecture.bare_values:
        lines += ["", "[config]"]
        lines += [f"{key} = {{ default = {json.dumps(value)} }}" for key, value in architecture.bare_values.items()]
    lines += ["", "[tensors]"]
    lines += [line_of(replace(rule, optional=rule.gives(HEAD))) for rule in saved_rules(architecture)]
    if architecture.in_memory:
        lines += ["", "# Alternative: as transformers 5 holds them in memory."]
        lines += map(line_of, in_memory_rules(architecture))
    return "\n".join(lines) + "\n"
