"""`sample`: run a model, which shows the mistakes that no name or shape does."""

import os
import tempfile
import time

from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import CONFIG, library_weights
from streamconv.core.notes import Note
from streamconv.errors import (
    ConfigError,
    LayoutError,
    ResourceError,
    SourceError,
    StreamconvError,
    UsageError,
    os_errors,
)
from streamconv.formats.detect import open_checkpoint
from streamconv.inference import numpy_backend, transformers_fallback
from streamconv.inference.loaded_model import LoadedModel
from streamconv.inference.reference import open_reference
from streamconv.inference.runner import NoDecoderError
from streamconv.inference.sampling import Request, Sample
from streamconv.memory import guard
from streamconv.memory.process import peak_rss
from streamconv.model.open_source import OpenedSource
from streamconv.model.unread_weights import UnreadWeightsError
from streamconv.options import Options
from streamconv.planning.planner import make_plan, pipeline_for
from streamconv.storage.local import LocalPlace
from streamconv.transforms.context import TransformContext
from streamconv.transforms.pipeline import Pipeline
from streamconv.verbs.convert import convert

_AROUND_A_TEXT_MODEL = [name for each in ARCHITECTURES.values() for name in each.text_model_of]


def sample(opened: OpenedSource, options: Options, request: Request, started: float) -> Sample:
    """In numpy if the model can be run so, and else through transformers. `started` is a `time.perf_counter()`."""
    reference = None if request.reference is None else open_reference(request.reference)
    pipeline = _pipeline(opened, options)
    try:
        with guard.limit_to(options.max_memory):
            subject = _loaded(pipeline, request)
    except UnreadWeightsError:
        raise
    except (ConfigError, LayoutError, SourceError) as error:
        obstacle = _left_to_transformers(pipeline, request, error)
        result = _through_transformers(opened, options, request, reference)
        why = " ".join(
            [
                f"The whole model was loaded into memory with transformers, for this reason: {obstacle.cause}",
                *obstacle.details,
            ]
        )
        result = replace(result, notes=[Note("sampling", why), *result.notes])
    else:
        result = numpy_backend.sample(subject, request, reference)
    return replace(result, seconds=time.perf_counter() - started, peak_rss=peak_rss())


def _pipeline(opened: OpenedSource, options: Options) -> Pipeline:
    return Pipeline(TransformContext(options=options, opened=opened, online=True, dequantize="yes"))


def _loaded(pipeline: Pipeline, request: Request) -> LoadedModel:
    """The model for numpy to run. Of a release that has a vision tower too, that is the language model."""
    opened, options, notes = pipeline.opened, pipeline.options, []
    if pipeline.stored.configs.model_type in _AROUND_A_TEXT_MODEL and not pipeline.stored.text_only:
        pipeline = _pipeline(opened, replace(options, for_transforms=options.for_transforms | {"text_only": True}))
        notes.append(Note("sampling", "Only the language model is run, so the vision tower is not tested."))
    if request.diagnose and (opened.averaged or pipeline.takes_a_class_apart):
        cause = "cannot be used on an average of models, or on a multimodal folder"
        advice = "Convert first, with --text-only for a multimodal model, and run --diagnose on the result."
        raise UsageError("--diagnose", cause, advice)
    subject = LoadedModel(pipeline, with_tokenizer=request.scores_text)
    subject.notes += notes
    return subject


def _left_to_transformers(pipeline: Pipeline, request: Request, error: StreamconvError) -> StreamconvError:
    """Why numpy cannot run the model. That is raised, unless transformers may succeed."""
    opened, options, model_type = pipeline.opened, pipeline.options, pipeline.stored.configs.model_type
    other_types = (name for architecture in ARCHITECTURES.values() for name in architecture.other_types)
    is_unknown = model_type not in (None, *ARCHITECTURES, *other_types, *_AROUND_A_TEXT_MODEL)
    if isinstance(error, LayoutError) and options.from_ is None and is_unknown:
        cause = f"streamconv has no forward pass for {model_type}, only for {', '.join(ARCHITECTURES)}"
        error = LayoutError(error.where, cause, "Leave out --diagnose, and the model is run with transformers.")
    elif not isinstance(error, NoDecoderError) and not _is_ready_to_load(opened, options):
        raise error
    if request.diagnose:
        raise error
    if _is_ready_to_load(opened, options):
        transformers_fallback.require_tokenizer(opened.named, opened.main, request)
    if not transformers_fallback.is_installed():
        cause = f"{error.cause.removesuffix(':')}, so running it needs transformers, from the optional `torch` extra"
        advice = 'In a checkout of streamconv, run `pip install ".[torch]"`.'
        raise ResourceError(error.where, cause, advice, error.details)
    return error


def _is_ready_to_load(opened: OpenedSource, options: Options) -> bool:
    """Whether it is a local folder of transformers' safetensors, to be read as it stands."""
    folder, weights = opened.named, opened.main.place.name
    as_it_stands = options == Options(max_memory=options.max_memory, workers=options.workers, no_mmap=options.no_mmap)
    is_folder = isinstance(folder, LocalPlace) and folder.is_folder() and folder.has(CONFIG)
    has_its_weights = is_folder and folder.has(weights) and library_weights(weights) is not None
    return as_it_stands and has_its_weights and ".safetensors" in weights


def _through_transformers(
    opened: OpenedSource, options: Options, request: Request, reference: Checkpoint | None
) -> Sample:
    """Any other source is first converted into a temporary folder."""
    where = opened.named
    transformers_fallback.require_memory(where, opened.main, options.max_memory, in_float32=reference is not None)
    if _is_ready_to_load(opened, options):
        return transformers_fallback.sample(where, str(where), request, reference)
    with os_errors(ResourceError, "the temporary folder", "Set TMPDIR to another folder."):
        temporary = tempfile.TemporaryDirectory(prefix="streamconv-")
    with temporary as scratch:
        folder = os.path.join(scratch, "model")
        convert(
            make_plan(pipeline_for(opened, options, online=True), folder), folder, options, None, request.progress, 0
        )
        transformers_fallback.require_tokenizer(where, open_checkpoint(folder, Options()), request)
        return transformers_fallback.sample(where, folder, request, reference)
