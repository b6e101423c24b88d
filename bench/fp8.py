"""bfloat16 to FP8, against a durable copy and a plain torch script: `python -m bench.fp8 FORM SOURCE OUT` is that."""

import sys
from pathlib import Path

from bench.conversions import Job, memory
from bench.harness import MiB, module, remove, set_cached


def quantizing(space):
    for form in ("fp8", "fp8-block"):
        job = Job("llama3-1b", f"--quantize {form}", 2.0)
        source = space.input(job.input)
        results, timing = space.paired(source, job.arguments(source), source, True, space.pairs)
        set_cached(source, True)
        peer = module("fp8", form, source, space.out, sync=True)
        remove(space.out)
        row = memory(space, f"bf16-to-{form}", job, results) | timing | {"target": job.target}
        yield row | {"peer seconds": peer.seconds, "peer MiB": peer.rss / MiB}


def torch_script(form, source, out):
    import torch
    from safetensors.torch import load_file, save_file

    state = {name: tensor for shard in source.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    for name in [name for name in state if name.endswith("_proj.weight")]:
        rows, columns = state[name].shape
        height, width = (1, columns) if form == "fp8" else (128, 128)
        blocks = state[name].float().view(rows // height, height, columns // width, width)
        scales = (blocks.abs().amax((1, 3)) / 448).to(torch.bfloat16 if form == "fp8" else torch.float32)
        codes = blocks.div_(scales[:, None, :, None]).clamp_(-448, 448).to(torch.float8_e4m3fn)
        state[name], state[name + ("_scale" if form == "fp8" else "_scale_inv")] = codes.view(rows, columns), scales
    save_file(state, out)


if __name__ == "__main__":
    torch_script(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
