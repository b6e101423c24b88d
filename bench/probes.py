"""Measurements that need to be inside the process: `python -m bench.probes NAME ARGUMENTS` prints JSON."""

import json
import os
import sys

import streamconv
from streamconv.memory.process import peak_rss


def load_into(source):
    """What loading adds to a process that has already built the module."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config(n_layer=48, n_embd=1600, n_head=25)).to(torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        parameter.detach().zero_()
    before = peak_rss()
    report = streamconv.load_into(model, source)
    return {"added": peak_rss() - before, "loaded": len(report.loaded)}


def evicting(source, out, which):
    """Convert with no room in the page cache: pages are dropped as soon as a tile has read them."""
    from streamconv.engine.windows import Windows

    visit = Windows.visit

    def visit_and_drop(windows, file, offset, shape, strides, dtype, use):
        span = dtype.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
        with open(file.path, "rb") as stream:
            dropping = which == "all" or file.label == source
            if dropping and file.label != source and file.version not in flushed:  # dirty pages cannot be dropped
                flushed.add(file.version)
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            visit(windows, file, offset, shape, strides, dtype, use)
            if dropping:
                os.posix_fadvise(stream.fileno(), offset, span, os.POSIX_FADV_DONTNEED)

    flushed = set()
    Windows.visit = visit_and_drop
    streamconv.convert(source, out, tokenizer="none")
    return {}


def unresumable(source, out, flushing):
    """The same conversion with or without the CRCs, flushes and records that make it resumable."""
    from streamconv.engine import file_writer, spans

    if flushing == "no":
        file_writer.FLUSH_EVERY = 1 << 62
        spans.crc32 = lambda data: 0
    return {"seconds": streamconv.convert(source, out).seconds}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
