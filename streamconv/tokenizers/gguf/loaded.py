"""A tokenizer as transformers has it once it is loaded: its tokenizer.json, as its other files change it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct

from streamconv.core.files import File
from streamconv.errors import ConfigError
from streamconv.formats.gguf.header import KeyArray
from streamconv.memory import costs, guard
from streamconv.storage.documents import read_document
from streamconv.support.text import listed
from streamconv.tokenizers.contents import ADDED_TOKENS, TOKENIZER_CONFIG, TOKENIZER_JSON
from streamconv.tokenizers.formats import hf_json
from streamconv.tokenizers.gguf.merge_order import may_repeat
from streamconv.tokenizers.tokenizer_config import CLASS, SPELLINGS, read_declared
from streamconv.tokenizers.write import Runnable

_NAMED_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class AddedEntry(Struct):
    """A token that is looked for in a text before the text is split into words."""

    content: str
    id: int | None = None  # as its file states it
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _FramingToken(Struct):
    ids: list[int]


class _TemplatePart(Struct):
    id: str


class TokenizerStep(Struct):
    """A normalizer, a pre-tokenizer or a post-processor, with the fields of every type that llama.cpp can match."""

    type: str
    normalizers: list[TokenizerStep] = []
    pretokenizers: list[TokenizerStep] = []
    processors: list[TokenizerStep] = []
    pattern: dict[str, str] = {}
    content: str = ""
    prepend: str = ""
    behavior: str = ""
    invert: bool = False
    individual_digits: bool = False
    add_prefix_space: bool = True
    use_regex: bool = True
    replacement: str = ""
    prepend_scheme: str = "always"
    split: bool = True
    single: list[dict[str, _TemplatePart]] = []
    special_tokens: dict[str, _FramingToken] = {}
    cls: tuple[str, int] | None = None
    sep: tuple[str, int] | None = None


class _BpeModel(hf_json.BpeOptions, kw_only=True):
    vocab: msgspec.Raw
    type: str | None = None
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False


class _WholeTokenizer(Struct):
    model: _BpeModel
    added_tokens: list[AddedEntry] | None = None
    normalizer: TokenizerStep | None = None
    pre_tokenizer: TokenizerStep | None = None
    post_processor: TokenizerStep | None = None


class LoadedTokenizer:
    """A BPE tokenizer's parts. `assigned` is what --set changes in its tokenizer_config.json."""

    def __init__(self, runnable: Runnable, assigned: Mapping[str, Any], rows: int) -> None:
        self.origin, self.files, self.assigned = runnable.found.origin, runnable.found.files, assigned
        self.declared = read_declared(self.files) | dict(assigned)
        self.notes: list[str] = []
        source, make = runnable.file.source, runnable.file.make
        assert isinstance(source, File)
        self.file = source
        content = hf_json.made_content(make, source)
        self.memory, self.freed = 0, len(content)  # the peak, and the part of it that is free again once this returns
        self.reserve(len(content) + costs.GGUF_WRITTEN_TOKEN * rows)
        document: _WholeTokenizer = hf_json.decode(source, content, _WholeTokenizer)
        model = document.model
        if not model.merges or bytes(memoryview(model.vocab)[:1]) != b"{":
            raise self.refusal(
                f"the tokenizer's model is {model.type or 'not BPE'}, and streamconv writes only BPE tokenizers to GGUF"
            )
        if model.continuing_subword_prefix or model.end_of_word_suffix:
            raise self.refusal("the tokenizer has a continuing_subword_prefix or an end_of_word_suffix")
        self.vocab: dict[str, int] = runnable.table or hf_json.decode(source, model.vocab, dict[str, hf_json.TokenId])
        self.merges = self._packed(model.merges)
        self.unknown, self.byte_fallback = model.unk_token, model.byte_fallback
        self.ignores_merges = model.ignore_merges
        self.normalizers = _flattened(document.normalizer)
        self.splitters = _flattened(document.pre_tokenizer)
        self.processors = _flattened(document.post_processor)

        self.added: dict[int, AddedEntry] = {}
        known, named = [*(document.added_tokens or []), *self._declared_entries()], self._named(runnable.roles)
        for key in assigned.keys() & named.keys():
            if named[key] not in self.vocab and all(entry.content != named[key] for entry in known):
                advice = f"Set {key} to a token that is in the vocabulary."
                raise ConfigError("--set", f"{named[key]} is not a token in {self.origin}", advice)
        ids = self._add([*known, *(AddedEntry(token, special=True) for token in named.values())], rows, named)
        numbers = {role: ids.get(named.get(f"{role}_token", ""), -1) for role in SPELLINGS}
        self.roles = {role: number for role, number in numbers.items() if number in self.added}

    def refusal(self, cause: str, advice: str = "") -> ConfigError:
        """Return the error for a feature that llama.cpp lacks."""
        advice = (
            advice
            or "Convert to a folder for transformers instead of GGUF, "
            "or pass a --tokenizer that does not use this feature."
        )
        return ConfigError(self.origin, f"llama.cpp would produce different token ids: {cause}", advice)

    def reserve(self, memory: int) -> None:
        """Count these bytes toward the peak `memory`, and refuse a budget that is too small for it."""
        self.memory += memory
        guard.require(self.origin, self.memory)

    def each_merge(self) -> Iterator[list[str]]:
        """Yield the two tokens of each merge. One with a space in a token is never used, as spaces are respelled."""
        return (pair for merge in self.merges if len(pair := merge.split(" ")) == 2)

    def has_class(self, *names: str) -> bool:
        """Return whether tokenizer_config.json names one of these classes, or its fast twin."""
        return str(self.declared.get(CLASS)).removesuffix("Fast") in names

    def framing(self) -> dict[str, int]:
        """Return the ids that go around every text: "bos" before it and "eos" after it, where there is one."""
        sides: dict[str, list[int]] = {"bos": [], "eos": []}
        for step in self.processors:
            if step.cls and step.sep:
                sides["bos"].append(step.cls[1])
                sides["eos"].append(step.sep[1])
            side = sides["bos"]
            for part in step.single:
                if "SpecialToken" not in part:
                    side = sides["eos"]
                elif token := step.special_tokens.get(part["SpecialToken"].id):
                    side += token.ids
        for role in sides:
            key = f"add_{role}_token"
            wanted = self.declared.get(key)
            if key in self.assigned and wanted and role not in self.roles:
                cause = f"{key} is true, but the tokenizer has no {role}_token"
                raise ConfigError("--set", cause, f"Also add --set {TOKENIZER_CONFIG}:{role}_token=TOKEN")
            if key in self.assigned:
                sides[role] = [self.roles[role]] if wanted else []
            elif wanted is not None and wanted != bool(sides[role]) and self.has_class("LlamaTokenizer"):
                self.notes.append(
                    f"{TOKENIZER_CONFIG} and {TOKENIZER_JSON} disagree on {key}; {TOKENIZER_JSON} was followed, as in "
                    "transformers 5. To match transformers 4, add --set "
                    f"{TOKENIZER_CONFIG}:{key}={str(wanted).lower()}"
                )
            if len(sides[role]) > 1:
                raise self.refusal("the tokenizer's post-processor adds more than one token before or after a text")
        return {role: ids[0] for role, ids in sides.items() if ids}

    def _packed(self, merges: msgspec.Raw) -> KeyArray:
        """The merges as "a b". The tokenizers package goes by the last copy of one, and llama.cpp by the first."""
        is_ordered, last = True, 0

        def checked(batch: list[tuple[str, str]]) -> Iterator[str]:
            nonlocal is_ordered, last
            made: list[Any] = list(map(self.vocab.get, map("".join, batch)))
            if None in made:
                raise hf_json.unknown_merge(self.file, *batch[made.index(None)])
            is_ordered, last = is_ordered and made[0] >= last and made == sorted(made), made[-1]
            return map(" ".join, batch)

        packed = KeyArray.of_strings(chain.from_iterable(map(checked, hf_json.merge_batches(self.file, merges))))
        # In the order of the tokens that they make, no other token's merge lies between two copies.
        if is_ordered or not may_repeat(self.vocab, packed):
            return packed
        self.reserve(costs.HF_TOKEN * len(packed))
        places = {merge: place for place, merge in enumerate(packed)}
        return packed if len(places) == len(packed) else KeyArray.of_strings(sorted(places, key=places.__getitem__))

    def _declared_entries(self) -> Iterator[AddedEntry]:
        """The added tokens of the files other than tokenizer.json, in the order in which transformers adds them."""
        try:
            if "added_tokens_decoder" in self.declared:
                by_id = msgspec.convert(self.declared["added_tokens_decoder"], dict[int, AddedEntry], str_keys=True)
            else:
                table = read_document(self.files[ADDED_TOKENS]) if ADDED_TOKENS in self.files else {}
                by_id = {number: AddedEntry(token) for token, number in msgspec.convert(table, dict[str, int]).items()}
        except msgspec.ValidationError as error:
            cause = f"the tokenizer's added tokens are malformed: {error}"
            raise ConfigError(self.origin, cause, f"Fix them in {TOKENIZER_CONFIG} or {ADDED_TOKENS}.") from None
        yield from (msgspec.structs.replace(by_id[number], id=number) for number in sorted(by_id))

    def _named(self, roles: Mapping[str, str]) -> dict[str, str]:
        """The special tokens that the configs name, by key, in the order in which transformers adds them."""
        values = {f"{role}_token": self.declared.get(f"{role}_token", roles.get(role)) for role in _NAMED_ROLES}
        for key in ("additional_special_tokens", "extra_special_tokens"):
            several = self.declared.get(key) or []
            if not isinstance(several, list):
                several = several.values() if isinstance(several, dict) else [several]
            values |= {f"{key}.{place}": value for place, value in enumerate(several)}
        named: dict[str, Any] = {key: v.get("content") if isinstance(v, dict) else v for key, v in values.items() if v}
        if wrong := [key for key, token in named.items() if not isinstance(token, str)]:
            raise ConfigError(self.origin, f"the tokenizer's {wrong[0]} is not a string", f"Fix {TOKENIZER_CONFIG}.")
        return named

    def _add(self, entries: list[AddedEntry], rows: int, named: Mapping[str, str]) -> dict[str, int]:
        """Number the tokens as the tokenizers package does: a new one gets the next id, whatever its file states."""
        ids: dict[str, int] = {}
        following, moved = len(self.vocab), list[str]()
        for entry in entries:
            number = ids.setdefault(entry.content, self.vocab.get(entry.content, following))
            following = max(following, number + 1)
            if entry.id not in (None, number):
                moved.append(entry.content)
                if entry.id is not None and entry.id < rows <= number:
                    cause = (
                        f"the tokenizer's files say that {entry.content} has id {entry.id:,}, "
                        f"but transformers would assign it id {number:,}, which is outside the embedding"
                    )
                    raise ConfigError(
                        self.origin, cause, f"Pass a --tokenizer whose {TOKENIZER_JSON} contains that token."
                    )
            if number < rows and entry.content:
                if entry.id is None and number in self.added:
                    self.added[number].special = True
                else:
                    self.added[number] = entry
        if moved:
            self.notes.append(
                "These tokens get the ids that transformers assigns, "
                f"which differ from those in the tokenizer's files: {listed(moved)}"
            )
        if beyond := [token for token, number in ids.items() if number >= rows and token != named.get("pad_token")]:
            self.notes.append(
                f"These tokens were left out, because the embedding has only {rows:,} rows: {listed(beyond)}"
            )
        return ids


def _flattened(step: TokenizerStep | None) -> list[TokenizerStep]:
    if step is None or step.type != "Sequence":
        return [step] if step else []
    return [inner for each in (*step.normalizers, *step.pretokenizers, *step.processors) for inner in _flattened(each)]
