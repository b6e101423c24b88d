"""hf://OWNER/NAME[@REVISION][/PATH], pinned to the commit that the revision names when it is opened."""

from __future__ import annotations

import re
import time
from typing import Any
from urllib.parse import unquote

from huggingface_hub import HfApi, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from streamconv.core.files import File, Place
from streamconv.errors import SourceError
from streamconv.storage.remote import ranges
from streamconv.storage.remote.http import HttpFile
from streamconv.support.text import MiB

_ADDRESS = re.compile(r"(?:(dataset|model|space)s/)?([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*))?")
_LOG_IN = "For a private or gated repository, run `hf auth login` or set HF_TOKEN."


class HubFile(HttpFile):
    client_memory = 44 * MiB
    log_in = _LOG_IN

    def headers(self) -> dict[str, str]:
        return build_hf_headers()  # the commit in the URL is the pin; aiohttp drops the token on leaving the hub


class HubPlace(Place):
    def __init__(self, label: str, urls: dict[str, str], path: str) -> None:
        self.label, self.urls, self.path = label, urls, path

    def __str__(self) -> str:
        return f"{self.label}/{self.path}".removesuffix("/")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Place:
        return HubPlace(self.label, self.urls, self.path.rpartition("/")[0])

    def __truediv__(self, name: str) -> HubPlace:
        return HubPlace(self.label, self.urls, f"{self.path}/{name}".removeprefix("/"))

    def is_folder(self) -> bool:
        return not self.path or bool(self.names())

    def names(self) -> list[str]:
        prefix = (self / "").path
        return sorted({path.removeprefix(prefix).partition("/")[0] for path in self.urls if path.startswith(prefix)})

    def has(self, name: str) -> bool:
        return (self / name).path in self.urls or (self / name).is_folder()

    def open(self) -> File:
        if self.path not in self.urls:
            raise SourceError(self, "the repository has no such file", "Check the path.")
        return HubFile(str(self), self.urls[self.path])


def open_repository(address: str) -> Place:
    parts = _ADDRESS.fullmatch(address)
    if not parts:
        raise SourceError(f"hf://{address}", "names no repository", "Write hf://OWNER/NAME[@REVISION][/PATH].")
    kind, repo_id, revision, path = parts.groups()
    label = f"hf://{address}" if path is None else f"hf://{address}".removesuffix(f"/{path}")
    info = _repository_info(label, repo_id, kind, unquote(revision) if revision else None)
    names = [sibling.rfilename for sibling in info.siblings or ()]
    urls = {name: hf_hub_url(repo_id, name, repo_type=kind, revision=info.sha) for name in names}
    return HubPlace(label, urls, (path or "").strip("/"))


def _repository_info(label: str, repo_id: str, kind: str | None, revision: str | None) -> Any:
    """What the hub says of a revision, asking again while it is busy or out of reach."""
    pauses = list(ranges.PAUSES[:3])
    while True:
        try:
            return HfApi().repo_info(repo_id, revision=revision, repo_type=kind, timeout=20)
        except Exception as error:  # the client raises its HTTP library's errors, which change between its versions
            status = getattr(getattr(error, "response", None), "status_code", None)
            problem = f"HTTP {status}" if status else type(error).__name__
        if not pauses or (status and status not in ranges.BUSY):
            cause = f"the hub did not give this repository ({problem})"
            raise SourceError(label, cause, f"Check its name and your connection. {_LOG_IN}")
        time.sleep(pauses.pop(0))
