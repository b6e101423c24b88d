"""GGUF output: the model's keys, the type of each tensor, and the writer that lays out one file or splits."""
