"""The mean of five checkpoints, timed against reading all of them and writing one, and against a torch script."""

import shutil
import sys
from pathlib import Path

from bench.harness import MiB, files, medians, module, remove, run, set_cached, size

COUNT, TARGET = 5, 1.5


def five_steps(space):
    """A Trainer's run whose steps are copies of a 2.4 GB Llama. Their values do not change the work."""
    folder = space.folder / "run"
    for step in range(1, COUNT + 1):
        shutil.copytree(space.input("llama3-1b"), folder / f"checkpoint-{step}")
        (folder / f"checkpoint-{step}/trainer_state.json").write_text(f'{{"global_step": {step}}}')
    return folder


def reading_and_writing(space, folder, cached):
    """Seconds to read all steps but one, and to make a durable copy of that one."""
    *others, last = sorted(folder.iterdir())
    set_cached(folder, cached)
    reads = [run("dd", f"if={file}", "of=/dev/null", "bs=1M", "status=none") for step in others for file in files(step)]
    return sum(each.seconds for each in reads) + space.copy(last, cached)


def average(space):
    folder = five_steps(space)
    for cached in (True, False):
        results, pairs = [], []
        for pair in range(space.pairs):
            before = reading_and_writing(space, folder, cached) if pair % 2 else None
            results.append(space.convert(folder, "--average-last", COUNT, cached=cached))
            seconds, plain = results[-1].seconds, before or reading_and_writing(space, folder, cached)
            times = {"seconds": seconds, "cores busy": results[-1].cpu_seconds / seconds}
            pairs.append(times | {"read and write": plain, "ratio": seconds / plain})
        rss, plan = max(result.rss for result in results), results[0].json
        yield {
            "job": f"mean of {COUNT}" + ("" if cached else ", uncached"),
            "GB": size(folder) / 1e9,
            "rss MiB": rss / MiB,
            "projected MiB": plan["projected_peak_rss"] / MiB,
            "within budget": rss <= plan["projected_peak_rss"] <= plan["max_memory"] <= 128 * MiB,
            **medians(pairs),
            "ratios": sorted(round(pair["ratio"], 2) for pair in pairs),
            "target": TARGET,
        }
    set_cached(folder, True)
    result = module("averaging", folder, space.out, sync=True)
    remove(space.out)
    remove(folder)
    yield {"job": f"mean of {COUNT}: torch", "seconds": result.seconds, "rss MiB": result.rss / MiB}


def in_torch(folder, out):
    """What a user would otherwise run. It keeps the sums and one shard in memory."""
    import torch
    from safetensors.torch import load_file, save_file

    sums = {}
    for shard in sorted(folder.glob("*/*.safetensors")):
        for name, tensor in load_file(shard).items():
            sums[name] = sums[name].add_(tensor) if name in sums else tensor.float()
    save_file({name: sums.pop(name).div_(COUNT).to(torch.bfloat16) for name in list(sums)}, out)


if __name__ == "__main__":
    in_torch(*map(Path, sys.argv[1:]))
