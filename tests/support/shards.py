"""For tests of remote sources that run without torch, and so with any version of the hub's client."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
from safetensors.numpy import save_file

from tests.support.plain import write


def save_shards(count, tensors_in_each, elements=64, folder="shards"):
    random, homes = np.random.default_rng(0), {}
    os.makedirs(folder)
    for shard in range(count):
        name = f"model-{shard + 1:05d}-of-{count:05d}.safetensors"
        tensors = {f"layers.{shard}.part{n}.weight": random.random(elements, "f4") for n in range(tensors_in_each)}
        save_file(tensors, f"{folder}/{name}")
        homes |= dict.fromkeys(tensors, name)
    write(f"{folder}/model.safetensors.index.json", {"weight_map": homes})
    return folder


def interrupt_when_stalled(server, stalls, arguments, env):
    """Run the command, leave a request that `stalls` unanswered, and press Ctrl-C. Returns its standard error."""
    stalled, over, usual = threading.Event(), threading.Event(), server.intercept

    def intercept(request):
        if stalls(request):
            stalled.set()
            over.wait()
        return usual(request)

    server.intercept = intercept
    with subprocess.Popen(
        [sys.executable, "-m", "streamconv", *arguments],
        env=os.environ | env,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as child:
        try:
            assert stalled.wait(60)
            child.send_signal(signal.SIGINT)
            assert child.wait(15) == 130  # well before any timeout of a request; bench/ has the figure
        finally:
            child.kill()
            over.set()
        return child.stderr.read()
