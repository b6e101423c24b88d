"""Makes a class's entry: the tree that its study shows, and the renamings, ties and dtypes that the class declares."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange
from transformers.models.auto import modeling_auto

from streamconv.core.names import skeleton
from streamconv.hf.catalogue.formulas import key_in
from streamconv.hf.catalogue.schema import (
    ClassEntry,
    Formula,
    Fusion,
    ModuleNode,
    RenameRule,
    Replacement,
    SavingStep,
    Submodel,
    TieRule,
)

from .config_keys import aliases_of, defaults_of, hoisted_of, old_keys_of
from .meta_device import build, nested_configs
from .study import BASE, Evidence, Study
from .tree_learner import TreeLearner, learn_condition

_ROLES = {
    "base": modeling_auto.MODEL_MAPPING_NAMES,
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "backbone": modeling_auto.MODEL_FOR_BACKBONE_MAPPING_NAMES,
    "text-encoding": modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "depth": modeling_auto.MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES,
    "keypoints": modeling_auto.MODEL_FOR_KEYPOINT_DETECTION_MAPPING_NAMES,
}
_NUMBERED = re.compile(r"\.[0-9]+\.")

_AS_DATA = (loading.WeightRenaming, loading.GroupWeightRename, loading.PrefixChange, loading.WeightConverter)


def roles() -> dict[str, dict[str, str]]:
    """Return, for each kind of submodel, the class that an Auto class picks for each model type."""
    return {
        role: {kind: name for kind, name in names.items() if isinstance(name, str)} for role, names in _ROLES.items()
    }


def describe(model_class: type[PreTrainedModel], study: Study, version_4: dict[str, Any]) -> ClassEntry:
    """Make a class's entry from its study. `version_4` has what version_4.py recorded, by class."""
    evidence = Evidence(study)
    torch.set_default_dtype(torch.bfloat16)  # to see which tensors the class itself makes float32
    try:
        model = build(model_class, study.observations[BASE].settings).model
    finally:
        torch.set_default_dtype(torch.float32)
    submodels = dict(_submodels(model))
    nested = tuple(f"{submodel.key}." for submodel in submodels.values())
    tree = TreeLearner(evidence, submodels, functools.partial(_guard_by_type, submodels)).learn()
    ties, shared = _ties(evidence, submodels)
    unvaried = evidence.unvaried | {
        f"{submodel.key}.model_type": submodel.usual_type for submodel in submodels.values()
    }
    keys = {key_in(operand) for operand in (*_operands(tree), *unvaried)} - {"i==0"}
    keys |= {key_in(operand) for tie in ties if tie.holds for operand in tie.holds.operands}
    keys = {key for key in keys | ({"num_hidden_layers"} & evidence.read) if not key.startswith(nested)}
    defaults, follows = defaults_of(model.config, evidence, keys)
    leaders = {key for key in follows.values() if not key.startswith(nested)}
    configs = {
        prefix: config for prefix, config in nested_configs(model.config).items() if not prefix.startswith(nested)
    }
    transforms = _own_transforms(model, submodels)
    record = version_4.get(model_class.__name__)
    return ClassEntry(
        tree=tree,
        base_prefix=model.base_model_prefix,
        submodels=submodels,
        rules=tuple(_rule(transform, model, record) for transform in transforms if not _unreadable_pattern(transform)),
        unreadable=tuple(filter(None, map(_unreadable_pattern, transforms))),
        ties=ties,
        shared=shared,
        may_lack=tuple(sorted(model._keys_to_ignore_on_load_missing or ())),
        ignores=tuple(sorted(model._keys_to_ignore_on_load_unexpected or ())),
        buffers=_buffers(model, record),
        float32_always=(*_globs(model._keep_in_fp32_modules_strict), *_made_float32(model, submodels)),
        float32_for_float16=_globs(model._keep_in_fp32_modules),
        defaults=defaults_of(model.config, evidence, leaders)[0] | defaults,
        follows=follows,
        aliases=aliases_of(configs, keys | leaders),
        old_keys=old_keys_of(configs, evidence.values[BASE]),
        hoisted=hoisted_of(model.config),
        unvaried=unvaried,
        in_version_4=model_class.__name__ in version_4,
    )


def _submodels(model: PreTrainedModel) -> Iterator[tuple[str, Submodel]]:
    """The outermost models that an Auto class chose from a nested config."""
    configs = nested_configs(model.config)
    open_ones = {
        prefix + key: getattr(config, key)
        for prefix, config in configs.items()
        for key, kind in config.sub_configs.items()
        if kind in (AutoConfig, PretrainedConfig) and getattr(config, key, None) is not None
    }
    if model.config.model_type == "rag":
        open_ones = {prefix[:-1]: config for prefix, config in configs.items() if prefix}
    taken: tuple[str, ...] = ()
    for path, module in model.named_modules():
        if (
            not path
            or not isinstance(module, PreTrainedModel)
            or path.startswith(taken)
            or _NUMBERED.search(f"{path}.")
        ):
            continue
        alike = [key for key, config in open_ones.items() if type(config) is type(module.config)]
        keys = [key for key in alike if open_ones[key] is module.config] or alike
        model_type = module.config.model_type
        role = next((role for role, names in _ROLES.items() if names.get(model_type) == type(module).__name__), None)
        if len(keys) == 1 and role:
            taken += (f"{path}.",)
            with torch.device("meta"):
                alone = set(type(module)(module.config).state_dict())
            within = set(module.state_dict())
            if within <= alone:
                scope = path.removeprefix(model.base_model_prefix).removeprefix(".")
                without = tuple(sorted({skeleton(name) for name in alone - within}))
                yield path, Submodel(keys[0], role, model_type, _scopes_of(scope, model.base_model_prefix), without)


def _guard_by_type(submodels: dict[str, Submodel], formula: Formula) -> Formula:
    """A submodel's keys mean what they do only in its usual model type, but for the two that every model has."""
    guards = {}
    for submodel in submodels.values():
        inner = [key for key in formula.operands if key_in(key).startswith(f"{submodel.key}.")]
        common = submodel.role != "backbone" and all(key.endswith((".vocab_size", ".hidden_size")) for key in inner)
        if inner and not common:
            guards[f"{submodel.key}.model_type"] = submodel.usual_type
    return Formula(formula.terms, formula.when | guards)


def _operands(node: ModuleNode) -> Iterator[str]:
    yield from node.present.operands if node.present else ()
    for formula in filter(None, (node.count, *(node.shape or ()))):
        yield from (*formula.operands, *formula.when)
    for child in node.children.values():
        yield from _operands(child)


def _ties(evidence: Evidence, submodels: dict[str, Submodel]) -> tuple[tuple[TieRule, ...], tuple[str, ...]]:
    ties, shared = [], set()
    for copy, original in sorted({pair for seen in evidence.observations for pair in seen.ties.items()}):
        if any(copy.startswith(f"{submodel}.") and original.startswith(f"{submodel}.") for submodel in submodels):
            continue
        if _NUMBERED.search(copy):
            shared.add(skeleton(copy))
            continue
        sightings = [
            (place, None, seen.ties.get(copy) == original)
            for place, seen in enumerate(evidence.observations)
            if copy in seen.shapes
        ]
        if any(tied for *_, tied in sightings):
            ties.append(TieRule(copy, original, learn_condition(evidence, sightings)))
    return tuple(ties), tuple(sorted(shared))


def _own_transforms(model: PreTrainedModel, submodels: dict[str, Submodel]) -> list[Any]:
    """Those of submodels are in their own entries."""
    inner = tuple(submodel.scopes[-1] for submodel in submodels.values() if submodel.scopes[-1])
    whole = any(not submodel.scopes[-1] for submodel in submodels.values())  # the base model itself is a submodel
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    scoped = [(transform, transform.scope_prefix) for transform in transforms]
    return [transform for transform, scope in scoped if scope is None or not (whole or f"{scope}.".startswith(inner))]


def _rule(transform: Any, model: PreTrainedModel, record: dict[str, Any] | None) -> RenameRule:
    """Saving does not undo a change of prefix. We do, where version 4 had that prefix."""
    if not isinstance(transform, PrefixChange):
        return rule_of(transform)
    known = {skeleton(name) for name in record["shapes"]} if record else set()
    reverse = transform.reverse_transform()
    changed = {name: reverse.rename_source_key(name)[0] for name in model.state_dict()}
    return rule_of(transform, saves=any(new != name and skeleton(new) in known for name, new in changed.items()))


def _buffers(model: PreTrainedModel, record: dict[str, Any] | None) -> tuple[str, ...]:
    def endings(names: Any) -> set[str]:
        return {".".join(skeleton(name).split(".")[-2:]) for name in names}

    buffers = [name for name, _ in model.named_buffers()] + (record["buffers"] if record else [])
    return tuple(
        sorted(ending for ending in endings(buffers) - endings(model.state_dict()) if "inv_freq" not in ending)
    )


def _globs(modules: Any) -> tuple[str, ...]:
    return tuple(sorted(module.replace("*", ".*") for module in modules or ()))


def _made_float32(model: PreTrainedModel, submodels: dict[str, Submodel]) -> list[str]:
    inner = tuple(f"{submodel}." for submodel in submodels)
    tensors = model.state_dict()
    names = [name for name, tensor in tensors.items() if tensor.dtype == torch.float32 and not name.startswith(inner)]
    return sorted({r"(^|\.)" + re.sub(r"(?<=\.)[0-9]+(?=\\\.)", "[0-9]+", re.escape(name)) + "$" for name in names})


def _scopes_of(scope: str | None, base_prefix: str) -> tuple[str, ...]:
    if scope is None:
        return ("",)
    bare = f"{scope}." if scope else ""
    return (f"{base_prefix}.{bare}", bare) if base_prefix else (bare,)


def _unreadable_pattern(transform: Any) -> str | None:
    """Return a pattern for the names that a transform acts on, if no rule can express the transform."""
    if type(transform) in _AS_DATA:
        return None
    return transform.pattern.pattern if hasattr(transform, "pattern") else _replacements(transform)[0].pattern


def rule_of(transform: Any, *, saves: bool = True) -> RenameRule:
    """Turn one of transformers' weight transforms into a rule. Unless it `saves`, the rule applies only to loading."""
    saving = ()
    if saves:
        with contextlib.suppress(NotImplementedError, ValueError):
            saving = _replacements(transform.reverse_transform())
    return RenameRule(
        loading=_replacements(transform),
        saving=saving,
        scopes=_scopes_of(transform.scope_prefix, transform.base_model_prefix),
        guarded=isinstance(transform, loading.GroupWeightRename),
        fusion=_fusion(transform) if isinstance(transform, loading.WeightConverter) else None,
    )


def _replacements(transform: Any) -> tuple[Replacement, ...]:
    paired = isinstance(transform, loading.GroupWeightRename)
    replacements = []
    for place, source in enumerate(transform.source_patterns):
        pattern = source.replace("*.", r".*\.")
        if re.search(r"[a-zA-Z0-9]$", pattern):
            pattern += r"(?!\w)"
        replacements.append(Replacement(pattern, transform.target_patterns[place if paired else 0]))
    return tuple(replacements)


def _fusion(converter: Any) -> Fusion:
    reverse = converter.reverse_transform()
    steps = [_saving_steps(operation, reverse) for operation in reverse.operations]
    saving = None if None in steps else tuple(itertools.chain(*steps))
    return replace(_loading(converter), pieces=tuple(reverse.target_patterns), saving=saving)


def _saving_steps(operation: Any, reverse: Any) -> list[SavingStep] | None:
    """What one operation of a reversed converter does. None if it does more than move values."""
    count = len(reverse.target_patterns)
    match operation:
        case loading.Concatenate(dim=axis, num_shards_attribute=None):
            return [SavingStep("join", axis)]
        case loading.Chunk(dim=axis, num_shards_attribute=None):
            return [SavingStep("split", axis, count=count)]
        case loading.Chunk(dim=axis, num_shards_attribute=key):
            return [SavingStep("split", axis, key=f"text_config.{key}")]
        case loading.SplitModulelist(dim=0):
            return [SavingStep("unstack")]
        case loading.ErnieSplitAndDecoupleTextVisionExperts(stack_dim=0, concat_dim=axis):
            return [SavingStep("join"), SavingStep("split", axis, count=count), SavingStep("unstack")]
        case loading.Transpose(check_dims=True):  # it transposes only what lacks the shape in memory
            return []
        case loading.Transpose(dim0=axis, dim1=other):
            return [SavingStep("transpose", axis, other)]
        case loading.Interleave(dim=axis, inverse=True):
            return [SavingStep("interleave", axis)]
        case loading.PermuteForRope(subconfig_key=table, permute_layer_names=names, inverse=True):
            key = ".".join(filter(None, (table, "num_attention_heads")))
            sources = enumerate(reverse.source_patterns)
            skips = tuple(place for place, source in sources if names and not any(name in source for name in names))
            return [SavingStep("interleave", key=key, skips=skips)]
    return None


def _loading(converter: Any) -> Fusion:
    steps = list(converter.operations)
    targets = tuple(converter.target_patterns)
    stacks = any("*" in source for source in converter.source_patterns)
    harmless = all(getattr(step, "check_dims", False) for step in steps)
    if type(steps[0]) is loading.MergeModulelist and steps[0].dim == 0:
        steps = steps[1:]
    elif stacks:
        return Fusion(targets, stacks=True)
    if not steps:
        return Fusion(targets, plain=True, stacks=stacks)
    if len(steps) == 1 and type(steps[0]) in (loading.Concatenate, loading.Chunk) and steps[0].dim >= 0:
        return Fusion(targets, plain=True, stacks=stacks, axis=steps[0].dim)
    return Fusion(targets, stacks=stacks, harmless=harmless)
