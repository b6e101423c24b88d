"""GGUF, the format of llama.cpp: its header, its config keys, its split files, and the reader that joins them."""
