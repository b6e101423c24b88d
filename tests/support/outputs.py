"""Read results with other people's readers."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.models import TOKENS
from tests.support.sources import raw


def tensors(folder="out"):
    return {name: t for shard in sorted(Path(folder).glob("*.safetensors")) for name, t in load_file(shard).items()}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert not tensor.numel() or raw(actual[name]) == raw(tensor), name


def load(folder="out"):
    import transformers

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
