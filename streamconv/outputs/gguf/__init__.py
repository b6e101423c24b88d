"""A DST that ends with .gguf. Its modules are imported only for that, so that no other run pays for them."""

from streamconv.model.model import Model
from streamconv.outputs.writer import LaidOut, WriteJob, Writer, by_its_reader, suffix
from streamconv.transforms.pipeline import Pipeline


def _model_of(pipeline: Pipeline) -> Model:
    from streamconv.outputs.gguf.writer import model_of

    return model_of(pipeline)


def _lay_out(job: WriteJob) -> LaidOut:
    from streamconv.outputs.gguf.writer import lay_out

    return lay_out(job)


GGUF_FILE = Writer(
    "GGUF file",
    suffix(".gguf"),
    _lay_out,
    by_its_reader,
    model_of=_model_of,
    if_different=(
        "Run verify with the same --quantize, --dtype and --max-shard-size as convert. To compare a file that another "
        "program wrote, use `streamconv diff`."
    ),
)
