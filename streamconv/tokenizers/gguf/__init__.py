"""The tokenizer among a GGUF file's keys: written so that llama.cpp gives transformers' ids, and read back."""
