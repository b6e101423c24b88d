"""The registry of architectures. Each is a table in Hugging Face's terms, through which any layout converts to any
other.
"""

from streamconv.architectures.base import Architecture, Field
from streamconv.architectures.deepseek_v3 import DEEPSEEK_V3
from streamconv.architectures.gemma3 import GEMMA3
from streamconv.architectures.glm4_moe import GLM4_MOE
from streamconv.architectures.gpt2 import GPT2
from streamconv.architectures.gpt_oss import GPT_OSS
from streamconv.architectures.llama import LLAMA
from streamconv.architectures.mistral import MISTRAL
from streamconv.architectures.mixtral import MIXTRAL
from streamconv.architectures.qwen2 import QWEN2
from streamconv.architectures.qwen3 import QWEN3
from streamconv.architectures.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from streamconv.architectures.qwen3_moe import QWEN3_MOE
from streamconv.architectures.qwen3_next import QWEN3_NEXT

# Where several fit a source equally well, the first is taken.
ARCHITECTURES = {
    each.name: each
    for each in (
        GPT2,
        LLAMA,
        MISTRAL,
        QWEN2,
        QWEN3,
        MIXTRAL,
        QWEN3_MOE,
        DEEPSEEK_V3,
        GLM4_MOE,
        QWEN3_5_MOE,
        QWEN3_5,
        QWEN3_NEXT,
        GPT_OSS,
        GEMMA3,
    )
}


def members(architecture: Architecture) -> list[Architecture]:
    """Return this architecture and all that extend it, which are those that a layout for it serves."""
    return [other for other in ARCHITECTURES.values() if architecture.name in (other.name, *other.ancestors)]


def relatives_fields(architecture: Architecture) -> dict[str, Field]:
    """Return the fields that this architecture lacks and that change the output of another member of its family.

    Dense models are compared only with dense ones, and mixtures of experts only with mixtures.
    """
    fields: dict[str, Field] = {}
    for other in ARCHITECTURES.values():
        if other.family == architecture.family and other.counts.keys() == architecture.counts.keys():
            fields = other.fields | fields
    return {key: field for key, field in fields.items() if field.computes and key not in architecture.fields}
