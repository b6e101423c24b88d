"""One HTTP request, through the library that huggingface_hub brings: requests in 0.x, httpx in 1.x, httpx2 in 2.x.

The library finds proxies and certificates. Redirects and credentials are ours, since each library has its own rules.
"""

from __future__ import annotations

import os
import ssl
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import constants
from huggingface_hub.utils import get_session

from streamconv.errors import SourceError, causes
from streamconv.storage.remote.pacing import MOST_REQUESTS, Transient, host
from streamconv.storage.remote.ranges import Answer
from streamconv.support.background import after_a_fork

_CONNECT_SECONDS = 20
_READ_SECONDS = constants.HF_HUB_DOWNLOAD_TIMEOUT if "HF_HUB_DOWNLOAD_TIMEOUT" in os.environ else 60
_BAD_PROXY = ("InvalidSchema", "InvalidProxyURL", "ProxySchemeUnknown")  # which requests finds only as it sends
_making = threading.Lock()


def origin(url: str) -> str:
    """Scheme, host and port: what must be the same for credentials to be sent."""
    parts = urlsplit(url)
    usual_port = ":443" if parts.scheme == "https" else ":80"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower().removesuffix(usual_port)}"


@contextmanager
def ask(method: str, url: str, headers: Mapping[str, str], *, for_hub: bool) -> Iterator[Answer]:
    """The server's answer, unless it is only that it is busy. The URL has no user in it, and is sent as it is."""
    server = host(origin(url))
    session = _session(server.name, for_hub=for_hub)
    with server.turn():
        with _failures(server.name):
            response, pieces = _send(session, method, url, {**headers, "Accept-Encoding": "identity"})
        with closing(response):
            answer = Answer(response.status_code, response.headers, _guarded(server.name, pieces))
            server.heard(answer.status, answer.headers)
            yield answer


def _send(session: Any, method: str, url: str, headers: dict[str, str]) -> tuple[Any, Iterator[bytes]]:
    """The response, and its body's pieces as they come."""
    if _is_of_requests(session):
        from streamconv.storage.remote import through_requests

        return through_requests.send(session, method, url, headers, (_CONNECT_SECONDS, _READ_SECONDS))
    timeouts = (_CONNECT_SECONDS, _READ_SECONDS, _READ_SECONDS, None)  # connect, read, write, and wait for the pool
    request = session.build_request(method, url, headers=headers, timeout=timeouts)
    response = session.send(request, stream=True, follow_redirects=False, auth=None)
    return response, response.iter_raw()


def _session(where: str, *, for_hub: bool) -> Any:
    try:
        with _making:
            return get_session() if for_hub else _plain_session()
    except (ImportError, ValueError, OSError) as error:  # its text may quote a proxy's password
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
    """The library's errors as ours. Their own texts may quote the URL or a header, and so credentials."""
    try:
        yield
    except Exception as error:
        for each in causes(error):
            if isinstance(each, ssl.SSLCertVerificationError):
                advice = "If you trust its issuer, name their certificate in SSL_CERT_FILE and REQUESTS_CA_BUNDLE."
                raise SourceError(where, "its certificate is not valid or not trusted", advice) from None
            if type(each).__name__ in _BAD_PROXY:
                raise _unusable_settings(where, each) from None
        raise Transient(type(error).__name__) from None


def _unusable_settings(where: str, error: BaseException) -> SourceError:
    cause = f"cannot be asked with these settings for proxies and certificates ({type(error).__name__})"
    advice = "Check ALL_PROXY, HTTPS_PROXY, HTTP_PROXY and SSL_CERT_FILE. For SOCKS: pip install socksio PySocks"
    return SourceError(where, cause, advice)
