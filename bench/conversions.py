"""Conversions timed against a durable copy, and against what a user would otherwise run."""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from bench.harness import MiB, module, remove, run, set_cached, size


class Job(NamedTuple):
    input: str
    options: str = ""
    target: float | None = None  # the most that it should take, in copies
    peers: tuple[str, ...] = ()
    cached: bool = True
    suffix: str = ""  # of the destination

    def arguments(self, source):
        return [option.format(source=source) for option in self.options.split()]


BOTH = ("torch-cast", "transformers")
SMALL = "--max-memory 64MiB --tokenizer none"
TO_MEGATRON = "--to megatron --format dcp"
LORA = "--lora {source}/adapter"
JOBS = {
    "llmc-to-hf": Job("llmc-1600", "", 1.1, ("torch-llmc", "transformers-llmc")),
    "llmc-to-hf-fp16": Job("llmc-1600", "--dtype float16", 1.3),
    "llmc-to-hf-64MiB": Job("llmc-1600", SMALL, 1.6),
    "llmc-to-hf-no-mmap": Job("llmc-1600", "--no-mmap"),
    "llmc-to-hf-uncached": Job("llmc-1600", "", 1.2, cached=False),
    "llmc-to-hf-4096": Job("llmc-4096", "", 1.2, ("torch-llmc",)),
    "llmc-to-hf-4096-uncached": Job("llmc-4096", "", 1.2, cached=False),
    "llmc-to-hf-12288": Job("llmc-12288"),
    "llmc-to-hf-12288-64MiB": Job("llmc-12288", SMALL),
    "hf-to-llmc": Job("hf-1600", "--to llmc", 1.2, ("torch-to-llmc",)),
    "hf-to-llmc-uncached": Job("hf-1600", "--to llmc", 1.2, cached=False),
    "hf-to-pt": Job("hf-1600", "", 1.1, suffix=".pt"),
    "hf-to-nanogpt-fp32": Job("hf-1600", "--to nanogpt --set activation_function=gelu --dtype float32", suffix=".pt"),
    "reshard": Job("hf-1600", "--max-shard-size 1GB", 1.1, BOTH),
    "bf16-to-fp16": Job("hf-1600", "--dtype float16", 1.3, BOTH),
    "hf-to-llmc-4096": Job("hf-4096", "--to llmc", 1.2, ("torch-to-llmc",)),
    "hf-to-llmc-4096-uncached": Job("hf-4096", "--to llmc", 1.2, cached=False),
    "fp16-to-bf16": Job("hf-fp16", "--dtype bfloat16", 1.6, BOTH),
    "fp32-to-bf16": Job("hf-774m-fp32", "--dtype bfloat16", 1.6, BOTH),
    "fp32-to-fp16": Job("hf-774m-fp32", "--dtype float16", 1.6, BOTH),
    "bf16-to-fp32": Job("hf-774m-bf16", "--dtype float32", 1.6, BOTH),
    "fp16-to-fp32": Job("hf-774m-fp16", "--dtype float32", 1.6, BOTH),
    "llama-fused": Job("llama-fused", "", 1.1, ("torch-fused",)),
    "llama-fused-no-crcs": Job("llama-fused", "--ignore-checksums"),
    "llmc-llama": Job("llmc-llama", "", 1.1, ("torch-llmc-llama",)),
    "master-weights": Job("llmc-run", "--master-weights"),
    "dcp": Job("dcp", "--set tie_word_embeddings=true", None, ("dcp_to_torch_save",)),
    "fp8-to-bf16": Job("fp8", "--dtype bfloat16", 1.4, ("torch-fp8",)),
    "fp8-small-experts": Job("fp8-small-experts", "--dtype bfloat16", 1.4),
    "int4-to-bf16": Job("int4", "--dtype bfloat16", 1.4),
    "mxfp4-to-bf16": Job("mxfp4", "--dtype bfloat16", 1.6),
    **{f"{name}-to-bf16": Job(name, "--dtype bfloat16", 2.0) for name in ("int4-zero-points", "nvfp4")},
    "lora": Job("lora", LORA, 1.8, ("peft",)),
    "lora-256": Job("lora-256", LORA),
    "lora-256-64MiB": Job("lora-256", f"{LORA} {SMALL}"),
    "dora": Job("dora", LORA, None, ("peft",)),
    "megatron-experts": Job("megatron-experts", "", 1.2),
    "megatron-deepseek": Job("megatron-deepseek", "", 1.3),
    "megatron-qwen3-next": Job("megatron-qwen3-next"),
    "megatron-gpt-oss": Job("megatron-gpt-oss"),
    "to-megatron": Job("hf-experts", TO_MEGATRON, 1.3),
    "to-torchtitan": Job("hf-experts", "--to torchtitan --format dcp", 1.3),
    "to-dcp": Job("hf-experts", "--format dcp", 1.3),
    "llama-to-megatron": Job("llama3-1b", TO_MEGATRON),
    "llama-to-torchtitan": Job("llama3-1b", "--to torchtitan --format dcp"),
    "fp8-to-megatron": Job("deepseek-v3-fp8-cut-down", f"{TO_MEGATRON} --dtype bfloat16"),
    "gguf": Job("llama3-1b", "", 1.2, suffix=".gguf"),
    "gguf-q8_0": Job("llama3-1b", "--quantize q8_0", 2.0, suffix=".gguf"),
    **{
        f"gguf-{mix}": Job("llama3-1b", f"--quantize {mix}", suffix=".gguf")
        for mix in ("q4_0", "q4_k_m", "q5_k_m", "q6_k")
    },
}
RUN_FOLDERS = ("llmc-run", "megatron-experts", "megatron-deepseek", "megatron-qwen3-next", "megatron-gpt-oss")


def memory(space, name, job, results):
    plan = results[0].json
    rss = max(result.rss for result in results)
    return {
        "job": name,
        "GB": max(size(space.input(job.input)), plan["bytes_written"]) / 1e9,
        "rss MiB": rss / MiB,
        "projected MiB": plan["projected_peak_rss"] / MiB,
        "within budget": rss <= plan["projected_peak_rss"] <= plan["max_memory"] <= 128 * MiB,
    }


def measure(space, name, with_peers, job=None):
    job = job or JOBS[name]
    source = space.input(job.input)
    options = job.arguments(source)
    with space.writing(job.suffix):
        first = space.convert(source, *options, keep=True)  # untimed: it shows which side is the larger
        # A run folder is mostly optimizer state that nothing reads, so there too the output is what gets copied.
        if size(space.out) > 1.01 * size(source) or job.input in RUN_FOLDERS:
            copied = Path(shutil.move(space.out, space.reference))
        else:
            copied = source
        remove(space.out)
        results, timing = space.paired(source, options, copied, job.cached, space.pairs)
    row = memory(space, name, job, [first, *results]) | timing | {"target": job.target, "GB": size(copied) / 1e9}
    remove(space.reference)
    peers = [peer(space, kind, source, options) for kind in job.peers if with_peers]
    return [
        row,
        *({"job": f"{name}: {found['job']}"} | {k: found[k] for k in ("seconds", "rss MiB")} for found in peers),
    ]


def peer(space, kind, source, options=()):
    set_cached(source, True)
    dtype = options[options.index("--dtype") + 1] if "--dtype" in options else "bfloat16"
    result = module("peers", kind, source, space.out, dtype, sync=True)
    remove(space.out)
    return {"job": kind, "GB": size(source) / 1e9, "seconds": result.seconds, "rss MiB": result.rss / MiB}


def evicted(space):
    source = space.input("llmc-12288")
    for which, label in (("source", "the source's pages"), ("all", "the spool's pages too")):
        set_cached(source, False)
        result = module("probes", "evicting", source, space.out, which)
        remove(space.out)
        yield {
            "job": f"1.2 GB tensor, dropping {label}",
            "seconds": result.seconds,
            "read / source": result.bytes_read / size(source),
        }


def scaling(space, with_peers):
    """Memory against size, and time against a copy. Sources are uncached, since the largest cannot be cached."""
    for name in ("llmc-0.25", "llmc-0.7", "llmc-1.5", "llmc-1600", "llmc-1600-x10"):
        source = space.input(name)
        results, timing = space.paired(source, [], source, cached=False, count=min(3, space.pairs))
        gigabytes, rss = size(source) / 1e9, max(result.rss for result in results) / MiB
        yield {"job": "streamconv", "GB": gigabytes, "rss MiB": rss, "s / GB": timing["seconds"] / gigabytes} | timing
        for kind in ("torch-llmc", "transformers-llmc") if with_peers and gigabytes < 10 else ():
            yield peer(space, kind, source)


def plot(rows, path):
    run(sys.executable, "-m", "bench.plot", path, *(f"{row['job']},{row['GB']},{row['rss MiB']}" for row in rows))
