"""What each of an adapter's tensors is, by its name. Nothing here knows the base."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from streamconv.core.prefixes import strip_wrappers
from streamconv.core.report import Statuses, TensorStatus
from streamconv.core.tensors import Recipe, Stored, copy_of
from streamconv.model.adapter.settings import AdapterSettings

PREFIX = "base_model.model."
_PEFT_WRAPPERS = re.compile(r"(?<=\.)(base_layer|token_adapter|original_module|modules_to_save(\.default)?)\.")
_ROLE = re.compile(
    r"(?P<path>.+\.)(?P<role>lora_(embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(\.default)?(\.weight|(?P<bias>\.bias))?"
)
_VELORA = re.compile(r".+\.lora_velora_embed(\.default)?")
_COPY = "a duplicate that PEFT does not load"
_UNUSED = "the original of a module that modules_to_save replaces"


class Factors(Struct, frozen=True, kw_only=True):
    """One module's LoRA. Each recipe has its key for a name."""

    module: str
    depth: int  # how many others wrap it, where several parameters of one module are adapted
    a: Recipe
    b: Recipe
    of_embedding: bool
    bias: Recipe | None
    magnitudes: Recipe | None

    @property
    def tensors(self) -> list[Recipe]:
        return [recipe for recipe in (self.a, self.b, self.bias, self.magnitudes) if recipe]

    @property
    def keys(self) -> list[str]:
        return [recipe.name for recipe in self.tensors]


class SavedTensor(NamedTuple):
    """A whole tensor, which takes the place of the base's."""

    name: str  # in the model
    values: Recipe
    is_own: bool  # PEFT trained a copy, so tensors that the base ties to it keep their values


class TrainedTokens(NamedTuple):
    """Rows that take the place of a matrix's."""

    module: str
    values: Recipe
    rows: list[int]


class AdapterContents(NamedTuple):
    """An adapter's tensors, sorted by what they are."""

    factors: list[Factors]
    saved: list[SavedTensor]
    tokens: list[TrainedTokens]
    statuses: Statuses  # of the tensors that are none of these

    @property
    def names(self) -> list[str]:
        """What the model that it was trained on calls the tensors that it changes, or those modules' weights."""
        modules = [each.module for each in self.factors] + [each.module for each in self.tokens]
        return [f"{module}.weight" for module in modules] + [each.name for each in self.saved]


def sort_keys(tensors: Mapping[str, Stored], settings: AdapterSettings) -> AdapterContents:
    """Sort an adapter's tensors by their keys. One that its config does not call for gets a faulty status."""
    contents = AdapterContents([], [], [], {})
    by_module: dict[tuple[str, int], dict[str, Recipe]] = {}
    saved: dict[tuple[str, bool], Recipe] = {}
    plain = strip_wrappers(tensors)
    for key in sorted(tensors, key=len):  # of two keys for one tensor, PEFT loads the plainer
        recipe, path = copy_of(key, tensors[key]), plain[key].removeprefix(PREFIX)
        is_original, found = ".original_module." in path, _ROLE.fullmatch(path)
        if _VELORA.fullmatch(path):
            contents.statuses[key] = TensorStatus.DROPPED, "VeLoRA's projection, which only the backward pass uses"
        elif found is None:
            name = _PEFT_WRAPPERS.sub("", path)
            is_own = not is_original and (".modules_to_save." in path or settings.saves(name))
            if saved.setdefault((name, is_own), recipe) is not recipe:
                contents.statuses[key] = TensorStatus.DROPPED, _COPY
        elif not recipe.dtype.floating:
            contents.statuses[key] = (
                TensorStatus.UNREADABLE,
                f"has dtype {recipe.dtype.name}, expected a floating-point dtype",
            )
        elif is_original:
            contents.statuses[key] = TensorStatus.DROPPED, _UNUSED
        else:
            module = _PEFT_WRAPPERS.sub("", found["path"]).removesuffix(".")
            depth = found["path"].partition(module)[2].count("base_layer.") if settings.target_parameters else 0
            roles = by_module.setdefault((module, depth), {})
            if roles.setdefault(found["role"] + (found["bias"] or ""), recipe) is not recipe:
                contents.statuses[key] = TensorStatus.DROPPED, _COPY
    contents.saved.extend(SavedTensor(name, recipe, is_own) for (name, is_own), recipe in saved.items())
    for (module, depth), roles in by_module.items():
        if values := roles.pop("trainable_tokens_delta", None):
            contents.tokens.append(TrainedTokens(module, values, settings.token_rows(module)))
        if roles and (factors := _factors(module, depth, roles, settings, contents.statuses)):
            contents.factors.append(factors)
    return contents


def _factors(
    module: str, depth: int, roles: dict[str, Recipe], settings: AdapterSettings, statuses: Statuses
) -> Factors | None:
    """The module's LoRA, if it has the tensors that the config calls for. `statuses` hears of what is amiss."""
    of_embedding = any(role.startswith("lora_embedding") for role in roles)
    a, b = ("lora_embedding_A", "lora_embedding_B") if of_embedding else ("lora_A", "lora_B")
    wanted = [a, b]
    if settings.lora_bias:
        wanted.append("lora_B.bias")
    if settings.use_dora:
        wanted.append("lora_magnitude_vector")
    if roles.keys() == set(wanted):
        bias, magnitudes = roles.get("lora_B.bias"), roles.get("lora_magnitude_vector")
        return Factors(
            module=module,
            depth=depth,
            a=roles[a],
            b=roles[b],
            of_embedding=of_embedding,
            bias=bias,
            magnitudes=magnitudes,
        )
    for role in wanted:
        if role not in roles:
            statuses[f"{PREFIX}{module}.{role}"] = TensorStatus.MISSING, ""
    for role, recipe in roles.items():
        if role not in wanted:
            statuses[recipe.name] = TensorStatus.UNEXPECTED, "the adapter's config does not use this tensor"
    return None
