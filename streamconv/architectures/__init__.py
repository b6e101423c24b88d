"""GPT-2 and Llama, in Hugging Face's terms: the hub through which every layout converts to every other."""

from streamconv.architectures.base import Architecture
from streamconv.architectures.gpt2 import Gpt2
from streamconv.architectures.llama import Llama

ARCHITECTURES: dict[str, Architecture] = {architecture.name: architecture for architecture in (Gpt2(), Llama())}
