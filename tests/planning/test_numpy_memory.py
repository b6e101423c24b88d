"""The budget holds where numpy takes more memory than usual, as conda's does."""

import json
import re
import subprocess
import sys

import numpy as np
from safetensors.numpy import save_file

from streamconv.support.text import MiB

WITH_A_HEAVY_NUMPY = """
import sys

def weigh_down(event, arguments):
    if event == "import" and arguments[0].startswith("numpy.") and not ballast:
        ballast.append(b"x" * (20 << 20))

ballast = []
sys.addaudithook(weigh_down)
import streamconv.__main__
"""


def run(*arguments):
    command = [sys.executable, "-c", WITH_A_HEAVY_NUMPY, *arguments, "--json"]
    return json.loads(subprocess.run(command, capture_output=True).stdout)


def test_the_workers_make_up_for_it():
    save_file({"w": np.ones((4000, 4000), np.float32)}, "w.safetensors")
    for verb in ("convert", "verify", "diff"):
        assert run(verb, "w.safetensors", "out", "--max-memory", "96MiB")["peak_rss"] <= 96 * MiB


def test_the_minimum_allows_for_it():
    save_file({"w": np.ones((1000, 1000), np.float32)}, "w.safetensors")
    refusals = [run("convert", "w.safetensors", "out", "--max-memory", limit) for limit in ("10MiB", "50MiB")]
    least = [int(re.search(r"(\d+)MiB", refusal["error"]["advice"])[1]) for refusal in refusals]
    assert abs(least[0] - least[1]) <= 2
    limit = least[0]
    assert run("convert", "w.safetensors", "out", "--max-memory", f"{limit}MiB")["peak_rss"] <= limit * MiB
