"""Ways to hold a table of many tensors in little memory.

A tensor costs about 500 bytes for the whole run, and each further dict of all names adds 45 (memory/costs.py). So
tables are shared or `Derived`, names are interned, and headers and printed results are made in pieces.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_BLOCK_BYTES = 1 << 17


class Derived(Mapping[_Key, _Value]):
    """A read-only mapping that computes each value from its key on every access, and so stores none."""

    def __init__(self, keys: Collection[_Key], derive: Callable[[_Key], _Value]) -> None:
        self._keys, self._derive = keys, derive

    def __getitem__(self, key: _Key) -> _Value:
        if key not in self._keys:
            raise KeyError(key)
        return self._derive(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[_Key]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class Generated:
    """Bytes, such as a header, that are generated piece by piece each time they are needed instead of stored."""

    def __init__(
        self, pieces: Callable[[], Iterator[bytes]], length: int | None = None, *, together: int = 1000
    ) -> None:
        self.pieces, self.together = pieces, together  # so many pieces make a block
        self._length = sum(map(len, pieces())) if length is None else length

    def __len__(self) -> int:
        return self._length


def blocks_of(content: bytes | memoryview | Generated) -> Iterable[bytes]:
    """Return the content in blocks of bounded size."""
    if not isinstance(content, Generated):
        return (bytes(content[start : start + _BLOCK_BYTES]) for start in range(0, len(content), _BLOCK_BYTES))
    pieces = content.pieces()
    return iter(lambda: b"".join(islice(pieces, content.together)), b"")


@lru_cache(4096)
def shared(numbers: tuple[int, ...]) -> tuple[int, ...]:
    """Return one shared instance of this tuple, since most of a model's tensors have one of a few shapes."""
    return numbers


def without(table: dict[_Key, _Value], keys: Collection[_Key]) -> dict[_Key, _Value]:
    """Return the table without these keys. It is not copied if there are none."""
    if not keys:
        return table
    return {key: value for key, value in table.items() if key not in keys}


def is_identity(names: Mapping[str, str]) -> bool:
    """Return whether this renaming leaves every name as it is."""
    return all(old == new for old, new in names.items())
