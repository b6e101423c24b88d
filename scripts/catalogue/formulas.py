"""Learns the formula of a size: an axis, or the length of a stack.

Candidates come from the keys whose growth changed the size. One is kept only if no observation contradicts it, apart
from those in which a key took another kind of value: that key becomes a guard.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from streamconv.hf.catalogue.entries import Formula, Term
from streamconv.hf.catalogue.values import compute, is_size, kind_of, value_of

from .evidence import BASE, Evidence

Sample = tuple[int, int | None, int]  # an observation, the outermost stack's member, and the size there
Monomial = tuple[tuple[str, ...], tuple[str, ...]]
_MOST_OPERANDS = 7
_MOST_CANDIDATES = 12
_DIVISORS = (1, 2, 4, 8)


def learn_formula(evidence: Evidence, samples: tuple[Sample, ...]) -> Formula | None:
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


def _scales_by_length(term: Term) -> bool:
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


def _operands(evidence: Evidence, keys: list[str], near: list[Sample]) -> list[str]:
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


def _candidates(evidence: Evidence, operands: list[str], near: list[Sample]) -> Iterator[tuple[Term, ...]]:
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
            yield (Term(factor.numerator, factor.denominator, *monomial),)
    plain = [row for row, (times, over) in enumerate(monomials) if len(times) <= 2 and not over]
    linear = tuple(row for row in plain if len(monomials[row][0]) <= 1)
    pairs = _spanning_pairs(matrix[plain], sizes)
    for rows in [*((plain[first], plain[second]) for first, second in pairs), linear]:
        factors = np.linalg.lstsq(matrix[list(rows)].T, sizes, rcond=None)[0].round()
        if np.array_equal(factors @ matrix[list(rows)], sizes) and len(set(sizes)) > np.count_nonzero(factors):
            yield tuple(Term(int(f), 1, *monomials[row]) for f, row in zip(factors, rows, strict=True) if f)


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
    evidence: Evidence, terms: tuple[Term, ...], sizes: dict[int, set[tuple[int | None, int]]]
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
