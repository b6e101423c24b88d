"""Learns a class's tree of modules from a study: which tensors exist under which config, and a formula for each size.

`TreeLearner` walks the names. For each module it calls `learn_condition`, and for each axis and each stack of layers
it calls `_learn_formula`.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from streamconv.hf.catalogue.formulas import compute, is_size, key_in, kind_of, row_of, value_of
from streamconv.hf.catalogue.schema import MEMBER, Condition, Formula, ModuleNode, SizeTerm

from .study import BASE, DEFAULT, Evidence

_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]*)")
_LONGEST_SEQUENCE = 12

Presence = tuple[int, int | None, bool]  # an observation, the outermost stack's member, and whether it was so there
_STRIDE = re.compile("layer_(interval|freq)|sparse_step")
_THRESHOLD = re.compile("first_k|dense|start")

SizeSample = tuple[int, int | None, int]  # an observation, the outermost stack's member, and the size there
Monomial = tuple[tuple[str, ...], tuple[str, ...]]
_MOST_OPERANDS = 7
_MOST_CANDIDATES = 12
_DIVISORS = (1, 2, 4, 8)


class _Instance(NamedTuple):
    """One module or tensor in one observation."""

    place: int
    member: int | None
    content: Any  # a dict of children, a shape, or None for a submodel


class TreeLearner:
    """Learns the tree of one class. `guard` receives each learned formula, and may add to its `when`."""

    def __init__(self, evidence: Evidence, submodels: Collection[str], guard: Callable[[Formula], Formula]) -> None:
        self._evidence = evidence
        self._submodels = submodels
        self._guard = guard
        self._switched = {
            place
            for place, seen in enumerate(evidence.observations)
            if any(
                isinstance(value, bool) and value != evidence.values[BASE].get(key)
                for key, value in seen.settings.items()
            )
        }
        self._formulas: dict[tuple[SizeSample, ...], Formula | None] = {}
        self._conditions: dict[tuple[Presence, ...], Any] = {}

    def learn(self) -> ModuleNode:
        observations = self._evidence.observations
        return self._node(
            [_Instance(place, None, self._nested(seen.shapes)) for place, seen in enumerate(observations)]
        )

    def _nested(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        root: dict[str, Any] = {}
        for name, shape in shapes.items():
            submodel = next((submodel for submodel in self._submodels if name.startswith(f"{submodel}.")), None)
            *path, last = (submodel or name).split(".")
            branch = root
            for step in path:
                branch = branch.setdefault(step, {})
            branch[last] = None if submodel else shape
        return root

    def _node(self, instances: list[_Instance]) -> ModuleNode:
        modules = [instance for instance in instances if isinstance(instance.content, dict)]
        if not modules:
            return ModuleNode(shape=self._shape(instances))
        stems = self._stems(modules)
        held: dict[str, list[list[tuple[int | None, Any]]]] = defaultdict(lambda: [[] for _ in modules])
        for position, module in enumerate(modules):
            for step, content in module.content.items():
                numbered = _NUMBERED.fullmatch(step)
                if numbered and numbered[1] in stems:
                    held[numbered[1] + MEMBER][position].append((int(numbered[2]), content))
                else:
                    held[step][position].append((None, content))
        children = {key: self._child(key, modules, contents) for key, contents in held.items()}
        together = defaultdict(list)
        for key, contents in held.items():
            if children[key].present is not None:
                together[tuple(map(bool, contents))].append(key)
        for bundle, keys in enumerate((keys for keys in together.values() if len(keys) > 1), 1):
            children |= {key: replace(children[key], bundle=bundle) for key in keys}
        return ModuleNode(children=children)

    def _child(self, key: str, parents: list[_Instance], contents: list[list[tuple[int | None, Any]]]) -> ModuleNode:
        pairs = list(zip(parents, contents, strict=True))
        node = self._node(
            [
                _Instance(parent.place, number if parent.member is None else parent.member, content)
                for parent, found in pairs
                for number, content in found
            ]
        )
        sightings = tuple(dict.fromkeys((parent.place, parent.member, bool(found)) for parent, found in pairs))
        if sightings not in self._conditions:
            self._conditions[sightings] = learn_condition(self._evidence, list(sightings))
        node = replace(node, present=self._conditions[sightings])
        if node.present is not None and any(parent.member for parent in parents):
            outcomes = {(place, there) for place, _, there in sightings}
            node = replace(node, uniform=len(outcomes) == len({place for place, _ in outcomes}))
        if not key.endswith(MEMBER):
            return node
        if any(found and max(number for number, _ in found) >= len(found) for found in contents):
            return replace(node, gaps=True)
        counts = [(parent.place, parent.member, len(found)) for parent, found in pairs if found]
        return replace(node, count=self._unvaried_count(counts) or self._formula(counts))

    def _unvaried_count(self, counts: list[SizeSample]) -> Formula | None:
        """A count of layers that cannot change alone, as GPT-Neo's cannot, is still known by its name and value."""
        lengths = {length for *_, length in counts}
        keys = [
            key for key, value in self._evidence.unvaried.items() if key.endswith("layers") and [value] == [*lengths]
        ]
        return Formula((SizeTerm(1, 1, (keys[0],), ()),)) if len(keys) == 1 and min(lengths) > 4 else None

    def _stems(self, modules: list[_Instance]) -> set[str]:
        """What comes before the number in the names of a stack's members: nothing, or such as `expert_`."""
        numbers: dict[str, set[frozenset[int]]] = defaultdict(set)
        for steps in {tuple(module.content) for module in modules}:
            here = defaultdict(set)
            for numbered in filter(None, map(_NUMBERED.fullmatch, steps)):
                here[numbered[1]].add(int(numbered[2]))
            for stem, found in here.items():
                numbers[stem].add(frozenset(found))
        stems = {stem for stem, sets in numbers.items() if len(sets) > 2}
        if "" in numbers and not self._is_sequence(modules, numbers[""]):
            stems.add("")
        return stems

    def _is_sequence(self, modules: list[_Instance], sets: set[frozenset[int]]) -> bool:
        """Whether numbers name the fixed steps of a module, as in `mlp.0` and `mlp.2`, and count nothing."""
        unswitched = [module for module in modules if module.place not in self._switched]
        usual = {frozenset(step for step in module.content if step.isdigit()) for module in unswitched} - {frozenset()}
        if len(usual) > 1 or (len(sets) > 1 and not usual):
            return False
        numbers = frozenset().union(*sets)
        near = range(len(numbers) - 1, len(numbers) + 2)
        if len(numbers) > _LONGEST_SEQUENCE or any(value in near for value in self._unvaried_lengths()):
            return False
        members = [content for step, content in modules[0].content.items() if step.isdigit()]
        kinds = {tuple(member) if isinstance(member, dict) else None for member in members}
        return len(kinds) > 1 or max(numbers) >= len(numbers)

    def _unvaried_lengths(self) -> list[float]:
        return [len(value) if isinstance(value, list) else value for value in self._evidence.unvaried.values()]

    def _shape(self, tensors: list[_Instance]) -> tuple[Formula | None, ...] | None:
        if any(tensor.content is None for tensor in tensors) or len({len(tensor.content) for tensor in tensors}) > 1:
            return None
        return tuple(
            self._formula([(tensor.place, tensor.member, tensor.content[axis]) for tensor in tensors])
            for axis in range(len(tensors[0].content))
        )

    def _formula(self, samples: list[SizeSample]) -> Formula | None:
        by_place = {(place, size) for place, _, size in samples}
        if len(by_place) == len({place for place, _ in by_place}):
            samples = [(place, None, size) for place, _, size in samples]
        distinct = tuple(dict.fromkeys(samples))
        if distinct not in self._formulas:
            formula = _learn_formula(self._evidence, distinct)
            self._formulas[distinct] = formula and self._guard(formula)
        return self._formulas[distinct]


def learn_condition(evidence: Evidence, sightings: list[Presence]) -> Condition | None:
    """Learn which config keys decide whether a tensor exists or is tied. Return None if it always was."""
    if all(there for *_, there in sightings):
        return None
    sightings = list(dict.fromkeys(sightings))
    operands = _deciding_keys(evidence, sightings)
    undecided = _undecided(evidence, operands, sightings)
    for layer_operand in _layer_operands(evidence, operands) if undecided else ():
        replaced = () if layer_operand.startswith("i>=") else (key_in(layer_operand),)
        tried = (*(operand for operand in operands if operand not in replaced), layer_operand)
        remaining = _undecided(evidence, tried, sightings)
        if remaining < undecided and (layer_operand != "i==0" or (not remaining and _varies_at_full_depth(sightings))):
            operands, undecided = tried, remaining
    if any(operand.startswith("i>=") for operand in operands):  # a shallow model cannot show a stride
        strides = {key for key in evidence.read if _STRIDE.search(key) and type(evidence.values[BASE].get(key)) is int}
        operands += tuple(sorted(strides - set(operands)))
        sightings = [seen for seen in sightings if all(evidence.lookups[seen[0]](key) == 1 for key in strides)]
    table = _table(evidence, operands, sightings)
    rows = {row: outcomes[0] for row, outcomes in sorted(table.items()) if len(set(outcomes)) == 1 and "?" not in row}
    return Condition(operands, rows) if rows else Condition()


def _varies_at_full_depth(sightings: list[Presence]) -> bool:
    """In a model of two layers, "the first" cannot be told from "all but the last"."""
    return len({there for place, _, there in sightings if place == DEFAULT}) > 1


def _deciding_keys(evidence: Evidence, sightings: list[Presence]) -> tuple[str, ...]:
    outcomes: dict[int, dict[int | None, set[bool]]] = defaultdict(lambda: defaultdict(set))
    for place, member, there in sightings:
        outcomes[place][member].add(there)
    keys = set()
    for before, after in evidence.steps:
        if before in outcomes and after in outcomes:
            old, new = outcomes[before], outcomes[after]
            if any(old[member] != new[member] for member in old.keys() & new.keys()):
                keys |= set(evidence.observations[after].change)
    return tuple(sorted(keys))


def _layer_operands(evidence: Evidence, keys: tuple[str, ...]) -> list[str]:
    """Operands that may tell one layer from another."""
    layer_operands = []
    for key in keys:
        value = evidence.values[BASE].get(key)
        if isinstance(value, list) and value and all(isinstance(item, str) or item in (0, 1) for item in value):
            layer_operands.append(f"{key}[i]")
        elif isinstance(value, list) and re.search("layer|ind", key):
            layer_operands.append(f"i in {key}")
        elif type(value) is int and _THRESHOLD.search(key):
            layer_operands.append(f"i>={key}")
    return [*layer_operands, "i==0"]


def _table(evidence: Evidence, operands: tuple[str, ...], sightings: list[Presence]) -> dict[str, list[bool]]:
    table = defaultdict(list)
    for place, member, there in sightings:
        table[row_of(operands, evidence.lookups[place], member)].append(there)
    return table


def _undecided(evidence: Evidence, operands: tuple[str, ...], sightings: list[Presence]) -> int:
    """Count the sightings that these operands leave undecided."""
    table = _table(evidence, operands, sightings)
    return sum(len(outcomes) for row, outcomes in table.items() if len(set(outcomes)) > 1 or "?" in row)


def _learn_formula(evidence: Evidence, samples: tuple[SizeSample, ...]) -> Formula | None:
    """Learn the formula of an axis or of a stack's length. Return None if no candidate fits every build.

    Candidates are made from the keys whose growth changed the size. A build may contradict a candidate only if some key
    had another kind of value in it, and that key then goes into the formula's `when`.
    """
    sizes: dict[int, set[tuple[int | None, int]]] = defaultdict(set)
    for place, member, size in samples:
        sizes[place].add((member, size))
    if BASE not in sizes:
        return None
    growths = [place for parent, place in evidence.steps if parent == BASE and _is_growth(evidence, place)]
    growths = [place for place in growths if place in sizes]
    moving = [place for place in growths if {size for _, size in sizes[place]} != {size for _, size in sizes[BASE]}]
    keys = sorted({key for place in moving for key in evidence.observations[place].change})
    single_keys = {
        key for place in moving for key in evidence.observations[place].change if len(_change(evidence, place)) == 1
    }
    near = [(place, member, size) for place in (BASE, *moving) for member, size in sorted(sizes[place], key=str)]
    operands = _operands(evidence, sorted(single_keys) or keys, near)
    if len(operands) > _MOST_OPERANDS:
        operands = [operand for operand in operands if not operand[-2:-1].isdigit() or operand.endswith("[-1]")]
    sums = []
    for terms in itertools.islice(_candidates(evidence, operands[:_MOST_OPERANDS], near), _MOST_CANDIDATES):
        if len(terms) > 1 and any(_scales_by_length(term) for term in terms):
            continue  # too few lengths are seen to tell such a sum from a power of two
        formula = _guarded(evidence, terms, sizes)
        if formula and len(terms) > 1 and any(len(term.times) > 1 for term in terms):
            sums.append(formula)
        elif formula and not sums:
            return formula
    # Where defaults coincide, a * b + c * d cannot be told from a * d + c * b, and the wrong one refuses right models.
    return sums[0] if len({frozenset(formula.terms) for formula in sums}) == 1 else None


def _scales_by_length(term: SizeTerm) -> bool:
    return any(operand.startswith("len(") for operand in term.times) and (len(term.times) > 1 or term.factor != 1)


def _change(evidence: Evidence, place: int) -> dict[str, object]:
    return evidence.observations[place].change


def _is_growth(evidence: Evidence, place: int) -> bool:
    """Whether an observation differs from the base only in how large or long something is."""
    for key, new in _change(evidence, place).items():
        old = evidence.values[BASE].get(key)
        both_lists = isinstance(old, list) and isinstance(new, list) and old and new and not isinstance(new[0], str)
        if not both_lists and not (is_size(old) and is_size(new) and new != 1):
            return False
    return True


def _operands(evidence: Evidence, keys: list[str], near: list[SizeSample]) -> list[str]:
    operands = []
    for key in keys:
        value = evidence.values[BASE][key]
        if isinstance(value, list):
            items = ["i", "-1", *map(str, range(min(len(value) - 1, 4)))]
            operands += [f"len({key})", *(f"{key}[{item}]" for item in items)]
        else:
            operands.append(key)
    at_base = [member for place, member, _ in near if place == BASE]
    return [op for op in operands if all(is_size(value_of(op, evidence.lookups[BASE], member)) for member in at_base)]


def _candidates(evidence: Evidence, operands: list[str], near: list[SizeSample]) -> Iterator[tuple[SizeTerm, ...]]:
    """Sums of one or two products, simplest first, and then a sum of all the operands."""
    table = [[value_of(op, evidence.lookups[place], member) for op in operands] for place, member, _ in near]
    usable = [row for row, values in enumerate(table) if all(map(is_size, values))]
    columns = {op: np.array([table[row][at] for row in usable], float) for at, op in enumerate(operands)}
    sizes = np.array([near[row][2] for row in usable], float)
    monomials = _monomials(operands)
    matrix = np.ones((len(monomials), len(sizes)))
    for row, (times, over) in enumerate(monomials):
        for operand in times:
            matrix[row] *= columns[operand]
        for operand in over:
            matrix[row] /= columns[operand]
    for row, monomial in enumerate(monomials):
        factor = Fraction(sizes[0] / matrix[row, 0]).limit_denominator(64)
        simple = factor.denominator == 1 or (factor.numerator == 1 and factor.denominator in _DIVISORS)
        expected = matrix[row] * float(factor)
        if factor and simple and np.all((expected == sizes) | (expected % 1 != 0)) and expected[0] == sizes[0]:
            yield (SizeTerm(factor.numerator, factor.denominator, *monomial),)
    plain = [row for row, (times, over) in enumerate(monomials) if len(times) <= 2 and not over]
    linear = tuple(row for row in plain if len(monomials[row][0]) <= 1)
    pairs = _spanning_pairs(matrix[plain], sizes)
    for rows in [*((plain[first], plain[second]) for first, second in pairs), linear]:
        factors = np.linalg.lstsq(matrix[list(rows)].T, sizes, rcond=None)[0].round()
        if np.array_equal(factors @ matrix[list(rows)], sizes) and len(set(sizes)) > np.count_nonzero(factors):
            yield tuple(SizeTerm(int(f), 1, *monomials[row]) for f, row in zip(factors, rows, strict=True) if f)


def _spanning_pairs(matrix: np.ndarray, sizes: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of rows of which the sizes may be a combination."""
    unit = matrix / np.linalg.norm(matrix, axis=1, keepdims=True)
    gram, along = unit @ unit.T, unit @ (sizes / (np.linalg.norm(sizes) or 1))
    spanned = along[:, None] ** 2 + along[None, :] ** 2 - 2 * gram * along[:, None] * along[None, :]
    fits = np.abs(spanned - (1 - gram**2)) < 1e-9 * (1 - gram**2) + 1e-14
    return [(first, second) for second, first in np.argwhere(np.tril(fits, -1))]


def _monomials(operands: list[str]) -> list[Monomial]:
    products = [times for count in range(4) for times in itertools.combinations_with_replacement(operands, count)]
    quotients = [(times, (over,)) for times in products for over in operands if times and over not in times]
    return sorted([(times, ()) for times in products] + quotients, key=lambda pair: len(pair[0]) + len(pair[1]))


def _guarded(
    evidence: Evidence, terms: tuple[SizeTerm, ...], sizes: dict[int, set[tuple[int | None, int]]]
) -> Formula | None:
    formula = Formula(terms, {})
    in_order = sorted(sizes, key=lambda place: evidence.observations[place].parent is None)
    for place in in_order:
        lookup = evidence.lookups[place]
        if all(compute(formula, lookup, member) in (None, size) for member, size in sizes[place]):
            continue
        usual = {key: kind_of(evidence.lookups[BASE](key)) for key in _change(evidence, place)}
        guards = {key: kind for key, kind in usual.items() if kind != kind_of(lookup(key))}
        if not guards:
            return None
        formula = Formula(terms, formula.when | guards)
    return formula
