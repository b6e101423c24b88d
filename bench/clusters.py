"""Distributed checkpoints with as many chunks as real clusters write. `python -m bench.clusters NAME PATH` saves one.

Each has the 291 weights of Llama 8B, narrowed, since it is the number of chunks that is measured. torch's own writer
saves them, so the largest takes minutes and 4 GB of memory to make.
"""

import gc
import json
import sys
from math import prod
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.harness import STREAMCONV, MiB, module, remove, run

FEW_OPEN_FILES = ("sh", "-c", 'ulimit -n 64 && exec "$@"', "sh")


class Cluster(NamedTuple):
    ranks: int
    width: int
    with_adam: bool

    @property
    def chunks(self):
        return 291 * self.ranks * (3 if self.with_adam else 1)


CLUSTERS = {
    "dcp-64": Cluster(ranks=64, width=1024, with_adam=True),
    "dcp-256": Cluster(ranks=256, width=2048, with_adam=False),
    "dcp-1024": Cluster(ranks=1024, width=1024, with_adam=True),
}


def llama(width, ranks):
    """Its config and its shapes. Every rank has at least one row of every weight."""
    key_width, mlp, vocab = max(width // 4, ranks), 2 * width, 8 * width
    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,), "mlp.down_proj": (width, mlp)}
    layer |= dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (width, width))
    layer |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (key_width, width))
    layer |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (mlp, width))
    shapes = {"model.embed_tokens": (vocab, width), "model.norm": (width,), "lm_head": (vocab, width)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(32) for name, shape in layer.items()}
    config = {"model_type": "llama", "hidden_size": width, "intermediate_size": mlp, "vocab_size": vocab}
    config |= {"num_hidden_layers": 32, "num_attention_heads": width // 64, "num_key_value_heads": key_width // 64}
    return config, {f"{name}.weight": shape for name, shape in shapes.items()}


def weights(shapes):
    """Views of one vector of random values, each from another start."""
    import torch

    values = torch.randn(max(map(prod, shapes.values())) + len(shapes), generator=torch.Generator().manual_seed(0))
    values = values.bfloat16()
    return {name: values[n : n + prod(shape)].view(shape) for n, (name, shape) in enumerate(shapes.items())}


def save(cluster, path):
    from tests.support.distributed import save_dcp

    gc.set_threshold(100_000)  # or collecting takes longer than saving
    config, shapes = llama(cluster.width, cluster.ranks)
    state = {"model": weights(shapes)}
    if cluster.with_adam:
        moments = {name: {"exp_avg": tensor, "exp_avg_sq": tensor} for name, tensor in state["model"].items()}
        state["optimizer"] = {"state": moments}
    save_dcp(path, state, cluster.ranks)
    (path / "config.json").write_text(json.dumps(config))


def has_saved_weights(cluster, path):
    """Whether the converted folder has the weights that were saved."""
    from safetensors import safe_open

    expected = weights(llama(cluster.width, cluster.ranks)[1])
    for shard in path.glob("*.safetensors"):
        with safe_open(shard, "pt") as file:
            if not all(file.get_tensor(name).equal(expected.pop(name)) for name in file.keys()):  # noqa: SIM118
                return False
    return not expected


def figures(space, name):
    source = space.folder / name
    module("clusters", name, source, sync=True)
    yield from measure(space, name, CLUSTERS[name], source)
    remove(source)


def sharded_tensors(space):
    """FSDP1's files each list every rank's shards, so their bytes grow with the square of the ranks."""
    for ranks in (32, 128):
        source = space.folder / "sharded"
        module("clusters", "sharded", source, ranks, sync=True)
        results = [run(*STREAMCONV, "plan", source, "--json") for _ in range(space.pairs)]
        yield row(f"plan, 40 ShardedTensors on {ranks} ranks", results)
        remove(source)


def save_sharded(path, ranks):
    from tests.support.fsdp import save_sharded_tensors

    state = weights({f"layers.{n}.weight": (512, 64) for n in range(40)})
    save_sharded_tensors(state, ranks, name=str(path / "pytorch_model_fsdp_0_rank{rank}.bin"))


def measure(space, name, cluster, source):
    job = f"{cluster.ranks:,} ranks, {cluster.chunks:,} chunks"
    yield row(f"plan, {job}", [run(*STREAMCONV, "plan", source, "--json") for _ in range(space.pairs)])
    if cluster.ranks > 256:
        (source / "config.json").unlink()
        results = [run(*STREAMCONV, "plan", source, "--json", "--key", ".") for _ in range(space.pairs)]
        yield row(f"plan, {job}, all of them wanted", results)
        return
    limited = space.convert(source, "--max-memory", "128MiB", keep=True, prefix=FEW_OPEN_FILES)
    space.out.rename(space.reference)
    is_right = module("clusters", name, space.reference, "--check").json
    results, timing = space.paired(source, [], space.reference, True, space.pairs)
    remove(space.reference)
    yield row(f"convert, {job}", results) | timing
    yield row(f"convert, {job}, ulimit -n 64", [limited]) | {"passed": is_right}


def row(job, results):
    rss, projected = max(result.rss for result in results), results[0].json["projected_peak_rss"]
    return {
        "job": job,
        "seconds": median(result.seconds for result in results),
        "rss MiB": rss / MiB,
        "projected MiB": projected / MiB,
        "within budget": rss <= projected,
    }


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    if name == "sharded":
        save_sharded(folder, int(sys.argv[3]))
    elif "--check" in sys.argv:
        print(json.dumps(has_saved_weights(CLUSTERS[name], folder)))
    else:
        save(CLUSTERS[name], folder)
