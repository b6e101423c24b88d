"""The regular expressions in an adapter's config, matched within a time limit, since one can take for ever."""

import re
import time
from collections.abc import Iterable
from itertools import combinations_with_replacement
from math import prod

from streamconv.core.file_names import ADAPTER_CONFIG
from streamconv.errors import ConfigError

_SECONDS, _SECONDS_FOR_EACH = 2.0, 0.001  # for all the matches of one key of the config, and more for each pattern
_CHARACTERS = 100_000  # that writing out the counted repeats adds to that key's patterns, as compiling does
# The words that a pattern spells out: all of a module's path, or the first of every path that it covers. A bare dot
# between two words is taken to stand for a dot or an underscore, which are all that a path has there.
_PLAIN = re.compile(r"\^?(?P<words>\w+(?:\\?\.\w+)*)\$?")
_FIRST_WORDS = re.compile(r"\^?(?P<words>(?:\w+\\?\.(?=\w[^*?{]))*)[^|]*")
_COUNT = re.compile(r"\{\s*([0-9]{1,9})")


class ModulePatterns:
    """Those under one key. There may be one for each module, so they are looked up by the words that they spell out."""

    def __init__(self, key: str, patterns: Iterable[str]) -> None:
        self._places = {pattern: place for place, pattern in enumerate(patterns)}
        self._key, self._characters_left = key, _CHARACTERS
        self._seconds_left = _SECONDS + _SECONDS_FOR_EACH * len(self._places)
        self._checked: set[str] = set()
        self._by_words: dict[str, list[str]] = {}
        for pattern in self._places:
            spelled = _PLAIN.fullmatch(pattern) or _FIRST_WORDS.fullmatch(pattern)
            words = spelled["words"].replace("\\", "").replace("_", ".") if spelled else ""
            self._by_words.setdefault(words, []).append(pattern)

    def first_at_the_end(self, module: str) -> str:
        """The first that covers the module's path to its end, from its start or from after a dot; or else ""."""
        if not self._places:
            return ""
        words = module.replace("_", ".")
        edges = [0, *(dot.end() for dot in re.finditer(r"\.", words)), len(words)]
        runs = {words[start:stop] for start, stop in combinations_with_replacement(edges, 2)}
        candidates = (pattern for run in runs & self._by_words.keys() for pattern in self._by_words[run])
        for pattern in sorted(candidates, key=self._places.__getitem__):
            if _spells(pattern, module) or self.covers(pattern, module, after=r"(?:.*\.)?"):
                return pattern
        return ""

    def covers(self, pattern: str, module: str, after: str = "") -> bool:
        import regex  # which, unlike re, can stop a match

        started = time.process_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            if pattern not in self._checked:
                self._characters_left -= len(pattern) * (prod(int(n) or 1 for n in _COUNT.findall(pattern)) - 1)
                if self._characters_left < 0 or len(pattern) > _CHARACTERS:
                    raise TimeoutError
                re.compile(pattern)  # as PEFT does. `regex` has more syntax, such as recursion
                self._checked.add(pattern)
            whole = f"{after}(?:{pattern})" if after else pattern
            return bool(regex.fullmatch(whole, module, timeout=self._seconds_left))
        except TimeoutError:
            raise self._refusal(pattern, "takes too long to match") from None
        except (re.error, regex.error, RecursionError, OverflowError):
            raise self._refusal(pattern, "is not a valid regular expression") from None
        finally:
            self._seconds_left -= time.process_time() - started

    def _refusal(self, pattern: str, why: str) -> ConfigError:
        cause = f"the pattern {pattern[:80]} in {self._key} {why}"
        return ConfigError(ADAPTER_CONFIG, cause, f"Replace the pattern in {self._key} with plain module names.")


def _spells(pattern: str, module: str) -> bool:
    """Whether the pattern is plainly the end of the module's path, which spares compiling it."""
    path = plain["words"].replace("\\", "") if (plain := _PLAIN.fullmatch(pattern)) else None
    return path is not None and (path == module or (module.endswith(f".{path}") and not pattern.startswith("^")))
