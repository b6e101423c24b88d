"""Run modules of the tests under transformers 4.57, in one process that stays, since its imports take seconds."""

import atexit
import io
import json
import os
import runpy
import subprocess
import sys
import traceback
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import pytest


def in_transformers_4(module, *arguments):
    """As `python -m module arguments` would. Only outside CI may a test skip for want of that version."""
    if not os.environ.get("TRANSFORMERS_4") and not os.environ.get("CI"):
        pytest.skip("scripts/test installs transformers 4 and sets TRANSFORMERS_4")
    server = _server()
    print(json.dumps([os.getcwd(), module, *map(str, arguments)]), file=server.stdin, flush=True)
    succeeded, printed = json.loads(server.stdout.readline())
    assert succeeded, printed


@cache
def _server():
    root = Path(__file__).parents[2]
    path = os.pathsep.join([os.environ["TRANSFORMERS_4"], str(root)])
    env = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-m", __name__], env=env, cwd=root, **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    """Answer each request, a line of JSON, with one. It ends with its input."""
    for line in sys.stdin:
        folder, *sys.argv = json.loads(line)
        os.chdir(folder)
        with redirect_stdout(io.StringIO()) as printed:
            try:
                runpy.run_module(sys.argv[0], run_name="__main__")
                succeeded = True
            except Exception:
                succeeded = False
                print(traceback.format_exc())
        os.chdir(os.sep)  # the test's folder is about to go
        print(json.dumps([succeeded, printed.getvalue()]), flush=True)


if __name__ == "__main__":
    _serve()
