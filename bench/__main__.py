"""Run benchmarks and print a table and JSON. Fails if memory is over budget or a result is wrong, never over time."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from bench import (
    averaging,
    budgets,
    clusters,
    comparisons,
    conversions,
    fp8,
    ggml,
    plans,
    qlora,
    remote,
    resume,
    sampling,
    small,
    zero,
)
from bench.harness import Workspace

SUITES = {
    "budgets": budgets.everything,
    "many-tensors": budgets.many_tensors,
    "many-chunks": budgets.many_chunks,
    "upload": budgets.upload,
    "gguf-budgets": budgets.gguf,
    "gguf-experts": partial(budgets.gguf, name="mixtral-1-layer"),
    "llama-quantize": ggml.llama_quantize,
    "block-types": ggml.block_types,
    "start-up": plans.start_up,
    "small": small.features,
    "sharded-tensors": clusters.sharded_tensors,
    "rank-patterns": plans.rank_patterns,
    "resumable": resume.resumable,
    "load-into": budgets.load_into,
    "verify": comparisons.verify,
    "diff": comparisons.diffs,
    "sample": sampling.scoring,
    "sample-token": sampling.per_token,
    "sample-layers": sampling.layers,
    "sample-published": sampling.published,
    "remote": remote.throughput,
    "latency": remote.latency,
    "evicted": conversions.evicted,
    "plan-700gb": plans.plan_700gb,
    "plan-235b": plans.plan_235b,
    "plan-kimi-k2": plans.plan_kimi_k2,
    "plan-megatron": plans.plan_megatron,
    "plan-for-trainers": plans.plan_for_trainers,
    "zero3": zero.zero3,
    "zero3-many-ranks": zero.many_ranks,
    **{name: partial(clusters.figures, name=name) for name in clusters.CLUSTERS},
    "kills": resume.kills,
    "average": averaging.average,
    "fp8": fp8.quantizing,
    "qlora": qlora.merge,
    "scaling": conversions.scaling,
}


def cell(value):
    return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def table(rows):
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(key)) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"default: all of {', '.join([*conversions.JOBS, *SUITES])}"
    )
    parser.add_argument("--pairs", type=int, default=5, help="paired runs of each job (default: 5)")
    parser.add_argument("--peers", action="store_true", help="also run torch and transformers on each job")
    parser.add_argument("--folder", default=".", help="on the disk to measure; it needs 15 GB, or 65 GB for scaling")
    parser.add_argument("--plot", type=Path, help="where scaling draws its plot")
    parser.add_argument("--baseline", type=Path, help="another checkout, with whose runs each job is also paired")
    args = parser.parse_args()
    suites = {
        name: partial(conversions.measure, name=name, with_peers=args.peers) for name in conversions.JOBS
    } | SUITES
    suites["scaling"] = partial(conversions.scaling, with_peers=args.peers or args.plot)
    if unknown := set(args.names) - suites.keys():
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    rows = []
    with tempfile.TemporaryDirectory(prefix="bench-data-", dir=args.folder) as folder:
        space = Workspace(folder, args.pairs, args.baseline)
        for name in args.names or suites:
            found = list(suites[name](space))
            print(table(found), end="\n\n", flush=True)
            rows += found
            if name == "scaling" and args.plot:
                conversions.plot(found, args.plot)
    print(json.dumps(rows))
    if failed := [row["job"] for row in rows if not (row.get("within budget", True) and row.get("passed", True))]:
        raise SystemExit(f"failed: {', '.join(failed)}")


main()
