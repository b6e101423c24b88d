"""What a file imports, read from its source, so that nothing has to be imported to find out."""

import ast
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
HEAVY = {"peft", "torch", "transformers"}


def imported_names(tree):
    """The dotted name of all that a module imports, anywhere in it. `from a import b` gives `a.b`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@cache
def needs_torch(path):
    """Whether this file, or a helper that it imports, imports torch or transformers. `safetensors.torch` counts."""
    for name in imported_names(ast.parse(path.read_bytes())):
        parts = name.split(".")
        if parts[0] == "tests":
            helpers = (ROOT.joinpath(*each).with_suffix(".py") for each in (parts, parts[:-1]))
            if any(needs_torch(helper) for helper in helpers if helper.is_file()):
                return True
        elif parts[0] != "streamconv" and not HEAVY.isdisjoint(parts):
            return True
    return False
