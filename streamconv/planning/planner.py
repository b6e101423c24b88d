"""Source, target layout, files, budget: the steps from a checkpoint to a plan."""

from msgspec.structs import replace

from streamconv.documents import without_local_paths
from streamconv.dtypes import DType
from streamconv.errors import LayoutError, SourceError
from streamconv.files import File
from streamconv.layouts import parsing
from streamconv.layouts.model import Model
from streamconv.layouts.renaming import rename
from streamconv.layouts.rules import Layout
from streamconv.layouts.settings import require_expressible, write_settings
from streamconv.layouts.writing import arrange, require_homes
from streamconv.options import Options
from streamconv.planning import quantization, weights
from streamconv.planning.budget import DEFAULT_LIMIT, make_budget
from streamconv.planning.configs import manifest
from streamconv.planning.side_files import SideFiles
from streamconv.planning.source import Source
from streamconv.plans import Plan
from streamconv.tensors import Checkpoint, Recipe
from streamconv.text import memory_size


def make_plan(checkpoint: Checkpoint, options: Options, *, online: bool, verifying: bool = False) -> Plan:
    """`online` allows fetching a tokenizer. Nothing else here uses the network or reads a tensor."""
    targets = parsing.load(options.to)
    renaming = targets[0] if targets[0].architecture is None else None
    source = Source(checkpoint, options, casting=options.cast is not None)
    carried = (options.to == "hf" or renaming is not None) and source.passes_through
    model = source.as_stored() if carried else source.through_layout()
    model.tensors = _cast(model.tensors, options.cast, checkpoint)
    target = None if carried else for_architecture(parsing.load("hf") if renaming else targets, model)
    tensors = model.tensors
    if target:
        require_expressible(target, model.config)
        tensors, homeless = arrange(model, target)
        require_homes(model, target, homeless)
    if source.quantized and any(
        rule.transpose for layout in (renaming, source.renaming) if layout for rule in layout.rules
    ):
        raise quantization.refusal(checkpoint.place, source.quantized, "a transpose", undoable=False)

    side = SideFiles(source, model, carried=carried)
    if target and target.format == "llmc":
        files = [weights.llmc_file(target, write_settings(target, model.config), tensors)]
        if model.config.get("rms_norm_eps") not in (None, 1e-5):
            side.notes.append("The header records this model's epsilon, but llm.c's CUDA kernels always use 1e-5.")
    else:
        side.add_tokenizer(online=online, hub_default=target is None or target.is_hf)
        if target is None or target.is_hf:
            side.add_hf_configs(options.cast)
        else:
            side.add_layout_configs(target)
        if renaming:
            tensors = rename(renaming, tensors, model.report, reading=False)
            side.files.append(manifest(renaming, {}))
        metadata = without_local_paths(checkpoint.metadata) if carried else {}
        files = weights.shards(tensors.values(), options.max_shard_size, metadata)
        side.files.append(weights.index(files))

    budget = make_budget(checkpoint, tensors.values(), options, side.memory, verifying=verifying)
    notes = checkpoint.notes + side.notes
    if options.max_memory is None and budget.limit > DEFAULT_LIMIT:
        notes.append(f"The memory budget grew to {memory_size(budget.limit)}, as this source's bookkeeping needs it.")
    return Plan(
        source=checkpoint,
        architecture=model.architecture.name if model.architecture else source.configs.model_type,
        from_layout=model.layout,
        to_layout=target.name if target and not renaming else options.to,
        config=model.config_values,
        report=model.report,
        checks=source.checks + model.checks,
        files=files,
        side_files=side.files,
        is_folder=not (target and target.format == "llmc"),
        tokenizer=side.tokenizer,
        inputs=[
            *checkpoint.files,
            *source.configs.files,
            *(f.source for f in side.files if isinstance(f.source, File)),
        ],
        budget=budget,
        notes=notes,
    )


def for_architecture(layouts: list[Layout], model: Model) -> Layout:
    assert model.architecture is not None
    for layout in layouts:
        if layout.architecture is model.architecture:
            return layout
    fitting = [name for name in parsing.builtin_names() if parsing.builtin(name).architecture is model.architecture]
    cause = f"is a layout of {layouts[0].model.name}, and the source is a {model.architecture.name} model"
    raise LayoutError(layouts[0].name, cause, f"Choose from {', '.join(fitting)}.")


def _cast(tensors: dict[str, Recipe], dtype: DType | None, checkpoint: Checkpoint) -> dict[str, Recipe]:
    if dtype is None:
        return tensors
    for name, recipe in tensors.items():
        if recipe.dtype.bits < 8:
            raise SourceError(checkpoint.place, f"{name} is quantized to {recipe.dtype.name}", "Leave out --dtype.")
    return {name: replace(recipe, dtype=dtype) if recipe.dtype.floating else recipe for name, recipe in tensors.items()}
