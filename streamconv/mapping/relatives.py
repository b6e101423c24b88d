"""Values that a source gives, and that only another member of the family can compute with."""

from collections.abc import Collection

from msgspec import UNSET
from msgspec.structs import replace

from streamconv.architectures import relatives_fields
from streamconv.core.config import Value
from streamconv.mapping.rules import Layout
from streamconv.mapping.values import Statements, read_values


def lost_values(where: object, layout: Layout, statements: Statements, keys: Collection[str]) -> dict[str, Value]:
    """Those of these keys whose values the layout's member would lose, such as a window for a Llama."""
    architecture = layout.architecture
    # What a relative's config.json means by its silence says nothing of this member's.
    relatives = relatives_fields(architecture)
    fields = {key: replace(field, transformers=UNSET) for key, field in relatives.items() if key in keys}
    if not fields:
        return {}
    values = read_values(where, layout, statements, fields)
    lost = {}
    for key, field in fields.items():
        is_asked_for = key in layout.keys and layout.keys[key].ask and key not in architecture.implied
        if key not in values and is_asked_for:
            lost[key] = Value("unknown", f"{layout.name} asks for it")
        elif key in values and values[key].value != architecture.implied.get(key, field.usual):
            lost[key] = values[key]
    return lost
