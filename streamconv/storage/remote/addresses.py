"""A URL and where it leads: following redirects, remembering their end, and giving each host only its own login."""

from __future__ import annotations

import os
import threading
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from netrc import NetrcParseError, netrc
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from streamconv.errors import SourceError
from streamconv.storage.remote.client import ask, origin
from streamconv.storage.remote.pacing import Transient
from streamconv.storage.remote.ranges import Answer
from streamconv.support.background import NAP, raise_if_stopped

_REDIRECTS = {301, 302, 303, 307, 308}
_MOST_REDIRECTS = 10
_EXPIRED = {400, 401, 403, 404, 410}  # as one service or another answers a signed URL that is too old


class Address:
    """Any thread may use it."""

    for_hub = False

    def __init__(self, url: str) -> None:
        self.url = _escaped(url)
        self._end = ""  # of the redirects, once they have been followed
        self._resolving = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url,), {"_end": self._end}

    @contextmanager
    def get(self, headers: Mapping[str, str]) -> Iterator[Answer]:
        """The answer at the end of the redirects. They are followed once, and again when that end has expired."""
        with ExitStack() as stack:
            tried = self._end
            answer = self._ask_the_end(stack, tried, headers)
            if answer is None:
                with self._alone():  # the others wait for this one's result
                    if self._end == tried:
                        answer = self._resolve(stack, headers)
            yield answer or self._ask_the_end(stack, self._end, headers) or self._resolve(stack, headers)

    def login(self, url: str) -> dict[str, str]:
        """The headers that say who we are to this URL's host."""
        is_named = origin(url) == origin(self.url)
        parts = urlsplit(self.url if is_named else url)
        if parts.username is not None:
            return _basic(unquote(parts.username), unquote(parts.password or ""))
        known = _netrc_hosts()
        entry = known.get(parts.hostname or "") or (known.get("default") if is_named else None)
        return _basic(entry[0] or entry[1] or "", entry[2] or "") if entry else {}

    def first_url(self) -> str:
        """Where to start following."""
        return self.url

    def follow(self, stack: ExitStack, method: str, url: str, headers: Mapping[str, str]) -> Answer | str:
        """The answer, which is open as long as the stack; or the URL that it redirects to."""
        parts = urlsplit(url)
        bare = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="").geturl()
        answer = stack.enter_context(ask(method, bare, {**self.login(url), **headers}, for_hub=self.for_hub))
        if answer.status not in _REDIRECTS or "location" not in answer.headers:
            return answer
        answer.discard()
        stack.close()
        try:
            following = _escaped(urljoin(bare, answer.headers["location"]))
            if urlsplit(following).scheme in ("http", "https"):
                return following
        except ValueError:
            pass
        raise SourceError(self.url, "redirects to something that is no HTTP address", "Check the address.")

    def _ask_the_end(self, stack: ExitStack, end: str, headers: Mapping[str, str]) -> Answer | None:
        """None if no end is known, or if it no longer gives the file."""
        if not end:
            return None
        answer = self.follow(stack, "GET", end, headers)
        if isinstance(answer, str):
            return None
        if end == self.url or answer.status not in _EXPIRED:
            return answer
        answer.discard()
        stack.close()
        return None

    def _resolve(self, stack: ExitStack, headers: Mapping[str, str]) -> Answer:
        url = self.first_url()
        for _ in range(_MOST_REDIRECTS):
            try:
                answer = self.follow(stack, "GET", url, headers)
            except Transient:
                self._end = url  # so that a busy CDN is asked again, and not the server before it
                raise
            if not isinstance(answer, str):
                self._end = url
                return answer
            url = answer
        raise SourceError(self.url, f"redirects more than {_MOST_REDIRECTS} times", "Check the address.")

    @contextmanager
    def _alone(self) -> Iterator[None]:
        while not self._resolving.acquire(timeout=NAP):
            raise_if_stopped()
        try:
            yield
        finally:
            self._resolving.release()


def _escaped(url: str) -> str:
    """With only those characters escaped that must be, since a signature covers its exact spelling."""
    parts, safe = urlsplit(url), "%/:=&?~+!$,;'@()*[]"
    path, query = (quote(text, safe, errors="surrogateescape") for text in (parts.path, parts.query))
    return parts._replace(path=path, query=query).geturl()


def _basic(user: str, password: str) -> dict[str, str]:
    return {"Authorization": "Basic " + b64encode(f"{user}:{password}".encode(errors="replace")).decode()}


def _netrc_hosts() -> Mapping[str, tuple[str, str | None, str | None]]:
    """A file that is missing or damaged has none, as for other HTTP clients."""
    usual = [os.path.expanduser(name) for name in ("~/.netrc", "~/_netrc")]
    for path in [os.environ["NETRC"]] if "NETRC" in os.environ else usual:
        try:
            return netrc(path).hosts
        except (OSError, NetrcParseError, UnicodeError):
            continue
    return {}
