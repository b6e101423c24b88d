"""Layouts: how one code base names and arranges an architecture. Each is a TOML file; docs/layouts.md has the rules."""
