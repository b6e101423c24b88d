"""What goes in a folder with the weights: the tokenizer, configs that agree with it, and the source's other files."""

from collections.abc import Collection, Iterable, Mapping
from math import prod
from typing import Any

from msgspec import Struct

from streamconv.architectures.gpt2 import GPT2
from streamconv.architectures.llama import LLAMA
from streamconv.core.config import TOKEN_IDS, Basis, Config, Value, as_ids
from streamconv.core.dtypes import CAST_TARGETS, DType
from streamconv.core.file_names import CONFIG, GENERATION_CONFIG
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.core.tensors import Recipe, Tensor, main_dtype
from streamconv.errors import ConfigError
from streamconv.hf.config import DTYPE_KEYS, HfConfig
from streamconv.layout.config.write import config_document
from streamconv.layout.schema import KeyRule, Layout
from streamconv.model.config_sources import beside
from streamconv.model.libraries import Loader
from streamconv.model.manifest import manifest_file
from streamconv.model.model import Model
from streamconv.model.quantization import without_quantization
from streamconv.model.trainers import may_be_a_llama
from streamconv.options import Options
from streamconv.outputs.copied_files import (
    STOPS,
    Brought,
    brought_by_adapter,
    carried_files,
    is_text_only,
    require_tokens_for_new_rows,
    with_stops,
)
from streamconv.outputs.folder_entries import FolderEntry
from streamconv.outputs.target import Target
from streamconv.outputs.writer import WriteJob
from streamconv.storage.documents import document_bytes, read_document
from streamconv.storage.local import is_same_place
from streamconv.tokenizers.contents import VOCABULARIES, TokenizerFiles
from streamconv.tokenizers.forced_class import check_forced_class
from streamconv.tokenizers.select import Tokenizer, Use, choose_tokenizer


def with_token_ids(config: Config, tokenizer: Tokenizer) -> Config:
    """The config, agreeing with the tokenizer. Its own list of stop tokens stays, if the tokenizer's are in it."""
    defaults = {key: Value(n, "GPT-2's vocabulary", Basis.ASSUMED) for key, n in tokenizer.default_ids.items()}
    changes = {
        key: Value(ids, "the tokenizer")
        for key, ids in tokenizer.token_ids.items()
        if config.basis(key) is not Basis.SET and not _includes(config.get(key), ids)
    }
    return config.with_defaults(defaults).with_values(changes)


def _without_stray_ids(config: Config) -> Config:
    """The config without token ids that lie outside its vocabulary, which loaders reject."""
    changes = {}
    for key in TOKEN_IDS:
        if all(0 <= number < config["vocab_size"] for number in as_ids(config.get(key))):
            continue
        if config.basis(key) is Basis.SET:
            raise ConfigError("--set", f"{key} = {config[key]} is outside the vocabulary", "Correct the value.")
        changes[key] = Value(None, f"{config.describe(key)} is outside the vocabulary", Basis.DERIVED)
    return config.with_values(changes)


def _built_config(model: Model, layout: Layout, config: Config) -> HfConfig:
    """config.json from an architecture's values. Any other keys of the source's own config.json are kept."""
    architecture = layout.architecture
    original = model.hf_config if model.hf_config and model.hf_config.model_type == architecture.name else HfConfig()
    extras = original.without("auto_map", "rope_parameters", *DTYPE_KEYS, *(model.layout.flags if model.layout else ()))
    identity = HfConfig(architectures=[architecture.model_class], model_type=architecture.name)
    return HfConfig(architecture.with_own_keys(identity | extras | identity | architecture.hf_config(config)))


def _with_dtype(config: HfConfig, cast: DType | None, tensors: Iterable[Recipe | Tensor]) -> HfConfig:
    if cast:
        return config.with_dtype(cast)
    name = config.get("dtype") or config.get("torch_dtype")
    if not name and (stored := main_dtype(tensors)) in CAST_TARGETS.values():  # loaders reject a float8 config
        name = stored.name
    return config | dict.fromkeys(DTYPE_KEYS, name) if name else config


def transformers_config(model: Model) -> dict[str, Any]:
    """The config.json of the model's Hugging Face folder, before a tokenizer has given it any ids. Empty for none."""
    if model.is_mapped and model.layout:
        return _with_dtype(_built_config(model, model.layout, model.config), model.dtype, model.tensors.values())
    return _carried_documents(model, {}).get(CONFIG, {})


def _token_ids(config: Config) -> dict[str, Any]:
    return {key: config[key] for key in TOKEN_IDS if config.get(key) is not None}


def _with_generation_ids(document: dict[str, Any], decided: Mapping[str, Any]) -> dict[str, Any]:
    """With the ids that the tokenizer or --set decided. Its own lists of stop tokens stay, if they include those."""
    return document | {key: ids for key, ids in decided.items() if not _includes(document.get(key), ids)}


def _includes(ids: Any, others: Any) -> bool:
    return all(number in as_ids(ids) for number in as_ids(others))


class SideFiles(Struct, frozen=True, kw_only=True):
    """The files that go with the weights, and what was learned in choosing them."""

    files: list[SideFile]
    inputs: list[File]
    notes: list[Note]
    config: Config  # the model's, with the tokenizer's ids
    tokenizer: Tokenizer
    entries: list[FolderEntry]  # of the source's folder

    def paths_left_out(self, names: Collection[str], kept: list[SideFile]) -> set[str]:
        """Where those of these files come from that are not `kept`."""
        left = set(names) - {file.name for file in kept}
        return {str(file.source) for file in self.files if file.name in left and isinstance(file.source, File)}


def plan_side_files(job: WriteJob, *, in_one_file: bool = False) -> SideFiles:
    """Every file of a folder but the weights and their index."""
    model, target, source = job.model, job.target, job.model.source
    spec = tokenizer_spec(model, job.options)
    online = job.online and (spec is not None or not in_one_file)  # one file has no place for a default
    tokenizer = tokenizer_of(model, spec, _use(model, target), online=online, text_only=is_text_only(job.options))
    # A Hugging Face model, or a run that started from one, already had this class together with its own tokenizer.
    had_its_class = (model.layout and model.layout.is_hf) or (source.configs.recorded and spec is None)
    notes = list(tokenizer.notes)
    if tokenizer.origin and target.layout and target.layout.is_hf and not had_its_class:
        found = TokenizerFiles(tokenizer.origin, tokenizer.inputs)
        can_be_llama = may_be_a_llama(model.layout, model.config)
        notes += check_forced_class(found, model.model_type, source.ignored_keys, can_be_llama=can_be_llama)
    config = with_token_ids(model.config, tokenizer)
    decided = [key for key in TOKEN_IDS if key in tokenizer.token_ids or config.basis(key) is Basis.SET]
    documents: dict[str, dict[str, Any]] = {}
    manifests = [manifest_file(target.renaming, {})] if target.renaming else []
    if target.layout:
        config = _without_stray_ids(config)
        documents = _known_documents(model, target.layout, config)
        if not target.layout.is_hf:
            manifests = [manifest_file(target.layout, _unrecorded(target.layout, config))]
    elif model.keeps_its_files:
        documents = _carried_documents(model, {key: config[key] for key in decided})

    brought = brought_by_adapter(model, job.options, has_tokenizer=spec is not None)
    if spec is None and (not in_one_file or (target.layout and target.layout.saved.beside)):
        require_tokens_for_new_rows(model, tokenizer)
    ids = {key: value for key, value in _token_ids(config).items() if key in decided}
    inputs, generation = [*tokenizer.inputs.values()], generation_file(model, brought)
    is_the_bases = GENERATION_CONFIG not in brought.files
    is_own = is_the_bases and beside(source.checkpoint, GENERATION_CONFIG) is not None
    is_copied = is_own and not model.is_mapped and (not documents or (model.library and not ids))
    if generation and not is_copied:
        inputs.append(generation)
        old = read_document(generation)
        stops = as_ids(old.get(STOPS)) if isinstance(spec, Place) else []
        if is_the_bases and not is_own and source.configs.folders_config is not None:
            stops = [*as_ids(old.get(STOPS)), *_own_stops(model, tokenizer)]
        is_chosen = config.basis(STOPS) is Basis.SET
        documents[GENERATION_CONFIG] = with_stops(_with_generation_ids(old, ids), [] if is_chosen else stops)
    elif CONFIG in documents and (saved := source.checkpoint.generation):
        documents[GENERATION_CONFIG] = _with_generation_ids(saved, ids)
    made = [SideFile(name, document_bytes(name, document)) for name, document in documents.items()]
    files = [*(file for file in tokenizer.files if file.name not in brought.outdated), *made, *manifests]
    taken = {file.name for file in files} | brought.outdated
    carried, entries = carried_files(job, tokenizer, taken)
    carried |= {name: file for name, file in brought.files.items() if name not in documents}
    return SideFiles(
        files=[*files, *(SideFile(name, file) for name, file in carried.items())],
        inputs=[*inputs, *carried.values()],
        notes=notes + brought.notes,
        entries=entries,
        config=config,
        tokenizer=tokenizer,
    )


def tokenizer_of(
    model: Model, spec: str | Place | None, use: Use, *, online: bool, text_only: bool = False
) -> Tokenizer:
    """The tokenizer that `spec` names, or else the source's, or that of --config, checked against the model."""
    configs = model.source.configs
    checkpoint, rows, embedding = model.source.checkpoint, model.config.get("vocab_size"), _embedding(model)
    if rows is None and embedding and model.merge:  # a multimodal model's, which an adapter's tokenizer may outgrow
        rows = embedding.shape[0]
    return choose_tokenizer(
        checkpoint.folder_with(*VOCABULARIES),
        spec,
        use,
        model_type=model.model_type if model.is_mapped else model.config.get("model_type"),
        stated={**(model.source.hf_config or {}), **model.config.values},
        rows=rows if isinstance(rows, int) else None,
        online=online,
        checkpoint=checkpoint,
        supplier=None if configs.folders_config is None else configs.folder,
        text_only=text_only,
        is_trimmed=embedding is not None
        and any(prod(part.tensor.shape) > prod(embedding.shape) for part in embedding.parts),
    )


def _embedding(model: Model) -> Recipe | None:
    """Its token embedding. Of a multimodal model's, the largest."""
    ending = model.architecture.embedding if model.architecture else "embed_tokens.weight"
    found = (recipe for name, recipe in model.tensors.items() if name.endswith(ending))
    return max(found, key=lambda recipe: recipe.shape, default=None)


def tokenizer_spec(model: Model, options: Options) -> str | Place | None:
    """Where the tokenizer is to come from: --tokenizer, or else an adapter's folder that has one of its own."""
    if options.tokenizer is not None or model.merge is None:
        return options.tokenizer
    folder = model.merge.adapter.checkpoint.folder_with(*VOCABULARIES)
    checkpoint = model.source.checkpoint
    is_the_sources = checkpoint.tokenizer_keys is None and is_same_place(folder, checkpoint.folder_with(*VOCABULARIES))
    return folder if any(map(folder.has, VOCABULARIES)) and not is_the_sources else None


def generation_file(model: Model, brought: Brought) -> File | None:
    """The generation config of an adapter, or else the source's, or that of --config unless the source pickles one.

    Even a short generation_config.json hides the generation settings in config.json, so none is made up for a copied
    config.
    """
    checkpoint, configs = model.source.checkpoint, model.source.configs
    found = beside(checkpoint, GENERATION_CONFIG) if checkpoint.generation else configs.find(GENERATION_CONFIG)
    return brought.files.get(GENERATION_CONFIG) or found


def _own_stops(model: Model, tokenizer: Tokenizer) -> list[Any]:
    """The ids that end a text, by a tokenizer or a config that is not its base's. It may have been tuned to those."""
    stated = as_ids((model.hf_config or HfConfig()).get(STOPS))
    bases = as_ids((model.source.configs.folders_config or HfConfig()).get(STOPS))
    return [*([] if tokenizer.is_supplied else tokenizer.stops), *([] if stated == bases else stated)]


def _use(model: Model, target: Target) -> Use:
    if model.library:
        return Use.OWN
    if target.layout is None:
        return Use.JOINED
    return Use.BUILT if target.layout.is_hf else Use.FOREIGN


def _known_documents(model: Model, layout: Layout, config: Config) -> dict[str, dict[str, Any]]:
    if not layout.is_hf:
        document = config_document(layout, config)
        return {layout.config_file: document} if document else {}
    built = _with_dtype(_built_config(model, layout, config), model.dtype, model.tensors.values())
    if model.hf_config is not None:  # a generation config, however short, would hide the settings in that one
        return {CONFIG: built}
    return {CONFIG: built, GENERATION_CONFIG: _token_ids(config)}


def _unrecorded(layout: Layout, config: Config) -> dict[str, Any]:
    """The values to save in streamconv.json.

    For Llama and GPT-2, those that the layout's config cannot hold; for any other, all of them and `model_type`.
    """
    architecture = layout.architecture
    values = {key: config[key] for key in architecture.fields if key in config}
    if architecture not in (LLAMA, GPT2):
        return {"model_type": architecture.name} | architecture.spell(values)
    return {key: value for key, value in values.items() if not layout.keys.get(key, KeyRule()).key}


def _carried_documents(model: Model, token_ids: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each transformers config, with the dtype of its weights. Another library's changes only if it was quantized."""
    documents: dict[str, dict[str, Any]] = {}
    for folder, each in model.parts.items():
        theirs = each.source.configs.json
        if each.hf_config is not None:
            config = each.hf_config if folder else each.hf_config | token_ids
            # diffusers loads a pipeline's own parts in float32, and a text encoder in its config's dtype. The two
            # must still agree, whatever is stored.
            cast = None if folder and model.loader is Loader.DIFFUSERS else model.dtype
            documents[folder + CONFIG] = _with_dtype(config, cast, each.source.tensors.values())
        elif theirs and not each.source.quantized and without_quantization(theirs.values) != theirs.values:
            documents[folder + CONFIG] = without_quantization(theirs.values)
    return documents
