"""Bring two models to common terms, so that their tensors and their configs can be compared."""
