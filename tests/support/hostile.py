"""One small valid source of each format, and the rule that holds however it is damaged. `fuzz.py` shares these."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import streamconv

_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def seeds():
    """For each parser: the source to name, the file to damage, the options, and how many bytes of it are header."""
    import torch

    from tests.support import sources
    from tests.support.distributed import save_dcp
    from tests.support.gguf_files import saved_model
    from tests.support.models import LinearGpt2, fused_state, meta_state, nanogpt_state
    from tests.support.numpy_models import bare_tokenizer
    from tests.support.plain import slots, write

    state = nanogpt_state(LinearGpt2(width=6, layers=1, vocab=260))
    sources.llmc_gpt2("run/model_00000001.bin", state, version=5)
    sources.llmc_states("run", state, 1, 2)
    write("run/DONE_00000001", b"")
    tokens = [*(bytes([n]) for n in range(256)), b"ab", b"abc", b"<|endoftext|>"]
    write("tokenizer.bin", slots(20240328, 2, len(tokens), 258) + b"".join(bytes([len(t)]) + t for t in tokens))
    sources.hf_model("llama", num_hidden_layers=1, rms_norm_eps=1e-5).save_pretrained("hf", max_shard_size="50KB")
    bare_tokenizer("tokenizer.json")
    small = {"model": {"w": torch.ones(4, 3).T, "p": torch.nn.Parameter(torch.ones(2))}, "config": {"a": [1, 2.0]}}
    torch.save(small, "zip.pt")
    torch.save(small, "legacy.pt", _use_new_zipfile_serialization=False, pickle_protocol=4)
    save_dcp("dcp", {"model": {"w": torch.ones(4, 3)}}, 2)
    write("layout.toml", streamconv.layouts("llmc-llama"))
    sources.fused(fused_state(), folder="fused")
    streamconv.convert("fused", "written", to="meta")
    saved_model("llama", "small", width=32, num_hidden_layers=1, rope_parameters=_LLAMA_3)
    gguf_header = len(streamconv.convert("small", "small.gguf", quantize="q8_0").plan.files[0].header) + 64
    shard = min(Path("hf").glob("*.safetensors"))
    flat = {f"llmc-llama-{v}": sources.llmc_llama(meta_state(), v, f"{v}.bin") for v in "AC"}
    flat |= {f"llama2c-{v}": sources.llama2c(meta_state(), v, f"{v}.bin") for v in (0, 1)}
    flat["llmc-gpt2"] = "run/model_00000001.bin"
    return {name: (str(path), str(path), {}, 64) for name, path in flat.items()} | {
        "llmc-state": ("run", "run/state_00000001_00000.bin", {"master_weights": True}, 48),
        "llmc-tokenizer": ("run", "tokenizer.bin", {"tokenizer": "tokenizer.bin"}, None),
        "safetensors": ("hf", str(shard), {"dtype": "bf16"}, 8 + int.from_bytes(shard.read_bytes()[:8], "little")),
        "gguf": ("small.gguf", "small.gguf", {"dtype": "bf16"}, gguf_header),
        "index": ("hf", "hf/model.safetensors.index.json", {}, None),
        "config.json": ("hf", "hf/config.json", {}, None),
        "config.json-relayout": ("hf", "hf/config.json", {"to": "llmc"}, None),
        "config.yaml": ("fused", "fused/config.yaml", {}, None),
        "tokenizer.json": ("fused", "tokenizer.json", {"tokenizer": "tokenizer.json"}, None),
        "torch-zip": ("zip.pt", "zip.pt", {}, None),
        "torch-legacy": ("legacy.pt", "legacy.pt", {}, None),
        "torch-layout": ("fused", "fused/model.pt", {}, 2500),
        "dcp-metadata": ("dcp", "dcp/.metadata", {}, None),
        "dcp-chunk": ("dcp", "dcp/__0_0.distcp", {}, None),
        "layout": ("C.bin", "layout.toml", {"from_": "layout.toml"}, None),
        "manifest": ("written", "written/streamconv.json", {}, None),
    }


def survive(source, options):
    """A result or our own error, and soon. Returns whether it converted."""
    started, converted = time.process_time(), False
    with suppress(streamconv.StreamconvError):
        streamconv.convert(source, "out", workers=1, **options)
        converted = True
        shutil.rmtree("out") if os.path.isdir("out") else os.remove("out")
    if time.process_time() - started > 20:
        raise TimeoutError(source)
    return converted
