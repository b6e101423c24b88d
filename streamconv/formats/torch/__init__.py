"""PyTorch: its pickles, its two containers, and distributed checkpoints."""
