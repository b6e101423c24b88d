"""Take a text through a model, in as many passes as the budget needs, or let the model write."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from pkgutil import resolve_name

import numpy as np

from streamconv.core.tensors import Array
from streamconv.engine.tiles import even_cuts
from streamconv.errors import LayoutError
from streamconv.inference.models.decoder import Decoder
from streamconv.inference.runtime.kv_cache import KvCache
from streamconv.inference.runtime.logit_sinks import GreedyToken, LogitSink
from streamconv.inference.runtime.network import BoxReader, Network
from streamconv.inference.runtime.scheduler import Steps

_LONGEST_PASS = 512  # tokens; more are no faster


class NoDecoderError(LayoutError):
    """The model's architecture names no forward pass, so only transformers can run it."""


def _decoder_class(network: Network) -> type[Decoder]:
    architecture = network.architecture
    if architecture.decoder is None:
        cause = f"streamconv has no built-in forward pass for the {architecture.name} architecture"
        raise NoDecoderError(network.config.where, cause, "Remove --diagnose, so that transformers can run the model.")
    decoder: type[Decoder] = resolve_name(architecture.decoder)
    return decoder


def floats_held(network: Network, longest: int) -> int:
    """Return how many floats a layer of the model holds however short its pass, in a text of `longest` tokens."""
    return _decoder_class(network).floats_held(network, longest)


def require_runnable(network: Network) -> None:
    """Raise now what a forward pass would raise about the architecture or the config."""
    _decoder_class(network).require_runnable(network)


class Runner:
    """Runs a model on a text in passes of at most `tokens_in_a_pass`, with a KV cache between them."""

    def __init__(self, reader: BoxReader, tokens_in_a_pass: int) -> None:
        self.reader, self.tokens_in_a_pass = reader, min(tokens_in_a_pass, _LONGEST_PASS)

    def read(self, network: Network, ids: Array, sink: LogitSink) -> Steps:
        """Give the listener every stage's output and the logits, for each token."""
        cuts = even_cuts(len(ids), self.tokens_in_a_pass)
        with closing(KvCache(len(ids))) if len(cuts) > 1 else nullcontext() as cache:
            for tokens in cuts:
                decoder = self._decoder(network, ids, tokens, cache)
                hidden = yield from decoder.final_state(partial(sink.stage, tokens))
                yield from decoder.logits(hidden, partial(sink.logits, tokens))
                del hidden  # before the next pass has its own

    def write(self, network: Network, prompt: Array, count: int, wants_more: Callable[[int], bool]) -> Steps:
        """Give `wants_more` up to `count` tokens that follow the prompt, each the likeliest."""
        ids, done = prompt, 0
        with closing(KvCache(len(prompt) + count)) as cache:
            for _ in range(count):
                while done < len(ids):
                    tokens = slice(done, min(done + self.tokens_in_a_pass, len(ids)))
                    decoder = self._decoder(network, ids, tokens, cache)
                    last = (yield from decoder.final_state(lambda name, hidden: None))[-1:].copy()
                    done = tokens.stop
                likeliest = GreedyToken()
                yield from decoder.logits(last, likeliest.logits)
                if not wants_more(likeliest.token):
                    return
                ids = np.append(ids, likeliest.token)

    def _decoder(self, network: Network, ids: Array, tokens: slice, cache: KvCache | None) -> Decoder:
        kind = _decoder_class(network)
        return kind(network, self.reader, ids[tokens], start=tokens.start, length=len(ids), cache=cache)
