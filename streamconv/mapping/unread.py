"""Config keys that are set, that no rule reads, and that may change what the model computes.

Trainers keep a model's keys among dozens of others, which cannot all be listed. So a key is judged by its words: it
counts if one of them belongs to a model's arithmetic and none belongs to training.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

from msgspec import UNSET

from streamconv.architectures import members
from streamconv.architectures.tables import Activation, activation_name
from streamconv.core.checkpoint import ConfigSource
from streamconv.core.config import Basis, Config
from streamconv.errors import ConfigError
from streamconv.mapping.relatives import lost_values
from streamconv.mapping.requirements import unmet_requirements
from streamconv.mapping.rules import Layout
from streamconv.mapping.values import SECTIONS, Statements, as_number
from streamconv.support.text import set_flags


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
_UNSTATED = "its default"
_DEEPEST, _MOST_KEYS = 6, 10_000


class UnreadKey(NamedTuple):
    origin: str
    path: str
    value: Any
    means: str | None  # the Hugging Face key that it seems to stand for
    needed: Any = UNSET  # the value that the layout requires of it

    def __str__(self) -> str:
        shown = f" = {self.value}" if isinstance(self.value, str | int | float) else ""
        return f"{self.path}{shown} ({self.origin})"


def may_compute(key: str) -> bool:
    """Whether a key's words say that it may change what a model computes."""
    words = _snake_case(key)
    return bool(_ARITHMETIC.search(words)) and not _TRAINING.search(words) and not _SHOWN_BY_SHAPES.search(words)


def is_of_training(key: str) -> bool:
    """Whether a key's words say that it is a trainer's, such as `lr` or `data_dir`."""
    return bool(_TRAINING.search(_snake_case(key)))


def unread_keys(
    where: object, layout: Layout, config: Config, statements: Statements, ignored: Collection[str]
) -> list[UnreadKey]:
    """A key that only says what the model does anyway, such as `activation: silu` of a Llama, is not among them."""
    read = _read_keys(layout, config)
    patterns = [*ignored, *layout.ignore, *layout.architecture.inert]
    found = known_to_compute(statements.sources, ignored)
    for key, lost in lost_values(where, layout, statements, layout.keys).items():
        spelling = layout.keys[key].key or key
        if not any(fnmatchcase(spelling, pattern) for pattern in patterns):
            found.append(UnreadKey(lost.origin, spelling, lost.value, means=None))
    for source in statements.sources:
        for path, value in islice(_entries(layout, source.values, (), read, patterns), _MOST_KEYS):
            if path[-1] in layout.unsupported and not _is_off(value):
                found.append(UnreadKey(source.origin, ".".join(path), value, _relatives_key(layout, path)))
            elif _disagrees(layout, config, path, value):
                means = _meaning(layout, path) or _relatives_key(layout, path)
                found.append(UnreadKey(source.origin, ".".join(path), value, means))
    return found


def _relatives_key(layout: Layout, path: tuple[str, ...]) -> str | None:
    """The key, if setting it would make the model another member of the family."""
    architecture = layout.architecture
    others = (member for member in members(architecture) if member.weights.keys() <= architecture.weights.keys())
    return path[-1] if any(path[-1] in member.fields for member in others) else None


def known_to_compute(sources: Sequence[ConfigSource], ignored: Collection[str]) -> list[UnreadKey]:
    """The settings that the source's format has judged, with no need of their words."""
    return [
        UnreadKey(source.origin, key, value if isinstance(value, int | float) else str(value), means=None)
        for source in sources
        for key, value in source.unread.items()
        if not any(fnmatchcase(key, pattern) for pattern in ignored)
    ]


def ruling_out(
    layout: Layout, weights: Collection[str], statements: Statements, ignored: Collection[str]
) -> list[UnreadKey]:
    """The keys that lack the value which the layout requires, of a source with these kinds of weight."""
    return [
        UnreadKey(unmet.origin or _UNSTATED, unmet.key, str(unmet.value), means=None, needed=unmet.needed)
        for unmet in unmet_requirements(layout, weights, statements)
        if not any(fnmatchcase(unmet.key, pattern) for pattern in ignored)
    ]


def require_all_read(where: object, layout: Layout, unread: Sequence[UnreadKey]) -> None:
    if not unread:
        return
    details = []
    for key in unread:
        hint = f": if that is the model's {key.means}, give --set {key.means}=VALUE" if key.means else ""
        if key.value is True and _NORMS_MINUS_ONE.search(_snake_case(key.path)):
            hint = ": if norms are stored minus one, give their rules `minus_one` in a copy of the layout"
        if key.needed is not UNSET:
            hint = f": it must be {key.needed}"
        details.append(f"{key}{hint}")
    flags = " ".join(dict.fromkeys(f"--ignore-key {key.path}" for key in unread))
    cause = f"its config sets keys that the {layout.name} layout does not read, and that may change what it computes:"
    if all(key.origin is _UNSTATED for key in unread):
        cause = f"no config gives these keys, and by their defaults {layout.name} computes another kind of model:"
        needed = set_flags({key.path: key.needed for key in unread})
        advice = (
            f"Put its {layout.config_file} beside it, or give --config. Or, if the model had these values, {needed}"
        )
        raise ConfigError(where, cause, advice, details)
    if all(key.path in layout.requires for key in unread):
        cause = f"its config has values with which {layout.name} computes another kind of model:"
    advice = (
        f"Without them it would be another {layout.architecture.model_class}. --from none writes plain tensors. "
        f"Only if the model's code makes no use of them, give {flags}"
    )
    raise ConfigError(where, cause, advice, details)


def _read_keys(layout: Layout, config: Config) -> set[str]:
    architecture = layout.architecture
    read = {*architecture.fields, *architecture.derived, *layout.switches}
    for key, rule in layout.keys.items():
        read.update(filter(None, (f"{rule.within}.{rule.key}" if rule.within else rule.key, *rule.also)))
        read.update(rule.written)
        if config.get(key):
            read.update(spelling for spellings in rule.entries.values() for spelling in spellings)
    return read


def _entries(
    layout: Layout, table: dict[Any, Any], path: tuple[str, ...], read: set[str], ignored: list[str]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every unread key, at any depth, with its value. A table is given before its entries, so that it counts."""
    is_section = not path or (len(path) == 1 and path[0] in SECTIONS)
    for key, value in (layout.architecture.normalised(table) if is_section else table).items():
        own = (*path, str(key))
        if (key if is_section else ".".join(own[-2:])) in read:
            continue
        if any(fnmatchcase(name, pattern) for name in (own[-1], ".".join(own)) for pattern in ignored):
            continue
        if not isinstance(value, dict) or own[-1] in layout.unsupported:
            yield own, value
        elif len(own) < _DEEPEST:
            if _TRAINING.search(_snake_case(own[-1])):
                value = {name: inner for name, inner in value.items() if _is_only_a_models(name, inner)}
            yield own, None
            yield from _entries(layout, value, own, read, ignored)


def _is_only_a_models(key: object, value: Any) -> bool:
    """Whether an entry counts even among a trainer's settings, where `eps` or `window` would be the trainer's."""
    return (key in SECTIONS and isinstance(value, dict)) or bool(_OF_NO_TRAINER.search(_snake_case(str(key))))


def _disagrees(layout: Layout, config: Config, path: tuple[str, ...], value: Any) -> bool:
    key = _key_of(path)
    meant = _meaning(layout, path)
    if value is None or (_TRAINING.search(_snake_case(path[-1])) and meant != "rope_theta"):  # which only a model has
        return False
    if meant and config.basis(meant) is Basis.SET:
        return False
    if key in ("eps", "epsilon") and meant and config.basis(meant) is Basis.READ:
        return False  # the norms' has a key of its own, so this is the optimizer's
    if meant and meant in config and not isinstance(value, bool):
        is_activation = layout.architecture.fields[meant].type is Activation
        return bool(config[meant] != (activation_name(str(value)) if is_activation else as_number(value)))
    if value is True and _NORMS_MINUS_ONE.search(key) and any(rule.minus_one for rule in layout.rules):
        return False
    architecture, plain = layout.architecture, _plain(value)
    for pattern, agreeing in architecture.traits.items():
        if re.search(pattern, key):
            return _plain(as_number(value)) not in agreeing
    if _is_off(value) or plain in architecture.words or (isinstance(plain, str) and _IMPLEMENTATION.search(plain)):
        return False
    if isinstance(plain, str) and _ARITHMETIC_VALUE.fullmatch(plain) and not _LABEL.search(key):
        return True
    if _IMPLEMENTATION.search(key) and isinstance(value, bool | str):
        return False
    if _RATIO.search(key) and not _SCORE_SCALE.search(key) and not isinstance(value, bool) and as_number(value) == 1:
        return False
    return may_compute(key)


def _key_of(path: tuple[str, ...]) -> str:
    """The key's words, after those of the tables around it that are about arithmetic: `rope_base` for rope.base."""
    with_its_table = "_".join(map(_snake_case, path[-2:]))
    if may_compute(with_its_table) and not any(map(may_compute, path)):  # neither word alone, as in attention.type
        return with_its_table
    return "_".join(map(_snake_case, [*filter(may_compute, path[:-1]), path[-1]]))


def _meaning(layout: Layout, path: tuple[str, ...]) -> str | None:
    for name, field in layout.architecture.fields.items():
        if field.computes and (path[-1] == name or (field.lookalike and re.search(field.lookalike, _key_of(path)))):
            return name
    return None


def _is_off(value: Any) -> bool:
    return (value.strip().lower() if isinstance(value, str) else value) in _OFF


def _plain(value: Any) -> Any:
    return re.sub("[^a-z0-9]", "", value.lower()) if isinstance(value, str) else value


def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[^A-Za-z0-9]+", "_", key[:200]).lower().strip("_")
