"""The memory of --push-to-hub, against a hub on loopback that runs in a process of its own."""

import json
import sys

from bench.harness import STREAMCONV, MiB, module, remove, run


def budgets(space):
    source = space.input("llmc-0.25")
    found = module("uploads", source, space.out, space.folder / "home").json
    remove(space.out)
    rss, summary = found["rss"], found["summary"]
    yield {
        "job": "llmc-0.25, --push-to-hub",
        "rss MiB": rss / MiB,
        "projected MiB": summary["projected_peak_rss"] / MiB,
        "within budget": rss <= summary["projected_peak_rss"] <= 128 * MiB,
        "holds": summary["peak_rss"] >= 0.97 * rss and found["uploaded"] >= summary["bytes_written"],
    }


def push(source, destination, home):
    """The hub holds what it is sent, which must not swell the process that weighs the other jobs."""
    from tests.support.servers import HubServer

    with HubServer() as hub:
        settings = ["env", f"HF_ENDPOINT={hub.url}", f"HF_TOKEN={hub.TOKEN}", f"HF_HOME={home}"]
        options = ["--tokenizer", "none", "--push-to-hub", "tester/model", "--json"]
        result = run(*settings, *STREAMCONV, "convert", source, destination, *options)
    return {"rss": result.rss, "summary": result.json, "uploaded": sum(map(len, hub.files.values()))}


if __name__ == "__main__":
    print(json.dumps(push(*sys.argv[1:])))
