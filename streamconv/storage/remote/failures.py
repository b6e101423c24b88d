"""Say why a request failed, in the server's or the library's own words, and without the credentials that they quote."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from streamconv.errors import ResourceError, causes
from streamconv.support.credentials import REMOVED, masked

CHECK_THE_PACKAGES = (
    "This is a problem with the installed packages, not with the network. "
    "Run `pip check`, and upgrade the packages that it names."
)
_NETWORK_PACKAGE = re.compile(r"(?:http(?:x|core)?2?|h11|h2|socksio|requests|urllib3|aiohttp)(?:\.|$)")
# A URL's login and its query, which may have lost their URL, and a quoted Authorization header, which may be malformed.
_QUOTED_SECRETS = re.compile(r"""(?<=://)\S*@|\?[^\s=]*=[^\s"')]*|(?<=["'])(?:Bearer|Basic) [^"']*""")
_LONGEST_TEXT, _LONGEST_REASON = 1 << 13, 500


def describe(error: BaseException) -> str:
    """Return the HTTP status and the server's reason behind a library's error, or else its first cause's own text."""
    if (response := response_of(error)) is not None:
        return describe_response(response)
    while error.__cause__ and error.__cause__ is not error:
        error = error.__cause__
    return _with_reason(type(error).__name__, str(error))


def describe_response(response: Any) -> str:
    """Return the status and the server's reason in a response of the hub's HTTP library."""
    body = b""
    with suppress(RuntimeError):  # a streamed body is gone by now
        body = response.content
    return answered(response.status_code, hubs_reason(response.request.headers, response.headers, body))


def answered(status: int, reason: str = "") -> str:
    """Return an error status as messages give it, with any reason that the server gave."""
    return _with_reason(f"HTTP {status}", reason)


def response_of(error: BaseException) -> Any:
    """Return the HTTP library's response that led to an error, or None."""
    responses = (getattr(each, "response", None) for each in causes(error))
    return next((response for response in responses if hasattr(response, "status_code")), None)


def hubs_reason(sent: Mapping[str, str], headers: Mapping[str, str], body: bytes) -> str:
    """Return the reason in an error response of the hub or of its storage, or "". `sent` has the request's headers."""
    text, said = body[:_LONGEST_TEXT].decode(errors="replace"), [headers.get("x-error-message")]
    with suppress(ValueError, AttributeError, RecursionError):
        document = json.loads(text)
        said[:0] = [document.get("error"), document.get("message")]  # a header has only one line of it
    said += re.findall(r"<Message>([^<]*)", text)  # the rest of S3's answer quotes the signature
    if headers.get("content-type", "").startswith("text/plain"):
        said.append(text)
    reason = next(filter(None, said), "")
    reason = "; ".join(map(str, reason)) if isinstance(reason, list) else str(reason)
    token = sent.get("Authorization", "").partition(" ")[2]  # a mirror's need not have a shape that is known
    return reason.replace(token, REMOVED) if token else reason


def is_of_the_network(error: BaseException) -> bool:
    """Return whether the error is one of a connection, and not one of a broken installation or of a bug."""
    if any(isinstance(each, ImportError) for each in causes(error)):
        return False
    return isinstance(error, OSError) or any(_NETWORK_PACKAGE.match(kind.__module__) for kind in type(error).__mro__)


def client_failed(where: object, error: BaseException) -> ResourceError:
    """Return the error for a client library that failed by itself, which no retry can fix."""
    return ResourceError(where, f"the client library failed ({describe(error)})", CHECK_THE_PACKAGES)


@contextmanager
def importing_a_client(where: object) -> Iterator[None]:
    """Report an `ImportError` inside as a broken installation."""
    try:
        yield
    except ImportError as error:
        raise client_failed(where, error) from None


def _with_reason(what: str, reason: str) -> str:
    line = masked(_QUOTED_SECRETS.sub("", " ".join(reason[:_LONGEST_TEXT].split())))
    return f"{what}: {line[:_LONGEST_REASON]}" if line else what
