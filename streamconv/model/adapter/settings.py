"""The regular expressions in an adapter's config, matched within a time limit, since one can take for ever."""

import json
import re
import time
from collections.abc import Collection, Iterable
from functools import cached_property
from math import prod, sqrt
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from streamconv.core.file_names import ADAPTER_CONFIG
from streamconv.core.files import File
from streamconv.errors import ConfigError
from streamconv.storage.documents import read_document

_SECONDS = 2.0  # for all the matches of one key of the config
_CHARACTERS = 100_000  # of all that key's patterns, with each counted repeat written out, as compiling does
_PLAIN = re.compile(r"[\w.]+")
_COUNT = re.compile(r"\{\s*([0-9]{1,9})")


class ModulePatterns:
    """Those under one key. Most are a module's plain path, and are looked up instead of being matched."""

    def __init__(self, key: str, patterns: Iterable[str]) -> None:
        self._key, self._seconds_left, self._characters_left = key, _SECONDS, _CHARACTERS
        self._places = {pattern: place for place, pattern in enumerate(patterns)}
        self._expressions = [pattern for pattern in self._places if not _PLAIN.fullmatch(pattern)]
        self._compiled: dict[str, Any] = {}

    def first_at_the_end(self, module: str) -> str:
        """The first that covers the module's path to its end, from its start or from after a dot; or else ""."""
        steps = module.split(".")
        found = [ending for n in range(len(steps)) if (ending := ".".join(steps[n:])) in self._places]
        found += [pattern for pattern in self._expressions if self.covers(pattern, module, after=r"(?:.*\.)?")]
        return min(found, key=self._places.__getitem__, default="")

    def covers(self, pattern: str, module: str, after: str = "") -> bool:
        import regex  # which, unlike re, can stop a match

        started = time.process_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            if pattern not in self._compiled:
                self._characters_left -= len(pattern) * prod(int(n) or 1 for n in _COUNT.findall(pattern))
                if self._characters_left < 0:
                    raise TimeoutError
                re.compile(pattern)  # as PEFT does. `regex` has more syntax, such as recursion
                self._compiled[pattern] = regex.compile(f"{after}(?:{pattern})" if after else pattern)
            return bool(self._compiled[pattern].fullmatch(module, timeout=self._seconds_left))
        except TimeoutError:
            raise self._refusal(pattern, "takes too long to match") from None
        except (re.error, regex.error, RecursionError, OverflowError):
            raise self._refusal(pattern, "is no regular expression") from None
        finally:
            self._seconds_left -= time.process_time() - started

    def _refusal(self, pattern: str, why: str) -> ConfigError:
        cause = f"the pattern {pattern[:80]} in {self._key} {why}"
        return ConfigError(ADAPTER_CONFIG, cause, f"Name the modules plainly in {self._key}.")


WITH_PEFT = "Merge it with PEFT's merge_and_unload(), and convert that."
_SAVE_AGAIN = "Fix the file, or save the adapter again."
_Rank = Annotated[int, Meta(gt=0, lt=1 << 31)]
_Alpha = Annotated[float, Meta(gt=-1e30, lt=1e30)]
_Rows = list[Annotated[int, Meta(ge=0, lt=1 << 40)]]

_PLAIN_STARTS = ("true", "false", "gaussian", "orthogonal", "eva", "mica", "nora")
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "astra", "lora_ga")
# Records, and what matters only to training. The initialisations' own settings count through `init_lora_weights`.
_INERT = {
    *("auto_mapping", "revision", "inference_mode", "lora_dropout", "layers_pattern", "runtime_config"),
    *("megatron_core", "qalora_group_size", "merge_weights", "modules_to_tie", "target_modules_to_tie"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_BY_INPUT = "makes the adapter's effect depend on the input, so no weights can hold it"
_VARIANT = "is a variant of LoRA with other arithmetic"
_UNMERGEABLE = {
    "alora_invocation_tokens": _BY_INPUT,
    "arrow_config": _BY_INPUT,
    "layer_replication": "adds layers to the model",
    **dict.fromkeys(("use_qalora", "use_bdlora", "kasa_config", "megatron_config", "enable_lora"), _VARIANT),
    **dict.fromkeys(("monteclora_config", "velora_config"), _VARIANT),
}


class AdapterSettings(Struct, frozen=True, dict=True):
    """Under PEFT's keys, and with its defaults."""

    r: _Rank = 8
    lora_alpha: _Alpha = 8
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    modules_to_save: list[str] = []
    trainable_token_indices: _Rows | dict[str, _Rows] = []
    target_parameters: list[str] = []
    lora_B_layout: Literal["rank_major", "grouped_by_expert"] = "rank_major"  # Unsloth's key. The first is PEFT's order
    target_modules: str | list[str] = []
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] | None = None
    bias: str = "none"
    task_type: str = ""
    peft_version: str = ""
    base_model_name_or_path: str = ""

    def rank(self, module: str) -> int:
        return self.rank_pattern.get(self._ranks.first_at_the_end(module), self.r)

    def scale(self, module: str) -> float:
        alpha = self.alpha_pattern.get(self._alphas.first_at_the_end(module), self.lora_alpha)
        rank = self.rank(module)
        return alpha / (sqrt(rank) if self.use_rslora else rank)

    def saves(self, name: str) -> bool:
        """Whether the tensor lies in a module of which PEFT trained a copy."""
        return any(f"{module}." in name for module in self.modules_to_save)

    def targets(self, module: str) -> bool:
        """Whether PEFT would surely have adapted a module of this name, had the model had one."""
        if self.exclude_modules or self.layers_to_transform is not None:
            return False
        if isinstance(self.target_modules, list):
            return any(f".{module}".endswith(f".{target}") for target in self.target_modules)
        if self.target_modules == "all-linear":
            return True
        return self._targets.covers(self.target_modules, module)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters)

    def token_rows(self, module: str) -> list[int]:
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((rows for ending, rows in indices.items() if module.endswith(ending)), [])

    @cached_property
    def _ranks(self) -> ModulePatterns:
        return ModulePatterns("rank_pattern", self.rank_pattern)

    @cached_property
    def _alphas(self) -> ModulePatterns:
        return ModulePatterns("alpha_pattern", self.alpha_pattern)

    @cached_property
    def _targets(self) -> ModulePatterns:
        return ModulePatterns("target_modules", [])


def read_settings(file: File, ignored: Collection[str]) -> AdapterSettings:
    """`ignored` are the keys of --ignore-key."""
    values = {key: value for key, value in read_document(file).items() if value is not None}
    _require_lora(file, values.pop("peft_type", None))
    _require_plain_start(file, values.pop("init_lora_weights", True))
    for key, value in values.items():
        if key in AdapterSettings.__struct_fields__ or key in _INERT or value is False or value in ("", [], {}):
            continue
        shown = f"{key} = {json.dumps(value, default=str)[:80]}"
        if key in _UNMERGEABLE:
            raise ConfigError(file, f"{shown} {_UNMERGEABLE[key]}", "Load the adapter on its base with PEFT.")
        if key not in ignored:
            cause = f"{shown} is unknown to streamconv, and may change what the adapter computes"
            raise ConfigError(file, cause, f"{WITH_PEFT} If the key changes nothing, give --ignore-key {key}")
    try:
        settings = msgspec.convert(values, AdapterSettings, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ConfigError(file, f"is damaged: {error}", _SAVE_AGAIN) from None
    if settings.lora_alpha == 0:
        cause = (
            "lora_alpha is 0, so the adapter would add nothing. verl's merger writes that in place of the real value"
        )
        raise ConfigError(file, cause, "Write the lora_alpha that it was trained with into this file.")
    _require_known_order(file, values)
    return settings


def _require_known_order(file: File, values: dict[str, Any]) -> None:
    """Unsloth once ordered the columns of fused experts in a way of its own, and did not record that."""
    mapping = values.get("auto_mapping")
    is_unsloths = isinstance(mapping, dict) and mapping.get("unsloth_fixed")
    if is_unsloths and values.get("target_parameters") and "lora_B_layout" not in values:
        cause = "Unsloth saved this adapter of fused experts without lora_B_layout, so the order of lora_B is unknown"
        advice = (
            'Add "lora_B_layout": "grouped_by_expert" to this file if Unsloth trained it from February to September '
            '2026, or "rank_major" if it computes rightly under plain PEFT.'
        )
        raise ConfigError(file, cause, advice)


def _require_lora(file: File, peft_type: Any) -> None:
    if peft_type is None:
        raise ConfigError(file, "has no peft_type, so PEFT did not write it", "Name an adapter that PEFT saved.")
    if str(peft_type).upper() != "LORA":
        advice = f"{WITH_PEFT} A method that learns a prompt has nothing to merge."
        raise ConfigError(file, f"peft_type is {peft_type}, and only LORA can be merged", advice)


def _require_plain_start(file: File, start: Any) -> None:
    name = str(start).lower()
    if name in _PLAIN_STARTS:
        return
    if not name.startswith(_STARTS_THAT_CHANGE_THE_BASE):
        cause = f"init_lora_weights = {start} is unknown to streamconv, and may have changed the base"
        raise ConfigError(file, cause, WITH_PEFT)
    cause = f"init_lora_weights = {start} changed the base, so the adapter cannot be added to the original weights"
    if name == "loftq":
        raise ConfigError(file, cause, WITH_PEFT)
    advice = "Save it with path_initial_model_for_weight_conversion, which gives an ordinary adapter."
    raise ConfigError(file, cause, advice)
