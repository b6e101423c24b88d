"""llm.c's one file, and the tokenizer that may go in the same folder."""

import os
from math import prod

from msgspec.structs import replace

from streamconv.core.config import Basis, Config, as_ids
from streamconv.core.names import covering
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile, WeightsFile
from streamconv.core.tensors import Recipe
from streamconv.errors import DestinationError, LayoutError
from streamconv.formats.llmc import gpt2, llama
from streamconv.layout.config.write import config_document
from streamconv.layout.schema import FOLDER, Layout
from streamconv.model.model import Model
from streamconv.outputs.summary import describe_folder
from streamconv.outputs.writer import LaidOut, WriteJob, Writer, by_its_reader
from streamconv.support.text import command_line
from streamconv.tokenizers import search
from streamconv.tokenizers.contents import LLMC_TOKENIZER, VOCABULARIES
from streamconv.tokenizers.formats.llmc import tokenizer_bin

_EPSILON = 1e-5
_HEADERS = {"gpt2": gpt2.lay_out, "llama": llama.lay_out}  # each gives a header and the order of the tensors


def _lay_out(job: WriteJob) -> LaidOut:
    model, options, destination, layout = job.model, job.options, job.destination, job.target.layout
    assert layout is not None
    if model.config.get("rms_norm_eps") not in (None, _EPSILON):
        cause = f"{model.config.describe('rms_norm_eps')}, but llm.c always uses 1e-5, whatever the file's header says"
        advice = (
            "Choose another layout with --to. To convert anyway, and get a model with different outputs, add --set "
            "rms_norm_eps=1e-5"
        )
        raise LayoutError(model.source.where, cause, advice)
    if fixed := next((each for each in job.target.tensors.values() if each.has_fixed_dtype), None):
        cause = f"an llm.c file cannot store {fixed.name}, which is quantized to {fixed.dtype.name}"
        raise DestinationError(destination, cause, "Choose another output format.")
    # The file has one dtype for all, so --dtype has no exceptions.
    tensors = {name: replace(each, dtype=model.dtype or each.dtype) for name, each in job.target.tensors.items()}
    file = _flat_file(layout, model.config, tensors)
    file = replace(file, name=os.path.basename(os.path.abspath(destination or file.name)))
    output = LaidOut(files=[file], result=describe_folder(model, job.target))
    if options.tokenizer == "none":
        return output
    if layout.architecture.family != "gpt2":
        note = "No tokenizer is written, because llm.c has no tokenizer file for Llama. Keep the source's tokenizer."
        return replace(output, notes=[Note("tokenizer", note)])
    if options.tokenizer is None:
        return replace(output, notes=[Note("tokenizer", _how_to_get_one(model))])
    if file.name == LLMC_TOKENIZER:
        advice = "Choose another name for DST, such as model.bin."
        raise DestinationError(destination, "llm.c's tokenizer file needs this name", advice)
    return _with_tokenizer(output, model.config, options.tokenizer, online=job.online)


def _how_to_get_one(model: Model) -> str:
    folder = model.source.checkpoint.folder_with(*VOCABULARIES, LLMC_TOKENIZER)
    is_at_hand = os.path.isdir(str(folder)) and search.in_folder(folder, gpt2=True).usable
    spec = command_line([str(folder)]) if is_at_hand else "PATH_OR_HUB_ID"
    return (
        f"No tokenizer is written, so llm.c will print token ids. Add --tokenizer {spec} to write {LLMC_TOKENIZER} in "
        "the same folder as DST."
    )


def _with_tokenizer(output: LaidOut, config: Config, spec: str, *, online: bool) -> LaidOut:
    found = search.named(spec, online=online)
    if found.pending:
        return replace(output, side_files=[SideFile(LLMC_TOKENIZER, b"")], tokenizer=found.origin)
    stated = next(iter(as_ids(config.get("eos_token_id"))), None)
    made = tokenizer_bin(found, config["vocab_size"], stated, is_set=config.basis("eos_token_id") is Basis.SET)
    return replace(
        output,
        side_files=[SideFile(LLMC_TOKENIZER, made.data)],
        inputs=list(found.files.values()),
        tokenizer=found.origin,
        memory=made.memory,
    )


def _flat_file(layout: Layout, config: Config, tensors: dict[str, Recipe]) -> WeightsFile:
    family = layout.architecture.family
    if family not in _HEADERS:
        raise LayoutError("--to", f"llm.c has no file format for a {family} model", "Choose another layout with --to.")
    advice = f"Start again from the built-in layout, which `streamconv layouts {layout.format}-{family}` prints."
    try:
        header, rows = _HEADERS[family](config_document(layout, config), tensors)
    except KeyError as key:
        cause = f"this layout does not produce {key}, which an llm.c file needs"
        raise LayoutError(layout.name, cause, advice) from None
    rest, ordered = dict(tensors), []
    for name, shape, dtype in rows.expanded():
        recipe = rest.pop(name, None)
        if recipe is None and covering(layout.zeros, name):
            recipe = Recipe(name, dtype, shape, parts=(), zeros=prod(shape))
        if recipe is None or recipe.shape != shape:
            cause = f"this layout does not produce {name} with shape {list(shape)}, which an llm.c file needs"
            raise LayoutError(layout.name, cause, advice)
        ordered.append(recipe)
    if rest:
        raise LayoutError(layout.name, f"this layout produces {min(rest)}, which an llm.c file cannot store", advice)
    return WeightsFile("model.bin", header, tuple(ordered))


def _claims(name: str, layout: Layout | None) -> bool:
    return layout is not None and layout.format != FOLDER


LLMC_FILE = Writer("llm.c file", _claims, _lay_out, by_its_reader)
