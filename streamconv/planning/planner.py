"""Model, target, files, budget: the steps from a source to a plan."""

from collections.abc import Mapping

from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.core.config import Config, Value
from streamconv.core.file_names import CONFIG
from streamconv.core.notes import Note
from streamconv.core.plans import Plan
from streamconv.core.report import Report
from streamconv.errors import ConfigError, DestinationError, UsageError
from streamconv.layout import registry
from streamconv.layout.config.questions import require_answered
from streamconv.layout.config.write import require_expressible
from streamconv.layout.rename import require_reversible
from streamconv.layout.schema import FOLDER, Layout
from streamconv.layout.write import require_all_mapped
from streamconv.memory import costs, guard
from streamconv.model.model import Model
from streamconv.model.open_source import OpenedSource
from streamconv.model.resolve import Purpose
from streamconv.model.trainers import require_trainer_can_compute
from streamconv.options import Options
from streamconv.outputs.summary import describe_changes
from streamconv.outputs.table import writer_for
from streamconv.outputs.target import Target
from streamconv.outputs.writer import WriteJob
from streamconv.planning.budget import MOST_TO_REOPEN, make_budget, notes_on_growth, require_room_to_plan, upload_memory
from streamconv.planning.inventory import Inventory
from streamconv.support.privacy import shown_value
from streamconv.transforms.cast import notes_on_norms
from streamconv.transforms.context import Dequantizing, TransformContext
from streamconv.transforms.pipeline import Pipeline


def pipeline_for(opened: OpenedSource, options: Options, *, online: bool) -> Pipeline:
    """The pipeline of a source that is to be written. Only if it is `online` may a tokenizer be fetched."""
    dequantize: Dequantizing = "yes" if options.cast or options.fp8 else "no"
    return Pipeline(TransformContext(options=options, opened=opened, writes=True, online=online, dequantize=dequantize))


def make_plan(pipeline: Pipeline, destination: str | None, *, verifying: bool = False) -> Plan:
    """The plan for a source, from its headers."""
    opened, options, online = pipeline.opened, pipeline.options, pipeline.context.online
    to = [] if options.to == registry.HF else registry.load(options.to)
    layout = to[0] if isinstance(to, list) and to else None
    require_room_to_plan(opened.sources)
    if options.fp8 and options.to != registry.HF:
        cause = "servers load FP8 models only in Hugging Face's layout, so --to cannot be used with FP8"
        raise UsageError("--to", cause, "Remove --to or --quantize.")
    writer = writer_for(destination, layout, options, verifying=verifying)
    purpose = Purpose.REARRANGE if layout else Purpose.WRITE
    model = writer.model_of(pipeline) if writer.model_of else pipeline.model(purpose)
    if model.components and not writer.is_folder:
        cause = "DST is a single file, but the source has weights in these components:"
        advice = "Set DST to a folder, or set SRC to the weights of one component."
        raise DestinationError(destination, cause, advice, list(model.components))
    target = writer.target_of(model, to)
    _require_faithful(model, target, options)
    job = WriteJob(
        writer=writer,
        model=model,
        target=target,
        options=options,
        named=opened.named,
        destination=destination,
        online=online,
        scans_in_full=online or verifying,
    )
    output = writer.lay_out(job)
    what, *details = output.result or [f"one {writer.name}"]

    config_files = [file for each in model.parts.values() for file in each.files]
    sources = opened.sources.with_files([*config_files, *output.inputs])
    inventory = Inventory(job, opened, output, sources.files)

    recipes = (tensor for file in output.files for tensor in file.tensors)
    counts = (len(file.tensors) for file in output.files)
    is_cross_checked = writer.cross_check is not None and not verifying
    reopened = 0 if not is_cross_checked else max((count for count in counts if count <= MOST_TO_REOPEN), default=0)
    other = sum(costs.HEADER_COPIES * len(file.header) for file in output.files if isinstance(file.header, bytes))
    other += costs.REOPENING_A_TENSOR * reopened + guard.taken_by_documents()
    planning = output.needs.planning
    if target.tensors is not model.tensors:
        other += costs.REARRANGED_TENSOR * len(target.tensors)
        planning += costs.REARRANGING_A_TENSOR * len(model.tensors)
    upload = upload_memory(output.files, output.side_files) if options.push_to_hub and not verifying else 0
    budget = make_budget(
        opened.sources,
        recipes,
        options,
        other + output.needs.held + (output.reopening if verifying else 0),
        verifying=verifying,
        writing=not verifying,
        planning=planning,
        tokenizer=output.memory,
        upload=upload,
    )
    notes = model.all_notes + output.notes + inventory.notes
    notes += notes_on_norms(tensor for file in output.files for tensor in file.tensors)
    notes += _notes_on_own_layout(model)
    notes += notes_on_growth(options, budget, "the upload" if upload else "this model")

    return Plan(
        source=opened.whole,
        named=opened.named,
        kind=model.kind,
        result=[what, *describe_changes(model), *details],
        architecture=model.model_type,
        from_layout=model.layout_name,
        to_layout=output.layout or options.to,
        run=output.run,
        settings=output.settings,
        subfolder=output.subfolder,
        config=_shown_config(model, output.config or model.config),
        report=_report(model).then(target.report),
        checks=model.all_checks + target.checks,
        files=output.files,
        side_files=output.side_files,
        writer=writer.name,
        is_folder=writer.is_folder,
        enclosed=list(output.enclosed),
        tokenizer=output.tokenizer,
        default_tokenizer=output.default_tokenizer,
        sources=sources,
        input_files=inventory.statuses,
        budget=budget,
        notes=notes,
    )


def _notes_on_own_layout(model: Model) -> list[Note]:
    """No check of names or shapes can see the mistakes in a layout that a user wrote."""
    source = model.source
    is_own = source.renaming is not None or any(each.name not in registry.builtin_names() for each in source.stated)
    if source.asked_layout is None or not is_own or model.model_type not in ARCHITECTURES:
        return []
    how = "run `streamconv sample --diagnose` with the same source and options"
    return [
        Note("output", f"A mistake in a custom layout can pass every name and shape check. To test the layout, {how}.")
    ]


def _shown_config(model: Model, config: Config) -> dict[str, Value]:
    """Without the values that only a layout's own config has."""
    hidden = model.architecture.derived if model.architecture else ()
    return shown_values({key: value for key, value in config.entries.items() if key not in hidden})


def shown_values(entries: Mapping[str, Value]) -> dict[str, Value]:
    """Config values without credentials, which only their keys may mark as such."""
    return {key: replace(entry, value=shown_value(key, entry.value)) for key, entry in entries.items()}


def _report(model: Model) -> Report:
    statuses = {
        at + name: status for at, each in model.components.items() for name, status in each.report.statuses.items()
    }
    return model.report.then(Report(statuses))


def _require_faithful(model: Model, target: Target, options: Options) -> None:
    """Refuse a result that would lose something of the source, or that would ignore an option."""
    where = model.source.where
    if model.layout and target.layout:
        require_answered(model.layout, model.config, model.unread)
        require_expressible(target.layout, model.config)
        require_trainer_can_compute(target.layout, model.config)
        require_all_mapped(where, target.layout, target.unmapped)
        _require_plain_keys(model, target.layout, options)
    if target.renaming:
        require_reversible(target.renaming, model.tensors)
    if not model.has_class and (options.has_config or (options.set and not model.library)):
        cause = (
            "--config and --set cannot be applied, because the tensor names match no layout and no config names a "
            "transformers class"
        )
        advice = (
            "Draft a layout with `streamconv layouts --draft SRC > mine.toml`, and add --from mine.toml. To write "
            "plain tensors instead, remove --config and --set."
        )
        raise ConfigError(where, cause, advice)


def _require_plain_keys(model: Model, layout: Layout, options: Options) -> None:
    """Refuse --set FILE:KEY for a config that is built, where it would bypass the checks."""
    for name in options.set_in_files:
        is_checked = name == CONFIG and layout.is_hf and model.source.hf_config is not None
        if layout.format != FOLDER or (name == layout.config_file and not is_checked):
            cause = (
                f"{name} cannot be edited directly, because this output generates it from the model's config, or does "
                "not include it"
            )
            raise ConfigError("--set", cause, "Set the Hugging Face key without a file name: --set KEY=VALUE")
