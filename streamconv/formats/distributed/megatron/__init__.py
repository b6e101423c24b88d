"""Megatron-Core: its two kinds of folder, and the arguments that it records in them."""
