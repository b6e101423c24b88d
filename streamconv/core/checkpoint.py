"""What every format yields: a table of tensors, and whatever else its headers say."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct, field

from streamconv.core.checksums import Checksums
from streamconv.core.dtypes import DType
from streamconv.core.files import File, Place
from streamconv.core.notes import Note
from streamconv.core.tensors import Check, Stored

# In a config that was pickled as an object, the key of its class's dotted name. Nested configs have one each.
PICKLED_CLASS = "__class__"


class ConfigSource(Struct, frozen=True):
    """Config values from one place, under that place's own keys."""

    origin: str
    values: dict[str, Any]
    origins: dict[str, str] = {}  # for the values that have more to say
    assumed: frozenset[str] = frozenset()  # the keys whose values that place does not record
    beside: bool = False  # it is only in the checkpoint's folder, so neither may overrule the other
    unread: dict[str, Any] = {}  # settings that its format knows to change the output, and that `values` cannot say
    answers: dict[str, tuple[str, ...]] = {}  # for those of them that are only in doubt, the option that settles it
    appended_tokens: tuple[str, ...] = ()  # that its trainer puts after those of the tokenizer's file
    notes: tuple[Note, ...] = ()  # on small differences between its trainer's model and the class
    saved_under: str | None = None  # the entry of the checkpoint that holds it
    binding: bool = False  # it is the trainer's own record, which not even --config may contradict
    is_a_bases: bool = False  # it is from the folder of --config, so what the source's trainer assumes comes first


class Checkpoint(Struct, frozen=True, kw_only=True):
    """Tensors by name and where their bytes lie. A format builds it whole, and nothing changes it afterwards."""

    place: Place
    format: str  # for people; no code depends on it
    tensors: dict[str, Stored]
    files: list[File]
    layout: str | None = None  # where the format implies one; its header is then the whole config
    nearby: list[Place] = []  # further folders in which its trainer keeps the config or the tokenizer, nearest first
    configs: list[ConfigSource] = []
    enclosed: dict[str, File] = {}  # the config files inside a single file of ours, which stand for its folder's
    generation: dict[str, Any] | None = None  # a pickled model's generation config
    tokenizer_keys: Mapping[str, Any] | None = None  # a GGUF file's, which stand for its folder's tokenizer
    metadata: dict[str, str] = {}
    wrapped: Mapping[str, str] = {}  # name: as it is stored, where the format has taken wrappers out of it
    dtypes: dict[str, DType] = {}  # name: its dtype in the model, where it is stored in another
    dropped: dict[str, str] = {}  # name: why it is no weight
    unreadable: dict[str, str] = {}  # name: why this weight cannot be read, which matters only if it is needed
    incomplete: str | None = None  # why these tensors are no whole model, so that no config may be joined with them
    obstacle: str | None = None  # why we cannot make its model of them, though they can be listed and copied
    doubt: str | None = None  # a sign that ranks are missing, which only a check against its class outweighs
    may_lack_ranks: bool = False  # a missing rank would have left no such sign
    if_missing: str | None = None  # the advice, should its config call for tensors that it lacks
    trained_only: bool = False  # its trainer was told to leave out any frozen weights
    checks: list[Check] = []
    checksums: Checksums = field(default_factory=Checksums)
    notes: list[Note] = []
    parsing_memory: int = 0  # the most that reading it took, apart from its tables
    steps: dict[int, str] = {}  # in a run folder: the state of each

    def __repr__(self) -> str:
        return f"<Checkpoint {self.place}: {self.format}, {len(self.tensors):,} tensors>"

    @property
    def folder(self) -> Place:
        """The folder that it is, or that it lies in."""
        return self.place if self.place.is_folder() else self.place.parent

    def names_beyond(self, names: Iterable[str]) -> list[str]:
        """The names of its tensors that are not among these, sorted."""
        rest = dict(self.tensors)
        for name in names:
            rest.pop(name, None)
        return sorted(rest)

    def config_file(self, name: str) -> File | None:
        """This file of its own folder. One that encloses its configs has only those."""
        return self.enclosed.get(name) if self.enclosed else self.folder.find(name)

    def folder_with(self, *names: str) -> Place:
        """The nearest of its folders that has one of these files; or else its own."""
        own = self.folder
        if not self.nearby:
            return own
        return next((folder for folder in (own, *self.nearby) if any(map(folder.has, names))), own)
