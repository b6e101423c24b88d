"""Load a checkpoint with the real Megatron, in one process that stays, since its imports take seconds."""

import atexit
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch


def megatrons_logits(folder, tokens, *flags, tensor=1, pipeline=1, expert=1):
    """The logits of a folder that `--format dcp` wrote. Only outside CI may a test skip for want of Megatron."""
    if not os.environ.get("MEGATRON") and not os.environ.get("CI"):
        pytest.skip("scripts/test installs Megatron and sets MEGATRON")
    server, sizes = _server(), {"tensor": tensor, "pipeline": pipeline, "expert": expert}
    print(json.dumps([os.getcwd(), str(folder), tokens.tolist(), flags, sizes]), file=server.stdin, flush=True)
    assert json.loads(server.stdout.readline()), Path("megatron.log").read_text()[-3000:]
    return torch.load("logits.pt")


@cache
def _server():
    root = Path(__file__).parents[3]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([os.environ["MEGATRON"], str(root)])}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "OTEL_SDK_DISABLED": "true"}
    env |= {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "TORCHDYNAMO_DISABLE": "1", "PYTHONWARNINGS": "ignore"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-m", f"{__name__}.ranks"], env=env, cwd=root, **pipes)
    atexit.register(server.communicate)
    return server
