"""What a tokenizer consists of: its files, and the vocabulary that every format is read into."""

from msgspec import Struct

from streamconv.core.file_names import OF_A_TOKENIZER, Role, names_of
from streamconv.core.files import File
from streamconv.core.notes import Note
from streamconv.errors import ConfigError

# Which files are a tokenizer's is decided by the table of roles.
TOKENIZER_FILES = names_of(*OF_A_TOKENIZER)
VOCABULARIES = names_of(Role.VOCABULARY)

# The files among those that we parse. The others are only copied.
TOKENIZER_JSON = "tokenizer.json"
VOCAB_JSON = "vocab.json"
MERGES = "merges.txt"
TOKENIZER_MODEL = "tokenizer.model"
TIKTOKEN_MODEL = "tiktoken.model"
ADDED_TOKENS = "added_tokens.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"

# Trainers' own files. No library loads them, so the table does not count them as a tokenizer's.
LLMC_TOKENIZER = "gpt2_tokenizer.bin"
META_PKL = "meta.pkl"

_LFS_POINTER = b"version https://git"


class TokenizerFiles(Struct, frozen=True):
    """The result of a search for a tokenizer, which may have found nothing."""

    origin: str  # where it was found, or why there is none
    files: dict[str, File]  # by their standard names
    pending: bool = False  # it is on the hub, and has not been downloaded
    obstacle: str | None = None  # why the one in a GGUF file cannot be rebuilt; there are then no files
    rebuilding_memory: int = 0  # the peak bytes for making the files, if they were rebuilt from a GGUF file
    notes: list[Note] = []  # on how they were rebuilt or chosen

    @property
    def main(self) -> str | None:
        """The name of the file that holds the tokens."""
        candidates = (LLMC_TOKENIZER, *VOCABULARIES, META_PKL)
        return next((name for name in candidates if name in self.files and name != MERGES), None)

    @property
    def usable(self) -> bool:
        return self.pending or self.main is not None or self.has_own_code

    @property
    def is_rebuilt(self) -> bool:
        """Whether its files were made from a GGUF file's keys, and so are held in memory."""
        return self.rebuilding_memory > 0

    @property
    def has_own_code(self) -> bool:
        """Whether its files include its class's Python module. Only that code knows how the others are read."""
        return any(name.endswith(".py") for name in self.files)


class Vocabulary(Struct, frozen=True, kw_only=True):
    """A tokenizer's tokens and their ids, as read from a file of any format."""

    ids: dict[str, int]
    memory: int  # the peak bytes for reading it, or for making its tokenizer.json
    loading_memory: int = 0  # the bytes that the tokenizers package takes, if it must load every token
    special: dict[str, int] = {}
    roles: dict[str, str | None] = {}  # the tokens that the file itself names as "bos", "eos", "pad" and "unk"
    stops: tuple[int, ...] = ()  # the ids that end generation, where there are several
    obstacle: str | None = None  # why no tokenizer.json can give the same ids
    table: dict[str, int] | None = None  # the tokens of a tokenizer.json without the added ones, if they were asked for

    @property
    def size(self) -> int:
        return 1 + max(self.ids.values(), default=-1)


def unreadable(file: File, cause: str) -> ConfigError:
    """Return the error for a tokenizer file that cannot be parsed. A Git LFS pointer is reported as one."""
    if file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        cause = "the file is a Git LFS pointer, not the tokenizer itself (run `git lfs pull`)"
    return ConfigError(
        file,
        cause,
        "Download the file again, or pass a different --tokenizer. To convert without one, add --tokenizer none.",
    )
