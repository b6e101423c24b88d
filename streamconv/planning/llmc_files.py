"""llm.c's one file, and the tokenizer that may go beside it."""

import os
import shlex

from msgspec.structs import replace

from streamconv.core.config import Basis, as_ids
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.errors import DestinationError, LayoutError
from streamconv.mapping.rules import Layout
from streamconv.model.kinds import Model
from streamconv.planning import weights
from streamconv.planning.casting import in_one_dtype
from streamconv.planning.output import Output
from streamconv.planning.target import Target
from streamconv.tokenizers import finding
from streamconv.tokenizers.llmc_writing import tokenizer_bin

_EPSILON = 1e-5


def llmc_file(model: Model, layout: Layout, target: Target, destination: str | None, *, online: bool) -> Output:
    options = model.source.options
    if model.config.get("rms_norm_eps") not in (None, _EPSILON):
        cause = f"{model.config.describe('rms_norm_eps')}, but llm.c's kernels use 1e-5, whatever its header says"
        advice = "Choose another target. To accept a model that computes otherwise, give --set rms_norm_eps=1e-5"
        raise LayoutError(model.source.where, cause, advice)
    file = weights.flat_file(layout, model.config, in_one_dtype(target.tensors, options.cast))
    file = replace(file, name=os.path.basename(os.path.abspath(destination or file.name)))
    output = Output(files=[file], config=model.config, notes=[], side_files=[], inputs=[])
    if options.tokenizer == "none":
        return output
    if layout.architecture.family != "gpt2":
        note = "No tokenizer is written, as llm.c has no file for a Llama's. Keep the source's."
        return output._replace(notes=[Note("tokenizer", note)])
    if options.tokenizer is None:
        return output._replace(notes=[Note("tokenizer", _how_to_get_one(model))])
    if file.name == finding.LLMC:
        raise DestinationError(destination, "is the name of the tokenizer's file", "Name a file such as model.bin.")
    return _with_tokenizer(output, options.tokenizer, online=online)


def _how_to_get_one(model: Model) -> str:
    folder = model.source.checkpoint.folder_with(*finding.VOCABULARIES, finding.LLMC)
    is_at_hand = os.path.isdir(str(folder)) and finding.beside(folder, gpt2=True).usable
    spec = shlex.quote(str(folder)) if is_at_hand else "PATH_OR_HUB_ID"
    return f"No tokenizer is written, so llm.c prints ids. --tokenizer {spec} writes {finding.LLMC} beside DST."


def _with_tokenizer(output: Output, spec: str, *, online: bool) -> Output:
    found, config = finding.named(spec, online=online), output.config
    if found.pending:
        return output._replace(side_files=[SideFile(finding.LLMC, b"")], tokenizer=found.origin)
    stated = next(iter(as_ids(config.get("eos_token_id"))), None)
    made = tokenizer_bin(found, config["vocab_size"], stated, is_set=config.basis("eos_token_id") is Basis.SET)
    return output._replace(
        side_files=[SideFile(finding.LLMC, made.data)],
        inputs=list(found.files.values()),
        tokenizer=found.origin,
        memory=made.memory,
    )
