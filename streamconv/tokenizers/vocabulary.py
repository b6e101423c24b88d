"""What every kind of tokenizer file is read into."""

from msgspec import Struct

from streamconv.core.files import File
from streamconv.errors import ConfigError

BYTES_A_LOADED_TOKEN = 1400  # in the tokenizers package, for a Unigram
_LFS_POINTER = b"version https://git"


class Vocabulary(Struct, frozen=True, kw_only=True):
    ids: dict[str, int]
    memory: int  # the most bytes that reading it, or making its tokenizer.json, takes
    loading_memory: int = 0  # that the tokenizers package takes, where it must be given every token
    special: dict[str, int] = {}
    roles: dict[str, str | None] = {}  # the tokens that the file itself names as "bos", "eos", "pad" and "unk"
    stops: tuple[int, ...] = ()  # the ids that end generation, where there are several
    obstacle: str | None = None  # why no tokenizer.json can give its ids

    @property
    def size(self) -> int:
        return 1 + max(self.ids.values(), default=-1)


def unreadable(file: File, cause: str) -> ConfigError:
    if file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        cause = "is a Git LFS pointer"
    return ConfigError(file, cause, "Fetch it again, give another --tokenizer, or --tokenizer none.")
