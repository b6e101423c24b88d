"""Sources behind a URL. They are read in ranges, and pinned to one version."""

import os
from importlib.util import find_spec

from streamconv.core.files import Place
from streamconv.errors import SourceError, missing_extra
from streamconv.storage.remote.failures import importing_a_client


def open_url(url: str) -> Place:
    """Return the `Place` for an hf://, http://, https:// or s3:// URL, importing only the client that it needs."""
    scheme, _, path = url.partition("://")
    with importing_a_client(url):
        return _open(scheme.lower(), path)


def _open(scheme: str, path: str) -> Place:
    if scheme == "s3":
        if not find_spec("s3fs"):
            raise missing_extra("remote", "s3://")
        from streamconv.storage.remote.s3 import S3Place

        return S3Place(path)
    path = path.replace(os.sep, "/")  # as `os.path.join` leaves it on Windows. Only in S3 may a name have a backslash
    if scheme == "hf":
        from streamconv.storage.remote.hub import open_on_the_hub

        return open_on_the_hub(path)
    if scheme in ("http", "https"):
        from streamconv.storage.remote.http import HttpPlace

        return HttpPlace.at(f"{scheme}://{path}")
    advice = "Use an hf://, https:// or s3:// URL, or download the files first."
    raise SourceError(f"{scheme}://", "streamconv does not read URLs with this scheme", advice)
