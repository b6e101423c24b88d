"""`sample`: its memory, and its time against transformers'. The real models and GPT-2's tokenizer come from the hub."""

import json
import string
import sys

from bench.harness import STREAMCONV, MiB, files, medians, module, remove, run, set_cached, size

LIMIT = 128 * MiB
PUBLISHED = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
FETCH = """
import sys
from huggingface_hub import snapshot_download
print(snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"))
"""


def sample(source, *options, prefix=()):
    return run(*prefix, *STREAMCONV, "sample", source, "--json", *options)


def row(job, results, limit=LIMIT):
    rss = max(result.rss for result in results)
    seconds = medians([{"seconds": result.seconds} for result in results])
    return {"job": job, **seconds, "rss MiB": rss / MiB, "within budget": rss <= limit}


def scoring(space):
    """Compare with transformers on the converted folder, in float32, which is far faster without bfloat16 units."""
    source, results, pairs = space.input("llmc-1600"), [], []
    space.convert(source, keep=True)
    for _ in range(space.pairs):
        set_cached(source, True)
        ours = sample(source, "--tokens", "0")
        set_cached(space.out, True)
        peer = module("peers", "transformers_score", space.out, "-", "float32")
        pair = {
            "peer seconds": peer.seconds,
            "peer MiB": peer.rss / MiB,
            "to transformers": ours.seconds / peer.seconds,
        }
        pairs.append(pair | {"without its imports": ours.seconds / peer.json["seconds"]})
        results.append(ours)
    remove(space.out)
    yield row("sample, scoring llmc-1600", results) | medians(pairs)


def per_token(space):
    """Time one more token, as a tenth of the difference between writing 11 and 1, against reading the weights."""
    text = space.folder / "text.txt"
    text.write_text("A short text, so that scoring it takes little of the time.")

    def seconds(prefix=()):
        one, eleven = (sample(source, "--text", text, "--tokens", count, prefix=prefix) for count in (1, 11))
        return (eleven.seconds - one.seconds) / 10

    for name in ("llmc-1600", "llama3-1b"):
        source, pairs = space.input(name), []
        for _ in range(space.pairs):
            set_cached(source, True)
            ours = seconds()
            set_cached(source, True)
            read = sum(
                run("dd", f"if={file}", "of=/dev/null", "bs=1M", "status=none").seconds for file in files(source)
            )
            pairs.append({"seconds": ours, "read": read, "ratio": ours / read})
            if space.baseline:
                pairs[-1]["baseline's ratio"] = seconds(space.in_baseline) / read
        ratios = sorted(round(pair["ratio"], 2) for pair in pairs)
        yield {"job": f"one more token, {name}", **medians(pairs), "ratios": ratios, "target": 3}


def layers(space):
    for name in ("llmc-1600", "llmc-1600-x10"):
        source = space.input(name)
        yield row(f"sample {name} --tokens 2", [sample(source, "--tokens", "2")]) | {"GB": size(source) / 1e9}


def published(space):
    for repo_id in PUBLISHED:
        folder = run(sys.executable, "-c", FETCH, repo_id).output.strip()
        for options in (["--tokens", "0"], [], ["--diagnose"]):
            results = [sample(folder, *options) for _ in range(space.pairs)]
            job = " ".join(["sample", repo_id, *options])
            yield row(job, results) | {"perplexity": results[0].json["perplexity"]}


def within_budget(space, source, prefix):
    """For CI, which may have no hub: a tokenizer of single letters, and a line of text."""
    model = {"type": "BPE", "vocab": {letter: n for n, letter in enumerate(string.printable)}, "merges": []}
    (space.folder / "tokenizer.json").write_text(json.dumps({"model": model}))
    (space.folder / "text.txt").write_text(string.ascii_letters)
    options = ["--tokenizer", space.folder / "tokenizer.json", "--text", space.folder / "text.txt", "--tokens", "2"]
    yield row(f"sample {source.name}, ulimit -v", [sample(source, *options, prefix=prefix)])
    for name in ("tokenizer.json", "text.txt"):
        (space.folder / name).unlink()
