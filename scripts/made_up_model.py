"""Write a small GPT-2 as llm.c does, with a tokenizer of single bytes beside it, for a demo without the hub.

Its layers are random and faint. Each position is embedded as the next letter of one sentence, so it recites that.
"""

import struct
import sys
from pathlib import Path

import numpy as np

SENTENCE = b"The history of the city begins with a model that knows no other line."
LAYERS, HEADS, WIDTH, POSITIONS = 4, 4, 256, 1024
END_OF_TEXT, VOCABULARY, PADDED = 256, 257, 384
MODEL_MAGIC, FLOAT32_VERSION, TOKENIZER_MAGIC, TOKENIZER_VERSION = 20240326, 3, 20240328, 2


def header(*slots: int) -> bytes:
    return struct.pack(f"<{len(slots)}i", *slots).ljust(1024, b"\0")


def weights() -> list[np.ndarray]:
    """In llm.c's order, in which each kind of tensor is stacked for all layers."""
    random = np.random.default_rng(0)
    tokens = random.normal(scale=0.02, size=(PADDED, WIDTH))
    tokens[VOCABULARY:] = 0
    following = [*SENTENCE[1:], *[END_OF_TEXT] * POSITIONS][:POSITIONS]

    def norm(count: int) -> list[np.ndarray]:
        return [np.ones((count, WIDTH)), np.zeros((count, WIDTH))]

    def linear(outputs: int, inputs: int) -> list[np.ndarray]:
        return [random.normal(scale=0.002, size=(LAYERS, outputs, inputs)), np.zeros((LAYERS, outputs))]

    attention = [*norm(LAYERS), *linear(3 * WIDTH, WIDTH), *linear(WIDTH, WIDTH)]
    mlp = [*norm(LAYERS), *linear(4 * WIDTH, WIDTH), *linear(WIDTH, 4 * WIDTH)]
    return [tokens, 4 * tokens[following], *attention, *mlp, *norm(1)]


def main(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    sizes = header(MODEL_MAGIC, FLOAT32_VERSION, POSITIONS, VOCABULARY, LAYERS, HEADS, WIDTH, PADDED)
    path.write_bytes(sizes + b"".join(tensor.astype("<f4").tobytes() for tensor in weights()))
    tokens = [*(bytes([byte]) for byte in range(END_OF_TEXT)), b"<|endoftext|>"]
    table = b"".join(bytes([len(token)]) + token for token in tokens)
    counts = header(TOKENIZER_MAGIC, TOKENIZER_VERSION, VOCABULARY, END_OF_TEXT)
    path.with_name("gpt2_tokenizer.bin").write_bytes(counts + table)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
