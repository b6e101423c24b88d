"""What goes beside a folder's weights: the tokenizer, configs that agree with it, and the source's other files."""

from collections.abc import Collection
from typing import Any

from msgspec import Struct

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import TOKEN_IDS, Basis, Config
from streamconv.core.file_names import CONFIG, GENERATION_CONFIG
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.mapping.expressing import config_document
from streamconv.mapping.rules import KeyRule, Layout
from streamconv.model.config_files import beside
from streamconv.model.kinds import HeldWeights, KnownModel, LibraryFolder, Model
from streamconv.model.libraries import Loader
from streamconv.model.manifest import manifest_file
from streamconv.model.quantization import without_quantization
from streamconv.planning import hf_configs
from streamconv.planning.adapter_files import brought_by_adapter, require_tokens_for_new_rows, with_old_stops
from streamconv.planning.carrying import carried_files
from streamconv.planning.companions import configs_folder
from streamconv.planning.listing import Entry
from streamconv.planning.target import Target
from streamconv.storage.documents import document_bytes, read_document
from streamconv.storage.local import is_same_place
from streamconv.tokenizers.choosing import Tokenizer, Use, choose_tokenizer
from streamconv.tokenizers.finding import VOCABULARIES


class Side(Struct, frozen=True, kw_only=True):
    files: list[SideFile]
    inputs: list[File]
    notes: list[Note]
    config: Config  # the model's, with the tokenizer's ids
    tokenizer: Tokenizer
    entries: list[Entry]  # of the source's folder

    def paths_left_out(self, names: Collection[str], kept: list[SideFile]) -> set[str]:
        """Where those of these files come from that are not `kept`."""
        left = set(names) - {file.name for file in kept}
        return {str(file.source) for file in self.files if file.name in left and isinstance(file.source, File)}


def plan_side_files(
    model: Model, target: Target, named: Place, destination: str | None, *, online: bool, in_one_file: bool = False
) -> Side:
    """Every file but the weights and their index. `named` is the source as the user gave it."""
    source = model.source
    spec = tokenizer_spec(model)
    tokenizer = choose_tokenizer(
        source.checkpoint.folder_with(*VOCABULARIES),
        spec,
        _use(model, target),
        model_type=model.layout.architecture.name if isinstance(model, KnownModel) else model.config.get("model_type"),
        stated={**(source.document or {}), **model.config.values},
        rows=rows if isinstance(rows := model.config.get("vocab_size"), int) else None,
        online=online and (spec is not None or not in_one_file),  # one file has no place for a default
        checkpoint=source.checkpoint,
    )
    config = hf_configs.with_token_ids(model.config, tokenizer)
    decided = [key for key in TOKEN_IDS if key in tokenizer.token_ids or config.basis(key) is Basis.SET]
    documents: dict[str, dict[str, Any]] = {}
    manifests = [manifest_file(target.renaming, {})] if target.renaming else []
    if isinstance(model, KnownModel) and target.layout:
        config = hf_configs.without_stray_ids(config)
        documents = _known_documents(model, target.layout, config)
        if not target.layout.is_hf:
            manifests = [manifest_file(target.layout, _unrecorded(target.layout, config))]
    elif isinstance(model, HeldWeights):
        documents = _carried_documents(model, {key: config[key] for key in decided})

    brought = brought_by_adapter(model, has_tokenizer=spec is not None)
    if spec is None and (not in_one_file or (target.layout and target.layout.saved.beside)):
        require_tokens_for_new_rows(model, tokenizer)
    inputs, generation = list(tokenizer.inputs), brought.files.get(GENERATION_CONFIG)
    ids = {key: value for key, value in hf_configs.token_ids(config).items() if key in decided}
    is_copied = isinstance(model, LibraryFolder) and not ids
    if isinstance(model, KnownModel) or (documents and not is_copied):
        generation = generation or beside(source.checkpoint, GENERATION_CONFIG)
    if not generation and (folder := configs_folder(model)) and not _has_generation_settings(source.checkpoint):
        generation = folder.find(GENERATION_CONFIG)
    if generation:
        inputs.append(generation)
        old = read_document(generation)
        documents[GENERATION_CONFIG] = hf_configs.with_generation_ids(old, ids)
        if isinstance(spec, Place) and config.basis("eos_token_id") is not Basis.SET:
            documents[GENERATION_CONFIG] = with_old_stops(documents[GENERATION_CONFIG], old)
    elif CONFIG in documents and (saved := source.checkpoint.generation):
        documents[GENERATION_CONFIG] = hf_configs.with_generation_ids(saved, ids)
    made = [SideFile(name, document_bytes(name, document)) for name, document in documents.items()]
    files = [*(file for file in tokenizer.files if file.name not in brought.outdated), *made, *manifests]
    taken = {file.name for file in files} | brought.outdated
    carried, entries = carried_files(model, tokenizer, taken, named, destination)
    carried |= {name: file for name, file in brought.files.items() if name not in documents}
    return Side(
        files=[*files, *(SideFile(name, file) for name, file in carried.items())],
        inputs=[*inputs, *carried.values()],
        notes=tokenizer.notes + brought.notes,
        entries=entries,
        config=config,
        tokenizer=tokenizer,
    )


def tokenizer_spec(model: Model) -> str | Place | None:
    """--tokenizer; or else an adapter's folder, if the tokenizer that it was trained with lies there."""
    if model.source.options.tokenizer is not None or model.merge is None:
        return model.source.options.tokenizer
    folder = model.merge.adapter.checkpoint.folder_with(*VOCABULARIES)
    is_the_sources = is_same_place(folder, model.source.checkpoint.folder_with(*VOCABULARIES))
    return folder if any(map(folder.has, VOCABULARIES)) and not is_the_sources else None


def _has_generation_settings(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.generation or beside(checkpoint, GENERATION_CONFIG))


def _use(model: Model, target: Target) -> Use:
    if isinstance(model, LibraryFolder):
        return Use.OWN
    if target.layout is None:
        return Use.JOINED
    return Use.BUILT if target.layout.is_hf else Use.FOREIGN


def _known_documents(model: KnownModel, layout: Layout, config: Config) -> dict[str, dict[str, Any]]:
    if not layout.is_hf:
        document = config_document(layout, config)
        return {layout.config_file: document} if document else {}
    built = hf_configs.with_dtype(hf_configs.built(model, config), model.source.options.cast, model.tensors.values())
    if model.document is not None:  # a generation config, however short, would hide the settings in that one
        return {CONFIG: built}
    return {CONFIG: built, GENERATION_CONFIG: hf_configs.token_ids(config)}


def _unrecorded(layout: Layout, config: Config) -> dict[str, Any]:
    """What the manifest must say. Only a family's first member goes without saying, and so can spare keys."""
    architecture = layout.architecture
    values = {key: config[key] for key in architecture.fields if key in config}
    if architecture.name != architecture.family:
        return {"model_type": architecture.name} | architecture.spell(values)
    return {key: value for key, value in values.items() if not layout.keys.get(key, KeyRule()).key}


def _carried_documents(model: HeldWeights, token_ids: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each transformers config, with the dtype of its weights. Another library's changes only if it was quantized."""
    folders: dict[str, HeldWeights] = {"": model}
    if isinstance(model, LibraryFolder):
        folders |= {component.library.weights.folder: component for component in model.components}
    in_pipeline = isinstance(model, LibraryFolder) and model.library.loader is Loader.DIFFUSERS
    documents = {}
    for folder, each in folders.items():
        theirs = each.source.configs.json
        if each.document is not None:
            document = each.document if folder else each.document | token_ids
            # diffusers loads a pipeline's own parts in float32, and a text encoder in its config's dtype. The two
            # must go on agreeing, whatever is stored.
            cast = None if folder and in_pipeline else model.source.options.cast
            documents[folder + CONFIG] = hf_configs.with_dtype(document, cast, each.source.tensors.values())
        elif theirs and not each.source.quantized and without_quantization(theirs.values) != theirs.values:
            documents[folder + CONFIG] = without_quantization(theirs.values)
    return documents
