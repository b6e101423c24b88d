"""ggml's tensor types, in which GGUF files keep their weights. Planning imports only `types`, which needs no numpy."""
