"""Configs in a layout's keys: reading them, applying --set, writing them, and finding the keys that nothing reads."""
