"""Cut the padding of a vocabulary whose true size only the given tokenizer tells."""

from msgspec.structs import replace

from streamconv.core.config import Basis, Value
from streamconv.core.notes import Note
from streamconv.core.report import Report, TensorStatus, marked, padding_rows
from streamconv.core.tensors import Recipe
from streamconv.core.views import clip
from streamconv.model.model import Model
from streamconv.tokenizers.select import vocabulary_size
from streamconv.transforms.context import TransformContext

_SIZE = "vocab_size"


def trim_vocabulary(model: Model, context: TransformContext) -> Model:
    """The model with as many rows as --tokenizer has tokens, if its layout pads and no config gives the true size."""
    if not (model.is_mapped and model.layout) or model.config.basis(_SIZE) is not Basis.DERIVED:
        return model
    rule, architecture = model.layout.keys.get(_SIZE), model.layout.architecture
    if rule is None or not rule.from_tokenizer:
        return model
    rows = model.config[_SIZE]
    spec, checkpoint = context.options.tokenizer, model.source.checkpoint
    size = vocabulary_size(spec, architecture.name, model.config.values, checkpoint, online=context.online)
    if size is None:
        note = f"All {rows:,} embedding rows are kept. To remove any padding rows, add --tokenizer or --set {_SIZE}=N"
        return model.with_notes([Note("tokenizer", note)])
    if size >= rows:
        return model
    weights = architecture.weights_with_one_expert(model.config)
    names = [name for name, weight in weights.items() if _SIZE in weight.axes and name in model.tensors]
    cut = {f"the end of {model.tensors[name].parts[0].name}": padding_rows(rows, size) for name in names}
    return replace(
        model.with_config({_SIZE: Value(size, "the tokenizer")}),
        tensors=model.tensors | {name: _first_rows(model.tensors[name], size) for name in names},
        report=model.report.then(Report(marked(TensorStatus.DROPPED, cut))),
    )


def _first_rows(matrix: Recipe, rows: int) -> Recipe:
    box = ((0, rows), (0, matrix.shape[1]))
    parts = (replace(part, pair=inside.swapped()) for part in matrix.parts for inside in clip(part.pair.swapped(), box))
    return replace(matrix, shape=(rows, matrix.shape[1]), parts=tuple(parts))
