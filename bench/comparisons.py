"""`verify` timed against `convert`, and `diff` timed against `verify`."""

from bench.harness import STREAMCONV, MiB, medians, remove, run, set_cached, size

# The input, how it is converted, what diff is given, and how its verdict begins.
DIFFS = (
    ("hf-1600", "--max-shard-size 1GB", "", "The same model"),
    ("llmc-1600", "", "", "The same model"),
    ("llmc-1600", "--tokenizer none", "--max-memory 64MiB", "The same model"),
    ("hf-774m-bf16", "--dtype float32", "", "The same model: every value is equal"),
    ("hf-774m-fp32", "--dtype bfloat16", "", "Not the same model: B is A rounded to bfloat16"),
)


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


def diffs(space):
    for name, converting, options, verdict in DIFFS:
        source, pairs, results = space.input(name), [], []
        space.convert(source, *converting.split(), keep=True)
        set_cached(space.out, True)
        status = 0 if verdict.startswith("The same") else 1
        for _ in range(space.pairs):
            results.append(run(*STREAMCONV, "diff", source, space.out, "--json", *options.split(), status=status))
            verified = run(*STREAMCONV, "verify", source, space.out, *converting.split(), *options.split())
            pairs.append({"seconds": results[-1].seconds, "to verify": results[-1].seconds / verified.seconds})
        rss, found = max(result.rss for result in results), results[0].json
        yield {
            "job": " ".join(f"diff {name} {converting} {options}".split()),
            "GB": (size(source) + size(space.out)) / 1e9,
            **medians(pairs),
            "rss MiB": rss / MiB,
            "projected MiB": found["projected_peak_rss"] / MiB,
            "within budget": rss <= found["projected_peak_rss"] <= 128 * MiB,
            "holds": found["verdict"].startswith(verdict),
        }
        remove(space.out)
