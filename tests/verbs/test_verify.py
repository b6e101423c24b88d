"""`verify` finds whatever differs in a destination: a bit of a tensor, a header, a config or a file."""

import os
from pathlib import Path
from random import Random

import numpy as np
import pytest
from safetensors.numpy import save_file

import streamconv
from streamconv.engine import transfer
from streamconv.engine.comparison import Statistics
from tests.support.numpy_models import arrays, bare_tokenizer, edit_model, random_llama, random_llmc
from tests.support.plain import command, document, flip, refusal, write


@pytest.mark.parametrize(
    ("architecture", "to", "dtype"),
    [
        ("gpt2", "hf", "bf16"),
        ("gpt2", "llmc", None),
        ("gpt2", "gpt2-linear", None),
        ("llama", "llmc", "bf16"),
        ("llama", "meta", None),
    ],
)
@pytest.mark.lengthy
def test_one_flipped_bit_in_any_tensor(architecture, to, dtype):
    options, rng = {"to": to, "dtype": dtype, "max_shard_size": "50KB"}, Random(0)
    if architecture == "llama":
        weights = arrays(random_llama())
        grouped = {name: array[:16] for name, array in weights.items() if "k_proj" in name or "v_proj" in name}
        edit_model("hf", weights | grouped, num_key_value_heads=2, max_position_embeddings=16, rms_norm_eps=1e-5)
    else:
        streamconv.convert(random_llmc(), "hf")
    plan = streamconv.convert("hf", "out", **options).plan
    for file in plan.files:
        path = Path("out", file.name) if plan.is_folder else "out"
        for tensor, offset in file.placed():
            at, bit = rng.randrange(tensor.nbytes), rng.randrange(8)
            position = [int(n) for n in np.unravel_index(at // tensor.dtype.size, tensor.shape)]
            flip(path, offset + at, bit)
            with refusal(streamconv.VerificationError, tensor.name, str(position)) as caught:
                streamconv.verify("hf", "out", **options)
            assert caught.value.arguments == []
            flip(path, offset + at, bit)
    assert streamconv.verify("hf", "out", **options).notes == []


def test_it_does_not_repeat_a_mistake_of_the_fast_transpose(monkeypatch):
    even_cuts = transfer.even_cuts
    monkeypatch.setattr(transfer, "even_cuts", lambda length, most, **more: even_cuts(length - 1, most, **more))
    # Weights of its own, since the rows that are skipped keep whatever an earlier test left in that memory.
    streamconv.convert(random_llmc(seed=731), "out")
    with refusal(streamconv.VerificationError, "c_attn.weight"):
        streamconv.verify("model.bin", "out")
    assert command("verify", "model.bin", "out").returncode == 1


def edit(path, **changes):
    write(path, document(path) | changes)


@pytest.mark.parametrize(
    ("spoil", "names"),
    [
        (lambda: edit("out/config.json", n_head=3), ("n_head", 3, 6)),
        (lambda: os.remove("out/generation_config.json"), ["generation_config.json"]),
        (lambda: edit("out/model.safetensors.index.json", metadata={}), ["total_size"]),
        (lambda: os.remove("out/model-00002-of-00003.safetensors"), ["model-00002"]),
        (lambda: os.truncate("out/model-00002-of-00003.safetensors", 5000), ["model-00002"]),
        (lambda: write("out/model.safetensors", "stale"), ["model.safetensors"]),
        (
            lambda: streamconv.convert("model.bin", "out", dtype="bf16", overwrite=True),
            ("bfloat16", "float32"),
        ),
    ],
)
def test_the_rest_of_the_folder_is_checked(spoil, names):
    streamconv.convert(random_llmc(), "out", max_shard_size="100KB")
    streamconv.verify("model.bin", "out")
    spoil()
    with refusal(streamconv.VerificationError, *names):
        streamconv.verify("model.bin", "out")


def test_an_llmc_header_is_checked():
    streamconv.convert(random_llmc(), "out", to="llmc")
    flip("out", 20, bit=2)  # 6 heads become 2, which changes no size
    with refusal(streamconv.VerificationError, "slot 5"):
        streamconv.verify("model.bin", "out", to="llmc")


def test_it_reports_on_the_values():
    values = np.array([1.0003, np.nan, -np.inf, np.inf, 1e-9, -1e-10, 0, 300.07], np.float32)
    save_file({"w": values, "fine": np.ones(2, np.float32)}, "w.safetensors")
    streamconv.convert("w.safetensors", "out", dtype="fp16")
    error = float(abs(values[-1] - values[-1].astype(np.float16).astype(np.float32)))
    assert streamconv.verify("w.safetensors", "out", dtype="fp16").values == {"w": Statistics(1, 2, error, 2)}
    assert "w: 2 values" in streamconv.verify("w.safetensors", "out", dtype="fp16").summary()


def test_a_destination_that_depends_on_the_source_or_has_gained_files_fails():
    bare_tokenizer(random_llmc(path="checkpoint/model.bin").parent / "tokenizer.json")
    streamconv.convert("checkpoint", "out")
    with refusal(streamconv.VerificationError, "out", "DST"):
        streamconv.verify("out", "out")
    write("out/added_tokens.json", {"x": 500})
    with refusal(streamconv.VerificationError, "added_tokens.json"):
        streamconv.verify("checkpoint", "out")
