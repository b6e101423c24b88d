"""Sources behind a URL. They are read in ranges, and pinned to one version."""

from importlib.util import find_spec

from streamconv.core.files import Place
from streamconv.errors import SourceError, missing_extra


def open_url(url: str) -> Place:
    """Return the `Place` for an hf://, http://, https:// or s3:// URL, importing only the client that it needs."""
    scheme, _, path = url.partition("://")
    scheme = scheme.lower()
    if scheme == "s3":
        if not find_spec("s3fs"):
            raise missing_extra("remote", "s3://")
        from streamconv.storage.remote.s3 import S3Place

        return S3Place(path)
    if scheme == "hf":
        from streamconv.storage.remote.hub import open_repository

        return open_repository(path)
    if scheme in ("http", "https"):
        from streamconv.storage.remote.http import HttpPlace

        return HttpPlace.at(url)
    raise SourceError(f"{scheme}://", "is a scheme that streamconv does not read", "Use hf://, https:// or s3://.")
