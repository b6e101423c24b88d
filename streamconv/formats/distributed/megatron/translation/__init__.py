"""Megatron's arguments as Hugging Face's config keys: `table.py` lists each architecture's parts, by subject."""
