"""What each shared option is called and does. `--help`, the docstrings and the errors in Python all read this."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from streamconv.support.text import flag_for_each, set_arguments
from streamconv.transforms.table import transform_options

READING, CHANGING, WRITING = "Reading the source", "Changing the model", "Writing"
OVERRIDING, RESOURCES = "Overriding a check", "Memory and speed"
GROUPS = (WRITING, CHANGING, READING, OVERRIDING, RESOURCES)  # in the order in which they are shown
FORMATS = ("safetensors", "dcp")  # of a folder
PLACEHOLDERS = ("VALUE", "ADAPTER", "CONFIG", "TOKENIZER", "LAYOUT")  # in advice, for what only the user knows


class SharedOption(NamedTuple):
    """A keyword of the Python functions, which is also an option of the command line."""

    group: str
    name: str  # the keyword. `text_only` is --text-only
    metavar: str | None  # None for a flag. The command line chooses the type and the shell's completion by it
    help: str
    is_repeatable: bool = False
    why_once: str = ""  # the refusal if it is given twice. Without one, the last value counts
    choices: tuple[str, ...] = ()  # for the shell to complete

    @property
    def flag(self) -> str:
        return flag_of(self.name)


def flag_of(keyword: str) -> str:
    """How the command line spells a keyword."""
    return "--" + keyword.rstrip("_").replace("_", "-")


_OPTIONS = (
    SharedOption(WRITING, "to", "LAYOUT", "The tensor names to write: a layout's name or TOML file. [default: hf]"),
    SharedOption(
        WRITING,
        "format",
        "FORMAT",
        "A folder's format: safetensors, or dcp, which Megatron and torchtitan load. [default: safetensors]",
        choices=FORMATS,
    ),
    SharedOption(
        WRITING, "max_shard_size", "SIZE", "Such as 2GB. [default: 5GB for a folder; a GGUF file is not split]"
    ),
    SharedOption(WRITING, "overwrite", None, "Replace the model that is already in the destination."),
    SharedOption(WRITING, "push_to_hub", "REPO_ID", "Upload the finished model to this Hugging Face repository."),
    SharedOption(WRITING, "public", None, "Make a new repository public. [default: private]"),
    SharedOption(READING, "from_", "LAYOUT", "The source's layout: a name, a TOML file, or none. [default: detected]"),
    SharedOption(
        READING, "config", "PATH", "A config file, or the base model's folder or URL, for what the source lacks."
    ),
    SharedOption(
        READING,
        "set",
        "KEY=VALUE",
        "Set a config value, by its Hugging Face key. FILE:KEY is a key in another file of the output.",
        is_repeatable=True,
    ),
    SharedOption(
        READING, "tokenizer", "PATH", "A tokenizer's file, folder, URL or hub id, or none. [default: the source's]"
    ),
    SharedOption(READING, "key", "KEY", "The entry of a PyTorch checkpoint that has the weights, such as ema."),
    SharedOption(READING, "step", "N", "The training step to read from a run folder. [default: the newest complete]"),
    SharedOption(READING, "master_weights", None, "Read the float32 master weights of DeepSpeed or llm.c."),
    SharedOption(
        READING, "drop", "PATTERN", "Discard the tensors that match, such as '*.value_head.*'.", is_repeatable=True
    ),
    SharedOption(READING, "keep", "PATTERN", "Discard all tensors except those that match.", is_repeatable=True),
    SharedOption(
        OVERRIDING, "ignore_key", "KEY", "Accept a config key that does not change outputs.", is_repeatable=True
    ),
    SharedOption(OVERRIDING, "ignore_file", "PATTERN", "Leave out the source's files that match.", is_repeatable=True),
    SharedOption(OVERRIDING, "unchecked", None, "Keep the config although the tensors do not match its model class."),
    SharedOption(OVERRIDING, "ignore_checksums", None, "Read a PyTorch file although its CRCs show damage."),
    SharedOption(RESOURCES, "max_memory", "SIZE", "The limit on the peak RSS of the whole process. [default: 128MiB]"),
    SharedOption(RESOURCES, "workers", "N", "The number of threads. [default: by cores and memory]"),
    SharedOption(RESOURCES, "no_mmap", None, "Read the source without memory-mapping it."),
    SharedOption(RESOURCES, "ray", "ADDRESS", "Write the shards on this Ray cluster."),
)
# The options of one command each, which that command declares itself.
_OF_ONE_COMMAND = {
    "--prompt": "TEXT",
    "--tokens": "N",
    "--text": "PATH",
    "--reference": "PATH",
    "--diagnose": None,
    "--tolerance": "X",
    "--tensors-only": None,
}


def all_options() -> list[SharedOption]:
    """Every shared option, by group. The rows of transforms/table.py declare those that change the model."""
    changing = (
        SharedOption(CHANGING, row.name, row.metavar, row.help, row.is_repeatable, row.why_once, row.choices)
        for row in transform_options()
    )
    return sorted([*_OPTIONS, *changing], key=lambda option: GROUPS.index(option.group))


def option_for(flag: str) -> SharedOption | None:
    """The option that a flag names, if it is one of streamconv's. A flag of `diff`'s B names the same one as A's."""
    if flag in _OF_ONE_COMMAND:
        return SharedOption("", flag[2:].replace("-", "_"), _OF_ONE_COMMAND[flag], "")
    return next((each for each in all_options() if flag in (each.flag, f"--b-{each.flag[2:]}")), None)


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """The key and the value of --set KEY=VALUE. The value is JSON, Python's True, False or None, or else text."""
    key, _, text = (part.strip() for part in assignment.partition("="))
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return key, text


def as_arguments(keywords: Mapping[str, Any]) -> list[str]:
    """The arguments of the command line that mean what these keywords do."""
    arguments: list[str] = []
    for name, value in keywords.items():
        if name == "set":
            arguments += set_arguments(value)
        elif value is True:
            arguments.append(flag_of(name))
        else:
            arguments += flag_for_each(flag_of(name), value if isinstance(value, list) else [str(value)])
    return arguments


def as_keywords(arguments: Sequence[str]) -> dict[str, Any]:
    """The keywords that mean what these arguments of the command line do."""
    keywords: dict[str, Any] = {}
    rest = iter(arguments)
    for flag in rest:
        if (option := option_for(flag)) is None:
            continue
        into = keywords.setdefault("b_options", {}) if flag.startswith("--b-") else keywords
        text = "" if option.metavar is None else next(rest, "")
        if option.name == "set":
            into.setdefault("set", {}).update([parse_assignment(text)])
        elif option.is_repeatable:
            into.setdefault(option.name, []).append(text)
        else:
            into[option.name] = option.metavar is None or (int(text) if _is_a_number(option, text) else text)
    return keywords


def _is_a_number(option: SharedOption, text: str) -> bool:
    return option.metavar == "N" and text.isdecimal()


def advice_in_python(text: str, keywords: Mapping[str, Any]) -> str:
    """A sentence for someone who typed keywords: those to add, or else how to spell each flag that the text names."""
    if keywords:
        code = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
        unquoted = re.sub(f"'({'|'.join(PLACEHOLDERS)})'", r"\1", code)
        return f"In Python, add `{unquoted}`."
    flags = dict.fromkeys(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))
    spelled = [f"{flag} is `{_spelled(flag, option)}`" for flag in flags if (option := option_for(flag))]
    return f"In Python, {', '.join(spelled)}." if spelled else ""


def _spelled(flag: str, option: SharedOption) -> str:
    value = _value_in_python(option)
    return f"b_options={{{option.name!r}: {value}}}" if flag.startswith("--b-") else f"{option.name}={value}"


def _value_in_python(option: SharedOption) -> str:
    if option.name == "set":
        return "{KEY: VALUE}"
    if option.metavar is None:
        return "True"
    value = option.metavar if option.metavar.isupper() else repr(option.metavar)
    return f"[{value}, ...]" if option.is_repeatable else value


def documented(options: Iterable[SharedOption]) -> str:
    """The part of a docstring that lists these options."""
    lines, group = [], ""
    for option in options:
        if option.group != group:
            lines += ["", f"{(group := option.group)}:"]
        lines.append(f"    {_spelled(option.flag, option)}: {option.help}")
    return "".join(f"\n    {line}".rstrip(" ") for line in lines)
