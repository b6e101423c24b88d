"""The options that the command line and the Python verbs share, checked once."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from streamconv.core.dtypes import CAST_TARGETS, DType
from streamconv.errors import UsageError
from streamconv.support.text import parse_size, suggestion


class Options(msgspec.Struct, frozen=True):
    from_: str | None = None
    to: str = "hf"
    dtype: str | None = None
    max_shard_size: int = 5 * 10**9
    max_memory: int | None = None
    workers: int | None = None
    no_mmap: bool = False
    config: str | None = None
    set: dict[str, Any] = {}
    tokenizer: str | None = None
    key: str | None = None
    drop: tuple[str, ...] = ()
    step: int | None = None
    master_weights: bool = False
    overwrite: bool = False
    push_to_hub: str | None = None
    public: bool = False
    ray: str | None = None

    @property
    def cast(self) -> DType | None:
        return CAST_TARGETS[self.dtype] if self.dtype else None


def parse_options(given: Mapping[str, Any]) -> Options:
    known = Options.__struct_fields__
    for name in given.keys() - known:
        raise UsageError(name, "there is no such option", suggestion(name, known) + "See docs/python.md.")
    values = {name: _normalise(name, value) for name, value in given.items() if value is not None}
    try:
        options = msgspec.convert(values, Options)
    except msgspec.ValidationError as error:
        raise UsageError("options", str(error), "See docs/python.md for each option's type.") from None
    if options.workers is not None and options.workers < 1:
        raise UsageError("--workers", f"{options.workers} is too few", "Give 1 or more.")
    if options.public and not options.push_to_hub:
        raise UsageError("--public", "applies only to an upload", "Add --push-to-hub REPO_ID.")
    return options


def _normalise(name: str, value: Any) -> Any:
    if name in ("max_shard_size", "max_memory"):
        size = parse_size(str(value))
        if not size:
            flag = "--" + name.replace("_", "-")
            raise UsageError(flag, f"{value!r} is not a size", "Write one such as 500MB, 2.5GB or 128MiB.")
        return size
    if name == "dtype":
        dtype = str(value).lower().removeprefix("torch.")
        if dtype not in CAST_TARGETS:
            raise UsageError("--dtype", f"cannot cast to {value}", f"Choose from {', '.join(CAST_TARGETS)}.")
        return dtype
    if name == "drop" and isinstance(value, str):
        return [value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
