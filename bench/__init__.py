"""Benchmarks. docs/benchmarks.md has the method and the figures; `python -m bench --help` has the options."""
