"""Builds, prints and compares the catalogue of transformers' classes. docs/catalogue.md says how to run it."""
