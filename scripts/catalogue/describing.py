"""Makes a class's entry from its observations and from one built model."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange
from transformers.models.auto import modeling_auto

from streamconv.core.names import skeleton
from streamconv.hf.catalogue.entries import Entry, Formula, Node, Rule, Submodel, Tie
from streamconv.hf.catalogue.values import key_in

from .building import build, nested_configs
from .conditions import learn_condition
from .config_keys import aliases_of, defaults_of, hoisted_of, old_keys_of
from .evidence import BASE, Evidence
from .observing import Study
from .renamings import rule_of, scopes_of, unreadable_pattern
from .trees import TreeLearner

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


def roles() -> dict[str, dict[str, str]]:
    return {
        role: {kind: name for kind, name in names.items() if isinstance(name, str)} for role, names in _ROLES.items()
    }


def describe(model_class: type[PreTrainedModel], study: Study, older: dict[str, Any]) -> Entry:
    """`older` is what version_4.py found."""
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
    record = older.get(model_class.__name__)
    return Entry(
        tree=tree,
        base_prefix=model.base_model_prefix,
        submodels=submodels,
        rules=tuple(_rule(transform, model, record) for transform in transforms if not unreadable_pattern(transform)),
        unreadable=tuple(filter(None, map(unreadable_pattern, transforms))),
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
        in_version_4=model_class.__name__ in older,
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
                yield path, Submodel(keys[0], role, model_type, scopes_of(scope, model.base_model_prefix), without)


def _guard_by_type(submodels: dict[str, Submodel], formula: Formula) -> Formula:
    """A submodel's keys mean what they do only in its usual model type, but for the two that every model has."""
    guards = {}
    for submodel in submodels.values():
        inner = [key for key in formula.operands if key_in(key).startswith(f"{submodel.key}.")]
        common = submodel.role != "backbone" and all(key.endswith((".vocab_size", ".hidden_size")) for key in inner)
        if inner and not common:
            guards[f"{submodel.key}.model_type"] = submodel.usual_type
    return Formula(formula.terms, formula.when | guards)


def _operands(node: Node) -> Iterator[str]:
    yield from node.present.operands if node.present else ()
    for formula in filter(None, (node.count, *(node.shape or ()))):
        yield from (*formula.operands, *formula.when)
    for child in node.children.values():
        yield from _operands(child)


def _ties(evidence: Evidence, submodels: dict[str, Submodel]) -> tuple[tuple[Tie, ...], tuple[str, ...]]:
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
            ties.append(Tie(copy, original, learn_condition(evidence, sightings)))
    return tuple(ties), tuple(sorted(shared))


def _own_transforms(model: PreTrainedModel, submodels: dict[str, Submodel]) -> list[Any]:
    """Those of submodels are in their own entries."""
    inner = tuple(submodel.scopes[-1] for submodel in submodels.values() if submodel.scopes[-1])
    whole = any(not submodel.scopes[-1] for submodel in submodels.values())  # the base model itself is a submodel
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    scoped = [(transform, transform.scope_prefix) for transform in transforms]
    return [transform for transform, scope in scoped if scope is None or not (whole or f"{scope}.".startswith(inner))]


def _rule(transform: Any, model: PreTrainedModel, record: dict[str, Any] | None) -> Rule:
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
