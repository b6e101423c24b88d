"""The one vocabulary for the question "does this config key change what a model computes?".

Trainers keep a model's keys among dozens of others, which cannot all be listed. So a key is judged by its words.
`classify_key` needs only the key. An architecture's `Traits` add what is known of that model, and judge a value too.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

KeyKind = Literal[
    "bookkeeping",  # Hugging Face's libraries write it, and it never changes the logits: `use_cache`, `top_p`
    "training",  # its words are a trainer's: `lr`, `data_dir`
    "arithmetic",  # its words name a part of the forward pass that no shape shows: `rope_base`, `logit_cap`
    "other",
]

EPSILON_KEYS = r"(^|norm_?|rms_?|ln_?)eps(ilon)?$"
ACTIVATION_KEYS = r"(^|_)(act|activation|nonlinearity)(_(fn|func|function|type|name|layer))?$"
ROPE_SCALING_KEYS = (
    r"(rope|rotary)_(\w+_)?(scal(e|ed|ing)|interpolation|condense|original)|^rope_(\w+_)?factor$|scaled_rope"
    r"|(^|_)(yarn|ntk)(_|$)"
)
WINDOW_KEYS = r"(^|sliding_|attn_|attention_)window(_size)?$"
MLP_WIDTH_KEYS = r"(^|_)(act|activation|gated|[a-z]*glu)_(\w+_)?(dim|size|width|features)$"
WIDTH_KEYS = r"(^|_)([a-z]*norm|ln|residual)_(\w+_)?(dim|size|width|shape)$"
POSITION_KEYS = r"^(pos|position|positional)(_(emb|embed|embeddings?|enc|encoding))?(_type)?$"


def _words(*alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({'|'.join(alternatives)})(_|$)")


_ARITHMETIC = _words(
    r"\w*rope|rotary|yarn|ntk|alibi|theta|nope|xpos|m?scal(e|ed|ing|ar)|multiplier|mult|mup",
    r"(pos|position|positional)_(emb|embed|embeddings?|enc|encoding|bias|type|interpolation)(_type)?$",
    r"window|windowed|sliding|swa|sinks?|causal|bidirectional|layer_types|prefix_lm|dilation",
    r"(attn|attention)_(type|types|chunk|pattern|temperature|temp|span|clip|gate)|(local|sparse|linear)_(attn|attention)",
    r"act|activation|nonlinearity|(quick|new|approx)?_?gelu|relu2?|silu|swish|[a-z]*glu|gated|softmax",
    r"eps|epsilon|[a-z0-9]*norm|normalization|ln|cent(e?red|er)|1p|(unit|plus|add)_(offset|one)",
    r"(soft)?cap(ping)?|logits?|qk|clip_qkv|qkv_clip|clamp|residual|normalize_(emb\w*|input)",
    r"parallel_(block|attn|attention|mlp|ffn|layers?)|(shared?|repeat|loop)_?(layers?|blocks?|kv)|n(um)?_loops",
    r"auto_map|interleaved?|pe_type|bit(net|linear)|recurren\w+|(weight|layer)_sharing|normhead",
)
_TRAINING = _words(
    r"lr|learning|grad|grads|gradients?|optim|optimi[sz]ers?|opt|adam\w*|muon|sgd|lion|momentum|warmup|decay|ema",
    r"sched\w*|loss|losses|criterion|aux|dropout|pdrop|drop|noise|init|initiali[sz]\w+|std|seed",
    r"rewards?|kl|ppo|grpo|dpo|advantages?|entropy|rollouts?|eps_clip|clip_eps|sglang|vllm",
    r"train|training|trainer|eval|evaluation|val|valid|validation|test|metrics?|callbacks?|epochs?|steps?|batch",
    r"log|logs|logger|logging|wandb|tensorboard|profil\w+|monitor|throughput|save|ckpt|checkpoint\w*|recompute|offload\w*",
    r"data|datasets?|dataloader|loader|shuffle|tokenizer|dir|path|sampl\w+|generat\w+",
    r"amp|fp8|fp16|fp32|bf16|dtype|precision|compile|ddp|bucket|memory|early|return|power|t_mult|swa_(start|freq)",
    r"cache|smoothing|rolling|print|track|unicode|text_norm\w*|selective|logits_to_keep|deepspeed|fsdp|max_norm|clip_norm|norm_clip",
)
_OF_NO_TRAINER = _words(
    r"\w*rope|rotary|yarn|alibi|softcap(ping)?|(attn|attention)_(window|type)|hidden_act|activation_f(n|unction)",
    r"[a-z]*norm_eps(ilon)?|qk_norm|zero_cent(e?red|er)|mup|logits?_(soft_)?cap",
)
# A flag with one of these words chooses how something is computed, and not what.
_IMPLEMENTATION = _words(r"fused?|fusion|flash|kernels?|triton|impl|implementation|backend|mem(ory)?_efficient")
# Values that name arithmetic, under whatever key. The second kind may have other meanings.
_KNOWN_VALUES = (
    r"\w*(glu|gelu|relu2?|silu|swish)\w{0,4}|bitnet|alibi|postnorm|sandwich|(gemma|gptneox)mlp|(layer|rms)norm"
)
_ARITHMETIC_VALUE = re.compile(rf"{_KNOWN_VALUES}|nope|t5|relative|sinusoidal|parallel|sliding\w*|rope|rotary")
_NORMS_MINUS_ONE = _words(r"zero_cent(e?red|er)|(layer_?)?(norm)?_?1p|(unit|plus|add)_(offset|one)|minus_one")
_SCORE_SCALE = re.compile(r"(attn|attention|softmax|qk|query)_(\w+_)?(scal(e|ar|ing)|multiplier)")  # 1 is not neutral
_SHOWN_BY_SHAPES = _words(
    r"(ffn?|mlp|hidden|intermediate|vocab)_(dim_|size_)?(mult|multiplier|scale)",
    r"qkv?_bias",
    r"context_window|max_seq_?len(gth)?",
    r"[a-z]*(norm|ln)_(with_|has_|use_|elementwise_)?(affine|bias|weights?)$|bias_(for|in)_(\w*norm|ln)",
    r"(attn|attention|mlp|ffn)_(layer|rms)norm$",  # but not OLMo's `attention_layer_norm`, which is of q and k
)
# Settings that are known to change the output, where `_ARITHMETIC` only suspects it.
_KNOWN_TO_COMPUTE = _words(
    r"(\w*rope|rotary)_\w*(scal|factor|interleav|traditional|pct|percent|fraction|freq|dim|theta|base|layer)\w*",
    r"yarn|ntk|alibi|(soft_?|logits?_)cap(ping)?|(sliding|attn|attention)_window|window_size|layer_types|mup",
    r"qk_(layer_?)?norm|clip_qkv|qkv_clip|parallel_(block|attn|residual)|post_?(layer_?)?norm|norm_after|normhead",
    r"(emb\w*|logits?|residual|attn|attention|softmax)_(scale|scalar|scaling|multiplier)|scale_(emb\w*|logits|depth)",
)
# Parts that have weights of their own, so the tensors prove that a model lacks them.
OptionalPart = Literal["experts", "latent attention", "state space", "multi-token prediction", "vision"]
_PARTS: dict[OptionalPart, re.Pattern[str]] = {
    "experts": _words(r"moe|experts?|router|routed?|routing|topk"),
    "latent attention": _words(r"mla|(q|kv)_lora|qk_(nope|rope|pos_emb)_(head_)?dim"),
    "state space": _words(r"mamba2?|ssm"),
    "multi-token prediction": _words(r"mtp"),
    "vision": _words(r"vision|visual|vit|image|img"),
}
_RATIO = _words(r"m?scal(e|ing|ar)|multiplier|mult|factor|pct|percent|percentage|fraction|ratio")
_LABEL = _words(r"(run|exp|experiment|model|project)_name|^name|note|tag|project|description")
_OFF: tuple[Any, ...] = (None, False, -1, "", "none", "null", "false", "no", "off", "disabled", [], {})
# A key is bookkeeping if any step of its dotted path is.
_BOOKKEEPING = re.compile(
    # Of the file, and of how the model is loaded and run.
    r"_?(transformers|diffusers|peft)_version|(torch_)?dtype|_(attn|experts)_implementation\w*|_commit_hash"
    r"|_from_model_config|_use_default_values|_num_labels|__version__|_?name_or_path|auto_mapping|inference_mode"
    r"|use_cache|cache_implementation|return_dict\w*|output_(attentions|hidden_states|scores|past|router_logits)"
    r"|torchscript|use_bfloat16|tf_legacy_loss|chunk_size_(feed_forward|lm_head)|pretraining_tp|tokenizer_class"
    r"|id2label|label2id|finetuning_task|task_specific_params|pretrained_cfg|stage_names"
    # Of training.
    r"|\w*(dropout|pdrop|layerdrop)(_(prob|rate|p|ratio))?|drop_path_rate|initializer_\w+|init_std"
    r"|gradient_checkpointing|problem_type|router_\w+_loss_coef"
    # Of generating.
    r"|(max|min)_length|do_sample|early_stopping|num_beams|num_beam_groups|(diversity|repetition|length)_penalty"
    r"|typical_p|top_p|(encoder_)?no_repeat_ngram_size|bad_words_ids|num_return_sequences|remove_invalid_values|prefix"
    r"|forced_(bos_token_id|eos_token_id|decoder_ids)|(begin_)?suppress_tokens|exponential_decay_length_penalty"
)


def classify_key(key: str, *values: Any) -> KeyKind:
    """Return what a config key, which may be a dotted path, is about. `values` are those that it has, if known."""
    is_a_switch = "dropout" in key and any(value is True for value in values)  # such as ESM's, which acts in eval too
    is_listed = any(map(_BOOKKEEPING.fullmatch, key.split("."))) or key.startswith("transformers.js_config")
    if is_listed and not is_a_switch:
        return "bookkeeping"
    words = snake_case(key)
    if _TRAINING.search(words):
        return "training"
    return "arithmetic" if _ARITHMETIC.search(words) and not _SHOWN_BY_SHAPES.search(words) else "other"


def may_compute(key: str) -> bool:
    """Return whether a key's words say that it may change what a model computes."""
    return classify_key(key) == "arithmetic"


def has_training_words(key: str) -> bool:
    """Return whether a key, or the name of a table of keys, has one of a trainer's words in it."""
    return bool(_TRAINING.search(snake_case(key)))


def is_model_only(key: str) -> bool:
    """Return whether only a model has this key. A trainer has an `eps` or a `window` too, but no `rope_theta`."""
    return bool(_OF_NO_TRAINER.search(snake_case(key)))


def is_known_to_compute(key: str, value: Any) -> bool:
    """Return whether a setting names a feature that certainly changes the output, such as ALiBi or a soft cap."""
    names_arithmetic = isinstance(value, str) and re.fullmatch(_KNOWN_VALUES, _plain(value))
    return bool(names_arithmetic or _KNOWN_TO_COMPUTE.search(snake_case(key)))


def means_norms_minus_one(key: str, value: Any) -> bool:
    """Return whether a setting says that the norms multiply by one plus their stored weight."""
    return value is True and bool(_NORMS_MINUS_ONE.search(snake_case(key)))


def means_interleaved(key: str, value: Any) -> bool:
    """Return whether a setting says that RoPE rotates adjacent pairs of features."""
    return value is True and bool(re.search(r"(rope|rotary)_(\w+_)?(interleaved?|traditional)$", snake_case(key)))


def is_off(value: Any) -> bool:
    """Return whether a value is one of the ways in which configs turn a feature off."""
    return (value.strip().lower() if isinstance(value, str) else value) in _OFF


def without_switch_words(key: str) -> str:
    """Return the feature that a switch, in snake case, turns on: `yarn` for `use_yarn`, and "" for `enabled`."""
    return re.sub(r"^use_|(^|_)enabled?(_|$)", "", key)


def means_score_scale(key: str) -> bool:
    """Return whether a key, in snake case, is the factor by which attention's scores are multiplied."""
    return bool(re.fullmatch(r"(attn|attention|softmax|qk)_(scale|scaling|multiplier)", key))


def switched_off(table: dict[Any, Any], *, whole: bool) -> tuple[str, ...]:
    """Return the beginnings, in snake case, of the keys that a switch in the same table turns off.

    `use_yarn: false` turns off `yarn_factor`. If the table may be off as a `whole`, `enabled: false` turns off all.
    """
    off = (snake_case(str(key)) for key, value in table.items() if value is False)
    features = set(map(without_switch_words, off))
    return tuple(feature and f"{feature}_" for feature in features if feature or whole)


class Traits(Struct, frozen=True):
    """What an architecture always does, in the words of other people's configs. `|` adds a member's to its parent's."""

    fixed: dict[str, tuple[Any, ...]] = {}  # a pattern for keys, and the only values that agree with the architecture
    words: tuple[str, ...] = ()  # values that agree with it under any key, in lower case and without punctuation
    inert: tuple[str, ...] = ()  # keys that never change its logits, whatever their words suggest
    parts: tuple[OptionalPart, ...] = ()  # those that it has
    sizes: dict[str, str] = {}  # a pattern for keys, and the dimension that such a key repeats

    def __or__(self, other: Traits) -> Traits:
        return Traits(
            fixed=self.fixed | other.fixed,
            words=self.words + other.words,
            inert=self.inert + other.inert,
            parts=self.parts + other.parts,
            sizes=self.sizes | other.sizes,
        )

    def lacks_part(self, path: Sequence[str]) -> bool:
        """Return whether a key, or a table around it, is of a part that the architecture lacks, such as a router."""
        names = [snake_case(name) for name in path if not name.endswith("model")]  # `moe_model` is all of it
        return any(pattern.search(name) for part, pattern in _PARTS.items() if part not in self.parts for name in names)

    def dimension_of(self, key: str) -> str | None:
        """Return the dimension that a key, in snake case, is another name for."""
        return next((dimension for pattern, dimension in self.sizes.items() if re.search(pattern, key)), None)

    def agreeing(self, key: str) -> tuple[Any, ...] | None:
        """Return the only values of a key, in snake case, that agree with the architecture, if it fixes them."""
        spellings = (key, without_switch_words(key))
        fixing = (values for pattern, values in self.fixed.items() for each in spellings if re.search(pattern, each))
        return next(fixing, None)

    def contradicted_by(self, key: str, value: Any) -> bool:
        """Return whether a setting that no layout reads may describe another model. `key` is in snake case."""
        if agreeing := self.agreeing(key):
            return _plain(as_number(value)) not in agreeing
        plain = _plain(value)
        if is_off(value) or plain in self.words or (isinstance(plain, str) and _IMPLEMENTATION.search(plain)):
            return False
        if isinstance(plain, str) and _ARITHMETIC_VALUE.fullmatch(plain) and not _LABEL.search(key):
            return True
        if _IMPLEMENTATION.search(key) and isinstance(value, bool | str):
            return False
        is_a_ratio = _RATIO.search(key) and not _SCORE_SCALE.search(key) and not isinstance(value, bool)
        return may_compute(key) and not (is_a_ratio and as_number(value) == 1)


# Of every causal decoder that has its norms before attention and the MLP.
DECODER_TRAITS = Traits(
    fixed={
        r"^(is_|use_)?(causal(_mask)?|pre_?(norm|ln)|norm_first|final_(layer_?)?norm|scale_attn(_weights)?)$": (True,),
    },
    words=(
        "causal",
        "full",
        "fullattention",
        "global",
        "mha",
        "sdpa",
        "scaleddotproduct",
        "eager",
        "default",
        "standard",
        "pre",
        "prenorm",
    ),
)


def as_number(value: Any) -> Any:
    """Return the number that a string spells, as YAML leaves 5e5 a string. Return any other value unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return int(value) if value.strip().isdecimal() else float(value)
    except ValueError:
        return value


def _plain(value: Any) -> Any:
    return re.sub("[^a-z0-9]", "", value.lower()) if isinstance(value, str) else value


def snake_case(key: str) -> str:
    """Return a key in lower case, with underscores between its words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[^A-Za-z0-9]+", "_", key[:200]).lower().strip("_")
