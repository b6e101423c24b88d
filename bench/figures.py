"""The figures that are not one conversion beside one copy."""

import sys
from statistics import median

from bench.conversions import peer
from bench.harness import STREAMCONV, MiB, medians, module, remove, run, set_cached, size


def start_up(space):
    commands = {"--help": ["--help"], "plan, 3.1 GB": ["plan", space.input("llmc-1600")]}
    for name, command in commands.items():
        yield {"job": name, "seconds": median(run(*STREAMCONV, *command).seconds for _ in range(11))}


def plan_700gb(space):
    source = space.input("fp8-700gb")
    for options in ([], ["--dtype", "bfloat16"]):
        results = [run(*STREAMCONV, "plan", source, *options) for _ in range(space.pairs)]
        row = {"job": " ".join(["plan, 90,240 tensors", *options]), "GB": size(source) / 1e9}
        yield row | {"seconds": median(r.seconds for r in results), "rss MiB": max(r.rss for r in results) / MiB}


def verify(space):
    for name, options in (
        ("llmc-1600", []),
        ("llmc-4096", []),
        ("llama-fused", []),
        ("hf-774m-fp32", ["--dtype", "bf16"]),
    ):
        source, pairs, peaks = space.input(name), [], []
        for _ in range(space.pairs):
            converted = space.convert(source, *options, keep=True)
            verified = run(*STREAMCONV, "verify", source, space.out, "--json", *options)
            pairs.append({"seconds": verified.seconds, "to convert": verified.seconds / converted.seconds})
            peaks.append(verified.rss)
            remove(space.out)
        projected = verified.json["projected_peak_rss"]
        row = {
            "job": " ".join(["verify", name, *options]),
            "rss MiB": max(peaks) / MiB,
            "projected MiB": projected / MiB,
        }
        yield row | medians(pairs) | {"within budget": max(peaks) <= projected}


def resumable(space):
    source, ratios = space.input("llmc-1600"), []
    set_cached(source, True)
    for pair in range(3 * space.pairs):
        seconds = {}
        for flushing in ("yes", "no")[:: 1 if pair % 2 else -1]:
            seconds[flushing] = module("probes", "unresumable", source, space.out, flushing).json["seconds"]
            remove(space.out)
        ratios.append(seconds["yes"] / seconds["no"])
    yield {"job": "resumable, against not", "ratio": median(ratios), "ratios": sorted(round(r, 2) for r in ratios)}


def load_into(space):
    result = module("probes", "load_into", space.input("llmc-1600")).json
    yield {
        "job": "load_into, added to the module",
        "rss MiB": result["added"] / MiB,
        "within budget": result["added"] <= 128 * MiB,
    }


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


def remote(space):
    from tests.support.servers import FileServer

    for name in ("llmc-1600", "llmc-llama"):
        source = space.input(name)
        with FileServer(source.parent) as server:
            result = run(
                *STREAMCONV, "convert", f"{server.url}/{source.name}", space.out, "--json", "--tokenizer", "none"
            )
        remove(space.out)
        projected = result.json["projected_peak_rss"]
        row = {
            "job": f"http, {name}",
            "seconds": result.seconds,
            "rss MiB": result.rss / MiB,
            "projected MiB": projected / MiB,
        }
        yield row | {
            "read / source": server.bytes_sent / size(source),
            "within budget": result.rss <= projected <= 128 * MiB,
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
