"""Send a request with `requests`. This is imported only with huggingface_hub 0.x, which depends on that library.

This file is needed for as long as transformers 4 is supported, because that requires huggingface_hub 0.x.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

from requests import Request
from requests.adapters import HTTPAdapter
from requests.cookies import extract_cookies_to_jar
from urllib3.util.ssl_ import create_urllib3_context

from streamconv.storage.remote.retries import MOST_REQUESTS
from streamconv.support.background import after_a_fork

_PIECE = 1 << 16
_STOCK_ADAPTERS = ("HTTPAdapter", "UniqueRequestIdAdapter")


class _HubAdapter(HTTPAdapter):  # type: ignore[misc]
    """A host's connections share their trusted certificates, which would otherwise take a megabyte in each."""

    _lock = threading.Lock()

    def cert_verify(self, pool: Any, url: str, verify: Any, cert: Any) -> None:
        with self._lock:
            if verify and not cert and pool.conn_kw.get("ssl_context"):
                return
            super().cert_verify(pool, url, verify, cert)
            if not cert and url.startswith("https") and (pool.ca_certs or pool.ca_cert_dir):
                context = create_urllib3_context()
                context.load_verify_locations(pool.ca_certs, pool.ca_cert_dir)
                pool.conn_kw["ssl_context"], pool.ca_certs, pool.ca_cert_dir = context, None, None


_adapter = _HubAdapter(pool_maxsize=MOST_REQUESTS)
after_a_fork(_adapter.close)


def send(
    session: Any, method: str, url: str, headers: dict[str, str], timeouts: tuple[float, float]
) -> tuple[Any, Iterator[bytes]]:
    """Send a request with the session's settings, and return the response and the pieces of its body.

    It uses our own connection pool, unless the user has mounted an adapter on the session.
    """
    request = session.prepare_request(Request(method, url, headers, auth=lambda same: same))  # or ~/.netrc would win
    if url.isascii():
        request.url = url  # a signature covers its exact spelling
    adapter = session.get_adapter(url)
    if type(adapter).__name__ in _STOCK_ADAPTERS:
        adapter = _adapter
    response = adapter.send(request, timeout=timeouts, **session.merge_environment_settings(url, {}, True, None, None))
    extract_cookies_to_jar(session.cookies, request, response.raw)
    return response, response.raw.stream(_PIECE, decode_content=False)
