"""`verify`: compare a destination with its plan. It is read from its own headers, and by the plain path."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint, ConfigSource
from streamconv.core.compact import blocks_of
from streamconv.core.file_names import CONFIG, MANIFEST, RELEASE, WeightNames
from streamconv.core.files import File, Place
from streamconv.core.names import fold
from streamconv.core.notes import Note
from streamconv.core.plans import Plan, SideFile
from streamconv.core.result import Result
from streamconv.core.sources import Sources
from streamconv.core.tensors import Recipe, Stored, shown_shape
from streamconv.engine.comparison import WRONG, Statistics, compare, compare_padding
from streamconv.engine.ledger import ChecksumError
from streamconv.engine.quantization_error import QuantizationLoss, measure_errors, quantized_pairs
from streamconv.engine.session import reading
from streamconv.errors import ConfigError, LayoutError, SourceError, StreamconvError, VerificationError
from streamconv.hf.config_diff import are_equal
from streamconv.layout.registry import HF
from streamconv.layout.schema import Layout
from streamconv.memory.process import peak_rss, return_freed_memory
from streamconv.model.manifest import has_the_same_rules, parse_manifest
from streamconv.model.open_source import open_source
from streamconv.model.resolve import Purpose
from streamconv.options import Options
from streamconv.outputs.llmc_file import LLMC_FILE
from streamconv.outputs.table import writer_named
from streamconv.planning.planner import pipeline_for
from streamconv.publishing.model_files import is_model_file
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalFile, LocalPlace
from streamconv.support import limits
from streamconv.support.privacy import shown_value
from streamconv.support.progress import Meter, Progress
from streamconv.support.text import listed
from streamconv.tokenizers.contents import TOKENIZER_JSON


class Verification(Result, Struct, frozen=True, kw_only=True):
    """What `verify` found in a destination that matches its source."""

    plan: Plan
    seconds: float
    peak_rss: int
    values: dict[str, Statistics]  # of the tensors that have something to report
    quantized: dict[str, QuantizationLoss]  # of each tensor that --quantize has made
    notes: list[Note]


class WeightSet(NamedTuple):
    """One set of weights: as it was planned, and as the destination has it."""

    names: WeightNames
    planned: list[Recipe]
    stored: Checkpoint


def verify(plan: Plan, path: str, progress: Progress | None, started: float) -> Verification:
    """Compare all of it, and raise at the first thing that is wrong. `started` is a `time.perf_counter()`."""
    with _as_a_difference(plan):
        sets = reopen(plan, path)
        for weights in sets:
            _compare_tables(weights, _advice(plan))
        notes = compare_other_files(plan, sets, path)
    return_freed_memory()
    pairs = [pair for weights in sets for pair in quantized_pairs(weights.planned, weights.stored.tensors)]
    total = sum(tensor.nbytes for tensor in plan.tensors) + sum(pair.second.nbytes for pair in pairs)
    meter, values = Meter(total, progress), dict[str, Statistics]()
    try:
        with reading(plan.sources, plan.budget, plan.checks, crcs="all", plain=True) as engine:
            for names, planned, stored in sets:
                found = compare(engine, planned, stored.tensors, meter.advance)
                values |= {names.folder + name: statistics for name, statistics in found.items()}
            quantized = measure_errors(engine, pairs, meter.advance)
    except ChecksumError as error:
        advice = "Download or copy the source again, and convert the new copy."
        raise VerificationError(error.where, f"the source itself is damaged: {error.cause}", advice) from None
    try:
        with reading(Sources([weights.stored for weights in sets]), plan.budget, [], crcs="all"):
            pass  # which checks the destination's own CRCs, and that it has not changed
    except ChecksumError as error:
        raise VerificationError(error.where, error.cause, WRONG) from None
    seconds = time.perf_counter() - started
    plan = replace(plan, destination=path)
    return Verification(
        plan=plan, seconds=seconds, peak_rss=peak_rss(), values=values, quantized=quantized, notes=notes
    )


def _advice(plan: Plan) -> str:
    return writer_named(plan.writer).if_different or WRONG


@contextmanager
def _as_a_difference(plan: Plan) -> Iterator[None]:
    """A destination that cannot be read is one that does not match."""
    try:
        yield
    except (SourceError, ConfigError, LayoutError) as error:
        raise VerificationError(error.where, error.cause, _advice(plan), error.details) from None


def reopen(plan: Plan, path: str) -> list[WeightSet]:
    """Read the destination's headers, as the plan's writer does."""
    _require_the_layout(plan, path)
    if plan.is_folder and os.path.isfile(path):
        raise VerificationError(path, "is a single file, but with these options convert writes a folder", _advice(plan))
    sets = [
        WeightSet(names, [tensor for file in plan.files if file.among == names for tensor in file.tensors], stored)
        for names, stored in writer_named(plan.writer).reopen(plan, path).items()
    ]
    for weights in sets:
        _require_own_files(plan, weights.stored)
    return sets


def compare_other_files(plan: Plan, sets: list[WeightSet], path: str) -> list[Note]:
    """Compare all but the tensors: configs, tokenizers and headers."""
    return (_compare_folder if plan.is_folder else _compare_file)(plan, sets, LocalPlace(path))


def _require_the_layout(plan: Plan, path: str) -> None:
    """A folder in another layout than Hugging Face's says so itself, which is clearer than a list of its tensors."""
    manifests = (os.path.join(path, inner, MANIFEST) for inner in ("", RELEASE))
    if plan.to_layout == HF and not os.path.exists(os.path.join(path, CONFIG)) and any(map(os.path.exists, manifests)):
        raise VerificationError(
            path, "was not written in Hugging Face's layout", "Add the --to LAYOUT that convert had."
        )


def _require_own_files(plan: Plan, stored: Checkpoint) -> None:
    """Refuse a destination that is the source. Someone who is told that it matches may delete the source."""
    sources = {os.path.realpath(file.path) for file in plan.source.files if isinstance(file, LocalFile)}
    for file in stored.files:
        if isinstance(file, LocalFile) and os.path.realpath(file.path) in sources:
            raise VerificationError(file, "is the source itself, or a link to it", "Name the converted model as DST.")


def _compare_tables(weights: WeightSet, advice: str) -> None:
    _, planned, stored = weights

    def described(tensor: Recipe | Stored | None) -> str:
        return "absent" if tensor is None else f"{tensor.dtype.name} {list(shown_shape(tensor))}"

    found = ((tensor.name, described(stored.tensors.get(tensor.name)), described(tensor)) for tensor in planned)
    differing = [(name, f"is {actual}, and should be {right}") for name, actual, right in found if actual != right]
    if differing or len(stored.tensors) != len(planned):
        extras = stored.names_beyond(tensor.name for tensor in planned)
        differing += [(name, f"is {described(stored.tensors[name])}, and should be absent") for name in extras]
        raise VerificationError(
            stored.place, "the tensors' names, shapes or dtypes do not match the source:", advice, fold(differing)
        )


def _compare_folder(plan: Plan, sets: list[WeightSet], destination: LocalPlace) -> list[Note]:
    """The side files. The weights may be cut anywhere, so the writer has checked their files and their indexes."""
    folder = destination / plan.subfolder if plan.subfolder else destination
    indexes = {weights.names.index for weights in sets}
    indexes |= {weights.names.folder + os.path.basename(str(file)) for weights in sets for file in weights.stored.files}
    expected = {*plan.names, *indexes}
    extras = [name for name in folder.names() if is_model_file(name) and plan.subfolder + name not in expected]
    if extras and plan.tokenizer and not plan.default_tokenizer:
        raise VerificationError(
            folder, "has files that are not from the source, and that would affect loading:", WRONG, extras
        )
    notes = (
        [Note("output", f"These files are not from the source, so they were not checked: {listed(extras)}")]
        if extras
        else []
    )
    optional = plan.default_tokenizer and not folder.has(TOKENIZER_JSON)
    if optional:
        notes.append(Note("output", "The destination has no tokenizer."))
    reworded = _reworded_files(plan, folder)
    for side in plan.side_files:
        name = side.name.removeprefix(plan.subfolder)
        if side.name not in indexes and name not in reworded and not (optional and name.startswith("tokenizer")):
            _compare_side_file(side, (destination / side.name).open())
    return notes


def _compare_file(plan: Plan, sets: list[WeightSet], place: LocalPlace) -> list[Note]:
    """The header of a single file, or of each split, holds its config, and must be the planned one to the byte."""
    stored, advice = sets[0].stored, _advice(plan)
    for planned, file in zip(plan.files, stored.files, strict=False):
        if (at := file.first_difference(0, blocks_of(planned.header))) is not None:
            where = f"in slot {at // 4}" if plan.writer == LLMC_FILE.name else f"at byte {at:,}"
            raise VerificationError(file, f"the header does not match the source's config {where}", advice)
        if planned.alignment > 1:
            compare_padding(planned, file)
    for side in plan.side_files:
        _compare_side_file(side, (place.parent / side.name).open())
    return []


def _reworded_files(plan: Plan, folder: Place) -> tuple[str, ...]:
    """streamconv.json and the layout's config, if an earlier release worded the layout otherwise to the same effect."""
    manifest = next((side for side in plan.side_files if side.name == plan.subfolder + MANIFEST), None)
    if manifest is None:
        return ()
    file = (folder / MANIFEST).open()
    documents = read_document(file), json.loads(b"".join(manifest.blocks()))
    if documents[0] == documents[1]:
        return ()
    recorded, planned = (parse_manifest(ConfigSource(str(file), each)).layout for each in documents)
    if not (isinstance(recorded, Layout) and isinstance(planned, Layout)):
        return ()
    has_its_rules = has_the_same_rules(recorded, planned, (tensor.name for tensor in plan.tensors))
    if not (has_its_rules and _reads_back_as_planned(plan, folder)):
        return ()
    return (MANIFEST,) if recorded.keys == planned.keys else (MANIFEST, planned.config_file)


def _reads_back_as_planned(plan: Plan, folder: Place) -> bool:
    try:
        model = pipeline_for(open_source(str(folder), Options()), Options(), online=False).model(Purpose.REARRANGE)
    except StreamconvError:
        return False
    fields = model.architecture.fields if model.architecture else {}
    wanted = {key: each.value for key, each in plan.config.items()}
    keys = (key for key, field in fields.items() if key in wanted or field.computes)
    is_equal = all(are_equal(model.config.get(key), wanted.get(key)) for key in keys)
    return is_equal and model.model_type == plan.architecture and not model.unread


def _compare_side_file(side: SideFile, file: File) -> None:
    if file.first_difference(0, side.blocks(), to_the_end=True) is None:
        return
    details = []
    if (
        isinstance(side.source, bytes)
        and side.source.startswith(b"{")
        and side.name.endswith(".json")
        and file.size <= limits.CONFIG_BYTES
    ):
        expected, actual = json.loads(side.source), read_document(file)
        if expected == actual:
            return
        for key in expected | actual:
            if key not in actual or key not in expected or actual[key] != expected[key]:
                found, wanted = (_shown(each, key) for each in (actual, expected))
                details.append(f"{key} is {found}, and should be {wanted}")
    raise VerificationError(file, "does not match what convert would write", WRONG, details)


def _shown(document: dict[str, Any], key: str) -> str:
    return json.dumps(shown_value(key, document[key])) if key in document else "absent"
