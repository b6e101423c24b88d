"""Where two sides' configs differ, and which of those differences change what is computed.

For a known architecture its table says which do. For any other config every key does, but for known bookkeeping.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.config import TIED, TOKEN_IDS
from streamconv.core.file_names import ADAPTER_CONFIG, CONFIG
from streamconv.diffing.settings import library_documents, trainers_settings
from streamconv.diffing.sides import Side, is_known
from streamconv.hf.catalogue.defaults import default_of, named_class
from streamconv.mapping.unread import is_of_training, may_compute, unread_keys
from streamconv.mapping.values import Statements
from streamconv.model.config_differences import (
    ConfigDifference,
    Differences,
    architecture_values,
    are_equal,
    class_document,
    differing,
    flattened,
    is_bookkeeping_key,
    reads_the_context,
    with_one_rope,
)
from streamconv.model.kinds import HeldWeights, KnownModel, LibraryFolder, Model


def lacking_a_config(a: Side, b: Side) -> Side | None:
    """The side that is only tensors, if the other is more."""
    bare = [side for side in (a, b) if not _is_described(side.model)]
    return bare[0] if len(bare) == 1 else None


def _is_described(model: Model) -> bool:
    return class_document(model) is not None or (isinstance(model, LibraryFolder) and model.library.loader is not None)


def compare_configs(a: Side, b: Side, untied: set[str]) -> Differences:
    """By key, or by FILE:KEY in another file than config.json. In the `untied` folders the tensors judge the tie."""
    files = library_documents(a), library_documents(b)
    if lacking_a_config(a, b):
        return {}
    if not _is_described(a.model):
        found = _of_trainers(files[0].get(CONFIG, {}), files[1].get(CONFIG, {}), a.model, b.model)
    else:
        found = dict(_of_classes(a, b, untied))
        for name in files[0] | files[1]:
            found |= _in_file(name, _of_files(name, files[0].get(name), files[1].get(name)))
    ignored = [*a.model.source.options.ignore_key, *b.model.source.options.ignore_key]
    return {key: replace(each, matters=False) if _is_ignored(key, ignored) else each for key, each in found.items()}


def _is_ignored(key: str, patterns: list[str]) -> bool:
    path = key.rpartition(":")[2]
    spellings = (key, path, *path.split("."))
    return any(fnmatchcase(spelling, pattern) for spelling in spellings for pattern in patterns)


def _in_file(name: str, found: Differences) -> Differences:
    return found if name == CONFIG else {f"{name}:{key}": each for key, each in found.items()}


def _of_classes(a: Side, b: Side, untied: set[str]) -> Iterator[tuple[str, ConfigDifference]]:
    for folder in a.parts | b.parts:
        ours, theirs = a.parts.get(folder), b.parts.get(folder)
        documents = ours and class_document(ours), theirs and class_document(theirs)
        found: Differences = {}
        if is_known(ours) and is_known(theirs):
            found = _of_architectures(ours, theirs)
        elif documents[0] and documents[1]:
            found = _of_transformers(documents[0], documents[1], folder in untied)
        elif documents[0] or documents[1]:
            types = [document.get("model_type") if document else UNSET for document in documents]
            found = {"model_type": ConfigDifference(types[0], types[1])}
        yield from _in_file(folder + CONFIG, found).items()


def _of_architectures(a: KnownModel | HeldWeights, b: KnownModel | HeldWeights) -> Differences:
    assert a.layout is not None and b.layout is not None
    one, other = a.layout.architecture, b.layout.architecture
    names = {"model_type": ConfigDifference(one.name, other.name, matters=one.family != other.family)}
    if one.family != other.family:
        return names
    fields = one.fields | other.fields
    if one is other:
        names, values = {}, [architecture_values(a), architecture_values(b)]
    else:
        # Each computes with the family's usual value for a key that it lacks, such as a Llama's window.
        usual = {key: field.usual for key, field in fields.items() if field.computes and not callable(field.usual)}
        values = []
        for model, own in ((a, one), (b, other)):
            lacked = {key: value for key, value in (usual | own.implied).items() if key not in own.fields}
            values.append(lacked | {key: model.config[key] for key in own.fields if key in model.config})
    scalings = [each.get("rope_scaling") or {} for each in values]
    length_counts = any(map(reads_the_context, scalings))

    def matters(key: str, *_: Any) -> bool:
        if key == "max_position_embeddings":
            return length_counts
        if key == "intermediate_size" and values[0].get("mlp_only_layers") == []:  # every layer has experts
            return False
        is_left_to_the_tensors = key in (TIED, "attention_bias", "mlp_bias")
        return not (is_left_to_the_tensors or key in TOKEN_IDS or fields[key.partition(".")[0]].training_only)

    found = names | differing(values[0], values[1], matters)
    return found | differing(_unread(a), _unread(b), lambda *_: True)


def _unread(model: KnownModel | HeldWeights) -> dict[str, Any]:
    """Its keys that the architecture lacks, and that may change what it computes."""
    if isinstance(model, KnownModel):
        return {key.path: key.value for key in model.unread}
    assert model.layout is not None
    statements = Statements([ConfigSource(model.source.class_origin, model.document or {})], [], {})
    return {key.path: key.value for key in unread_keys(model.source.where, model.layout, model.config, statements, ())}


def _of_transformers(a: dict[str, Any], b: dict[str, Any], untied: bool) -> Differences:
    documents = with_one_rope(a), with_one_rope(b)
    is_a_language_model = named_class(a).endswith(("ForCausalLM", "LMHeadModel"))

    def matters(key: str, ours: Any, theirs: Any) -> bool:
        if key == "pretraining_tp" and a.get("slow_but_exact"):  # BLOOM then leaves out biases
            return True
        if is_bookkeeping_key(key, ours, theirs) or (key == "architectures" and not (ours and theirs)):
            return False
        if key in ("out_features", "out_indices") and "stage_names" in a | b and "Backbone" not in named_class(a):
            return False
        if key in ("bos_token_id", "eos_token_id") and is_a_language_model:  # others may pool at such a token
            return False
        if key.rpartition(".")[2] == TIED and untied and not a.get("is_encoder_decoder"):  # T5 scales a tied head
            return False
        ours = default_of(documents[0], key) if ours is UNSET else ours
        theirs = default_of(documents[1], key) if theirs is UNSET else theirs
        return not are_equal(ours, theirs) and not _is_merely_unsaid(key, ours, theirs)

    return differing(*documents, matters)


def _is_merely_unsaid(key: str, ours: Any, theirs: Any) -> bool:
    """Whether one omits what the other leaves empty. Null may turn off a default, such as a window or a cap."""
    return all(value in (UNSET, None, {}, []) for value in (ours, theirs)) and not may_compute(key.rpartition(".")[2])


def _of_files(name: str, a: dict[str, Any] | None, b: dict[str, Any] | None) -> Differences:
    if a is None or b is None:
        return {"*": ConfigDifference(a="present") if b is None else ConfigDifference(b="present")}

    def matters(key: str, ours: Any, theirs: Any) -> bool:
        if name == ADAPTER_CONFIG:
            if isinstance(ours, list) and isinstance(theirs, list) and key.endswith(("modules", "modules_to_save")):
                return sorted(map(str, ours)) != sorted(map(str, theirs))  # PEFT saves sets, in any order
            if not ours and not theirs and UNSET in (ours, theirs):  # each of its later options is off by default
                return False
        return not is_bookkeeping_key(key, ours, theirs) and not _is_merely_unsaid(key, ours, theirs)

    return differing(a, b, matters)


def _of_trainers(a: dict[str, Any], b: dict[str, Any], ours: Model, theirs: Model) -> Differences:
    """Plain tensors need no config, so only the keys that both have are compared."""
    tables = dict(flattened(trainers_settings(ours) | a)), dict(flattened(trainers_settings(theirs) | b))
    common = [{key: table[key] for key in tables[0] if key in tables[1]} for table in tables]

    def matters(key: str, *values: Any) -> bool:
        return not is_bookkeeping_key(key, *values) and not is_of_training(key)

    return differing(common[0], common[1], matters)
