"""The options that the command line and the Python verbs share, checked once."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec

from streamconv.core.dtypes import CAST_TARGETS, DType
from streamconv.errors import UsageError
from streamconv.option_table import FORMATS as FORMATS
from streamconv.option_table import SharedOption, all_options
from streamconv.support.text import parse_size, suggestion
from streamconv.transforms.table import FP8_FORMS, TransformOption, transform_options

if TYPE_CHECKING:
    import torch

StrPath = str | os.PathLike[str]


class _SourceOptions(TypedDict, total=False):
    """The keywords that choose which tensors and config values to read. None always stands for the default."""

    config: StrPath | Mapping[str, Any] | None
    set: Mapping[str, Any] | None
    ignore_key: str | Sequence[str] | None
    ignore_file: str | Sequence[str] | None
    key: str | None
    drop: str | Sequence[str] | None
    keep: str | Sequence[str] | None
    step: int | None
    master_weights: bool | None
    max_memory: str | int | None
    workers: int | None
    no_mmap: bool | None


class DraftOptions(_SourceOptions, total=False):
    """The keywords of `draft_layout`, which describes a source as it is stored."""

    tokenizer: StrPath | None


class ReadOptions(_SourceOptions, total=False):
    """The keywords that choose what to read, and how. None always stands for the default."""

    from_: StrPath | None
    unchecked: bool | None
    average: StrPath | Sequence[StrPath] | None
    average_last: int | None
    weights: str | Sequence[float] | None
    lora: StrPath | None
    text_only: bool | None
    layers: str | int | Iterable[int] | None
    quantize: str | None
    ignore_checksums: bool | None


class SampleOptions(ReadOptions, total=False):
    """The keywords of `sample`."""

    tokenizer: StrPath | None


class DiffOptions(SampleOptions, total=False):
    """The keywords of each side of `diff`."""

    dtype: str | torch.dtype | None


class ConvertOptions(DiffOptions, total=False):
    """The keywords of `plan`, `convert` and `verify`."""

    to: StrPath | None
    format: str | None
    max_shard_size: str | int | None
    overwrite: bool | None
    push_to_hub: str | None
    public: bool | None
    ray: str | None


class Options(msgspec.Struct, frozen=True):
    """A verb's options, checked and in one spelling."""

    from_: str | None = None
    to: str = "hf"
    format: str | None = None
    max_shard_size: int | None = None
    max_memory: int | None = None
    workers: int | None = None
    no_mmap: bool = False
    ignore_checksums: bool = False
    config: str | None = None
    config_values: dict[str, Any] | None = None  # `config`, where it was a mapping
    set: dict[str, Any] = {}
    set_in_files: dict[str, dict[str, Any]] = {}  # the entries of `set` that were FILE:KEY, by file
    ignore_key: tuple[str, ...] = ()
    ignore_file: tuple[str, ...] = ()
    tokenizer: str | None = None
    key: str | None = None
    drop: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    step: int | None = None
    master_weights: bool = False
    unchecked: bool = False
    overwrite: bool = False
    push_to_hub: str | None = None
    public: bool = False
    ray: str | None = None
    for_transforms: dict[str, Any] = {}  # those of transforms/table.py that were given, each as its row has parsed it

    @property
    def cast(self) -> DType | None:
        return CAST_TARGETS.get(self.for_transforms.get("dtype", ""))

    @property
    def lora(self) -> str | None:
        return self.for_transforms.get("lora")

    @property
    def quantize(self) -> str | None:
        """The value of --quantize, if it is one of GGUF's mixes."""
        return None if self.fp8 else self.for_transforms.get("quantize")

    @property
    def fp8(self) -> str | None:
        """The value of --quantize, if it is a form of FP8."""
        form: str | None = self.for_transforms.get("quantize")
        return form if form in FP8_FORMS else None

    @property
    def has_config(self) -> bool:
        return self.config is not None or self.config_values is not None

    def ignores(self, name: str) -> bool:
        """Whether --ignore-file matches this path within its folder."""
        return any(matches_file(name, pattern) for pattern in self.ignore_file)


def matches_file(name: str, pattern: str) -> bool:
    """Whether a pattern of --ignore-file matches a path within a folder."""
    name, pattern = name.removesuffix("/"), pattern.replace(os.sep, "/").rstrip("/")
    return name == pattern or fnmatchcase(name, pattern)


def options_of(keywords: type) -> list[SharedOption]:
    """The options that a table of keywords takes, with those that the transforms declare."""
    writes_files = keywords in (DiffOptions, ConvertOptions)
    rows = (each.name for each in transform_options() if writes_files or not each.only_for_files)
    names = {*keywords.__annotations__, *(() if keywords is DraftOptions else rows)}
    return [option for option in all_options() if option.name in names]


def require_among(given: Mapping[str, Any], keywords: type) -> None:
    """Refuse a keyword that is not in this table of keywords."""
    known = [option.name for option in options_of(keywords)]
    if unknown := given.keys() - known:
        from difflib import get_close_matches

        name = min(unknown)
        advice = suggestion(name, get_close_matches(name, known)) + "`help()` on this function lists its options."
        raise UsageError(name, "there is no such option", advice)


def parse_options(given: Mapping[str, Any]) -> Options:
    """Check the keywords of a verb, and give defaults to the rest."""
    require_among(given, ConvertOptions)
    rows = {option.name: option for option in transform_options()}
    values = {name: _normalise(name, value) for name, value in given.items() if value is not None and name not in rows}
    given_rows = (option for name, option in rows.items() if given.get(name) is not None)
    asked = (
        option for option in given_rows if given[option.name] or not (option.metavar is None or option.is_repeatable)
    )  # a flag may be off, or a list empty
    values["for_transforms"] = {option.name: _parsed(option, given[option.name]) for option in asked}
    if isinstance(values.get("config"), dict):
        values["config_values"] = values.pop("config")
    if isinstance(values.get("set"), dict):
        values["set"], values["set_in_files"] = _by_file(values["set"])
    try:
        options = msgspec.convert(values, Options)
    except msgspec.ValidationError as error:
        raise UsageError("options", str(error), "`help()` on this function lists its options.") from None
    if options.workers is not None and options.workers < 1:
        raise UsageError("--workers", f"cannot run with {options.workers} threads", "Give 1 or more.")
    if options.format not in (None, *FORMATS):
        raise UsageError("--format", f"{options.format} is not a folder format", f"Give {' or '.join(FORMATS)}.")
    if options.public and not options.push_to_hub:
        raise UsageError("--public", "applies only to an upload", "Add --push-to-hub REPO_ID.")
    return options


def _parsed(option: TransformOption, value: Any) -> Any:
    try:
        return option.parse(value)
    except (TypeError, ValueError) as error:
        advice = (
            f"Choose from {', '.join(option.choices)}." if option.choices else f"Write {option.flag} {option.metavar}."
        )
        raise UsageError(option.flag, str(error), advice) from None


def _normalise(name: str, value: Any) -> Any:
    if name in ("max_shard_size", "max_memory"):
        size = parse_size(str(value))
        if not size:
            flag = "--" + name.replace("_", "-")
            raise UsageError(flag, f"{value!r} is not a size", "Write a size such as 500MB, 2.5GB or 128MiB.")
        return size
    if name in ("drop", "keep", "ignore_key", "ignore_file") and isinstance(value, str):
        return [value]
    if isinstance(value, Mapping):
        try:
            return json.loads(json.dumps(dict(value)))
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(name, str(error), "Use only values that JSON can represent.") from None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _by_file(assignments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    plain: dict[str, Any] = {}
    by_file: dict[str, dict[str, Any]] = {}
    for name, value in assignments.items():
        file, colon, key = name.partition(":")
        if colon:
            by_file.setdefault(file, {})[key] = value
        else:
            plain[name] = value
    return plain, by_file
