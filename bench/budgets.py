"""Peak memory against the budget and the plan's projection. CI runs `everything`.

`python -m bench.budgets SOURCE DESTINATION HOME` uploads to a hub on loopback, in a process of its own.
"""

import json
import re
import sys

from bench import sampling
from bench.conversions import JOBS, Job, memory
from bench.harness import STREAMCONV, MiB, module, remove, run, through_a_file

LIMITED = ["sh", "-c", 'ulimit -v 1048576 && exec "$@"', "sh"]
WITHOUT_STDERR = ["sh", "-c", 'exec "$@" 2>/dev/null', "sh"]
WITHIN_THE_DEFAULT = ("90000-safetensors", "90000-pytorch", "30MB-tokenizer")
OVER_THE_DEFAULT = ("190000-safetensors", "45000-long-names")


def everything(space):
    yield from conversions(space)
    yield from gguf(space)
    yield from many_tensors(space)
    yield from many_chunks(space)
    yield from upload(space)


def conversions(space):
    """Memory on every path that has a figure for it, under a 1 GiB limit on address space."""
    transposes = ("llmc-to-hf", "llmc-to-hf-64MiB", "llmc-to-hf-no-mmap", "llmc-to-hf-12288", "llmc-to-hf-12288-64MiB")
    for name in (*transposes, "lora-256", "lora-256-64MiB"):
        job = JOBS[name]
        source = space.input(job.input)
        result = space.convert(source, *job.arguments(source), prefix=LIMITED)
        yield memory(space, f"{name}, ulimit -v", job, [result]) | {"seconds": result.seconds}
        if name in ("llmc-to-hf", "llmc-to-hf-12288"):
            yield from sampling.within_budget(space, source, LIMITED)


def gguf(space, name="llama3-2-layers"):
    """Writing GGUF with a tokenizer of Llama 3's size, and reading it back, under the same limit."""
    source = space.input(name)
    for options in ("", "--quantize q8_0", "--quantize q4_k_m"):
        with space.writing(".gguf"):
            result = space.convert(source, *options.split(), keep=True, prefix=LIMITED)
            written = space.out
        job = Job(name)
        yield memory(space, f"{name} to GGUF {options}".strip(), job, [result]) | {"seconds": result.seconds}
        if "q4_k_m" in options:
            result = space.convert(written, "--dtype", "bfloat16", prefix=LIMITED)
            yield memory(space, f"{name}, back from GGUF", job, [result]) | {"seconds": result.seconds}
        remove(written)


def row(job, result, limit):
    figures = {"rss MiB": result.rss / MiB, "limit MiB": limit / MiB, "seconds": result.seconds}
    return {"job": job, **figures, "within budget": result.rss <= limit}


def many_tensors(space):
    """Each is refused within 64 MiB, and keeps to its plan's projection. Three keep to 128 MiB for every verb."""
    for name in (*WITHIN_THE_DEFAULT, *OVER_THE_DEFAULT):
        source = space.input(name)
        command = [*STREAMCONV, "convert", source, space.out, "--max-memory", "64MiB", "--json"]
        refusal = run(*WITHOUT_STDERR, *command, status=1)
        error = refusal.json["error"]
        advised = int(re.search(r"--max-memory (\d+)MiB", " ".join([*error["arguments"], error["advice"]]))[1]) * MiB
        yield row(f"{name}, refused", refusal, 64 * MiB)

        conversion = through_a_file(space, "convert", source, space.out)
        limit = conversion.json["max_memory"]
        passed = limit == 128 * MiB if name in WITHIN_THE_DEFAULT else limit <= advised
        yield row(f"{name}, convert", conversion, conversion.json["projected_peak_rss"]) | {"passed": passed}
        if name in WITHIN_THE_DEFAULT:
            verification = through_a_file(space, "verify", source, space.out, "--max-memory", "128MiB")
            yield row(f"{name}, verify", verification, verification.json["projected_peak_rss"])
        yield row(f"{name}, plan --json", through_a_file(space, "plan", source), limit)
        remove(space.out)


def many_chunks(space):
    """DeepSeek-V3's 92,000 tensors go to Megatron's 45,000 chunks within 128 MiB, and are verified and read again."""
    source, options = space.input("deepseek-v3-fp8-narrow"), ["--to", "megatron", "--dtype", "bf16"]
    conversion = through_a_file(space, "convert", source, space.out, "--format", "dcp", *options)
    passed = conversion.json["max_memory"] == 128 * MiB
    yield row("DeepSeek-V3 to Megatron", conversion, conversion.json["projected_peak_rss"]) | {"passed": passed}
    verification = through_a_file(space, "verify", source, space.out, *options)
    yield row("DeepSeek-V3 to Megatron, verify", verification, verification.json["projected_peak_rss"])
    yield row("DeepSeek-V3 to Megatron, plan of it", run(*STREAMCONV, "plan", space.out), 128 * MiB)
    remove(space.out)


def load_into(space):
    result = module("probes", "load_into", space.input("llmc-1600")).json
    yield {
        "job": "load_into, added to the module",
        "rss MiB": result["added"] / MiB,
        "within budget": result["added"] <= 128 * MiB,
    }


def upload(space):
    source = space.input("llmc-0.25")
    found = module("budgets", source, space.out, space.folder / "home").json
    remove(space.out)
    rss, summary = found["rss"], found["summary"]
    yield {
        "job": "llmc-0.25, --push-to-hub",
        "rss MiB": rss / MiB,
        "projected MiB": summary["projected_peak_rss"] / MiB,
        "within budget": rss <= summary["projected_peak_rss"] <= 128 * MiB,
        "passed": summary["peak_rss"] >= 0.97 * rss and found["uploaded"] >= summary["bytes_written"],
    }


def push(source, destination, home):
    """Upload to a mock hub. It keeps the upload in memory, so it must not run in the process that measures."""
    from tests.support.servers import HubServer

    with HubServer() as hub:
        settings = ["env", f"HF_ENDPOINT={hub.url}", f"HF_TOKEN={hub.TOKEN}", f"HF_HOME={home}"]
        options = ["--tokenizer", "none", "--push-to-hub", "tester/model", "--json"]
        result = run(*settings, *STREAMCONV, "convert", source, destination, *options)
    return {"rss": result.rss, "summary": result.json, "uploaded": sum(map(len, hub.files.values()))}


if __name__ == "__main__":
    print(json.dumps(push(*sys.argv[1:])))
