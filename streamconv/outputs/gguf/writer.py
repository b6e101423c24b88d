"""The writer of a DST that ends with .gguf: one file, or llama.cpp's splits if --max-shard-size asks for them."""

import os
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from streamconv.architectures.base import Architecture
from streamconv.core.config import Config
from streamconv.core.file_names import GGUF_SPLIT, split_name
from streamconv.core.ggml.types import MXFP4
from streamconv.core.notes import Note
from streamconv.core.ops.elementwise import Constants
from streamconv.core.plans import WeightsFile
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.core.tensors import Computed, Recipe, copy_of
from streamconv.errors import DestinationError, LayoutError, ReadOptionError, UsageError
from streamconv.formats.gguf.architectures import BY_MODEL_TYPE, ROPE_FREQS, GgufArchitecture
from streamconv.formats.gguf.config import FILE_TYPE
from streamconv.formats.gguf.header import ALIGNMENT, SPLIT_COUNT, SPLIT_NUMBER, SPLIT_TENSORS, Keys, make_header
from streamconv.layout import registry
from streamconv.layout.gguf_forms import stored_forms
from streamconv.layout.write import require_all_mapped
from streamconv.memory import costs
from streamconv.memory.projection import Needs
from streamconv.model.model import Model
from streamconv.model.resolve import NoLayoutError, Purpose
from streamconv.model.source import Source
from streamconv.outputs.gguf.keys import model_keys, values_of
from streamconv.outputs.gguf.tensor_types import GIVE_A_TYPE, typed
from streamconv.outputs.model_tokenizer import embedded_tokenizer
from streamconv.outputs.target import make_target
from streamconv.outputs.writer import LaidOut, WriteJob
from streamconv.support.text import command_line
from streamconv.tokenizers.gguf.keys import TEMPLATE
from streamconv.tokenizers.gguf.read import example_prompt
from streamconv.transforms.pipeline import Pipeline

_QUANTIZATION_VERSION = 2
_SMALL_CONTEXT = 4096  # llama.cpp otherwise allocates a cache for all of a model's context, which can take many GB
_TOKENS_TO_WRITE = 100


def model_of(pipeline: Pipeline) -> Model:
    """Return the source's model as numbers under Hugging Face's names, which takes an architecture that we know."""
    if pipeline.options.to != registry.HF:
        advice = "Remove --to."
        raise UsageError("--to", "a GGUF file always uses llama.cpp's tensor names, so no layout can be chosen", advice)
    if pipeline.options.from_ == registry.NO_LAYOUT:
        advice = "Remove --from none, or set DST to a folder or a .safetensors file."
        cause = "this option reads plain tensors, but a GGUF file needs a known architecture"
        raise UsageError("--from none", cause, advice)
    pipeline = Pipeline(replace(pipeline.context, dequantize="yes"))
    stored = pipeline.stored
    try:
        model = pipeline.model(Purpose.REARRANGE)
    except NoLayoutError as error:
        raise _unknown_model(stored) or error from None
    assert model.architecture is not None
    row = BY_MODEL_TYPE[model.architecture.name]
    model, source = _without_spare_layers(model, row), model.source
    if not source.dequantized_from or pipeline.options.quantize or model.dtype:
        return model
    has_ggmls_types = row.keeps_mxfp4 and source.dequantized_from == MXFP4.name
    if not (has_ggmls_types or source.checkpoint.layout == model.layout_name) or model.merge or model.changes:
        cause = (
            f"the source is quantized ({source.dequantized_from}), so you must choose a type for the GGUF file's "
            "weights"
        )
        raise ReadOptionError(source.where, cause, GIVE_A_TYPE, arguments=["--quantize", "q8_0"])
    changes = [f"with the source's quantized blocks ({source.dequantized_from}) unchanged"]
    return replace(model, source=replace(source, dequantized_from=None), changes=changes)


def _without_spare_layers(model: Model, row: GgufArchitecture) -> Model:
    """The model without its multi-token prediction layers, if llama.cpp would not load a file that has them."""
    layers = row.multi_token_layers
    if layers is None or model.config[layers.key] <= layers.most:
        return model
    plain = model.without_mtp()
    left_out = _sources_of(model.tensors.values()) - _sources_of(plain.tensors.values())
    why = f"llama.cpp's {row.name} loads {f'only {layers.most}' if layers.most else 'none'}"
    dropped = marked(
        TensorStatus.DROPPED, dict.fromkeys(sorted(left_out), f"part of a multi-token prediction layer, of which {why}")
    )
    note = Note(
        "output", f"The multi-token prediction layers are left out, because {why}. They do not affect the logits."
    )
    return replace(plain.with_notes([note]), report=model.report.then(Report(dropped)))


def _sources_of(tensors: Iterable[Recipe]) -> set[str]:
    return {part.name.partition("[")[0] for recipe in tensors for part in recipe.parts}  # without a slice's index


def _unknown_model(source: Source) -> LayoutError | None:
    """The refusal of a source that fits no layout, if its config says what it is."""
    model_type, own_class = source.configs.model_type, source.hf_config and source.hf_config.model_class
    if model_type is None:
        return None
    if source.hf_config and any(each.model_type in BY_MODEL_TYPE for each in source.hf_config.submodels().values()):
        cause = f"this is a {model_type} model, and streamconv can write only its language model as GGUF"
        return LayoutError(source.where, cause, "Add --text-only.", arguments=["--text-only"])
    if model_type not in BY_MODEL_TYPE:
        cause = f"this is a {model_type} model, and streamconv writes GGUF only for {', '.join(BY_MODEL_TYPE)}"
    elif own_class and own_class != BY_MODEL_TYPE[model_type].model_class:
        cause = f"this is a {own_class}, and streamconv writes GGUF only for {BY_MODEL_TYPE[model_type].model_class}"
    else:
        return None
    advice = "Convert the model to a folder, and try llama.cpp's convert_hf_to_gguf.py on that folder."
    return LayoutError(source.where, cause, advice)


def lay_out(job: WriteJob) -> LaidOut:
    """Return the file or the splits, with the config and the tokenizer in the first one's header."""
    model, options, architecture = job.model, job.options, job.model.architecture
    assert architecture is not None
    described = model_keys(architecture, model.config)
    layout = registry.builtin(f"{registry.GGUF}-{architecture.name}")
    target = make_target(model, [layout])
    require_all_mapped(model.source.where, layout, target.unmapped)
    stored = stored_forms(target.tensors, architecture, values_of(architecture, model.config))
    tensors, file_type = typed(stored, model, BY_MODEL_TYPE[architecture.name], described.keys, options)
    if divisors := tuple(described.rope_divisors):
        tensors.insert(0, copy_of(ROPE_FREQS, Computed((len(divisors),), Constants(divisors))))
    tokenizer = embedded_tokenizer(job)
    general: Keys = {
        "general.type": "model",
        "general.name": architecture.name,  # and not the name of a folder, which may be private
        FILE_TYPE: file_type,
        "general.quantization_version": _QUANTIZATION_VERSION,
    }
    files = _files(job, described.keys | general | tokenizer.keys, tensors)

    what = "one GGUF file" if len(files) == 1 else f"{len(files)} GGUF splits"
    quantization = [f"quantized to {options.quantize.upper()}"] if options.quantize else []
    if options.quantize and any(tensor.dtype == MXFP4 for tensor in tensors):
        quantization[0] += ", but with the source's MXFP4 blocks unchanged"
    parts = sum(len(recipe.parts) for recipe in stored.values())
    header, retained = len(files[0].header), int(tokenizer.memory * costs.TOKENIZER_RETAINED)
    path = os.path.join(os.path.dirname(job.destination or ""), files[0].name)
    return LaidOut(
        files=files,
        result=[f"{what} of {model.model_class}, with every name and shape checked", *quantization],
        layout=layout.name,
        run=_command(path, architecture, model.config, tokenizer.keys),
        notes=described.notes + tokenizer.notes,
        config=tokenizer.config,
        inputs=tokenizer.inputs,
        tokenizer=tokenizer.origin,
        needs=Needs(held=header + retained + costs.GGUF_PART * parts, planning=tokenizer.memory - retained),
    )


def _files(job: WriteJob, keys: Keys, tensors: list[Recipe]) -> list[WeightsFile]:
    name, limit = job.file_name or "model.gguf", job.options.max_shard_size
    if split := GGUF_SPLIT.fullmatch(name):
        advice = f"Set DST to {split['stem']}.gguf. With --max-shard-size, streamconv adds the numbers itself."
        raise DestinationError(job.destination, "DST has the numbered name of a GGUF split", advice)
    whole = _file(name, keys, tensors)
    if limit is None or whole.size <= limit:
        return [whole]

    def split_keys(number: int, count: int) -> Keys:
        own: Keys = {SPLIT_NUMBER: number, SPLIT_COUNT: count, SPLIT_TENSORS: len(tensors)}
        return own if number else keys | own

    # In order, and each within the limit unless one tensor alone is over it.
    groups: list[list[Recipe]] = [[]]
    size, empty = _file(name, split_keys(0, 0), []).size, _file(name, split_keys(1, 0), []).size
    for tensor in tensors:
        added = _file(name, {}, [tensor]).size
        if groups[-1] and size + added > limit:
            groups.append([])
            size = empty
        groups[-1].append(tensor)
        size += added
    stem, count = os.path.splitext(name)[0], len(groups)
    return [_file(split_name(stem, n + 1, count), split_keys(n, count), group) for n, group in enumerate(groups)]


def _file(name: str, keys: Keys, tensors: Sequence[Recipe]) -> WeightsFile:
    data = WeightsFile(name, b"", tuple(tensors), alignment=ALIGNMENT, pad_end=True)
    return replace(data, header=make_header(keys, list(data.placed())))


def _command(path: str, architecture: Architecture, config: Config, tokenizer_keys: Keys) -> str:
    """How llama.cpp runs the file. Its llama-cli only chats, so a model without a template continues a text."""
    context, is_chat = config[architecture.context_key], TEMPLATE in tokenizer_keys
    words = ["llama-cli" if is_chat else "llama-completion", "-m", path]
    if context > _SMALL_CONTEXT:
        words += ["-c", str(_SMALL_CONTEXT)]
    if not is_chat:
        words += ["-p", example_prompt(tokenizer_keys), "-n", str(min(_TOKENS_TO_WRITE, context // 2))]
    return command_line(words)
