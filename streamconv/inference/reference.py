"""A file of token ids and what the user's own model made of them, and how far another model is from that."""

import math
import re
import threading
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.dtypes import BF16, F16, F32, DType
from streamconv.core.notes import Note
from streamconv.core.tensors import Array, Part, Recipe, Stored, copy_of
from streamconv.core.views import Pair, View, whole
from streamconv.errors import DataError, SourceError
from streamconv.formats.detect import open_checkpoint
from streamconv.formats.torch.state_dicts import WHOLE
from streamconv.inference.models.decoder import EMBEDDING, NORMED, layer_stage
from streamconv.inference.runtime.logit_sinks import MOST_TOKENS, LogitSink
from streamconv.inference.runtime.network import BoxReader
from streamconv.options import Options
from streamconv.support.text import listed

LOGITS = "the logits"
# The relative error up to which a reference of each dtype matches. docs/sampling.md has what right models give.
TOLERANCES = {F32: 1e-4, F16: 1e-2, BF16: 8e-2}
HIGHEST_ERROR = 1e30  # which stands for NaN and infinity too
_IDS, _LOGITS, _MASK = ("ids", "input_ids", "tokens"), "logits", "attention_mask"
_NUMBERED = re.compile(r"(layers?|blocks?|hidden_states)[._](\d{1,9})")
_HOW_TO_SAVE = """Save a reference with `torch.save({"ids": ids, "logits": logits}, "reference.pt")`."""
_ROWS_AT_ONCE = 16


class ModelSizes(Struct, frozen=True):
    """The sizes of the model that a reference must fit."""

    vocabulary: int
    width: int
    layers: int
    positions: int | None  # if it can take no more


class ReferenceText(Struct, frozen=True):
    """One row of the batch. Each output is (token, feature), and is of the last tokens if it has fewer rows."""

    ids: Array
    outputs: dict[str, Recipe]  # by stage, in the model's order


def open_reference(path: str) -> Checkpoint:
    """Read the header of a reference file, which is safetensors or a PyTorch file."""
    return open_checkpoint(path, Options(key=None if path.endswith(".safetensors") else WHOLE))


def token_count(file: Checkpoint) -> int:
    """Return the length of one of the reference's texts, from its header alone."""
    shapes = (file.tensors[name].shape for name in _IDS if name in file.tensors)
    return min(MOST_TOKENS, max(next(shapes, ()), default=0))


def logit_count(file: Checkpoint) -> int | None:
    """Return how many logits the reference has for each token, or None if it has none."""
    shape = file.tensors[_LOGITS].shape if _LOGITS in file.tensors else ()
    return shape[-1] if shape else None


class Reference:
    """The ids and outputs that the user saved from their own model, validated against our model's sizes."""

    def __init__(self, file: Checkpoint, sizes: ModelSizes, reader: BoxReader) -> None:
        self.where, self.reader = file.place, reader
        ids_name = next((name for name in _IDS if name in file.tensors), None)
        if ids_name is None or _LOGITS not in file.tensors:
            cause = f"a reference needs the tensors `ids` and `{_LOGITS}`, but this file has:"
            raise SourceError(self.where, cause, _HOW_TO_SAVE, list(file.tensors))
        ids = self._ids(ids_name, file.tensors[ids_name], sizes)
        if _MASK in file.tensors and not self._integers(_MASK, file.tensors[_MASK]).all():
            raise SourceError(
                self.where,
                f"the {_MASK} masks some tokens, which streamconv cannot reproduce",
                "Save a batch without padding.",
            )
        names = self._names_by_stage(file.tensors, sizes)
        rows = {stage: self._rows(name, file.tensors[name], ids.shape) for stage, name in names.items()}
        self.texts = [ReferenceText(row, {stage: rows[stage][n] for stage in names}) for n, row in enumerate(ids)]
        self.notes = list(self._check_widths(self.texts[0].outputs, sizes))
        if others := [name for name in file.tensors if name not in (ids_name, _MASK, *names.values())]:
            self.notes.append(
                Note(
                    "sampling",
                    f"These tensors of the reference have unknown names, and are not compared: {listed(others)}.",
                )
            )
        self.dtype = self._precision(self.texts[0].outputs)

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.dtype]

    @property
    def is_exact(self) -> bool:
        """Whether it is precise enough to show small mistakes."""
        return self.dtype == F32

    def _integers(self, name: str, tensor: Stored) -> Array:
        if (count := math.prod(tensor.shape)) > MOST_TOKENS:
            raise SourceError(
                self.where, f"has {count:,} tokens, beyond the limit of {MOST_TOKENS:,}", "Save a shorter batch."
            )
        return self.reader.elements(copy_of(name, tensor), tensor.dtype)

    def _ids(self, name: str, tensor: Stored, sizes: ModelSizes) -> Array:
        if tensor.dtype.floating or len(tensor.shape) not in (1, 2) or 0 in tensor.shape:
            cause = (
                f"`{name}` is {tensor.dtype.name} {list(tensor.shape)}, but must be integers of shape [batch, tokens]"
            )
            raise SourceError(self.where, cause, _HOW_TO_SAVE)
        ids = np.atleast_2d(self._integers(name, tensor))
        advice = "Save the reference from this model."
        if ids.max() >= sizes.vocabulary:
            raise SourceError(
                self.where,
                f"has the token id {ids.max():,}, outside the model's vocabulary of {sizes.vocabulary:,}",
                advice,
            )
        if sizes.positions and ids.shape[1] > sizes.positions:
            raise SourceError(
                self.where, f"has {ids.shape[1]:,} tokens, more than the model's {sizes.positions:,} positions", advice
            )
        return ids.astype(np.int64)

    def _names_by_stage(self, tensors: dict[str, Stored], sizes: ModelSizes) -> dict[str, str]:
        layers = [layer_stage(layer) for layer in range(sizes.layers)]
        as_transformers = [EMBEDDING, *layers[:-1], NORMED]
        names = {LOGITS: _LOGITS}
        for name in tensors:
            if numbered := _NUMBERED.fullmatch(name):
                stages = as_transformers if numbered[1] == "hidden_states" else layers
                if int(numbered[2]) >= len(stages):
                    cause = f"has {name}, but the model has {sizes.layers} layers"
                    raise SourceError(
                        self.where,
                        cause,
                        "Number the layers from 0, and save their outputs from one run of this model.",
                    )
                names[stages[int(numbered[2])]] = name
        return {stage: names[stage] for stage in (EMBEDDING, *layers, NORMED, LOGITS) if stage in names}

    def _rows(self, name: str, tensor: Stored, ids: tuple[int, ...]) -> list[Recipe]:
        """A (token, feature) matrix for each row of the batch."""
        batch, tokens = ids
        leading = tensor.shape[:-1]
        if leading == (tokens,) and batch == 1:
            views = [whole(tensor.shape)]
        elif leading in ((batch, tokens), (batch, 1)):  # nanoGPT gives only the last token's logits
            views = [whole(tensor.shape[1:]).inside((row,)) for row in range(batch)]
        elif leading == (batch,):  # the last token's, without its axis
            views = [whole(tensor.shape).slice(0, row, row + 1) for row in range(batch)]
        elif leading == (tokens, batch):  # as Megatron and torch.nn.Transformer have them
            by_token, _, by_feature = whole(tensor.shape).axes
            views = [View((0, row, 0), (by_token, by_feature)) for row in range(batch)]
        else:
            views = []
        if not views or not tensor.dtype.floating:
            cause = f"`{name}` is {tensor.dtype.name} {list(tensor.shape)}"
            raise SourceError(
                self.where, f"{cause}, but must be floats of shape [{batch}, {tokens}, features]", _HOW_TO_SAVE
            )
        shape = views[0].shape
        return [Recipe(name, tensor.dtype, shape, (Part(name, tensor, Pair(whole(shape), view)),)) for view in views]

    def _check_widths(self, outputs: dict[str, Recipe], sizes: ModelSizes) -> Iterator[Note]:
        """Refuse an output of another model's width, and yield a note on any padding of the vocabulary."""
        for stage, output in outputs.items():
            theirs, ours = output.shape[1], sizes.vocabulary if stage == LOGITS else sizes.width
            if theirs == ours:
                continue
            if stage != LOGITS or not _is_padding(*sorted((theirs, ours))):
                cause = f"`{output.name}` has {theirs:,} features, but the model's output there has {ours:,}"
                raise SourceError(self.where, cause, "Save the reference from this model.")
            yield Note(
                "sampling",
                f"The reference has {theirs:,} logits per token, and the model {ours:,}. The extra ones are ignored.",
            )

    def _precision(self, outputs: dict[str, Recipe]) -> DType:
        """The narrowest dtype that it was computed in. Logits are often widened afterwards, which their bits show."""
        tokens, columns = outputs[LOGITS].shape
        bits = self.reader.elements(outputs[LOGITS], F32, ((tokens - 1, tokens), (0, columns)))
        dtypes = {output.dtype for output in outputs.values()}
        if BF16 in dtypes or not (bits & 0xFFFF).any():
            return BF16
        return F16 if F16 in dtypes or not (bits & 0x1FFF).any() else F32


def _is_padding(size: int, padded: int) -> bool:
    return size > 0 and padded % 8 == 0 and padded - size <= max(1024, size / 8)


class ReferenceDistance(LogitSink):
    """Accumulates how far a model's outputs are from the reference's, for one text."""

    def __init__(self, reference: Reference, text: ReferenceText) -> None:
        self._reference, self._text = reference, text
        # For each stage and token: the sums of the squared differences, and of the reference's squares.
        self._sums = {stage: np.zeros((2, output.shape[0])) for stage, output in text.outputs.items()}
        self._compared: set[str] = set()
        self._lock = threading.Lock()
        self.largest_difference = 0.0  # among the logits

    def stage(self, tokens: slice, name: str, hidden: Array) -> None:
        if name not in self._sums:
            return
        for at in range(0, len(hidden), _ROWS_AT_ONCE):
            self._compare(name, tokens.start + at, 0, hidden[at : at + _ROWS_AT_ONCE])

    def logits(self, tokens: slice, columns: slice, logits: Array) -> None:
        self._compare(LOGITS, tokens.start, columns.start, logits)

    def _compare(self, stage: str, first_token: int, first_feature: int, ours: Array) -> None:
        output = self._text.outputs[stage]
        top = first_token - (len(self._text.ids) - output.shape[0])
        ours = ours[max(0, -top) :, : max(0, output.shape[1] - first_feature)]
        if not ours.size:
            return
        rows = slice(max(0, top), max(0, top) + len(ours))
        box = ((rows.start, rows.stop), (first_feature, first_feature + ours.shape[1]))
        theirs = self._reference.reader.floats(output, box).astype(np.float64)
        if not np.isfinite(theirs).all():
            raise DataError(
                self._reference.where,
                f"`{output.name}` contains NaN or infinity",
                "Run your model in float32, and save the reference again.",
            )
        differences = np.nan_to_num(np.abs(ours - theirs), nan=HIGHEST_ERROR, posinf=HIGHEST_ERROR)
        with self._lock:
            self._compared.add(stage)
            self._sums[stage][:, rows] += np.square(differences).sum(axis=1), np.square(theirs).sum(axis=1)
            if stage == LOGITS:
                self.largest_difference = max(self.largest_difference, float(differences.max()))

    def squared_errors(self) -> dict[str, Array]:
        """Each token's, relative to its own size: the first token's features are often far larger than the others'."""
        sums = {stage: sums for stage, sums in self._sums.items() if stage in self._compared}
        return {stage: differences / np.maximum(sizes, 1e-30) for stage, (differences, sizes) in sums.items()}


def errors_of(reference: Reference, distances: list[ReferenceDistance]) -> dict[str, float]:
    """Return, for each stage, the root mean square of its tokens' relative errors.

    In 16 bits it is their median, since rounding alone sends a few tokens to other experts.
    """
    by_text = [distance.squared_errors() for distance in distances]
    by_stage = {stage: np.array([errors[stage] for errors in by_text]) for stage in by_text[0]}
    middles = {stage: each.mean() if reference.is_exact else np.median(each) for stage, each in by_stage.items()}
    return {stage: min(math.sqrt(middle), HIGHEST_ERROR) for stage, middle in middles.items()}


class Agreement(Struct, frozen=True, kw_only=True):
    """How closely a model's outputs match a reference, stage by stage."""

    file: str
    dtype: str  # that the reference was computed in
    tolerance: float
    errors: dict[str, float]  # relative, by stage
    largest_difference: float  # among the logits
    first_different: str | None  # stage

    @property
    def matches(self) -> bool:
        return self.first_different is None


def agreement(reference: Reference, distances: list[ReferenceDistance]) -> Agreement:
    """Combine the distances of all of a reference's texts into one result."""
    errors = errors_of(reference, distances)
    return Agreement(
        file=str(reference.where),
        dtype=reference.dtype.name,
        tolerance=reference.tolerance,
        errors=errors,
        largest_difference=max(distance.largest_difference for distance in distances),
        first_different=next((stage for stage, error in errors.items() if error > reference.tolerance), None),
    )
