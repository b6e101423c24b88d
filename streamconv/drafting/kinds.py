"""Group a checkpoint's tensors into kinds, each of which needs one rule: `blocks.{i}.attn.qkv`, in every layer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from streamconv.architectures.moe import EXPERT
from streamconv.core.names import LAYER, Template
from streamconv.core.tensors import Tensor
from streamconv.core.views import Shape

_NUMBER = re.compile(r"(?<![0-9])(?:0|[1-9][0-9]{0,8})(?![0-9])")
_OF_A_HEAD = re.compile(rf"(?i)heads?[._/]?\{{{EXPERT}\}}.*(weight|kernel|w)$")
_Items = dict[int, dict[str, Shape]]  # by a number in the names, and then by the text after it
_Lists = dict[str, _Items]  # by the text before that number


class TensorKind(NamedTuple):
    """The tensors whose names differ only in their layer and their expert."""

    stored: Template
    shape: Shape  # of one layer's tensor
    layers: frozenset[int]  # that have it; none if it is outside the layers
    is_stacked: bool = False  # one tensor holds all the layers, along its first axis


def groupings(shapes: Mapping[str, Shape]) -> Iterator[list[TensorKind]]:
    """Yield the kinds under each way to find the layers, in the order in which the model probably defines them."""
    if list(shapes) == sorted(shapes):  # as safetensors sorts them, which puts `w10` before `w2`
        shapes = {name: shapes[name] for name in sorted(shapes, key=lambda name: _NUMBER.sub(_padded, name))}
    lists = _lists(shapes)
    from_zero = {prefix: items for prefix, items in lists.items() if 0 in items}  # unlike `norm1` and `norm2`
    for prefixes in filter(None, dict.fromkeys(tuple(_lists_of_layers(each)) for each in (from_zero, lists))):
        yield _by_name(shapes, {prefix: lists[prefix] for prefix in prefixes})
    # Only a stack of layers makes a tensor of three axes out of a matrix.
    for count in {shape[0] for shape in shapes.values() if len(shape) > 2}:
        if sum(shape[:1] == (count,) for shape in shapes.values()) * 2 > len(shapes):
            yield [_in_a_stack(name, shape, count) for name, shape in shapes.items()]


def unnumberable_layer(shapes: Mapping[str, Shape]) -> str | None:
    """Return how the first layer's names begin, such as `blocks.00`, if the numbers have gaps or leading zeros."""
    numbered: dict[str, set[str]] = defaultdict(set)
    for name in shapes:
        if found := re.search("[0-9]{1,9}", name):
            numbered[name[: found.start()]].add(found[0])
    prefix = max(numbered, key=lambda prefix: len(numbered[prefix]), default=None)
    if prefix is None or len(numbered[prefix]) < 2:
        return None
    has_leading_zeros = not all(map(_NUMBER.fullmatch, numbered[prefix]))
    return prefix + min(numbered[prefix], key=int) if has_leading_zeros or prefix not in _lists(shapes) else None


def module_for_each_head(kinds: Iterable[TensorKind]) -> TensorKind | None:
    """Return a kind such as `blocks.{i}.heads.{e}.key.weight`, in which the heads look like experts."""
    return next((kind for kind in kinds if _OF_A_HEAD.search(kind.stored.text)), None)


def first_of(stored: Template, tensors: Mapping[str, Tensor]) -> Tensor:
    """Return the first tensor of the kind with this name."""
    return next(tensor for name, tensor in tensors.items() if stored.numbers_in(name) is not None)


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(9)


def _lists(shapes: Mapping[str, Shape]) -> _Lists:
    """Return every place in the names at which the numbers count without a gap, with the items that are alike."""
    lists: _Lists = defaultdict(lambda: defaultdict(dict))
    for name, shape in shapes.items():
        for found in _NUMBER.finditer(name):
            lists[name[: found.start()]][int(found[0])][name[found.end() :]] = shape
    lists = {prefix: _like_the_largest(items) for prefix, items in lists.items()}
    return {prefix: items for prefix, items in lists.items() if max(items) - min(items) == len(items) - 1}


def _like_the_largest(items: _Items) -> _Items:
    """Leave out what an `nn.Sequential` has before and after its layers, such as the embedding and the head."""
    largest = max(items.values(), key=len)
    alike = [number for number, item in items.items() if not item.items().isdisjoint(largest.items())]
    first, last = min(alike), max(alike)
    return {number: item for number, item in items.items() if first <= number <= last}


def _lists_of_layers(lists: _Lists) -> list[str]:
    """Return the list with the most repeated tensors, and any of its length beside it, as in `attn.3` and `mlp.3`."""

    def repeats(prefix: str) -> int:
        entries = [entry for item in lists[prefix].values() for entry in item.items()]
        return len(entries) - len(set(entries))

    lists = {prefix: items for prefix, items in lists.items() if "expert" not in prefix.lower()}
    if not lists:
        return []
    main = max(lists, key=lambda prefix: (repeats(prefix), sum(map(len, lists[prefix].values()))))
    alike = (prefix for prefix, items in lists.items() if len(items) == len(lists[main]) and repeats(prefix))
    return _outermost([main, *(prefix for prefix in alike if not main.startswith(prefix))])


def _outermost(prefixes: Iterable[str]) -> list[str]:
    outer: list[str] = []
    for prefix in sorted(prefixes, key=len):
        if not any(_split(prefix, [each]) for each in outer):
            outer.append(prefix)
    return outer


def _split(name: str, prefixes: Iterable[str]) -> tuple[str, int, str] | None:
    """Return the name's prefix among these, the number after it and the rest."""
    for prefix in prefixes:
        if name.startswith(prefix) and (found := _NUMBER.match(name, len(prefix))):
            return prefix, int(found[0]), name[found.end() :]
    return None


def _by_name(shapes: Mapping[str, Shape], lists: _Lists) -> list[TensorKind]:
    layers: dict[str, set[int]] = {}
    kinds: dict[str, Shape] = {}
    firsts = {prefix: min(items) for prefix, items in lists.items()}
    for name, shape in shapes.items():
        text, own = name, []
        if (parts := _split(name, lists)) and parts[1] in lists[parts[0]]:
            prefix, number, rest = parts
            index = f"{LAYER}+{firsts[prefix]}" if firsts[prefix] else LAYER
            text, own = f"{prefix}{{{index}}}{rest}", [number - firsts[prefix]]
        kinds.setdefault(text, shape)
        layers.setdefault(text, set()).update(own)
    of_experts = _outermost(_lists_of_experts({text: kinds[text] for text in kinds if layers[text]}))
    found: dict[Template, TensorKind] = {}
    for text, shape in kinds.items():
        parts = _split(text, of_experts)
        stored = Template(f"{parts[0]}{{{EXPERT}}}{parts[2]}" if parts else text)
        found.setdefault(stored, TensorKind(stored, shape, frozenset(layers[text])))
    return list(found.values())


def _lists_of_experts(shapes: Mapping[str, Shape]) -> Iterator[str]:
    """Yield the lists whose items are alike and have a matrix each way. An `nn.Sequential`'s items are not alike."""
    for prefix, items in _lists(shapes).items():
        first = items.get(0, {})
        matrices = [shape for shape in first.values() if len(shape) > 1]
        are_alike = len(items) > 1 and all(item == first for item in items.values())
        if are_alike and (len(matrices) > 1 or "expert" in prefix.lower()):
            yield prefix


def _in_a_stack(name: str, shape: Shape, count: int) -> TensorKind:
    if len(shape) > 1 and shape[0] == count:
        return TensorKind(Template(name), shape[1:], frozenset(range(count)), is_stacked=True)
    return TensorKind(Template(name), shape, frozenset())
