"""Retries and rate limits: how many requests a server gets at once, when to try again, and how long to wait."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

from streamconv.errors import SourceError
from streamconv.support.background import NAP, Background, after_a_fork, pause, raise_if_stopped, soft_limit

MOST_REQUESTS = max(1, min(64, (soft_limit("RLIMIT_NOFILE") or 1024) // 4))  # at once; idle sockets count too
PAUSES = (0.25, 0.5, 1, 2, 4, 8)  # in seconds, between tries that bring no byte
BUSY = {408, 425, 429, 500, 502, 503, 504}
_OVERLOADED = {429, 503}
_FIRST_REQUESTS, _FEWEST_REQUESTS = 8, 2
LONGEST_WAIT, _MOST_WAITS = 15 * 60, 20  # that a server may ask of one request
_WORTH_TELLING = 5  # seconds
_Result = TypeVar("_Result")

network = Background(MOST_REQUESTS)


class TransientError(Exception):
    """A request failed in a way that a retry may fix. The message holds no credentials."""


class RetryAfterError(TransientError):
    """A request failed, and the server said how many seconds to wait before the next."""

    def __init__(self, problem: str, seconds: float) -> None:
        super().__init__(problem)
        self.seconds = seconds


class Host:
    """The rate limit for one server: one more request at once for each answer, and half as many on overload."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._changed = threading.Condition()
        self._asking, self._allowed, self._growth = 0, float(_FIRST_REQUESTS), 1.0
        self._not_before = 0.0

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until this server may be sent another request, which then counts as running inside the block."""
        with self._changed:
            while self._asking + 1 > self._allowed or time.monotonic() < self._not_before:
                raise_if_stopped()
                self._changed.wait(NAP)
            self._asking += 1
        try:
            yield
        finally:
            with self._changed:
                self._asking -= 1
                self._changed.notify(2)

    def heard(self, status: int, headers: Mapping[str, str], problem: str) -> None:
        """Adjust the rate limit to a response, and raise `TransientError` if it says that the server is busy."""
        seconds = asked_wait(status, headers)
        with self._changed:
            if seconds and seconds <= LONGEST_WAIT:
                self._hold_back(seconds)
            elif status in _OVERLOADED:
                self._allowed, self._growth = max(_FEWEST_REQUESTS, self._allowed / 2), 0.1
            elif status not in BUSY:
                self._allowed = min(MOST_REQUESTS, self._allowed + self._growth)
        if status in BUSY:
            raise RetryAfterError(problem, seconds) if seconds else TransientError(problem)

    def _hold_back(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        if until > self._not_before + _WORTH_TELLING:  # or else another request has just told of it
            tell_of_wait(self.name, seconds)
        self._not_before = max(self._not_before, until)


_hosts: dict[str, Host] = {}
after_a_fork(_hosts.clear)


def host(name: str) -> Host:
    """Return this process's `Host` for a server, creating it on first use."""
    return _hosts.get(name) or _hosts.setdefault(name, Host(name))


def tell_of_wait(who: str, seconds: float) -> None:
    """Log a warning that we are waiting for a server, if the wait is long enough to notice."""
    if seconds > _WORTH_TELLING:
        import logging  # which planning from local files would otherwise hold 0.6 MiB for

        logging.getLogger("streamconv").warning(
            "%s is busy or is rate-limiting requests. Waiting %.0f s.", who, seconds
        )


def asked_wait(status: int, headers: Mapping[str, str]) -> float:
    """Return the seconds that a response asks us to wait, by Retry-After or by a rate limit that is used up."""
    waits = [0.0]
    if status in BUSY:
        waits.append(_retry_after(headers))
    quotas = headers.get("ratelimit", "")  # the hub's is `"resolvers";r=0;t=55`
    waits += map(float, re.findall(r"\br=0\s*;\s*t=(\d+)", quotas))
    waits += map(float, re.findall(r"\bremaining=0\s*,\s*reset=(\d+)", quotas))  # as earlier drafts spell it
    if headers.get("ratelimit-remaining") == "0":
        waits += map(float, re.findall(r"^\d+$", headers.get("ratelimit-reset", "")))
    return max(waits)


def _retry_after(headers: Mapping[str, str]) -> float:
    """The seconds in Retry-After, which is either a number or a date by the server's own clock."""
    from email.utils import parsedate_to_datetime

    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    with suppress(ValueError, OverflowError):
        now = parsedate_to_datetime(headers["date"]).timestamp() if "date" in headers else time.time()
        return parsedate_to_datetime(value).timestamp() - now
    return 0


def retry(where: object, attempt: Callable[[], _Result], progress: Callable[[], int] = int) -> _Result:
    """Call `attempt` until it raises no `TransientError`, pausing in between, or give up with a `SourceError`.

    An attempt after which `progress` has grown does not count as a failure.
    """
    failures = waits = 0
    while True:
        before = progress()
        try:
            return attempt()
        except TransientError as error:
            problem, asked = str(error), error.seconds if isinstance(error, RetryAfterError) else 0
        if progress() > before:
            failures = waits = 0
        elif asked:  # which its host's next turn waits out
            waits += 1
            if asked > LONGEST_WAIT or waits > _MOST_WAITS:
                cause = (
                    f"the server is rate-limiting requests, and asks for a further wait of {asked:,.0f} s ({problem})"
                )
                raise SourceError(where, cause, "Run the command again later. Logging in may raise the rate limit.")
        else:
            failures += 1
            if failures > len(PAUSES):
                cause = f"the request failed {failures} times in a row ({problem})"
                raise SourceError(where, cause, "Check the URL and your connection, then run the command again.")
            pause(PAUSES[failures - 1])
