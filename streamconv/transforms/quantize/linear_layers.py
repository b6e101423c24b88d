"""Which of a model's matrices are the linear layers that servers run in FP8.

A checkpoint does not record its modules' types, so they are known by name. Only names in these tables are quantized.
Any other matrix stays as it is, which is right whatever its type is. A test checks the tables against transformers.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from streamconv.architectures.base import HEAD
from streamconv.core.dtypes import F16
from streamconv.hf.config import HfConfig
from streamconv.hf.quirks import Quirk
from streamconv.model.model import Model


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These read their module's input. vLLM joins them, as it does q, k and v, so they are quantized together.
_JOINED = _words(
    "q_proj k_proj v_proj qkv_proj query key value query_key_value query_proj key_proj value_proj q k v q_lin k_lin "
    "v_lin Wqkv wqkv wq wk wv W_pack c_attn q_a_proj kv_a_proj_with_mqa in_proj in_proj_qkv in_proj_z in_proj_qkvz "
    "gate_proj up_proj gate_up_proj w1 w3 fc1 fc_in c_fc dense_h_to_4h wi wi_0 wi_1 Wi lin1 input_linear"
)
_SINGLE = _words(
    "o_proj out_proj o out_lin dense wo Wo c_proj q_b_proj kv_b_proj down_proj w2 fc2 fc_out dense_4h_to_h lin2 "
    "output_linear"
)
# These are small and sensitive, and no server joins them with the others in their module.
_SMALL = _words("gate router shared_expert_gate in_proj_a in_proj_b in_proj_ba relative_attention_bias")
_CONV1D = _words("c_attn c_proj c_fc")  # in some classes. Their weights are [in, out]
# What is not one of the language model's own layers: towers, projectors, heads, routers, indexers and norms.
_APART = re.compile(
    r"(?<![^._])(vision|visual|vit|vpm|image|video|sam|audio|apm|speech|acoustic|codec|tokenizer|token2wav|code2wav|tts"
    r"|talker|protein|projector|connector|merger|resampler|qformer|aligner|vqmodel|head|router|indexer"
    r"|[a-z]*norm)(?![^._])"
)
_LANGUAGE_MODEL = re.compile(r"(?<![^.])(language_model|text_model|llm)\..*\.\d+\.")
_IN_A_LAYER = re.compile(r"\.\d+\.")
_EXPERT = re.compile(r"(?<=\.experts)\.(expert_)?\d+\..*")
_EXPERTS = ".experts"


class LinearModule(NamedTuple):
    """A module that has matrices. All the experts of a layer are one module, since servers stack them."""

    name: str  # in transformers' memory
    weights: list[str]  # the stored tensors that load into it
    is_plain: bool  # each of those is a matrix that loading only renames or stacks

    @property
    def stored_names(self) -> list[str]:
        """The names of the modules that its weights are stored in."""
        return list(dict.fromkeys(map(_module_of, self.weights)))

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]


def modules_of(model: Model) -> list[LinearModule]:
    """Return every module that may be linear, including a tied head, which has no weights of its own."""
    modules: dict[str, LinearModule] = {}
    for name, weights, is_plain in _matrices(model):
        module = _module_of(name)
        if name.endswith(".weight") or (module.endswith(_EXPERTS) and not name.endswith("bias")):
            known = modules.get(module) or LinearModule(module, [], True)
            known.weights.extend(weights)
            modules[module] = known._replace(is_plain=known.is_plain and is_plain)
    return list(modules.values())


def _module_of(name: str) -> str:
    return _EXPERT.sub("", name.rpartition(".")[0])


def _matrices(model: Model) -> Iterator[tuple[str, list[str], bool]]:
    """Each matrix and stack of experts in memory, with the fields of a `LinearModule`."""
    binding = model.binding
    ties = binding.ties | model.ties
    tied = {*ties, *ties.values()}
    for name in binding.names:
        slot = binding.slot(name)
        if slot and (len(slot.shape) == 2 or (len(slot.shape) == 3 and f"{_EXPERTS}." in name)):
            stacks = bool(slot.shares) and slot.shares[0].expert is not None
            weights = [slot.stored] if slot.stored else [share.stored for share in slot.shares]
            yield name, weights, stacks or (slot.stored is not None and len(slot.shape) == 2 and name not in tied)
    for name in binding.strays:  # such as layers for multi-token prediction, which vLLM loads
        if len(shape := model.tensors[name].shape) > 1:
            yield name, [name], len(shape) == 2
    for name in sorted({*ties, HEAD}.difference(binding.names)):
        yield name, [], False


def in_layers(modules: list[LinearModule]) -> list[LinearModule]:
    """Return those in the language model's numbered layers, but for routers and other small ones."""
    own = [module for module in modules if _LANGUAGE_MODEL.search(module.name)] or modules
    numbered = (module for module in own if _IN_A_LAYER.search(module.name) and module.leaf not in _SMALL)
    return [module for module in numbered if not any(map(_APART.search, (module.name, *module.weights[:1])))]


def linear_groups(model: Model, modules: list[LinearModule]) -> list[list[LinearModule]]:
    """Return those of a layer's modules that may be quantized, in groups of which all or none must be."""
    known = _JOINED | _SINGLE
    if not model.binding.knows_class or Quirk.CONV1D in (model.class_config or HfConfig()).quirks:
        known -= _CONV1D
    families: dict[str, list[LinearModule]] = {}
    for module in modules:
        parent = module.name if module.name.endswith(_EXPERTS) else module.name.rpartition(".")[0]
        families.setdefault(parent, []).append(module)
    groups = []
    for family in families.values():
        # An unknown neighbour may be joined with them, or may show that the module reads its weights by itself.
        if all(_is_linear(model, module, known) for module in family):
            joined = [module for module in family if module.leaf in _JOINED]
            groups += [joined, *([module] for module in family if module not in joined)]
    return _without_float32(model, [group for group in groups if group])


def _is_linear(model: Model, module: LinearModule, known: Collection[str]) -> bool:
    if not module.is_plain or not all(model.tensors[name].dtype.floating for name in module.weights):
        return False
    names = module.weights if module.name.endswith(_EXPERTS) else [f"{module.name}.weight"]
    return all(name.split(".")[-2] in known for name in names)


def _without_float32(model: Model, groups: list[list[LinearModule]]) -> list[list[LinearModule]]:
    """transformers gives no scales to a module that its class keeps in float32, such as T5's `wo`."""
    kept = set(model.binding.kept_in_float32((module.weights[0] for group in groups for module in group), F16))
    return [group for group in groups if kept.isdisjoint(module.weights[0] for module in group)]
