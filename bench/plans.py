"""The time to start, and to plan very large models."""

from statistics import median

from bench.harness import STREAMCONV, MiB, run, size, through_a_file


def start_up(space):
    commands = {"--help": ["--help"], "plan, 3.1 GB": ["plan", space.input("llmc-1600")]}
    for name, command in commands.items():
        yield {"job": name, "seconds": median(run(*STREAMCONV, *command).seconds for _ in range(11))}


def rank_patterns(space):
    for count in (640, 6400):
        source = space.input(f"{count}-rank-patterns")
        command = [*STREAMCONV, "plan", source / "model.safetensors", "--lora", source / "adapter"]
        yield {"job": f"plan, {count:,} patterns", "seconds": median(run(*command).seconds for _ in range(space.pairs))}


def copying_and_dequantizing(space, name, tensors):
    source = space.input(name)
    for options in ([], ["--dtype", "bfloat16"]):
        results = [run(*STREAMCONV, "plan", source, *options) for _ in range(space.pairs)]
        row = {"job": " ".join([f"plan, {tensors:,} tensors", *options]), "GB": size(source) / 1e9}
        yield row | {"seconds": median(r.seconds for r in results), "rss MiB": max(r.rss for r in results) / MiB}


def plan_700gb(space):
    return copying_and_dequantizing(space, "fp8-700gb", 90_240)


def plan_kimi_k2(space):
    return copying_and_dequantizing(space, "kimi-k2", 207_360)


def within_the_default(space, name, seconds, *options):
    """Time `plan`, which must stay within a default budget that has not grown past 128 MiB."""
    source = space.input(name)
    budget = through_a_file(space, "plan", source, *options).json["max_memory"]  # untimed: its JSON has every tensor
    results = [run(*STREAMCONV, "plan", source, *options) for _ in range(space.pairs)]
    rss = max(result.rss for result in results)
    return {
        "job": " ".join(["plan,", name, *options]),
        "seconds": median(result.seconds for result in results),
        "CPU seconds": median(result.cpu_seconds for result in results),
        "target": seconds,
        "rss MiB": rss / MiB,
        "within budget": rss <= budget == 128 * MiB,
    }


def plan_235b(space):
    return (within_the_default(space, name, 3.0) for name in ("hf-235b", "megatron-235b"))


def plan_megatron(space):
    return (within_the_default(space, name, 10.0) for name in ("megatron-kimi-k2", "megatron-qwen3.5-397b"))


def plan_for_trainers(space):
    for trainer in ("megatron", "torchtitan"):
        yield within_the_default(space, "deepseek-v3-fp8", 10.0, "--to", trainer, "--format", "dcp", "--dtype", "bf16")
