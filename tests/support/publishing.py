"""Plans with any files in them, and ways to stop the runs that carry them out. Nothing here needs torch."""

import errno
import itertools
import json
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import save_file

import streamconv
from streamconv.core.plans import SideFile
from streamconv.options import Options
from streamconv.storage.local import LocalFile
from streamconv.verbs.convert import convert
from tests.support.plain import write

SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
INDEX = "model.safetensors.index.json"
UNET = "unet/diffusion_pytorch_model.safetensors"
ENCODER = "text/encoder/model.fp16.safetensors"
CALLS = ("pwrite", "fsync", "ftruncate", "rename", "replace", "unlink", "mkdir", "chmod")


def weights(path="source/w.safetensors"):
    """Eight tensors of 12,000 bytes."""
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        values = np.random.default_rng(0).standard_normal((8, 60, 50), np.float32)
        save_file({f"w{n}": tensor for n, tensor in enumerate(values)}, path)
    return path


def plan_of(shards, side_files, source=None, tile=1000):
    """A plan for one or two weights files, and side files that are each a document or a path to copy."""
    plan = streamconv.plan(source or weights(), max_shard_size=96_000 // len(shards))
    sides = [
        SideFile(name, LocalFile(str(content)) if isinstance(content, Path) else json.dumps(content).encode())
        for name, content in side_files.items()
    ]
    return replace(
        plan,
        files=[replace(file, name=name) for file, name in zip(plan.files, shards, strict=True)],
        side_files=sides,
        sources=plan.sources.with_files(side.source for side in sides if isinstance(side.source, LocalFile)),
        budget=replace(plan.budget, tile=tile, workers=2),
        notes=[],
    )


def sharded(**options):
    index = {"weight_map": {f"w{n}": SHARDS[n // 4] for n in range(8)}}
    return plan_of(SHARDS, {"config.json": {"new": 1}, "tokenizer.json": {"new": 2}, INDEX: index}, **options)


def pipeline(**options):
    """Weights in subfolders with no index, and a side file that is copied in several blocks."""
    large = Path("source/large.onnx")
    if not large.exists():
        write(large, np.random.default_rng(1).bytes(1_200_000))
    side_files = {
        "model_index.json": {"unet": ["diffusers", "UNet"], "text": ["a", "B"]},
        "unet/config.json": {"new": 1},
        "text/encoder/config.json": {"new": 2},
        "extras/deep/large.onnx": large,
    }
    return plan_of([UNET, ENCODER], side_files, **options)


def with_gitignore():
    return plan_of(SHARDS, {".gitignore": write("source/.gitignore", "*.log")})


def lone_file():
    return replace(plan_of(["model.bin"], {}), is_folder=False)


def run(plan, destination="out", progress=None, upload=None, **options):
    return convert(plan, destination, Options(**options), upload, progress, started=0)


def stop_at(share, error=KeyboardInterrupt):
    def progress(done, total):
        if done > share * total:
            raise error

    return progress


def interrupt(plan, share, destination="out", **options):
    with pytest.raises(KeyboardInterrupt):
        run(plan, destination, stop_at(share), **options)


def stop_before_moving(name, plan, destination="out", **options):
    """Run until the file of this name is about to be published."""
    real = os.replace

    def move(source, target):
        if Path(target) == Path(destination, name).resolve():
            raise KeyboardInterrupt
        real(source, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", move)
        run(plan, destination, **options)


def journal_folder():
    (files,) = Path().glob(".out.streamconv-partial/*/files")
    return files.parent


def staged(name):
    return journal_folder() / "files" / name


@contextmanager
def failing_at(number, for_good, error=None):
    """A full disk or `error` at this call. `for_good` is a crash: nothing works afterwards, so no clean-up runs."""
    counter, failed = itertools.count(), []

    def wrap(real):
        def call(*args, **kwargs):
            if next(counter) == number or (failed and for_good):
                failed.append(real)
                raise error or OSError(errno.ENOSPC, "No space left on device")
            return real(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in CALLS:
            patch.setattr(os, name, wrap(getattr(os, name)))
        yield failed


def fill(folder, files):
    """Write these files: a mapping to their contents, or names, which then hold themselves."""
    for name in files:
        write(f"{folder}/{name}", files[name] if isinstance(files, dict) else name)
