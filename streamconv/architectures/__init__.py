"""The architectures that we know, in Hugging Face's terms: the hub through which each layout converts to any other."""

from streamconv.architectures.gpt2 import GPT2
from streamconv.architectures.llama import LLAMA
from streamconv.architectures.tables import Architecture

ARCHITECTURES = {architecture.name: architecture for architecture in (GPT2, LLAMA)}


def members(architecture: Architecture) -> list[Architecture]:
    """What a layout that names this architecture serves: it, and its family if it is the first of one."""
    return [other for other in ARCHITECTURES.values() if architecture.name in (other.name, other.family)]
