"""The parts of a model whose keys in GGUF are not simply Hugging Face's under other names. Each goes both ways."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from streamconv.core.config import LATENT_EPSILON, NEARLY_LATENT_EPSILON
from streamconv.core.layer_types import FULL, TYPES, pattern
from streamconv.formats.gguf.header import KeyArray, Keys, ValueType
from streamconv.formats.gguf.own_keys import MOST_LAYERS, OwnKeys

Values = Mapping[str, Any]  # a config, under Hugging Face's keys

BLOCKS, ROTATED, WINDOW = "block_count", "rope.dimension_count", "attention.sliding_window"
_LAYERS = "num_hidden_layers"


class Unwritable(NamedTuple):
    """A setting with which llama.cpp cannot compute the model."""

    key: str
    reason: str  # which follows "but llama.cpp's NAME"
    nearest: Any = None  # the value with which it can, unless the tensors forbid any other


class Feature(Struct, frozen=True):
    """The base class of those parts."""

    fields: ClassVar[tuple[str, ...]] = ()  # the keys of Hugging Face's that it writes or refuses

    def obstacles(self, config: Values) -> Iterator[Unwritable]:
        """Yield what must be refused. `to_gguf` is called only if there is nothing."""
        yield from ()

    def to_gguf(self, config: Values) -> Keys:
        """Return its keys, without the architecture's prefix."""
        return {}

    def from_gguf(self, own: OwnKeys, values: Values) -> dict[str, Any]:
        """Return its config values, or raise `ValueError`. `values` has those that are read so far."""
        return {}

    def notes(self, config: Values) -> list[str]:
        """Return what the summary should say of it."""
        return []


class PartialRope(Feature, frozen=True):
    """RoPE applies only to the leading features of a head."""

    fields = ("partial_rotary_factor",)

    def to_gguf(self, config: Values) -> Keys:
        return {ROTATED: _rotated(config)}

    def from_gguf(self, own: OwnKeys, values: Values) -> dict[str, Any]:
        rotated, size = own.count(ROTATED, values["head_dim"]), values["head_dim"]
        if rotated > size or rotated % 2:
            raise own.wrong(ROTATED, f"it must be even and at most {size}")
        share = rotated / size
        return {"partial_rotary_factor": share if int(size * share) == rotated else (rotated + 0.5) / size}


class MultimodalRope(Feature, frozen=True):
    """RoPE's frequencies alternate among three positions, which for text are equal. Any others get no RoPE."""

    _KEY: ClassVar = "rope.dimension_sections"

    def to_gguf(self, config: Values) -> Keys:
        pairs = _rotated(config) // 2
        return {self._KEY: KeyArray.of_numbers(ValueType.I32, [*(len(range(n, pairs, 3)) for n in range(3)), 0])}

    def from_gguf(self, own: OwnKeys, values: Values) -> dict[str, Any]:
        sections = own.numbers(self._KEY) or []
        if len(sections) != 4 or min(sections) < 0 or not any(sections):
            raise own.wrong(self._KEY, "it must be a list of four counts")
        turns = range(min(_rotated(values) // 2, sum(sections), 3 * min(sections[:3]) + 3))
        if any(turn // 3 >= sections[turn % 3] for turn in turns):
            raise ValueError(
                f"with {self._KEY} = {sections}, llama.cpp does not apply RoPE to some dimensions, "
                "which transformers cannot reproduce"
            )
        return {}


def _rotated(config: Values) -> int:
    return int(config["head_dim"] * config["partial_rotary_factor"])


class InnerEpsilon(Feature, frozen=True):
    """Some norms have a fixed epsilon in transformers, and the model's in llama.cpp."""

    norms: str

    def obstacles(self, config: Values) -> Iterator[Unwritable]:
        if config["rms_norm_eps"] > NEARLY_LATENT_EPSILON:
            yield Unwritable(
                "rms_norm_eps",
                f"also uses it in {self.norms}, where transformers always uses {LATENT_EPSILON}",
                LATENT_EPSILON,
            )

    def notes(self, config: Values) -> list[str]:
        note = f"llama.cpp also uses rms_norm_eps in {self.norms}, where transformers always uses {LATENT_EPSILON}."
        return [note] if config["rms_norm_eps"] != LATENT_EPSILON else []


class LatentAttention(Feature, frozen=True):
    """llama.cpp attends to the latent itself, as one head of keys and values that all queries share."""

    _Q_RANK: ClassVar = "attention.q_lora_rank"
    _KEY_SIZE: ClassVar = "attention.key_length_mla"

    def obstacles(self, config: Values) -> Iterator[Unwritable]:
        if config["q_lora_rank"] and _is_lite(config):
            yield Unwritable("q_lora_rank", f"assumes that a model with {config[_LAYERS]} layers has no q_lora_rank")

    def to_gguf(self, config: Values) -> Keys:
        key_size = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
        return {self._Q_RANK: config["q_lora_rank"] or 0, self._KEY_SIZE: key_size} | self._shared_head(config)

    def from_gguf(self, own: OwnKeys, values: Values) -> dict[str, Any]:
        plain = own.count(self._KEY_SIZE) - values["qk_rope_head_dim"]
        for key, size in self._shared_head(values).items():
            own.require(key, size)
        rank, heads = own.count(self._Q_RANK, 0, least=0) or None, values["num_attention_heads"]
        return {"q_lora_rank": rank, "qk_nope_head_dim": plain, "num_key_value_heads": heads}

    @staticmethod
    def _shared_head(config: Values) -> Keys:
        rank, rotated = config["kv_lora_rank"], config["qk_rope_head_dim"]
        return {"attention.head_count_kv": 1, "attention.key_length": rank + rotated, "attention.value_length": rank}


def _is_lite(config: Values) -> bool:
    """Whether llama.cpp takes it for DeepSeek-V2-Lite, GigaChat 3 or Kanana 2."""
    return config[_LAYERS] in (26, 27) or (config[_LAYERS], config["vocab_size"]) == (48, 128256)


class SigmoidRouting(Feature, frozen=True):
    """Shared experts, and routed ones chosen by sigmoid scores within the best groups, after some dense layers."""

    is_usual: bool  # a file without the key for the function has it too

    fields = ("n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor")
    _SIGMOID: ClassVar = 2

    def obstacles(self, config: Values) -> Iterator[Unwritable]:
        if not config["n_shared_experts"] and config["first_k_dense_replace"] < config[_LAYERS]:
            yield Unwritable("n_shared_experts", "always has a shared expert")

    def to_gguf(self, config: Values) -> Keys:
        is_choosing = config["topk_group"] < config["n_group"]  # llama.cpp aborts if several groups are all chosen
        return {
            "leading_dense_block_count": config["first_k_dense_replace"],
            "expert_shared_count": config["n_shared_experts"],
            "expert_gating_func": self._SIGMOID,
            "expert_group_count": config["n_group"] if is_choosing else 1,
            "expert_group_used_count": config["topk_group"] if is_choosing else 1,
            "expert_weights_norm": config["norm_topk_prob"],
            "expert_weights_scale": float(config["routed_scaling_factor"]),
        }

    def from_gguf(self, own: OwnKeys, values: Values) -> dict[str, Any]:
        own.require("expert_gating_func", self._SIGMOID, self._SIGMOID if self.is_usual else None)
        return {
            "first_k_dense_replace": own.count("leading_dense_block_count", 0, least=0),
            "n_shared_experts": own.count("expert_shared_count", least=0),
            "n_group": own.count("expert_group_count", 1),
            "topk_group": own.count("expert_group_used_count", 1),
            "norm_topk_prob": own.get("expert_weights_norm") is True,
            "routed_scaling_factor": own.real("expert_weights_scale", 1.0),
        }


class MultiTokenLayers(Feature, frozen=True):
    """They are the last of GGUF's blocks. It must be read before any feature that counts layers."""

    key: str  # of their number
    most: int  # that every build of llama.cpp loads

    _KEY: ClassVar = "nextn_predict_layers"

    def to_gguf(self, config: Values) -> Keys:
        count = config[self.key]
        return {BLOCKS: config[_LAYERS] + count, self._KEY: count} if count else {}

    def from_gguf(self, own: OwnKeys, values: Values) -> dict[str, Any]:
        count = own.count(self._KEY, 0, least=0)
        if count >= min(values[_LAYERS], MOST_LAYERS):
            raise own.wrong(self._KEY, f"it must be less than both {BLOCKS} and {MOST_LAYERS}")
        return {self.key: count, _LAYERS: values[_LAYERS] - count}


class LayerPattern(Feature, frozen=True):
    """The last layer of each period has full attention."""

    key: str  # of the period
    usual: int
    others: str  # the type of the other layers
    listing: str  # the key in which newer builds flag each of those, and which they prefer

    fields = (TYPES,)

    def obstacles(self, config: Values) -> Iterator[Unwritable]:
        if len(set(config[TYPES])) < 2:
            yield Unwritable(TYPES, "crashes unless the model has layers of both types")
        elif config[TYPES] != self._types(config[TYPES].index(FULL) + 1, config[_LAYERS]):
            yield Unwritable(TYPES, "supports full attention only in every nth layer")

    def to_gguf(self, config: Values) -> Keys:
        return {self.key: config[TYPES].index(FULL) + 1}

    def from_gguf(self, own: OwnKeys, values: Values) -> dict[str, Any]:
        if values[_LAYERS] > MOST_LAYERS:
            raise own.wrong(BLOCKS, f"llama.cpp supports at most {MOST_LAYERS}")
        if flags := own.numbers(self.listing):
            own.get(self.key)
            return {TYPES: [self.others if flag else FULL for flag in flags[: values[_LAYERS]]]}
        return {TYPES: self._types(own.count(self.key, self.usual), values[_LAYERS])}

    def _types(self, period: int, layers: int) -> list[str]:
        return pattern(layers, period, self.others)


class DeltaNet(Feature, frozen=True):
    """Linear attention, whose sizes have the keys of Mamba's."""

    _WIDTH: ClassVar = "ssm.inner_size"

    def obstacles(self, config: Values) -> Iterator[Unwritable]:
        if config["linear_value_head_dim"] != config["linear_key_head_dim"]:
            yield Unwritable("linear_value_head_dim", "needs value heads of the same size as the key heads")

    def to_gguf(self, config: Values) -> Keys:
        return {self._WIDTH: config["linear_num_value_heads"] * config["linear_key_head_dim"]}

    def from_gguf(self, own: OwnKeys, values: Values) -> dict[str, Any]:
        own.require(self._WIDTH, self.to_gguf(values)[self._WIDTH])
        return {"linear_value_head_dim": values["linear_key_head_dim"]}


class GemmaScales(Feature, frozen=True):
    """The cap on Gemma's logits, and the scale of its scores, for which GGUF has no key."""

    fields = ("final_logit_softcapping", "query_pre_attn_scalar")
    _CAP: ClassVar = "final_logit_softcapping"

    def to_gguf(self, config: Values) -> Keys:
        return {self._CAP: float(config[self._CAP])} if config[self._CAP] else {}

    def from_gguf(self, own: OwnKeys, values: Values) -> dict[str, Any]:
        cap = own.real(self._CAP) if own.get(self._CAP) else None
        return {self._CAP: cap, "query_pre_attn_scalar": _gemmas_scalar(values)}

    def notes(self, config: Values) -> list[str]:
        note = (
            f"llama.cpp assumes query_pre_attn_scalar = {_gemmas_scalar(config)}, "
            "so the query norms' weights are rescaled to give the same attention scores."
        )
        return [note] if gemmas_query_scale(config) != 1 else []


def gemmas_query_scale(config: Values) -> float:
    """Return what the queries must be multiplied by, for llama.cpp to give the model's scores."""
    return float((_gemmas_scalar(config) / config["query_pre_attn_scalar"]) ** 0.5)


def _gemmas_scalar(config: Values) -> int:
    """llama.cpp knows the 27B, whose scalar is not its heads' size, by the number of layers."""
    return int(config["hidden_size"] // config["num_attention_heads"] if config[_LAYERS] == 62 else config["head_dim"])
