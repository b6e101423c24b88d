"""Read configs that are in a layout's keys into values under Hugging Face's keys, with their defaults."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import dropwhile, product
from types import NoneType
from typing import Any, NamedTuple, get_args

from msgspec import UNSET
from msgspec.structs import replace

from streamconv.architectures import relatives_fields
from streamconv.architectures.base import Count, Field
from streamconv.architectures.key_words import snake_case
from streamconv.core.checkpoint import ConfigSource
from streamconv.core.config import PLACEHOLDER, Basis, Config, Value, as_set
from streamconv.core.names import LAYER, is_matched
from streamconv.errors import ConfigError
from streamconv.layout.config.overrides import overridden
from streamconv.layout.config.value_forms import coerce, in_hf_form
from streamconv.layout.schema import Dialect, KeyRule, Layout
from streamconv.support.text import set_arguments

# Where a trainer's config keeps the model's keys. One may be in another, as nanotron has model.model_config.
SECTIONS = ("model", "model_args", "model_config", "model_cfg", "model_kwargs", "model_params", "init_args", "config")
DEEPEST_SECTION = 3
_MODELS_TABLE = re.compile(
    r"(arch(itecture)?|att(n|ention)|rope|rotary|position_embedding|(rms_?|layer_?)?norm(alization)?|misc)(_config)?"
)
# Keys by which Hydra, mmengine and their like take further values from other files. The second kind must name a file.
_INHERITS = re.compile(r"_*(defaults|base|extends?|inherits?(_from)?|includes?|imports?)_*", re.IGNORECASE)
_MAY_INHERIT = re.compile(r"_*((base|parent|model|default)_?)?(config|cfg|from)?s?(_file|_path)?_*", re.IGNORECASE)
_CONFIG_FILE = re.compile(r"\.(ya?ml|json|toml)\b")


class ConfigInputs(NamedTuple):
    """Everything that gives values for a model's config: files, the checkpoint itself, and --set."""

    sources: Sequence[ConfigSource]  # earlier ones win
    saved: Sequence[ConfigSource]  # those of them that are in the checkpoint itself
    overrides: Mapping[str, Any]
    ignored: Collection[str] = ()  # the patterns of --ignore-key

    @property
    def with_set(self) -> list[ConfigSource]:
        return [ConfigSource("--set", dict(self.overrides)), *self.sources]


def read_config(where: object, layout: Layout, inputs: ConfigInputs) -> Config:
    """Return the config that the inputs and the layout's defaults give, before any value is inferred from tensors."""
    architecture, fields = layout.architecture, layout.architecture.fields
    overrides = {architecture.own_name(path): value for path, value in inputs.overrides.items()}
    entries = read_values(where, layout, inputs._replace(overrides=overrides), fields)
    spellings = {key: rule.key for key, rule in layout.keys.items() if rule.key}
    hints = {key: rule.ask for key, rule in layout.keys.items() if rule.ask and key in fields}
    if heir := _inheriting(inputs.sources):
        unsaid = [key for key in spellings if key in fields and fields[key].computes]
        hints |= dict.fromkeys(
            unsaid, f"{heir.origin} inherits values from another file, which streamconv does not read"
        )
        entries = {key: each for key, each in entries.items() if key not in unsaid or each.basis is not Basis.ASSUMED}
    config = Config(str(where), entries, spellings, hints, architecture.computing)
    starts = {key: rule.start for key, rule in layout.keys.items() if rule.start and config.get(key) is None}
    taken = {*fields, *layout.keys, *layout.switches}  # a relative's key is judged as a config's is
    taken.update(key for key in relatives_fields(architecture) if overrides.get(key) is None)  # off, as it is here
    rest = {path: value for path, value in overrides.items() if path not in taken}
    changed = architecture.normalised(overridden(config.values | starts, rest, fields))
    return config.with_values(
        {key: _as_set(key, value, fields[key]) for key, value in changed.items() if key in fields}
    )


def read_values(where: object, layout: Layout, inputs: ConfigInputs, fields: Mapping[str, Field]) -> dict[str, Value]:
    """Return the value of each of these fields that --set gives whole, that a config states, or that has a default."""
    architecture = layout.architecture
    sections = [replace(s, values=architecture.normalised(s.values)) for s in sections_of(inputs.sources)]
    defaults = _Defaults(
        layout=layout,
        dialect=_dialect(layout, inputs),
        has_config=has_trainers_config(layout, inputs.sources),
        from_transformers=is_from_transformers(layout, sections),
    )
    has_own_config = has_trainers_config(layout, [source for source in inputs.sources if not source.is_a_bases])
    overrides = architecture.normalised({key: value for key, value in inputs.overrides.items() if key in fields})
    taken = [*layout.own_keys, *layout.ignore, *(_within_a_section(pattern) for pattern in inputs.ignored)]
    entries = {}
    for key, field in fields.items():
        if key in overrides:
            entries[key] = _as_set(key, overrides[key], field)
            continue
        is_partly_set = any(path.startswith(f"{key}.") for path in inputs.overrides)
        rule = layout.keys.get(key, KeyRule())
        must_agree = field.computes and not is_partly_set
        # A fine-tune computes what its trainer's code does. nanoGPT runs GPT-2's weights with another GELU.
        is_the_trainers = has_own_config and field.computes and defaults.is_the_trainers(key)
        among = [section for section in sections if not (is_the_trainers and section.is_a_bases)]
        stated = _read_value(where, key, field, partial(_stated, key, field, rule), among, must_agree=must_agree)
        if not stated and not (layout.is_hf and defaults.from_transformers):  # which reads no other spelling
            commonly = partial(_commonly_spelled, key, field, taken)
            stated = _read_value(where, key, field, commonly, among, must_agree=must_agree)
        if entry := stated or defaults.value(key, field):
            entries[key] = entry
    return entries


def _commonly_spelled(key: str, field: Field, taken: Collection[str], sections: list[ConfigSource]) -> Iterator[Value]:
    """The valid values under a common spelling of the key, apart from those that match a pattern in `taken`.

    An entry of one of the model's own tables counts with or without the table's name: `rope: {base: 1e4}` is
    rope_base, and `attention: {n_heads: 8}` is n_heads.
    """
    for pattern, section in product(field.spellings, sections):
        for spelling, stated in _with_entries(section.values):
            names = (spelling, spelling.rpartition(".")[2])
            is_its_spelling = any(re.fullmatch(pattern, snake_case(name)) for name in names)
            if stated is None or not is_its_spelling or is_matched(spelling, taken):
                continue
            origin = f"{section.origin}, {spelling}"
            with suppress(ConfigError):  # it stays unread, as does `${heads}` that its trainer would fill in
                if (value := field.from_spelling(stated)) is not UNSET:
                    yield Value(coerce(key, value, field.type, origin), origin, spelling=spelling)


def _within_a_section(path: str) -> str:
    return ".".join(dropwhile(SECTIONS.__contains__, path.split(".")))


def _with_entries(table: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if not isinstance(value, dict):
            yield str(key), value
        elif _MODELS_TABLE.fullmatch(snake_case(str(key))):
            yield from ((f"{key}.{entry}", inner) for entry, inner in value.items())


def has_trainers_config(layout: Layout, sources: Sequence[ConfigSource]) -> bool:
    """Return whether the sources have the trainer's own, complete config. Only there does an absent key mean its
    default.

    Such a config is in the layout's own keys, gives the model's width and depth, and inherits from no other file.
    """
    architecture, stated = layout.architecture, keys_in(sources)
    own_keys = {rule.key for key, rule in layout.keys.items() if rule.key not in (None, key)}
    sizes = {
        key: layout.keys[key] for key in (architecture.width_key, architecture.counts[LAYER]) if key in layout.keys
    }
    spellings = ({key, rule.key, rule.within, *rule.also} for key, rule in sizes.items() if rule.key)
    return bool(own_keys & stated) and all(each & stated for each in spellings) and not _inheriting(sources)


def _inheriting(sources: Sequence[ConfigSource]) -> ConfigSource | None:
    """The first config file that takes values from another. What a checkpoint holds has been put together already."""
    files = [source for source in sources if source.saved_under is None]
    return next((each for each in sections_of(files) if any(map(_inherits, each.values, each.values.values()))), None)


def _inherits(key: object, value: Any) -> bool:
    entries = [each for each in (value if isinstance(value, list) else [value]) if each and each != "_self_"]
    if _INHERITS.fullmatch(str(key)):
        return any(isinstance(each, str) or (isinstance(each, dict) and isinstance(value, list)) for each in entries)
    texts = [each for each in entries if isinstance(each, str)]
    names_a_file = bool(_MAY_INHERIT.fullmatch(str(key))) and any(map(_CONFIG_FILE.search, texts))
    return names_a_file or any(text.startswith("<!inc") for text in texts)  # as a value with the tag !include is read


def is_from_transformers(layout: Layout, sections: Sequence[ConfigSource]) -> bool:
    """Return whether one of the configs is transformers' own for this architecture, by its `model_type`."""
    model_types = (layout.architecture.name, *layout.architecture.other_types)
    return any(section.values.get("model_type") in model_types for section in sections)


def _as_set(key: str, value: Any, field: Field) -> Value:
    return as_set(coerce(key, value, field.type, "--set"))


class _Defaults(NamedTuple):
    layout: Layout
    dialect: Dialect | None
    has_config: bool  # the trainer's own, without which its defaults do not apply
    from_transformers: bool

    def value(self, key: str, field: Field) -> Value | None:
        first = next(self._candidates(key, field), None)
        if first is None:
            return None
        value, origin = first
        return Value(coerce(key, value, field.type, self.layout.name), origin, Basis.ASSUMED)

    def is_the_trainers(self, key: str) -> bool:
        """Whether the layout knows what its trainer computes with, if that trainer's config lacks the key."""
        dialect, rule = self.dialect, self.layout.keys.get(key, KeyRule())
        if dialect and key in dialect.ask:
            return False
        return bool(dialect and key in dialect.defaults) or rule.default is not UNSET

    def _candidates(self, key: str, field: Field) -> Iterator[tuple[Any, str]]:
        layout, dialect, rule = self.layout, self.dialect, self.layout.keys.get(key, KeyRule())
        if dialect and key in dialect.defaults:
            yield dialect.defaults[key], f"fixed by {dialect.name}"
        is_asked_for = dialect is not None and key in dialect.ask
        if rule.default is not UNSET and not is_asked_for:
            if not rule.key:
                yield rule.default, f"fixed by {layout.name}"
            elif self.has_config:
                yield rule.default, f"the default of {layout.name}"
        if field.transformers is not UNSET and self.from_transformers and not rule.ask:
            yield field.transformers, "the default of transformers"
        # A config leaves out a table that it does not use.
        is_left_out = rule.start and (self.from_transformers or (self.has_config and not is_asked_for))
        if field.usual is not UNSET and not callable(field.usual) and (is_left_out or not rule.ask):
            yield field.usual, f"usual for {layout.architecture.name}"


def _dialect(layout: Layout, inputs: ConfigInputs) -> Dialect | None:
    """The first whose keys the configs have."""
    anywhere, saved = keys_in(inputs.sources), keys_in(inputs.saved)
    for dialect in layout.dialects:
        keys = saved if dialect.saved else anywhere
        if keys.issuperset(dialect.has) and keys.isdisjoint(dialect.lacks):
            return dialect
    return None


def _read_value(
    where: object,
    key: str,
    field: Field,
    stated_in: Callable[[list[ConfigSource]], Iterator[Value]],
    sections: list[ConfigSource],
    *,
    must_agree: bool,
) -> Value | None:
    """Return the first value that is stated. A config in the checkpoint's folder, and a binding one, must agree with
    it.
    """

    def first(among: list[ConfigSource]) -> Value | None:
        return next(stated_in(among), None)

    own = first([section for section in sections if not section.beside])
    if own and not must_agree:
        return own
    beside = first([section for section in sections if section.beside])
    binding = first([section for section in sections if section.binding and key not in section.assumed])
    for other in (binding, beside):
        if own and other and field.comparable(own.value) != field.comparable(other.value):
            cause = f"two configs disagree: {key} = {own.value} ({own.origin}), but {other.value} ({other.origin})"
            advice = f"Choose a value with --set {key}=VALUE" + ("" if binding else ", or a file with --config.")
            raise ConfigError(where, cause, advice, arguments=set_arguments({key: PLACEHOLDER}))
    return own or beside


def stated_flag(sources: Sequence[ConfigSource], key: str) -> Value | None:
    """Return the first value that the sources give for a boolean key, or None."""
    return next(_stated(key, Field(bool), KeyRule(), list(sections_of(sources))), None)


def flipped_flags(layout: Layout, sources: Sequence[ConfigSource], overrides: Mapping[str, Any]) -> frozenset[str]:
    """Return the layout's flags to which --set or a config gives another value than the usual one."""
    flipped = set()
    for flag in layout.flags:
        stated = stated_flag([ConfigSource("--set", dict(overrides)), *sources], flag)
        if stated and stated.value != layout.is_usually_on(flag):
            flipped.add(flag)
    return frozenset(flipped)


def keys_in(sources: Sequence[ConfigSource]) -> set[str]:
    """Return the sources' keys. A key saved in a checkpoint is also given with its entry, as in `model_args.bias`."""
    keys = {key for section in sections_of(sources) for key in section.values}
    return keys | {f"{each.saved_under}.{key}" for each in sources if each.saved_under for key in each.values}


def sections_of(sources: Sequence[ConfigSource], depth: int = DEEPEST_SECTION) -> Iterator[ConfigSource]:
    """Yield each source's tables of model settings, such as `model_args`, innermost first, and then the source."""
    for source in sources:
        for section in SECTIONS if depth else ():
            if isinstance(values := source.values.get(section), dict):
                inner = ConfigSource(f"{source.origin}, under {section}", values, beside=source.beside)
                yield from sections_of([inner], depth - 1)
        yield source


def _stated(key: str, field: Field, rule: KeyRule, sections: list[ConfigSource]) -> Iterator[Value]:
    for section in sections:
        yield from _of_a_preset(key, field, rule, section)
        own_table = section.values.get(rule.within) if rule.within else section.values
        others = list(rule.also)
        if key not in rule.written or "model_type" in section.values:
            others.append(key)
        for table, spelling in [(own_table, rule.key), *((section.values, other) for other in others)]:
            if not spelling or not isinstance(table, dict) or spelling not in table:
                continue
            records_none = section.binding and field.usual is None
            if _is_unset(table[spelling], field, rule) and not records_none:
                continue
            value = table[spelling]
            usual_origin = section.origin if spelling == key else f"{section.origin}, {spelling}"
            origin = section.origins.get(spelling, usual_origin)
            basis = Basis.ASSUMED if spelling in section.assumed else Basis.READ
            if spelling == rule.key and (value := in_hf_form(rule, value)) is UNSET:
                cause = f"{spelling} = {table[spelling]} cannot be expressed as a value of transformers' {key}"
                raise ConfigError(section.origin, cause, "To write plain tensors without a config, add --from none.")
            if rule.when_true is None or spelling != rule.key:
                yield Value(coerce(key, value, field.type, origin), origin, basis)
            elif coerce(spelling, value, bool, origin):
                yield _table_of_a_flag(key, field, rule, section, origin)
            else:
                yield Value(None, origin, basis)
        if rule.start and (given := _given_entries(rule, section)):
            yield Value(coerce(key, rule.start | given, field.type, section.origin), section.origin)


def _of_a_preset(key: str, field: Field, rule: KeyRule, section: ConfigSource) -> Iterator[Value]:
    if rule.preset is None:
        return
    name = str(section.values.get(rule.preset.key))
    for pattern, value in rule.preset.values.items():
        if fnmatchcase(name, pattern):
            if isinstance(value, dict):  # an empty one stands for null, which TOML lacks
                value = value | _given_entries(rule, section) if value else None
            origin = f"{section.origin}, {rule.preset.key} = {name}"
            yield Value(coerce(key, value, field.type, origin), origin, Basis.DERIVED)


def null_turns_it_off(field: Field, rule: KeyRule) -> bool:
    """Return whether null is a value of this key, as it is of a window that would otherwise have a default."""
    if field.usual is UNSET:
        return field.computes and NoneType in get_args(field.type)
    defaults = (field.transformers, rule.default, rule.ask)
    return field.usual is None and any(default not in (UNSET, None) for default in defaults)


def _is_unset(value: Any, field: Field, rule: KeyRule) -> bool:
    if value is None:
        return not null_turns_it_off(field, rule)
    return value == rule.none or (field.type is Count and value in (-1, "-1"))


def _given_entries(rule: KeyRule, section: ConfigSource) -> dict[str, Any]:
    return {
        entry: section.values[spelling]
        for entry, spellings in rule.entries.items()
        for spelling in spellings
        if section.values.get(spelling) is not None
    }


def _table_of_a_flag(key: str, field: Field, rule: KeyRule, section: ConfigSource, origin: str) -> Value:
    given = _given_entries(rule, section)
    table = coerce(key, (rule.when_true or {}) | given, field.type, origin)
    return Value(table, origin, Basis.READ if given else Basis.ASSUMED)


def lost_values(where: object, layout: Layout, inputs: ConfigInputs, keys: Collection[str]) -> dict[str, Value]:
    """Return these keys' values that only a relative of the architecture can use, such as a window for a Llama."""
    architecture = layout.architecture
    # What a relative's config.json means by its silence says nothing of this member's.
    relatives = relatives_fields(architecture)
    fields = {key: replace(field, transformers=UNSET) for key, field in relatives.items() if key in keys}
    if not fields:
        return {}
    values = read_values(where, layout, inputs, fields)
    lost = {}
    for key, field in fields.items():
        is_asked_for = key in layout.keys and layout.keys[key].ask and key not in architecture.implied
        if key not in values and is_asked_for:
            lost[key] = Value("unknown", f"no config sets it, and the {layout.name} layout has no default")
        elif key in values and values[key].value != architecture.implied.get(key, field.usual):
            lost[key] = values[key]
    return lost
