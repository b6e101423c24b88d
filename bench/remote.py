"""Remote sources, from servers on loopback: a fast one, and one that takes 100 ms to answer each request.

`python -m bench.remote NAME PATH` saves an input.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import median

from bench.harness import STREAMCONV, MiB, module, remove, run, size

LATENCY = 0.1
SMALL, LARGE = 1024, 65536  # float32 values. Large tensors are too far apart for one request to fetch two headers
PLANS = ("160 shards", "PyTorch, small", "PyTorch, large", "DCP, small", "DCP, large")
CONVERSIONS = (("160 shards", []), ("160 shards", ["--max-shard-size", "90KB"]), ("PyTorch, small", []))


def throughput(space):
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


def save(name, path):
    import torch
    from safetensors.torch import save_file

    from tests.support.distributed import save_dcp

    path.mkdir()
    if name == "160 shards":
        homes = {}
        for shard in range(160):
            file = f"model-{shard + 1:05d}-of-00160.safetensors"
            tensors = {f"layers.{shard}.part{n}.weight": torch.randn(SMALL) for n in range(20)}
            save_file(tensors, path / file)
            homes |= dict.fromkeys(tensors, file)
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
        return
    # Every shape differs, so that each of a DCP's zips must be parsed.
    state = {f"layers.{n}.weight": torch.randn(n + (LARGE if "large" in name else SMALL)) for n in range(1000)}
    if name.startswith("DCP"):
        save_dcp(path, state, ranks=1)
    else:
        torch.save(state, path / "pytorch_model.bin")


def latency(space):
    from tests.support.servers import DownloadHub, FileServer

    for name in PLANS:
        source = space.folder / "far"
        module("remote", name, source)
        with DownloadHub(source, latency=LATENCY) as hub, FileServer(source) as plain:
            plain.latency = LATENCY
            settings = ["env", f"HF_ENDPOINT={hub.url}", f"HF_HOME={space.folder / 'home'}", "HF_TOKEN="]
            for url, servers in (("hf://owner/name", [hub, hub.cdn]), (f"{plain.url}/", [plain])):
                jobs = [(["plan", url], 5)]
                jobs += [(["convert", url, space.out, *more], 10) for each, more in CONVERSIONS if each == name]
                for arguments, aim in jobs:
                    job = " ".join([arguments[0], f"{name}, {url.partition(':')[0]}", *arguments[3:]])
                    yield {"job": job, "aim": aim} | timed(space, [*settings, *STREAMCONV, *arguments], servers)
            if name == PLANS[0]:
                yield from interruptions(space, settings, hub)
        remove(source)


def timed(space, command, servers):
    results = []
    for _ in range(min(3, space.pairs)):
        for server in servers:
            server.requests.clear()
        results.append(run(*command, "--json"))
        remove(space.out)
    rss, projected = max(result.rss for result in results), results[0].json["projected_peak_rss"]
    return {
        "seconds": median(result.seconds for result in results),
        "cpu seconds": median(result.cpu_seconds for result in results),
        "requests": sum(len(server.requests) for server in servers),
        "rss MiB": rss / MiB,
        "within budget": rss <= projected,
    }


def interruptions(space, settings, hub):
    """From Ctrl-C to the end, when the server has stopped answering."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, as children would
    for stage, has_come in (("planning", lambda: len(hub.cdn.requests) > 50), ("writing", lambda: staged(space))):
        stalled, over = threading.Event(), threading.Event()

        def stall(_, has_come=has_come, stalled=stalled, over=over):
            if has_come():
                stalled.set()
                over.wait()

        hub.cdn.requests.clear()
        hub.cdn.intercept = stall
        child = subprocess.Popen(
            [*settings, *STREAMCONV, "convert", "hf://owner/name", space.out], stderr=subprocess.DEVNULL
        )
        stalled.wait(60)
        time.sleep(1)
        started = time.perf_counter()
        child.send_signal(signal.SIGINT)
        status = child.wait()
        yield {
            "job": f"Ctrl-C while {stage}",
            "aim": 2,
            "seconds": time.perf_counter() - started,
            "passed": status == 130,
        }
        over.set()
    for folder in staged(space):
        remove(folder)


def staged(space):
    return [space.folder / name for name in os.listdir(space.folder) if "streamconv" in name]


if __name__ == "__main__":
    save(sys.argv[1], Path(sys.argv[2]))
