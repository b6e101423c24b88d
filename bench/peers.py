"""What a user would otherwise run, which loads everything: `python -m bench.peers KIND SOURCE OUT DTYPE`.

They are written to be fair: no copy is made that the job does not need.
"""

import json
import struct
import sys
import time
from math import prod
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

LINEAR = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


def gpt2_shapes(layers, width):
    block = {"ln_1": (width,), "attn.c_attn": (3 * width, width), "attn.c_proj": (width, width), "ln_2": (width,)}
    block |= {"mlp.c_fc": (4 * width, width), "mlp.c_proj": (width, 4 * width)}
    shapes = {"wte.weight": (50304, width), "wpe.weight": (1024, width)}
    for name, shape in block.items():
        shapes |= {f"h.{i}.{name}.weight": shape for i in range(layers)}
        shapes |= {f"h.{i}.{name}.bias": shape[:1] for i in range(layers)}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}
    return {f"transformer.{name}": shape for name, shape in shapes.items()}


def read_tensor(file, shape):
    tensor = torch.empty(prod(shape), dtype=torch.bfloat16)
    file.readinto(tensor.view(torch.uint8).numpy())
    return tensor.view(shape)


def read_llmc(source):
    with open(source, "rb") as file:
        layers, heads, width = struct.unpack_from("<3i", file.read(1024), 16)
        state = {}
        for name, shape in gpt2_shapes(layers, width).items():
            tensor = read_tensor(file, shape)
            state[name] = tensor.T.contiguous() if name.endswith(LINEAR) else tensor[:50257]
    return state, {"n_layer": layers, "n_head": heads, "n_embd": width}


def torch_llmc(source, out, dtype):
    save_file(read_llmc(source)[0], out)


def transformers_llmc(source, out, dtype):
    from transformers import GPT2Config, GPT2LMHeadModel

    state, sizes = read_llmc(source)
    GPT2LMHeadModel.from_pretrained(None, config=GPT2Config(**sizes), state_dict=state, dtype=dtype).save_pretrained(
        out
    )


def torch_to_llmc(source, out, dtype):
    state = load_file(source / "model.safetensors")
    with open(out, "wb") as file:
        file.write(bytes(1024))
        for name in gpt2_shapes((len(state) - 4) // 12, len(state["transformer.ln_f.bias"])):
            file.write((state[name].T if name.endswith(LINEAR) else state[name]).contiguous().view(torch.uint8).numpy())


def torch_cast(source, out, dtype):
    save_file({name: tensor.to(dtype) for name, tensor in load_file(source / "model.safetensors").items()}, out)


def transformers(source, out, dtype):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(source, dtype=dtype).save_pretrained(out, max_shard_size="5GB")


def torch_fused(source, out, dtype):
    state = torch.load(source / "model.pt")
    del state["lm_head.weight"]
    for name in [name for name in state if "qkv_proj" in name]:
        for letter, part in zip("qkv", state.pop(name).split([2048, 512, 512]), strict=True):
            state[name.replace("qkv", letter)] = part.clone()
    save_file(state, out)


def torch_llmc_llama(source, out, dtype):
    kinds = {"ln1": [2048], "qkv": [2048, 512, 512], "o": [2048], "ln2": [2048], "fc": [8192, 8192], "down": [2048]}
    with open(source, "rb") as file:
        file.seek(2048)
        state = {"embedding": read_tensor(file, (128256, 2048))}
        for kind, parts in kinds.items():
            columns = 1 if kind.startswith("ln") else 8192 if kind == "down" else 2048
            for layer in range(16):
                for n, rows in enumerate(parts):
                    tensor = read_tensor(file, (rows, columns))
                    if kind == "qkv" and n < 2:
                        tensor = tensor.view(-1, 32, 2, columns).transpose(1, 2).reshape(rows, columns)
                    state[f"{layer}.{kind}.{n}"] = tensor
            file.seek(2 * 16 * sum(parts), 1)
        state["norm"] = read_tensor(file, (2048,))
    save_file(state, out)


def torch_fp8(source, out, dtype):
    state = {name: tensor for shard in source.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    for name in [name for name in state if name.endswith(".weight")]:
        scales, (rows, columns) = state.pop(f"{name}_scale_inv"), state[name].shape
        blocks = state[name].float().view(rows // 128, 128, columns // 128, 128)
        state[name] = blocks.mul_(scales[:, None, :, None]).view(rows, columns).to(dtype)
    save_file(state, out)


def peft(source, out, dtype):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    PeftModel.from_pretrained(base, source / "adapter").merge_and_unload().save_pretrained(out)


def transformers_score(source, out, dtype):
    from transformers import AutoTokenizer, GPT2LMHeadModel

    from streamconv.inference.sampling import PARAGRAPH

    started = time.perf_counter()
    ids = AutoTokenizer.from_pretrained(source)(PARAGRAPH, return_tensors="pt").input_ids
    with torch.inference_mode():
        GPT2LMHeadModel.from_pretrained(source, dtype=dtype)(ids, labels=ids)
    print(json.dumps({"seconds": time.perf_counter() - started}))


def dcp_to_torch_save(source, out, dtype):
    from torch.distributed.checkpoint import format_utils

    format_utils.dcp_to_torch_save(source, out)


if __name__ == "__main__":
    kind, source, out, dtype = sys.argv[1:]
    globals()[kind.replace("-", "_")](Path(source), Path(out), getattr(torch, dtype))
