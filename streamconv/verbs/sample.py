"""`sample`: run a model, which shows the mistakes that no name or shape does."""

import time

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import CONFIG, library_weights
from streamconv.errors import ConfigError, LayoutError, ResourceError, SourceError, StreamconvError
from streamconv.formats.detect import open_checkpoint
from streamconv.formats.torch.state_dicts import WHOLE
from streamconv.inference import streaming, through_transformers
from streamconv.inference.sampling import Request, Sample
from streamconv.inference.subject import Subject
from streamconv.model.opening import Opened
from streamconv.options import Options
from streamconv.storage.local import LocalPlace
from streamconv.support.progress import peak_rss
from streamconv.tokenizers.finding import VOCABULARIES


def sample(opened: Opened, options: Options, request: Request, started: float) -> Sample:
    """In numpy if the model can be run so, and else through transformers. `started` is a `time.perf_counter()`."""
    reference = None
    if request.reference is not None:
        reference = open_checkpoint(request.reference, Options(key=WHOLE))
    try:
        subject = Subject(opened, options, with_tokenizer=request.scores_text)
    except (ConfigError, LayoutError, SourceError) as obstacle:
        result = _through_transformers(opened, options, request, reference, obstacle)
    else:
        result = streaming.sample(subject, request, reference)
    return replace(result, seconds=time.perf_counter() - started, peak_rss=peak_rss())


def _through_transformers(
    opened: Opened, options: Options, request: Request, reference: Checkpoint | None, obstacle: StreamconvError
) -> Sample:
    """Only a folder as it stands. For anything else, the obstacle is the error."""
    checkpoint, folder = opened.own, opened.named
    is_its_folder = isinstance(folder, LocalPlace) and folder.is_folder() and folder.has(CONFIG)
    how = Options(max_memory=options.max_memory, workers=options.workers, no_mmap=options.no_mmap)
    lacks_tokenizer = request.scores_text and not any(map(checkpoint.folder.has, VOCABULARIES))
    if not is_its_folder or not library_weights(checkpoint.place.name) or options != how or request.diagnose:
        raise obstacle
    if lacks_tokenizer:
        raise ConfigError(folder, "has no tokenizer", "Copy its files into the folder, or give --reference.")
    if not through_transformers.is_installed():
        cause = f"{obstacle.cause.removesuffix(':')}, so it takes transformers to run, from the optional `torch` extra"
        advice = "Install that from a checkout of streamconv with: pip install '.[torch]'"
        raise ResourceError(obstacle.where, cause, advice, obstacle.details)
    result = through_transformers.sample(str(folder), checkpoint, request, reference, options.max_memory)
    why = " ".join([f"Loaded whole, with transformers. {obstacle.where}: {obstacle.cause}", *obstacle.details])
    return replace(result, notes=[why, *result.notes])
