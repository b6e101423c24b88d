"""The HTTP client: sending one request, following redirects, and giving each host only its own credentials.

Requests go through the library that huggingface_hub uses: httpx in 1.x and httpx2 in 2.x, which have one API, or
requests in 0.x. So a user's proxies, certificates and custom client apply here as they do to uploads and tokenizer
downloads. Redirects and credentials are handled here, since each library has its own rules for them.
"""

from __future__ import annotations

import os
import sys
import threading
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from netrc import NetrcParseError, netrc
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from huggingface_hub import constants
from huggingface_hub.utils import get_session

from streamconv.errors import SourceError, causes
from streamconv.storage.remote.failures import (
    client_failed,
    describe,
    hubs_reason,
    importing_a_client,
    is_of_the_network,
)
from streamconv.storage.remote.ranges import Response
from streamconv.storage.remote.retries import MOST_REQUESTS, TransientError, host
from streamconv.support.background import NAP, after_a_fork, raise_if_stopped

_CONNECT_SECONDS = 20
_READ_SECONDS = constants.HF_HUB_DOWNLOAD_TIMEOUT if "HF_HUB_DOWNLOAD_TIMEOUT" in os.environ else 60
_BAD_CERTIFICATE = ("SSLCertVerificationError", "CertificateError")  # urllib3 1 checks the host's name itself
_BAD_PROXY = ("InvalidSchema", "InvalidProxyURL", "ProxySchemeUnknown")  # which requests finds only as it sends
_REDIRECTS = {301, 302, 303, 307, 308}
_MOST_REDIRECTS = 10
_EXPIRED = {400, 401, 403, 404, 410}  # as one service or another answers a signed URL that is too old
_making = threading.Lock()


def origin(url: str) -> str:
    """Return a URL's scheme, host and port, which must all match for credentials to be sent."""
    parts = urlsplit(url)
    usual_port = ":443" if parts.scheme == "https" else ":80"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower().removesuffix(usual_port)}"


@contextmanager
def send_request(method: str, url: str, headers: Mapping[str, str], *, for_hub: bool) -> Iterator[Response]:
    """Send one request and yield its response, or raise `TransientError` if the server is busy or unreachable.

    The URL must have no credentials in it, and is sent exactly as it is spelled. Redirects are not followed.
    """
    server = host(origin(url))
    session = _session(server.name, for_hub=for_hub)
    with server.turn():
        with _failures(server.name):
            response, pieces = _send(session, method, url, {**headers, "Accept-Encoding": "identity"})
        with closing(response):
            answer = Response(response.status_code, response.headers, _guarded(server.name, pieces))
            if for_hub and answer.status >= 400:
                answer = answer._replace(reason=hubs_reason(headers, answer.headers, answer.drain()))
            server.heard(answer.status, answer.headers, answer.problem)
            yield answer


def _send(session: Any, method: str, url: str, headers: dict[str, str]) -> tuple[Any, Iterator[bytes]]:
    """The response, and its body's pieces as they come."""
    if _is_of_requests(session):
        from streamconv.storage.remote import requests_backend

        return requests_backend.send(session, method, url, headers, (_CONNECT_SECONDS, _READ_SECONDS))
    timeouts = (_CONNECT_SECONDS, _READ_SECONDS, _READ_SECONDS, None)  # connect, read, write, and wait for the pool
    request = session.build_request(method, url, headers=headers, timeout=timeouts)
    response = session.send(request, stream=True, follow_redirects=False, auth=None)
    return response, response.iter_raw()


def _session(where: str, *, for_hub: bool) -> Any:
    try:
        with _making, importing_a_client(where):
            return get_session() if for_hub else _plain_session()
    except (ValueError, OSError) as error:  # its text may quote a proxy's password
        raise _unusable_settings(where, error) from None


@cache
def _plain_session() -> Any:
    """A session without the hub's hooks, which are not meant for other servers and refuse under HF_HUB_OFFLINE."""
    hubs = get_session()
    library = _library(hubs)
    if _is_of_requests(hubs):
        return library.Session()
    return library.Client(limits=library.Limits(max_keepalive_connections=MOST_REQUESTS))


after_a_fork(_plain_session.cache_clear)


def _is_of_requests(session: Any) -> bool:
    return hasattr(session, "mount")


def _library(session: Any) -> Any:
    """The package that the session's class is from. A user's own session may be of a subclass."""
    packages = (kind.__module__.partition(".")[0] for kind in type(session).__mro__)
    return sys.modules[next(name for name in packages if name.startswith(("requests", "httpx")) and "_" not in name)]


def _guarded(where: str, pieces: Iterator[bytes]) -> Iterator[bytes]:
    with _failures(where):
        yield from pieces


@contextmanager
def _failures(where: str) -> Iterator[None]:
    """Translate the library's errors into ours. Only those of the network are worth a retry."""
    try:
        yield
    except Exception as error:
        for each in causes(error):
            if type(each).__name__ in _BAD_CERTIFICATE:
                advice = (
                    "If you trust the issuer, "
                    "set SSL_CERT_FILE and REQUESTS_CA_BUNDLE to a file with the issuer's certificate."
                )
                raise SourceError(where, "the server's TLS certificate is invalid or not trusted", advice) from None
            if type(each).__name__ in _BAD_PROXY:
                raise _unusable_settings(where, each) from None
        raise (TransientError(describe(error)) if is_of_the_network(error) else client_failed(where, error)) from None


def _unusable_settings(where: str, error: BaseException) -> SourceError:
    cause = f"the server cannot be reached with the current proxy and certificate settings ({type(error).__name__})"
    advice = (
        "Check ALL_PROXY, HTTPS_PROXY, HTTP_PROXY and SSL_CERT_FILE. "
        "For a SOCKS proxy, run: pip install socksio PySocks"
    )
    return SourceError(where, cause, advice)


class Address:
    """A URL, with the target of its redirects once that is known. It is safe to use from several threads."""

    for_hub = False

    def __init__(self, url: str) -> None:
        self.url = _escaped(url)
        self._end = ""  # of the redirects, once they have been followed
        self._resolving = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url,), {"_end": self._end}

    @contextmanager
    def get(self, headers: Mapping[str, str]) -> Iterator[Response]:
        """Send a GET and yield the final response. Redirects are followed once, and again if their target expires."""
        with ExitStack() as stack:
            tried = self._end
            answer = self._ask_the_end(stack, tried, headers)
            if answer is None:
                with self._alone():  # the others wait for this one's result
                    if self._end == tried:
                        answer = self._resolve(stack, headers)
            yield answer or self._ask_the_end(stack, self._end, headers) or self._resolve(stack, headers)

    def login(self, url: str) -> dict[str, str]:
        """Return the Authorization header for this URL's host, if there are credentials for it."""
        is_named = origin(url) == origin(self.url)
        parts = urlsplit(self.url if is_named else url)
        if parts.username is not None:
            return _basic(unquote(parts.username), unquote(parts.password or ""))
        known = _netrc_hosts()
        entry = known.get(parts.hostname or "") or (known.get("default") if is_named else None)
        return _basic(entry[0] or entry[1] or "", entry[2] or "") if entry else {}

    def first_url(self) -> str:
        """Return the URL from which redirects are followed."""
        return self.url

    def follow(self, stack: ExitStack, method: str, url: str, headers: Mapping[str, str]) -> Response | str:
        """Send one request. Return the URL that it redirects to, or else its response, which `stack` keeps open."""
        parts = urlsplit(url)
        bare = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="").geturl()
        answer = stack.enter_context(send_request(method, bare, {**self.login(url), **headers}, for_hub=self.for_hub))
        if answer.status not in _REDIRECTS or "location" not in answer.headers:
            return answer
        answer.drain()
        stack.close()
        try:
            following = _escaped(urljoin(bare, answer.headers["location"]))
            if urlsplit(following).scheme in ("http", "https"):
                return following
        except ValueError:
            pass
        raise SourceError(self.url, "the server redirects to something that is not an HTTP URL", "Check the URL.")

    def _ask_the_end(self, stack: ExitStack, end: str, headers: Mapping[str, str]) -> Response | None:
        """The response of the known redirect target, or None if there is no target or it has expired."""
        if not end:
            return None
        answer = self.follow(stack, "GET", end, headers)
        if isinstance(answer, str):
            return None
        if end == self.url or answer.status not in _EXPIRED:
            return answer
        answer.drain()
        stack.close()
        return None

    def _resolve(self, stack: ExitStack, headers: Mapping[str, str]) -> Response:
        url = self.first_url()
        for _ in range(_MOST_REDIRECTS):
            try:
                answer = self.follow(stack, "GET", url, headers)
            except TransientError:
                self._end = url  # so that a busy CDN is asked again, and not the server before it
                raise
            if not isinstance(answer, str):
                self._end = url
                return answer
            url = answer
        raise SourceError(self.url, f"the server redirects more than {_MOST_REDIRECTS} times", "Check the URL.")

    @contextmanager
    def _alone(self) -> Iterator[None]:
        while not self._resolving.acquire(timeout=NAP):
            raise_if_stopped()
        try:
            yield
        finally:
            self._resolving.release()


def _escaped(url: str) -> str:
    """The URL with only the necessary characters escaped, since a signature covers its exact spelling."""
    parts, safe = urlsplit(url), "%/:=&?~+!$,;'@()*[]"
    path, query = (quote(text, safe, errors="surrogateescape") for text in (parts.path, parts.query))
    return parts._replace(path=path, query=query).geturl()


def _basic(user: str, password: str) -> dict[str, str]:
    return {"Authorization": "Basic " + b64encode(f"{user}:{password}".encode(errors="replace")).decode()}


def _netrc_hosts() -> Mapping[str, tuple[str, str | None, str | None]]:
    """The entries of ~/.netrc. A missing or damaged file has none, as for other HTTP clients."""
    usual = [os.path.expanduser(name) for name in ("~/.netrc", "~/_netrc")]
    for path in [os.environ["NETRC"]] if "NETRC" in os.environ else usual:
        try:
            return netrc(path).hosts
        except (OSError, NetrcParseError, UnicodeError):
            continue
    return {}
