"""A QLoRA adapter merged into nested NF4, timed against a durable copy of the result, and against PEFT."""

import sys
from pathlib import Path

from bench.conversions import LORA, Job, measure
from bench.harness import MiB, module, remove, set_cached

JOB = Job("qlora", LORA, target=2.0)


def merge(space):
    yield from measure(space, "qlora", with_peers=False, job=JOB)
    for result_type in ("nf4", "bf16"):
        set_cached(source := space.input(JOB.input), True)
        result = module("qlora", source, space.out, result_type, sync=True)
        remove(space.out)
        yield {"job": f"qlora: peft, to {result_type}", "seconds": result.seconds, "rss MiB": result.rss / MiB}


def in_peft(source, out, result_type):
    """`merge_and_unload` quantizes each sum again. Only on a base that is dequantized first does it give bfloat16."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(source, device_map="cpu")
    if result_type == "bf16":
        base = base.dequantize()
    merged = PeftModel.from_pretrained(base, Path(source, "adapter")).merge_and_unload()
    merged.save_pretrained(out, save_original_format=False)  # transformers 5.27 fails to reverse its quantizer's steps


if __name__ == "__main__":
    in_peft(*sys.argv[1:])
