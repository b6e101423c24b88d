"""A GGUF file's tensors in the plain forms that its layout describes."""

from msgspec.structs import replace

from streamconv.architectures import ARCHITECTURES
from streamconv.core.report import Report, TensorStatus, marked
from streamconv.layout.registry import GGUF
from streamconv.model.source import Source
from streamconv.transforms.context import TransformContext


def in_plain_forms(source: Source, context: TransformContext) -> Source:
    """The source with llama.cpp's splits, orders of heads and the like undone. Any other source is as it was."""
    group, _, name = (source.checkpoint.layout or "").partition("-")
    if group != GGUF or source.keeps_names or source.renaming:
        return source
    from streamconv.layout.gguf_forms import plain_forms

    tensors = plain_forms(source.tensors, ARCHITECTURES[name], source.checkpoint.configs[0].values)
    gone = marked(TensorStatus.MAPPED, (each for each in source.tensors if each not in tensors))
    return replace(source, tensors=tensors, report=source.report.then(Report(gone)))
