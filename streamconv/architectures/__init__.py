"""The architectures that we know, in Hugging Face's terms: the hub through which each layout converts to any other."""

from streamconv.architectures.base import Architecture, Field
from streamconv.architectures.gpt2 import GPT2
from streamconv.architectures.llama import LLAMA
from streamconv.architectures.mistral import MISTRAL
from streamconv.architectures.mixtral import MIXTRAL
from streamconv.architectures.qwen2 import QWEN2
from streamconv.architectures.qwen3 import QWEN3
from streamconv.architectures.qwen3_moe import QWEN3_MOE

# Where several fit a source equally well, the first is taken.
ARCHITECTURES = {each.name: each for each in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL, QWEN3_MOE)}


def members(architecture: Architecture) -> list[Architecture]:
    """What a layout that names this architecture serves: it, and all that extend it."""
    return [other for other in ARCHITECTURES.values() if architecture.name in (other.name, *other.ancestors)]


def relatives_fields(architecture: Architecture) -> dict[str, Field]:
    """The fields that it lacks and that change its relatives' output. Those of experts concern only a mixture."""
    fields: dict[str, Field] = {}
    for other in ARCHITECTURES.values():
        if other.family == architecture.family and other.counts.keys() == architecture.counts.keys():
            fields = other.fields | fields
    return {key: field for key, field in fields.items() if field.computes and key not in architecture.fields}
