"""llama.cpp's programs and libraries, as an oracle. CI installs them; elsewhere a test skips without them."""

import os
import shutil
from pathlib import Path

import pytest


def _prefix():
    """The folder that has bin/ and lib/: $LLAMA_CPP, or else the one that llama-quantize on PATH is in."""
    on_path = shutil.which("llama-quantize")
    return Path(os.environ.get("LLAMA_CPP") or (Path(on_path).resolve().parents[1] if on_path else os.devnull))


def _present(path):
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"llama.cpp's {path.name} is not installed")
    return str(path)


def program(name):
    return _present(_prefix() / "bin" / name)


def library(name):
    return _present(_prefix() / "lib" / name)
