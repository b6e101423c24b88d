"""Regenerates the catalogue: `python -m scripts.catalogue WORK --version-4 DIR`.

WORK keeps what has been observed and described, so a run resumes. Delete it after upgrading transformers.
"""

import argparse
import functools
import gc
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import zlib
from pathlib import Path

import msgspec

from streamconv.hf.catalogue.reader import DATA

from .archive import pack
from .class_entry import describe
from .meta_device import model_classes, prepare
from .study import Study, inner_study, outer_class, study

_classes = functools.cache(model_classes)


@functools.cache
def read_version_4(work: Path) -> dict:
    return json.loads((work / "version-4.json").read_bytes())


def read_study(work: Path, name: str) -> Study:
    return pickle.loads(zlib.decompress((work / "studies" / f"{name}.pickle").read_bytes()))


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)


def _study(work: Path, name: str) -> Study:
    observed = work / "studies" / f"{name}.pickle"
    if observed.exists():
        return read_study(work, name)
    outer = outer_class(name, _classes())
    found = inner_study(_classes()[name], _study(work, outer)) if outer else None
    found = found or study(_classes()[name])
    _write(observed, zlib.compress(pickle.dumps(found), 1))
    return found


def _entry(work: Path, name: str) -> tuple[str, bytes | None]:
    described = work / "entries" / f"{name}.json"
    try:
        if not described.exists():
            entry = describe(_classes()[name], _study(work, name), read_version_4(work))
            _write(described, msgspec.json.encode(entry))
    except Exception as error:
        print(f"left out {name}: {error!r}"[:200], flush=True)
        return name, None
    return name, described.read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--version-4", required=True, help="a folder in which transformers 4.57 is installed")
    parser.add_argument("--processes", type=int, default=1)
    arguments = parser.parse_args()
    if not (arguments.work / "version-4.json").exists():
        environment = os.environ | {"PYTHONPATH": arguments.version_4}
        command = [sys.executable, "-m", "scripts.catalogue.version_4", arguments.work / "version-4.json"]
        arguments.work.mkdir(parents=True, exist_ok=True)
        subprocess.run(command, env=environment, check=True)
    prepare()
    names = list(_classes())
    read_version_4(arguments.work)
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(arguments.processes) as pool:
        entries = {name: entry for name, entry in pool.imap(functools.partial(_entry, arguments.work), names) if entry}
    pack(_classes(), entries, DATA)
    print(f"{len(entries)} of {len(names)} classes, in {DATA.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
