"""MistralForCausalLM: a Llama with a sliding window."""

from typing import Any

from msgspec.structs import replace

from streamconv.architectures.key_words import Traits
from streamconv.architectures.llama import LLAMA, SLIDING_WINDOW, context_field, defaults

_WINDOW = "sliding_window"


def _respell(document: dict[str, Any]) -> dict[str, Any]:
    """Reduce params.json's window for each layer to one. If they differ, the list is left unread, and so refused."""
    document = LLAMA.respell(document)
    windows = document.get(_WINDOW)
    if not isinstance(windows, list) or not windows:
        return document
    if all(window == windows[0] for window in windows):
        return document | {_WINDOW: windows[0]}
    return document | {_WINDOW: None, "sliding_window_by_layer": str(windows)}


MISTRAL = LLAMA.extend(
    "mistral",
    "MistralForCausalLM",
    decoder=LLAMA.decoder,
    fields={
        **defaults(num_key_value_heads=8),
        **context_field(usual=32768, transformers=131072),
        _WINDOW: replace(SLIDING_WINDOW, transformers=4096),
    },
    without=["attention_bias", "mlp_bias"],
    respell=_respell,
    traits=LLAMA.traits | Traits({"^use_sliding_window$": (True,)}),  # it has no such switch
)
