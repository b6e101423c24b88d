"""Read adapter_config.json, and refuse the settings that cannot be merged."""

import json
from collections.abc import Collection, Iterator
from functools import cached_property
from math import sqrt
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from streamconv.core.file_names import ADAPTER_CONFIG
from streamconv.core.files import File
from streamconv.errors import ConfigError
from streamconv.model.adapter.patterns import ModulePatterns
from streamconv.storage.documents import read_document
from streamconv.support.text import command_line, flag_for_each

WITH_PEFT = "Merge the adapter with PEFT's merge_and_unload(), save the model, and convert that."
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
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    "unsloth_training_method",
}
_BY_INPUT = "makes the adapter's effect depend on the input, so it cannot be merged into the weights"
_VARIANT = "selects a LoRA variant that streamconv cannot merge"
_UNMERGEABLE = {
    "alora_invocation_tokens": _BY_INPUT,
    "arrow_config": _BY_INPUT,
    "layer_replication": "adds layers to the model, which streamconv's merge does not support",
    **dict.fromkeys(("use_qalora", "use_bdlora", "kasa_config", "megatron_config", "enable_lora"), _VARIANT),
    **dict.fromkeys(("monteclora_config", "use_mora"), _VARIANT),
}
# Unsloth writes these under `auto_mapping`, and repeats the last two at the top if it can.
_UNSLOTH_MARKS = ("unsloth_fixed", "lora_B_layout", "unsloth_fused_expert_lora")


class _UnslothParameter(Struct, frozen=True):
    lora_B_layout: str = ""


class _UnslothExperts(Struct, frozen=True):
    """Unsloth's record of how the factors of fused experts are ordered."""

    lora_A_layout: Literal["grouped_by_expert"] = "grouped_by_expert"  # as in PEFT
    lora_B_layout: str = ""
    parameters: dict[str, _UnslothParameter] = {}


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
    unsloth_load_in_4bit: bool = False
    unsloth_fixed: bool = False  # Unsloth saved it
    lora_B_layout: str = ""
    unsloth_fused_expert_lora: _UnslothExperts = _UnslothExperts()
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
        """Whether `target_modules` selects a module of this name."""
        if isinstance(self.target_modules, list):
            steps = module.split(".")
            return any(".".join(steps[n:]) in self._listed_targets for n in range(len(steps)))
        if self.target_modules == "all-linear":
            return True
        return self._targets.covers(self.target_modules, module)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters)

    def groups_by_expert(self, parameter: str) -> bool:
        """Whether each expert has a run of lora_B's columns, as in older Unsloth, and not every n-th, as in PEFT."""
        record = self.unsloth_fused_expert_lora
        own = record.parameters.get(parameter.rpartition(".")[2], _UnslothParameter())
        stated = {self.lora_B_layout, record.lora_B_layout, own.lora_B_layout} - {""}
        if stated == {"grouped_by_expert"}:
            return True
        if stated == {"rank_major"} or not (stated or self.unsloth_fixed):
            return False
        if stated:
            cause = (
                f"Unsloth's lora_B_layout for {parameter} is {' and '.join(sorted(stated))}, so streamconv cannot "
                "tell how lora_B is ordered"
            )
            advice = "Merge the adapter with the version of Unsloth that trained it, and convert the result."
            raise ConfigError(ADAPTER_CONFIG, cause, advice)
        cause = (
            "Unsloth saved this adapter for fused experts without lora_B_layout, so the order of lora_B's columns is "
            "unknown"
        )
        advice = (
            'Add "lora_B_layout": "grouped_by_expert" to this file if Unsloth trained the adapter between February '
            'and September 2026, or "rank_major" if the adapter gives correct outputs with plain PEFT.'
        )
        raise ConfigError(ADAPTER_CONFIG, cause, advice)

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
    def _listed_targets(self) -> set[str]:
        return set(self.target_modules)

    @cached_property
    def _targets(self) -> ModulePatterns:
        return ModulePatterns("target_modules", [])


class _Fault(NamedTuple):
    """A setting that no option gets past."""

    cause: str
    advice: str


def read_settings(file: File, ignored: Collection[str]) -> AdapterSettings:
    """Read the config, and refuse it with all of its faults at once. `ignored` are the keys of --ignore-key."""
    values = {key: value for key, value in read_document(file).items() if value is not None}
    _require_lora(file, values)
    if isinstance(mapping := values.get("auto_mapping"), dict):
        values = {key: mapping[key] for key in _UNSLOTH_MARKS if mapping.get(key)} | values
    known = {"peft_type", "init_lora_weights", *AdapterSettings.__struct_fields__, *_INERT, *_UNMERGEABLE, *ignored}
    unknown = [key for key, value in values.items() if key not in known and _is_set(value)]
    faults = list(_faults(values))
    if faults or unknown:
        details = [fault.cause for fault in faults]
        details += [f"{_shown(key, values)} is unknown to streamconv, and may change the result" for key in unknown]
        if faults:
            advice = " ".join(dict.fromkeys(fault.advice for fault in faults))
            raise ConfigError(file, "the adapter cannot be merged:", advice, details)
        arguments = flag_for_each("--ignore-key", unknown)
        advice = f"{WITH_PEFT} If none of these keys affects the model's outputs, add {command_line(arguments)}"
        raise ConfigError(file, "the adapter's config has keys that PEFT does not write:", advice, details, arguments)
    try:
        return msgspec.convert(values, AdapterSettings, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ConfigError(file, f"the adapter's config is invalid: {error}", _SAVE_AGAIN) from None


def _require_lora(file: File, values: dict[str, Any]) -> None:
    """The other keys of another method, or of another library, mean nothing here."""
    if "lora_parameters" in values:  # Unsloth on a Mac adds a peft_type to these
        advice = "Merge the adapter with mlx_lm.fuse --dequantize, and convert the result."
        raise ConfigError(file, "this is an MLX adapter, and streamconv merges only PEFT adapters", advice)
    if "peft_type" not in values:
        advice = "Set --lora to an adapter that was saved with PEFT's save_pretrained()."
        raise ConfigError(file, "this config has no peft_type, so it was not written by PEFT", advice)
    if str(values["peft_type"]).upper() != "LORA":
        advice = f"{WITH_PEFT} Prompt-learning methods cannot be merged at all."
        raise ConfigError(file, f"peft_type is {values['peft_type']}, but streamconv can merge only LORA", advice)


def _faults(values: dict[str, Any]) -> Iterator[_Fault]:
    start = values.get("init_lora_weights", True)
    name = str(start).lower()
    if name.startswith(_STARTS_THAT_CHANGE_THE_BASE):
        cause = (
            f"init_lora_weights = {start} modified the base model's weights before training, so the adapter cannot be "
            "added to the original weights"
        )
        advice = (
            "Save the adapter again with PEFT's path_initial_model_for_weight_conversion, which makes it an ordinary "
            "LoRA."
        )
        yield _Fault(cause, WITH_PEFT if name == "loftq" else advice)
    elif name not in _PLAIN_STARTS:
        yield _Fault(
            f"init_lora_weights = {start} is unknown to streamconv, and may have modified the base model's weights",
            WITH_PEFT,
        )
    for key, why in _UNMERGEABLE.items():
        if _is_set(values.get(key, False)):
            yield _Fault(
                f"{_shown(key, values)} {why}",
                "Load the adapter on top of its base model, with the version of PEFT that trained it.",
            )
    if values.get("lora_alpha") in (0, "0"):
        cause = (
            "lora_alpha is 0, so the adapter would have no effect (verl's merger writes 0 if it does not know the "
            "value)"
        )
        yield _Fault(cause, "Edit this file, and set lora_alpha to the value that was used in training.")


def _is_set(value: Any) -> bool:
    return value is not False and value not in ("", [], {})


def _shown(key: str, values: dict[str, Any]) -> str:
    return f"{key} = {json.dumps(values[key], default=str)[:80]}"
