"""The kinds of attention that a config's `layer_types` lists."""

TYPES, WINDOW = "layer_types", "sliding_window"
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def pattern(layers: int, period: int, others: str = SLIDING) -> list[str]:
    """Return `layer_types` in which the last layer of every `period` has full attention."""
    return [others if (layer + 1) % period else FULL for layer in range(layers)]
