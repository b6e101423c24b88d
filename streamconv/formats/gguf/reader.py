"""Read a GGUF file, or all the splits of the set that it is one of."""

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import TOKEN_IDS
from streamconv.core.file_names import GGUF_SPLIT, split_name
from streamconv.core.files import File, Place
from streamconv.core.tensors import Stored
from streamconv.errors import SourceError
from streamconv.formats.gguf import config
from streamconv.formats.gguf.header import SPLIT_COUNT, SPLIT_NUMBER, SPLIT_TENSORS, GgufHeader, read_header
from streamconv.support import limits

_ONE_SET = "These split files do not belong to the same model. Download or create them again."


def read_splits(place: Place, named: File) -> Checkpoint:
    """Read the headers. A model that we do not know is still listed, with the reason as its `obstacle`."""
    splits = _splits(place, named)
    tensors: dict[str, Stored] = {}
    for file, header in splits.items():
        if repeated := header.tensors.keys() & tensors.keys():
            raise SourceError(file, f"{min(repeated)} is in both this split and another one", _ONE_SET)
        tensors |= header.tensors
    first = next(iter(splits.values()))
    if len(splits) > 1 and first.keys.get(SPLIT_TENSORS) != len(tensors):
        cause = f"the splits contain {len(tensors):,} tensors, but the header records {first.keys.get(SPLIT_TENSORS)}"
        raise SourceError(place, cause, _ONE_SET)
    file_type = first.keys.get(config.FILE_TYPE)
    checkpoint = Checkpoint(
        place=place,
        format="GGUF" if len(splits) == 1 else f"GGUF, in {len(splits)} splits",
        tensors=tensors,
        files=list(splits),
        tokenizer_keys={key: value for key, value in first.keys.items() if key.startswith("tokenizer.")},
        metadata={config.FILE_TYPE: str(file_type)} if type(file_type) is int and 0 <= file_type < 1 << 32 else {},
        parsing_memory=sum(header.memory for header in splits.values()),
    )
    try:
        found = config.hf_config(first.keys, tensors)
    except ValueError as error:
        return replace(checkpoint, obstacle=str(error))
    ids = {key: found.values[key] for key in TOKEN_IDS if found.values[key] is not None}
    return replace(checkpoint, layout=f"gguf-{found.values['model_type']}", configs=[found], generation=ids)


def _splits(place: Place, file: File) -> dict[File, GgufHeader]:
    """The header of each file of its set, in order. Only the first has the model's keys."""
    own = read_header(file)
    count = own.keys.get(SPLIT_COUNT)
    if type(count) is not int or count < 2:
        return {file: own}
    limits.enforce(file, "the number of splits", count, limits.GGUF_SPLITS)
    named = GGUF_SPLIT.fullmatch(place.name)
    if not named or int(named["count"]) != count or not 0 < int(named["number"]) <= count:
        advice = f"Put all the splits in one folder under their original names, such as {split_name('model', 1, count)}"
        raise SourceError(
            file, f"the file is one of {count} splits, but it has been renamed, so the others cannot be found", advice
        )
    names = [split_name(named["stem"], number, count, named["suffix"]) for number in range(1, count + 1)]
    if missing := [name for name in names if not place.parent.has(name)]:
        cause = f"the file is one of {count} splits, and these are missing:"
        raise SourceError(file, cause, "Download or copy the missing files into the same folder.", missing)
    splits, listed = {}, 0
    for number, name in enumerate(names):
        each = file if name == place.name else (place.parent / name).open()
        splits[each] = header = own if each is file else read_header(each)
        if (header.keys.get(SPLIT_NUMBER), header.keys.get(SPLIT_COUNT)) != (number, count):
            cause = f"the file's name says that it is split {number + 1} of {count}, but its header disagrees"
            raise SourceError(each, cause, _ONE_SET)
        listed += len(header.tensors)
        limits.enforce(place, "the tensor count", listed, limits.TENSORS)
    return splits
