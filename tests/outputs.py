"""Read results with other people's readers."""

import hashlib
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from models import TOKENS
from safetensors.torch import load_file
from sources import raw

import streamconv


def tensors(folder="out"):
    return {name: t for shard in sorted(Path(folder).glob("*.safetensors")) for name, t in load_file(shard).items()}


def document(path):
    return json.loads(Path(path).read_text("utf-8"))


def contents(path="out"):
    path = Path(path)
    files = [path] if path.is_file() else (file for file in path.rglob("*") if file.is_file())
    return {str(file.relative_to(path)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert not tensor.numel() or raw(actual[name]) == raw(tensor), name


def load(folder="out"):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    return model.eval()


@torch.no_grad()
def logits(folder="out", tokens=TOKENS):
    return load(folder)(tokens).logits[0]


def assert_logits(expected, folder="out"):
    torch.testing.assert_close(logits(folder), expected, atol=1e-4, rtol=1e-4)


@contextmanager
def refused(pattern, kind=streamconv.StreamconvError):
    """Our own error, naming the cause, with nothing left behind."""
    before = set(os.listdir())
    with pytest.raises(kind, match=f"(?s){pattern}") as caught:
        yield caught
    assert set(os.listdir()) == before


def command(*arguments, env=None, **options):
    arguments = [sys.executable, "-m", "streamconv", *map(str, arguments)]
    return subprocess.run(
        arguments, capture_output=True, text=True, timeout=120, env=os.environ | (env or {}), **options
    )
