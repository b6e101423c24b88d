"""hf://OWNER/NAME[@REVISION][/PATH], pinned to the commit that the revision names when it is opened."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from urllib.parse import quote, unquote

import msgspec
from huggingface_hub import constants
from huggingface_hub.utils import get_token_to_send

from streamconv.core.files import File, Place
from streamconv.errors import SourceError
from streamconv.storage.remote.client import Address, origin
from streamconv.storage.remote.http import HttpFile
from streamconv.storage.remote.places import open_with_its_neighbours
from streamconv.storage.remote.ranges import NoSuchFileError
from streamconv.storage.remote.retries import network, retry
from streamconv.support import limits

_ADDRESS = re.compile(r"(?:(dataset|model|space)s/)?([\w.-]+/[\w.-]+)(?:@([^/].*)|/(.*))?")
_LOG_IN = "For a private or gated repository, run `hf auth login` or set HF_TOKEN."
_MOST_SLASHES = 8  # in a revision


class HubAddress(Address):
    """A URL on the Hugging Face hub, which is requested with the user's token."""

    for_hub = True

    def login(self, url: str) -> dict[str, str]:
        """The token goes to the hub alone, and there it outranks ~/.netrc."""
        if origin(url) != origin(self.url):
            return {}
        token = get_token_to_send(None)
        if not token:
            return super().login(url)
        if not (token.isascii() and token.isprintable()):
            cause = "has a character that no token has, perhaps an invisible one that was pasted with it"
            raise SourceError("the hub's token", cause, "Set HF_TOKEN anew, or unset it and run `hf auth login`.")
        return {"Authorization": f"Bearer {token}"}


class _FileAddress(HubAddress):
    def first_url(self) -> str:
        """Ask without a range, as the hub's own client does, for a signed URL that is good for any."""
        with ExitStack() as stack:
            answer = self.follow(stack, "HEAD", self.url, {})
            if isinstance(answer, str):
                return answer
            answer.discard()
            return self.url


class HubFile(HttpFile):
    """A file in one commit of a hub repository."""

    log_in = _LOG_IN

    def conditions(self) -> dict[str, str]:
        return {}  # the commit in the URL is the pin


class _Sibling(msgspec.Struct):
    rfilename: str


class _Info(msgspec.Struct):
    sha: str
    siblings: list[_Sibling] | None = None


class _Commit:
    """One commit's files. Each is opened once, since the hub counts how often it is asked where a file is."""

    def __init__(self, label: str, url: str, paths: list[str]) -> None:
        self.label, self.url = label, url
        self.opened: dict[str, File] = {}
        self.searched: set[str] = set()
        self.folders: dict[str, set[str]] = {"": set()}
        for path in paths:
            while path:
                path, _, name = path.rpartition("/")
                self.folders.setdefault(path, set()).add(name)


class HubPlace(Place):
    """A file or a folder in one commit of a hub repository."""

    remote = True

    def __init__(self, commit: _Commit, path: str) -> None:
        self.commit, self.path = commit, path

    def __str__(self) -> str:
        return f"{self.commit.label}/{self.path}".removesuffix("/")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Place:
        return HubPlace(self.commit, self.path.rpartition("/")[0])

    def __truediv__(self, name: str) -> HubPlace:
        return HubPlace(self.commit, f"{self.path}/{name}".strip("/"))

    def is_folder(self) -> bool:
        return self.path in self.commit.folders

    def names(self) -> list[str]:
        return sorted(self.commit.folders.get(self.path, ()))

    def has(self, name: str) -> bool:
        return (self / name).exists()

    def exists(self) -> bool:
        return self.is_folder() or self.name in self.commit.folders.get(self.path.rpartition("/")[0], ())

    def open(self) -> File:
        if self.is_folder() or not self.exists():
            raise SourceError(self, "the repository has no such file", "Check the path.")
        open_with_its_neighbours(self, self.commit.searched)
        opened = self.commit.opened
        if self.path not in opened:
            opened.setdefault(self.path, HubFile(str(self), _FileAddress(f"{self.commit.url}/{quote(self.path)}")))
        return opened[self.path]


def open_repository(address: str) -> Place:
    """Return the place that `address`, an hf:// URL without its scheme, names, after listing its commit's files."""
    parts = _ADDRESS.fullmatch(address)
    if not parts:
        raise SourceError(f"hf://{address}", "names no repository", "Write hf://OWNER/NAME[@REVISION][/PATH].")
    kind, repo_id, revision_and_path, path = parts.groups()
    if constants.HF_HUB_OFFLINE:
        raise _offline(f"hf://{address}", repo_id, kind, revision_and_path)
    label = f"hf://{address[: parts.end(2)]}"
    if revision_and_path is None:
        return HubPlace(_commit(label, kind or "model", repo_id, None), (path or "").strip("/"))

    without_the_path: list[Place] = []
    for revision, path in _readings(revision_and_path):
        # Once one revision is known, the repository is open to us, and a mirror may refuse another in any way.
        with suppress(SourceError if without_the_path else NoSuchFileError):
            place = HubPlace(_commit(f"{label}@{revision}", kind or "model", repo_id, unquote(revision)), path)
            if place.exists():
                return place
            without_the_path.append(place)
    if without_the_path:
        return without_the_path[0]
    cause = "the hub has no such revision of such a repository (HTTP 404)"
    raise SourceError(f"hf://{address}", cause, f"Check both names. {_LOG_IN}")


def _readings(text: str) -> Iterator[tuple[str, str]]:
    """Each way to split the text into a revision and a path, since a branch's name may have slashes."""
    parts = text.strip("/").split("/")
    fewest = 3 if parts[0] == "refs" and len(parts) >= 3 else 1  # such as refs/pr/1
    for count in range(fewest, min(len(parts), _MOST_SLASHES + 1) + 1):
        yield "/".join(parts[:count]), "/".join(parts[count:])


def _commit(label: str, kind: str, repo_id: str, revision: str | None) -> _Commit:
    url = f"{constants.ENDPOINT}/api/{kind}s/{repo_id}"
    if revision is not None:
        url += f"/revision/{quote(revision, safe='')}"
    info = network.call(partial(retry, label, partial(_ask_for_info, label, HubAddress(url))))
    prefix = "" if kind == "model" else f"{kind}s/"
    files_url = f"{constants.ENDPOINT}/{prefix}{repo_id}/resolve/{quote(info.sha, safe='')}"
    return _Commit(label, files_url, [sibling.rfilename for sibling in info.siblings or ()])


def _ask_for_info(label: str, address: Address) -> _Info:
    with address.get({}) as answer:
        if answer.status != 200:
            answer.discard()
            kind = NoSuchFileError if answer.status == 404 else SourceError
            cause = f"the hub did not give this repository (HTTP {answer.status})"
            raise kind(label, cause, f"Check its name. {_LOG_IN}")
        body = bytearray()
        for piece in answer.body:
            body += piece
            limits.enforce(label, "the size in bytes of its list of files", len(body), limits.INDEX_BYTES)
    try:
        return msgspec.json.decode(body, type=_Info)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        advice = "Check HF_ENDPOINT, and whether your network wants a login."
        raise SourceError(label, f"{origin(address.url)} does not answer as the hub does", advice) from None


def _offline(label: str, repo_id: str, kind: str | None, revision: str | None) -> SourceError:
    from huggingface_hub import snapshot_download

    advice = "Unset it, or name a local folder."
    with suppress(OSError, ValueError):
        cached = snapshot_download(repo_id, repo_type=kind, revision=revision, local_files_only=True)
        advice = f"Unset it, or name the copy in the cache: {cached}"
    return SourceError(label, "HF_HUB_OFFLINE is set, so the hub is not asked", advice)
