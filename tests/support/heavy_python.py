"""Run the command on a Python that takes more memory than usual."""

import json
import re
import subprocess
import sys

from streamconv.support.text import MiB

HEAVY_PYTHON = 'ballast = b"x" * (40 << 20)'


def at_the_minimum(start, *arguments, refused="10MiB"):
    """Run it with the minimum that a refusal names, and return that in MiB."""
    advice = command(start, *arguments, "--max-memory", refused)["error"]["advice"]
    minimum = int(re.search(r"(\d+)MiB", advice)[1])
    assert command(start, *arguments, "--max-memory", f"{minimum}MiB")["peak_rss"] <= minimum * MiB
    return minimum


def python(script, *arguments):
    return json.loads(subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).stdout)


def command(start, *arguments):
    return python(f"{start}\nimport streamconv.__main__", *arguments, "--json")
