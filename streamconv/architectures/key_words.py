"""The one vocabulary for the question "does this config key change what a model computes?".

Trainers keep a model's keys among dozens of others, which cannot all be listed. So a key is judged by its words.
`classify_key` needs only the key. An architecture's `Traits` add what is known of that model, and judge a value too.
"""

from __future__ import annotations

import re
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
    r"auto_map|interleaved?|pe_type|bit(net|linear)|recurren\w+|(weight|layer)_sharing",
)
_TRAINING = _words(
    r"lr|learning|grad|grads|gradients?|optim|optimi[sz]ers?|opt|adam\w*|muon|sgd|lion|momentum|warmup|decay|ema",
    r"sched\w*|loss|losses|criterion|aux|reward|kl|dropout|pdrop|drop|noise|init|initiali[sz]\w+|std|seed",
    r"train|training|trainer|eval|evaluation|val|valid|validation|test|metrics?|callbacks?|epochs?|steps?|batch",
    r"log|logs|logger|logging|wandb|tensorboard|profil\w+|monitor|save|ckpt|checkpoint\w*|recompute|offload\w*",
    r"data|datasets?|dataloader|loader|shuffle|tokenizer|dir|path|sampl\w+|generat\w+",
    r"amp|fp8|fp16|fp32|bf16|dtype|precision|compile|ddp|bucket|memory|early|return|power|t_mult|swa_(start|freq)",
    r"cache|smoothing|rolling|print|track|unicode|text_norm\w*|selective|logits_to_keep|deepspeed|fsdp|max_norm|clip_norm|norm_clip",
)
_OF_NO_TRAINER = _words(
    r"\w*rope|rotary|yarn|alibi|softcap(ping)?|(attn|attention)_(window|type)|hidden_act|activation_f(n|unction)",
    r"[a-z]*norm_eps(ilon)?|qk_norm|zero_cent(e?red|er)",
)
# A flag with one of these words chooses how something is computed, and not what.
_IMPLEMENTATION = _words(r"fused?|fusion|flash|kernels?|triton|impl|implementation|backend")
# Values that name arithmetic, under whatever key.
_ARITHMETIC_VALUE = re.compile(
    r"\w*(glu|gelu|relu2?|silu|swish)\w{0,4}|bitnet|alibi|nope|t5|relative|sinusoidal|parallel|postnorm|sandwich|sliding\w*"
    r"|(gemma|gptneox)mlp|layernorm|rmsnorm|rope|rotary"
)
_NORMS_MINUS_ONE = _words(r"zero_cent(e?red|er)|(layer_?)?(norm)?_?1p|(unit|plus|add)_(offset|one)|minus_one")
_SCORE_SCALE = re.compile(r"(attn|attention|softmax|qk|query)_(\w+_)?(scal(e|ar|ing)|multiplier)")  # 1 is not neutral
_SHOWN_BY_SHAPES = _words(
    r"(ffn?|mlp|hidden|intermediate|vocab)_(dim_|size_)?(mult|multiplier|scale)",
    r"qkv?_bias",
    r"context_window|max_seq_len",
)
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


def means_norms_minus_one(key: str, value: Any) -> bool:
    """Return whether a setting says that the norms multiply by one plus their stored weight."""
    return value is True and bool(_NORMS_MINUS_ONE.search(snake_case(key)))


def is_off(value: Any) -> bool:
    """Return whether a value is one of the ways in which configs turn a feature off."""
    return (value.strip().lower() if isinstance(value, str) else value) in _OFF


class Traits(Struct, frozen=True):
    """What an architecture always does, in the words of other people's configs. `|` adds a member's to its parent's."""

    fixed: dict[str, tuple[Any, ...]] = {}  # a pattern for keys, and the only values that agree with the architecture
    words: tuple[str, ...] = ()  # values that agree with it under any key, in lower case and without punctuation
    inert: tuple[str, ...] = ()  # keys of its own config.json that never change its logits

    def __or__(self, other: Traits) -> Traits:
        return Traits(self.fixed | other.fixed, self.words + other.words, self.inert + other.inert)

    def contradicted_by(self, key: str, value: Any) -> bool:
        """Return whether a setting that no layout reads may describe another model. `key` is in snake case."""
        for pattern, agreeing in self.fixed.items():
            if re.search(pattern, key):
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
