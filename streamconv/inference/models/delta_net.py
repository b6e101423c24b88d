"""The gated delta rule: linear attention whose state learns to map each key to its value, and decays."""

import numpy as np

from streamconv.core.tensors import Array
from streamconv.engine.tiles import even_cuts

CHUNK = 32  # tokens that are solved together
_NEGLIGIBLE = -40  # the logarithm of a decay that counts as zero, since subnormal floats are slow to multiply


def convolve(inputs: Array, kernel: Array, earlier: Array) -> Array:
    """Return the causal convolution of each channel of (token, channel), by a kernel of (channel, tap).

    `earlier` has the inputs of the tokens before these, one fewer than the taps. It is moved on to the last of these.
    """
    padded = np.concatenate([earlier, inputs])
    earlier[...] = padded[len(inputs) :]
    return np.asarray(sum(padded[tap : tap + len(inputs)] * weights for tap, weights in enumerate(kernel.T)))


def delta_rule(queries: Array, keys: Array, values: Array, log_decays: Array, rates: Array, state: Array) -> None:
    """Replace the values with the heads' outputs, and move the state on past these tokens.

    For each token, a head's state S is multiplied by its decay, and gains outer(k, rate (v - kS)). The output is qS.

    Each key head serves a group of value heads. `queries` and `keys` are (token, key head, 1, feature), `values` is
    (token, key head, group, feature), and `log_decays` and `rates` are (token, key head, group, 1). The state is
    (key head, group, key feature, value feature).
    """
    for cut in even_cuts(len(values), CHUNK):
        chunk = (np.moveaxis(each[cut], 0, 2) for each in (queries, keys, values, log_decays, rates))
        values[cut] = np.moveaxis(_chunk_outputs(state, *chunk), 2, 0)


def _chunk_outputs(state: Array, queries: Array, keys: Array, values: Array, log_decays: Array, rates: Array) -> Array:
    """Tokens and features are the last two axes here.

    A token's correction, rate (v - kS), depends linearly on those of the tokens before it. So one triangular system
    gives them all, and the state is touched once for the chunk.
    """
    elapsed = np.cumsum(log_decays, axis=2, dtype=np.float64)
    since_start = _decay(elapsed)
    between = np.tril(_decay(np.minimum(elapsed - elapsed.swapaxes(2, 3), 0)))
    system = np.tril(rates * between * (keys @ keys.swapaxes(2, 3)), -1) + np.eye(keys.shape[2], dtype=np.float32)
    corrections = np.linalg.inv(system) @ (rates * (values - since_start * (keys @ state)))
    outputs = since_start * (queries @ state) + (between * (queries @ keys.swapaxes(2, 3))) @ corrections
    state *= since_start[:, :, -1:]
    state += (keys.swapaxes(2, 3) * between[:, :, -1:]) @ corrections
    return np.asarray(outputs)


def _decay(logarithms: Array) -> Array:
    return np.where(logarithms < _NEGLIGIBLE, 0, np.exp(logarithms)).astype(np.float32)
