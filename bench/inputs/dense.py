"""GPT-2 and Llama, as llm.c, transformers, torch.save and DCP store them."""

import json
import struct
from functools import partial
from math import prod

import numpy as np

from bench.inputs import safetensors, write_values


def slots(*values):
    return struct.pack(f"<{len(values)}i", *values).ljust(1024, b"\0")


def gpt2_units(layers, width, vocab=50257):
    """The parameter count of each tensor, in llm.c's order."""
    per_layer = [1, 1, 3 * width, 3, width, 1, 1, 1, 4 * width, 4, 4 * width, 1]
    return [width * rows for rows in (vocab + -vocab % 128, 1024, *(n for n in per_layer for _ in range(layers)), 1, 1)]


def llmc_gpt2(path, layers, width, heads, vocab=50257):
    with open(path, "wb") as file:
        file.write(slots(20240326, 5, 1024, vocab, layers, heads, width, vocab + -vocab % 128))
        write_values(file, "BF16", sum(gpt2_units(layers, width, vocab)))


def llmc_run(path, ranks=8, layers=36, width=1280):
    """GPT-2 774M at step 1, with ZeRO-1 state. Adam's moments are holes, since nothing reads them."""
    path.mkdir()
    llmc_gpt2(path / "model_00000001.bin", layers, width, 20)
    (path / "DONE_00000001").touch()
    units = gpt2_units(layers, width)
    for rank in range(ranks):
        with open(path / f"state_00000001_{rank:05d}.bin", "wb") as file:
            file.write(slots(20240527, 1, ranks, rank, 1, 0, 0, 0, 0, 0, 1))
            file.seek(1024 + 8 * sum(units) // ranks)
            for start, size in zip(np.cumsum([0, *units]), units, strict=False):
                write_values(file, "F32", size // ranks, start + rank * size // ranks)


def llmc_llama(path):
    """Variant C in the shape of Llama 3.2 1B, tied."""
    layers, width, qkv, mlp, vocab = 16, 2048, 3072, 8192, 128256
    with open(path, "wb") as file:
        file.write(slots(20240803, 5, 8192, vocab, layers, 32, 8, width, 1024, 1, 1, 3, 2))
        file.write(struct.pack("<3f", 1.4, 1e-5, 5e5).ljust(1024, b"\0"))
        write_values(file, "BF16", vocab * width)
        for rows, columns in [(width, 1), (qkv, width), (width, width), (width, 1), (2 * mlp, width), (width, mlp)]:
            write_values(file, "BF16", layers * rows * columns)
            file.write(bytes(2 * layers * rows))
        write_values(file, "BF16", width)
        file.write(bytes(2 * width))


def hf_gpt2(path, layers, width, heads, dtype="BF16"):
    shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width), "ln_f.weight": (width,), "ln_f.bias": (width,)}
    linear = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for i in range(layers):
        shapes |= {f"h.{i}.ln_{n}.{kind}": (width,) for n in (1, 2) for kind in ("weight", "bias")}
        for name, (rows, columns) in linear.items():
            shapes[f"h.{i}.{name}.weight"] = (rows * width, columns * width)
            shapes[f"h.{i}.{name}.bias"] = (columns * width,)
    path.mkdir()
    safetensors(path / "model.safetensors", {f"transformer.{name}": (dtype, shape) for name, shape in shapes.items()})
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": 50257}
    config |= {"n_layer": layers, "n_embd": width, "n_head": heads}
    (path / "config.json").write_text(json.dumps(config))


def fused_state(path):
    """The 2.4 GB Llama, every tensor a map of one scratch file."""
    import torch

    width, mlp = 2048, 5472
    layer = {"attn_norm": (width,), "attn.qkv_proj": (3072, width), "attn.out_proj": (width, width)}
    layer |= {
        "ffn_norm": (width,),
        "ffn.gate_proj": (mlp, width),
        "ffn.up_proj": (mlp, width),
        "ffn.down_proj": (width, mlp),
    }
    shapes = {"embedding": (64000, width), "norm": (width,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(24) for name, shape in layer.items()}
    path.mkdir()
    with open(path / "scratch", "wb") as file:
        write_values(file, "BF16", 64000 * width)
    mapped = partial(torch.from_file, str(path / "scratch"), shared=False, dtype=torch.bfloat16)
    state = {f"{name}.weight": mapped(size=prod(shape)).view(shape) for name, shape in shapes.items()}
    (path / "scratch").unlink()
    (path / "config.yaml").write_text("d_model: 2048\nn_layers: 24\nn_heads: 16\nn_kv_heads: 4\nrope_theta: 5e5\n")
    return state


def llama_fused(path):
    import torch

    state = fused_state(path)
    torch.save(state | {"lm_head.weight": state["embedding.weight"]}, path / "model.pt")


def dcp(path):
    from tests.support.distributed import save_dcp

    save_dcp(path, {"model": fused_state(path)}, ranks=8)


INPUTS = {
    "llmc-0.25": partial(llmc_gpt2, layers=12, width=768, heads=12),
    "llmc-0.7": partial(llmc_gpt2, layers=24, width=1024, heads=16),
    "llmc-1.5": partial(llmc_gpt2, layers=36, width=1280, heads=20),
    "llmc-1600": partial(llmc_gpt2, layers=48, width=1600, heads=25),
    "llmc-1600-x10": partial(llmc_gpt2, layers=504, width=1600, heads=25),
    "llmc-4096": partial(llmc_gpt2, layers=7, width=4096, heads=32),
    "llmc-12288": partial(llmc_gpt2, layers=1, width=12288, heads=96),
    "llmc-run": llmc_run,
    "llmc-llama": llmc_llama,
    "hf-1600": partial(hf_gpt2, layers=48, width=1600, heads=25),
    "hf-4096": partial(hf_gpt2, layers=7, width=4096, heads=32),
    "hf-fp16": partial(hf_gpt2, layers=48, width=1600, heads=25, dtype="F16"),
    "hf-774m-bf16": partial(hf_gpt2, layers=36, width=1280, heads=20),
    "hf-774m-fp16": partial(hf_gpt2, layers=36, width=1280, heads=20, dtype="F16"),
    "hf-774m-fp32": partial(hf_gpt2, layers=36, width=1280, heads=20, dtype="F32"),
    "llama-fused": llama_fused,
    "dcp": dcp,
}
