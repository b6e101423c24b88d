"""`verify` timed against `convert`, and `diff` timed against `verify`."""

from bench.harness import STREAMCONV, MiB, medians, remove, run, set_cached, size

# The input, the options of convert and of diff, and the `rounded` that diff must report. None means the same model.
DIFFS = (
    ("hf-1600", "--max-shard-size 1GB", "", None),
    ("llmc-1600", "", "", None),
    ("llmc-1600", "--tokenizer none", "--max-memory 64MiB", None),
    ("hf-774m-bf16", "--dtype float32", "", None),
    ("hf-774m-fp32", "--dtype bfloat16", "", ["B", "bfloat16"]),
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
    for name, converting, options, rounded in DIFFS:
        source, pairs, results = space.input(name), [], []
        space.convert(source, *converting.split(), keep=True)
        set_cached(space.out, True)
        status = 1 if rounded else 0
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
            "passed": found["rounded"] == rounded,
        }
        remove(space.out)
