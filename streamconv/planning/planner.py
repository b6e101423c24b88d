"""Source, target layout, files, budget: the steps from a checkpoint to a plan."""

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.dtypes import DType
from streamconv.core.files import File
from streamconv.core.plans import Plan
from streamconv.core.tensors import Recipe
from streamconv.errors import SourceError
from streamconv.mapping import parsing
from streamconv.mapping.expressing import require_expressible, write_settings
from streamconv.mapping.renaming import require_reversible
from streamconv.mapping.writing import require_homes
from streamconv.model.choice import choose_layout
from streamconv.model.source import Source
from streamconv.options import Options
from streamconv.planning import weights
from streamconv.planning.budget import DEFAULT_LIMIT, make_budget
from streamconv.planning.side_files import Side, plan_side_files
from streamconv.planning.target import make_target
from streamconv.support.privacy import scrubbed
from streamconv.support.text import memory_size


def make_plan(checkpoint: Checkpoint, options: Options, *, online: bool, verifying: bool = False) -> Plan:
    """`online` allows fetching a tokenizer. Nothing else here uses the network or reads a tensor."""
    layouts = [] if options.to == "hf" else parsing.load(options.to)
    source = Source(checkpoint, options, casting=options.cast is not None)
    target = make_target(source, choose_layout(source), layouts)
    model, layout = target.model, target.layout
    target = target._replace(tensors=_cast(target.tensors, options.cast, checkpoint))
    if layout:
        require_expressible(layout, model.config)
        require_homes(model, layout, target.homeless)
    if target.renaming:
        require_reversible(target.renaming, list(model.tensors))

    if layout and layout.format == "llmc":
        side, files = Side(), [weights.llmc_file(layout, write_settings(layout, model.config), target.tensors)]
        if model.config.get("rms_norm_eps") not in (None, 1e-5):
            side.notes.append("The header records this model's epsilon, but llm.c's CUDA kernels always use 1e-5.")
    else:
        side = plan_side_files(source, target, online=online)
        metadata = {} if layout else scrubbed(checkpoint.metadata)
        files = weights.shards(target.tensors.values(), options.max_shard_size, metadata)
        side.files.append(weights.index(files))

    budget = make_budget(checkpoint, target.tensors.values(), options, side.memory, verifying=verifying)
    notes = checkpoint.notes + side.notes
    if options.max_memory is None and budget.limit > DEFAULT_LIMIT:
        notes.append(f"The memory budget grew to {memory_size(budget.limit)}, as this source's bookkeeping needs it.")
    copied = [file.source for file in side.files if isinstance(file.source, File)]
    return Plan(
        source=checkpoint,
        architecture=model.architecture.name if model.architecture else source.configs.model_type,
        from_layout=source.renaming.name if source.renaming else model.layout,
        to_layout=options.to,
        config=model.config_values,
        report=model.report,
        checks=source.checks + model.checks,
        files=files,
        side_files=side.files,
        is_folder=not (layout and layout.format == "llmc"),
        tokenizer=side.tokenizer,
        inputs=[*checkpoint.files, *source.configs.files, *side.inputs, *copied],
        budget=budget,
        notes=notes,
    )


def _cast(tensors: dict[str, Recipe], dtype: DType | None, checkpoint: Checkpoint) -> dict[str, Recipe]:
    if dtype is None:
        return tensors
    for name, recipe in tensors.items():
        if recipe.dtype.bits < 8:
            raise SourceError(checkpoint.place, f"{name} is quantized to {recipe.dtype.name}", "Leave out --dtype.")
    return {name: replace(recipe, dtype=dtype) if recipe.dtype.floating else recipe for name, recipe in tensors.items()}
