"""The regular expressions in an adapter's config, matched within a time limit, since one can take for ever."""

import re
import time
from collections.abc import Iterable
from math import prod
from typing import Any

from streamconv.core.file_names import ADAPTER_CONFIG
from streamconv.errors import ConfigError

_SECONDS = 2.0  # for all the matches of one key of the config
_CHARACTERS = 100_000  # of all that key's patterns, with each counted repeat written out, as compiling does
_PLAIN = re.compile(r"[\w.]+")
_COUNT = re.compile(r"\{\s*([0-9]{1,9})")


class ModulePatterns:
    """Those under one key. Most are a module's plain path, and are looked up instead of being matched."""

    def __init__(self, key: str, patterns: Iterable[str]) -> None:
        self._key, self._seconds_left, self._characters_left = key, _SECONDS, _CHARACTERS
        self._places = {pattern: place for place, pattern in enumerate(patterns)}
        self._expressions = [pattern for pattern in self._places if not _PLAIN.fullmatch(pattern)]
        self._compiled: dict[str, Any] = {}

    def first_at_the_end(self, module: str) -> str:
        """The first that covers the module's path to its end, from its start or from after a dot; or else ""."""
        steps = module.split(".")
        found = [ending for n in range(len(steps)) if (ending := ".".join(steps[n:])) in self._places]
        found += [pattern for pattern in self._expressions if self.covers(pattern, module, after=r"(?:.*\.)?")]
        return min(found, key=self._places.__getitem__, default="")

    def covers(self, pattern: str, module: str, after: str = "") -> bool:
        import regex  # which, unlike re, can stop a match

        started = time.process_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            if pattern not in self._compiled:
                self._characters_left -= len(pattern) * prod(int(n) or 1 for n in _COUNT.findall(pattern))
                if self._characters_left < 0:
                    raise TimeoutError
                re.compile(pattern)  # as PEFT does. `regex` has more syntax, such as recursion
                self._compiled[pattern] = regex.compile(f"{after}(?:{pattern})" if after else pattern)
            return bool(self._compiled[pattern].fullmatch(module, timeout=self._seconds_left))
        except TimeoutError:
            raise self._refusal(pattern, "takes too long to match") from None
        except (re.error, regex.error, RecursionError, OverflowError):
            raise self._refusal(pattern, "is no regular expression") from None
        finally:
            self._seconds_left -= time.process_time() - started

    def _refusal(self, pattern: str, why: str) -> ConfigError:
        cause = f"the pattern {pattern[:80]} in {self._key} {why}"
        return ConfigError(ADAPTER_CONFIG, cause, f"Name the modules plainly in {self._key}.")
