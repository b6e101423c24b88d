"""Find the embedding's padding, and whether the head is a copy of the embedding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from streamconv.architectures.base import HEAD
from streamconv.core.compact import without
from streamconv.core.config import TIED, Basis, Value
from streamconv.core.tensors import Recipe
from streamconv.drafting.proposal import REFERENCE, ROWS, Proposal
from streamconv.inference.runtime.network import BoxReader
from streamconv.model.model import Model

VOCABULARY = "vocab_size"
_MOST_PADDING = 2048  # rows
_MULTIPLES = (128, 64, 256, 512, 1024, 2048, 32, 16, 8)  # to which trainers pad, the commonest first


def with_stated_vocabulary(
    proposal: Proposal, rows: int, overrides: Mapping[str, Any], stated: Mapping[str, Any], logits: int | None
) -> Proposal:
    """Return the proposal with padding, if --set, a config or the reference's logits give a smaller vocabulary."""
    sizes = (
        Value(overrides.get(VOCABULARY), VOCABULARY, Basis.SET),
        Value(stated.get(VOCABULARY), VOCABULARY, Basis.ASSUMED),
        Value(logits, REFERENCE),
    )
    return next((padded(proposal, rows, size) for size in sizes if type(size.value) is int), proposal)


def with_what_rows_show(proposal: Proposal, model: Model) -> Proposal:
    """Return the proposal with a head tied that repeats the embedding, and without last rows that are zero in both.

    Such rows were never trained, and their logits of zero can outweigh every real token's. Converting checks the tie.
    """
    reader, embedding = BoxReader(mmap=False), model.tensors[proposal.architecture.embedding]
    head, rows = model.tensors.get(HEAD, embedding), embedding.shape[0]

    def row(matrix: Recipe, number: int) -> Any:
        return reader.floats(matrix, ((number, number + 1), (0, matrix.shape[1])))

    is_a_copy = all(np.array_equal(row(head, number), row(embedding, number)) for number in (0, rows // 3, rows // 2))
    if is_a_copy and HEAD in model.tensors and model.config.basis(TIED) is Basis.DERIVED:
        proposal = replace(proposal, values=proposal.values | {TIED: Value(True, ROWS)})
    if model.config.basis(VOCABULARY) is not Basis.DERIVED:
        return proposal
    last = range(rows - 1, max(0, rows - _MOST_PADDING), -1)
    size = next((number + 1 for number in last if row(embedding, number).any() or row(head, number).any()), rows)
    return padded(proposal, rows, Value(size, ROWS))


def padded(proposal: Proposal, rows: int, size: Value) -> Proposal:
    """Return the proposal with this vocabulary, or unchanged if a trainer would not have padded that to these rows."""
    multiple = next(
        (each for each in (*_MULTIPLES, rows) if size.value < rows == size.value + -size.value % each), None
    )
    if multiple is None or rows % _MULTIPLES[-1] or rows - size.value > _MOST_PADDING:
        return proposal
    names = (proposal.architecture.embedding, HEAD)
    rules = [replace(rule, pad=multiple) if any(map(rule.gives, names)) else rule for rule in proposal.rules]
    return replace(proposal, rules=rules, values=proposal.values | {VOCABULARY: size})


def unpadded(proposal: Proposal) -> Proposal:
    """Return the proposal with every row of the embedding and the head."""
    rules = [replace(rule, pad=1) for rule in proposal.rules]
    return replace(proposal, rules=rules, values=without(proposal.values, [VOCABULARY]))
