"""Regenerates the catalogue from the installed transformers. docs/catalogue.md says how to run it."""
