"""Model, target, files, budget: the steps from a source to a plan."""

from collections.abc import Mapping
from math import inf

from msgspec.structs import replace

from streamconv.core.config import Config, Value
from streamconv.core.file_names import CONFIG, MODEL, WeightNames
from streamconv.core.notes import Note
from streamconv.core.plans import Plan, WeightsFile
from streamconv.core.report import Report
from streamconv.errors import ConfigError
from streamconv.mapping import finding
from streamconv.mapping.expressing import require_expressible
from streamconv.mapping.renaming import require_reversible
from streamconv.mapping.rules import FOLDER, Layout, Renaming
from streamconv.mapping.unread import require_all_read
from streamconv.mapping.writing import require_homes
from streamconv.model.kinds import HeldWeights, KnownModel, LibraryFolder, Model, PlainTensors, with_components
from streamconv.model.opening import Opened
from streamconv.model.resolve import Purpose, resolve
from streamconv.options import Options
from streamconv.planning import weights
from streamconv.planning.assigning import assigned_files, assignments_of
from streamconv.planning.bookkeeping import require_room_to_plan
from streamconv.planning.budget import MOST_TO_REOPEN, make_budget, notes_on_growth
from streamconv.planning.casting import cast, notes_on_norms
from streamconv.planning.container import Container, container_of, notes_on_a_folder, refuse_gguf
from streamconv.planning.describing import describe
from streamconv.planning.inventory import Inventory
from streamconv.planning.llmc_files import llmc_file
from streamconv.planning.local_paths import refuse_to_publish
from streamconv.planning.one_file import one_file
from streamconv.planning.output import Output
from streamconv.planning.redacting import redacted_files, redacted_metadata
from streamconv.planning.side_files import plan_side_files
from streamconv.planning.suggesting import notes_on_own_layout
from streamconv.planning.target import Target, make_target
from streamconv.planning.uploading import upload_memory
from streamconv.planning.vocabulary import without_padding
from streamconv.support.privacy import shown_value

_BYTES_TO_REARRANGE_A_TENSOR = 600


def make_plan(
    opened: Opened,
    options: Options,
    destination: str | None,
    *,
    online: bool,
    verifying: bool = False,
    to: list[Layout] | Renaming | None = None,
) -> Plan:
    """The plan for a source, from its headers. Only if it is `online` may a tokenizer be fetched.

    `to` takes the place of the layouts that the options name.
    """
    checkpoint, everything = opened.whole, opened.everything
    if not verifying:
        refuse_gguf(opened.named, checkpoint.tensors, destination)
    if to is None:
        to = [] if options.to == finding.HF else finding.load(options.to)
    purpose = Purpose.REARRANGE if isinstance(to, list) and to else Purpose.WRITE
    require_room_to_plan(everything)
    model = resolve(opened, options, purpose, dequantize=options.cast is not None)
    model = cast(without_padding(model, online=online), options.cast)
    container = container_of(destination, to[0] if isinstance(to, list) and to else None, verifying=verifying)
    target = make_target(model, to)
    _require_faithful(model, target)
    in_full = online or verifying  # `plan` and `inspect` must stay quick, however large the side files are
    if container is Container.FOLDER:
        output = _folder(model, target, opened, destination, online=online, in_full=in_full)
    elif container is Container.FLAT and target.layout:
        output = llmc_file(model, target.layout, target, destination, online=online)
    else:
        side = plan_side_files(model, target, opened.named, destination, online=online, in_one_file=True)
        output = one_file(model, target, side, container, str(destination), in_full=in_full)

    models = with_components(model)
    config_files = [file for each in models for file in each.source.configs.files]
    if isinstance(model, KnownModel):
        config_files += model.config_files
    inputs = [*checkpoint.files, *(opened.adapter.files if opened.adapter else []), *config_files, *output.inputs]
    inventory = Inventory(model, opened, output, inputs, destination)

    recipes = (tensor for file in output.files for tensor in file.tensors)
    counts = (len(file.tensors) for file in output.files)
    reopened = 0 if verifying else max((count for count in counts if count <= MOST_TO_REOPEN), default=0)
    other = sum(2 * len(file.header) for file in output.files if isinstance(file.header, bytes))
    if target.tensors is not model.tensors:
        other += _BYTES_TO_REARRANGE_A_TENSOR * len(model.tensors)
    upload = upload_memory(output.files, output.side_files) if options.push_to_hub and not verifying else 0
    budget = make_budget(
        everything,
        recipes,
        options,
        other,
        verifying=verifying,
        tokenizer=output.memory,
        reopened=reopened,
        upload=upload,
    )
    notes = [*checkpoint.notes, *model.source.configs.notes, *(note for each in models for note in each.notes)]
    notes += output.notes + inventory.notes + notes_on_norms(tensor for file in output.files for tensor in file.tensors)
    notes += notes_on_own_layout(model, opened.named)
    notes += notes_on_growth(options, budget, "the upload" if upload else "this source's bookkeeping")

    return Plan(
        source=checkpoint,
        named=opened.named,
        kind=model.kind,
        result=describe(model, target, container),
        architecture=architecture_name(model),
        from_layout=layout_name(model),
        to_layout=options.to,
        config=shown_config(model, output.config),
        report=_report(model).then(target.report),
        checks=[check for each in models for check in each.checks],
        files=output.files,
        side_files=output.side_files,
        is_folder=container is Container.FOLDER,
        enclosed=list(output.enclosed),
        tokenizer=output.tokenizer,
        default_tokenizer=output.default_tokenizer,
        inputs=inputs,
        input_files=inventory.statuses,
        budget=budget,
        notes=notes,
        adapter=opened.adapter.checkpoint if opened.adapter else None,
    )


def architecture_name(model: Model) -> str | None:
    return model.layout.architecture.name if isinstance(model, KnownModel) else model.source.configs.model_type


def layout_name(model: Model) -> str:
    if model.source.renaming:
        return model.source.renaming.name
    if isinstance(model, KnownModel | HeldWeights) and model.layout:
        return model.layout.name
    return finding.NO_LAYOUT


def shown_config(model: Model, config: Config) -> dict[str, Value]:
    """Without the values that only a layout's own config has."""
    layout = model.layout if isinstance(model, KnownModel | HeldWeights) else None
    hidden = layout.architecture.derived if layout else ()
    return shown_values({key: value for key, value in config.entries.items() if key not in hidden})


def shown_values(entries: Mapping[str, Value]) -> dict[str, Value]:
    """Without credentials, which only their keys may mark as such."""
    return {key: replace(entry, value=shown_value(key, entry.value)) for key, entry in entries.items()}


def _report(model: Model) -> Report:
    if not isinstance(model, LibraryFolder):
        return model.report
    fates = {
        each.library.weights.folder + name: fate
        for each in model.components
        for name, fate in each.report.fates.items()
    }
    return model.report.then(Report(fates))


def _require_faithful(model: Model, target: Target) -> None:
    """Refuse a result that would lose something of the source, or that would ignore an option."""
    where, options = model.source.where, model.source.options
    if isinstance(model, KnownModel) and target.layout:
        require_all_read(where, model.layout, model.unread)
        model.config.require(*model.config.hints)
        require_expressible(target.layout, model.config)
        require_homes(where, target.layout, target.homeless)
        _require_plain_keys(model, target.layout)
    if target.renaming:
        require_reversible(target.renaming, model.tensors)
    has_no_class = isinstance(model, PlainTensors) or (isinstance(model, LibraryFolder) and model.document is None)
    if has_no_class and (options.has_config or (options.set and isinstance(model, PlainTensors))):
        cause = "fits no layout, and no class that a config names, so --config and --set have nothing to describe"
        raise ConfigError(where, cause, "Leave them out for plain tensors, or write a layout: see docs/layouts.md.")


def _require_plain_keys(model: KnownModel, layout: Layout) -> None:
    """Refuse --set FILE:KEY for a config that is built, where it would pass by the checks."""
    for name in model.source.options.set_in_files:
        is_checked = name == CONFIG and layout.is_hf and model.document is not None
        if layout.format != FOLDER or (name == layout.config_file and not is_checked):
            cause = f"{name} is not copied, but built from the model's values, if it is written at all"
            raise ConfigError("--set", cause, "Give Hugging Face's key alone, as --set KEY=VALUE.")


def _folder(
    model: Model, target: Target, opened: Opened, destination: str | None, *, online: bool, in_full: bool
) -> Output:
    options = model.source.options
    assignments = assignments_of(model)
    side = plan_side_files(model, target, opened.named, destination, online=online)
    side_files, notes = redacted_files(assigned_files(side.files, assignments), target.layout, in_full=in_full)
    files, notes, all_metadata = list[WeightsFile](), side.notes + notes, []

    for each in with_components(model):
        tensors = target.tensors if each is model else each.tensors
        if not tensors:
            continue
        names, limit = WeightNames(), float(options.max_shard_size or weights.DEFAULT_SHARD_SIZE)
        if isinstance(each, LibraryFolder) and not (each is model and target.renaming):
            names, limit = each.library.weights, limit if each.library.reads_shards else inf
        stored = {} if isinstance(each, KnownModel) else each.source.checkpoint.metadata
        metadata, removals = redacted_metadata(stored, assignments)
        shards = weights.shards(tensors.values(), names, limit, metadata)
        files += shards
        notes += removals
        all_metadata.append(metadata)
        if len(shards) > 1 or names.stem == MODEL:
            side_files.append(weights.index(shards))
        if limit == inf and options.max_shard_size and shards[0].size > options.max_shard_size:
            notes.append(Note("output", f"{shards[0].name} is not split, as its library reads only one file."))
    if options.push_to_hub:
        refuse_to_publish(options.push_to_hub, side_files, all_metadata)
    return Output(
        files=files,
        config=side.config,
        notes=list(dict.fromkeys(notes)) + notes_on_a_folder(destination, target.layout),
        side_files=side_files,
        inputs=side.inputs,
        tokenizer=side.tokenizer.origin,
        default_tokenizer=side.tokenizer.is_default,
        entries=side.entries,
        with_credentials=side.paths_left_out([file.name for file in side.files], side_files),
        memory=side.tokenizer.memory,
    )
