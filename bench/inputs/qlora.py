"""The Llama of lora.py as bitsandbytes saves it in nested NF4, with the same adapter. Codes and scales are random."""

import json
from functools import partial
from math import prod

import numpy as np

from bench.inputs import lora, safetensors, write_normal
from bench.inputs.quantized import write_codes_or_scales

STATE = "quant_state.bitsandbytes__nf4"
SETTINGS = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "bnb_4bit_compute_dtype": "bfloat16",
}


def quant_state(shape):
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": shape}
    return json.dumps(state | {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.05}).encode()


def write(file, name, dtype, count):
    if name.endswith(STATE):
        file.write(quant_state(lora.MODULES[name.removesuffix(f".weight.{STATE}")]))
    elif name.endswith("quant_map"):  # even steps, since a table's values do not change the time
        file.write(np.linspace(-1, 1, count, dtype=np.float32).data)
    else:
        (write_normal if dtype == "BF16" else write_codes_or_scales)(file, name, dtype, count)


def nf4_base(path):
    shapes, config = lora.shapes_and_config()
    tensors = {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()}
    for module, shape in lora.MODULES.items():
        blocks = prod(shape) // 64
        leaves = {
            "weight": ("U8", (prod(shape) // 2, 1)),
            "weight.absmax": ("U8", (blocks,)),
            "weight.quant_map": ("F32", (16,)),
            "weight.nested_absmax": ("F32", (-(-blocks // 256),)),
            "weight.nested_quant_map": ("F32", (256,)),
            f"weight.{STATE}": ("U8", (len(quant_state(shape)),)),
        }
        tensors |= {f"{module}.{leaf}": entry for leaf, entry in leaves.items()}
    path.mkdir()
    in_order = sorted(tensors.items(), key=lambda item: (("F32", "BF16", "U8").index(item[1][0]), item[0]))
    safetensors(path / "model.safetensors", dict(in_order), write=write)
    (path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16", "quantization_config": SETTINGS}))


INPUTS = {"qlora": partial(lora.with_adapter, rank=16, base=nf4_base)}
