"""Sources on the Hugging Face hub.

hf://OWNER/NAME[@REVISION][/PATH] is pinned to the commit that the revision names when it is opened.
hf://buckets/OWNER/NAME[/PATH] has no revisions, so each of its files is pinned by itself, as on any other server.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from stat import S_ISLNK
from typing import TypeVar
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

_ADDRESS = re.compile(r"(?:(bucket|dataset|model|space)s/)?([\w.-]+/[\w.-]+)(?:@([^/].*)|/(.*))?")
_LOG_IN = "For a private or gated repository, run `hf auth login` or set HF_TOKEN."
_NEXT_PAGE = re.compile(r"""<[^>?]*\?([^>]*)>\s*;\s*rel=["']?next""")
_MOST_SLASHES = 8  # in a revision
_MOST_IN_A_FOLDER = 100_000  # of a bucket
_Answer = TypeVar("_Answer")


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
            cause = "the token contains an invalid character, perhaps an invisible one that was pasted with it"
            raise SourceError(
                "the Hugging Face token", cause, "Set HF_TOKEN again, or unset it and run `hf auth login`."
            )
        return {"Authorization": f"Bearer {token}"}


class _FileAddress(HubAddress):
    def first_url(self) -> str:
        """Ask without a range, as the hub's own client does, for a signed URL that is good for any."""
        with ExitStack() as stack:
            answer = self.follow(stack, "HEAD", self.url, {})
            if isinstance(answer, str):
                return answer
            answer.drain()
            return self.url


class HubFile(HttpFile):
    """A file in a repository or a bucket."""

    log_in = _LOG_IN

    def conditions(self) -> dict[str, str]:
        return {}  # the hub and its CDN have different ETags, so only those of the responses are compared


class _Sibling(msgspec.Struct):
    rfilename: str


class _Info(msgspec.Struct):
    sha: str
    siblings: list[_Sibling] | None = None


class _BucketEntry(msgspec.Struct):
    path: str
    mode: int | None = None


class _Tree(ABC):
    """The files of a commit or a bucket. Each is opened once, since the hub counts how often it is asked for one."""

    def __init__(self, label: str, url: str) -> None:
        self.label, self.url = label, url
        self.opened: dict[str, File] = {}
        self.searched: set[str] = set()
        self.folders: dict[str, set[str]] = {}
        self.links: set[str] = set()  # files whose content is only the path of another

    @abstractmethod
    def names_in(self, folder: str) -> Collection[str]:
        """Return the names in a folder, or none if the path is a file or nothing."""


class _Commit(_Tree):
    """One commit of a repository, which is listed whole."""

    def __init__(self, label: str, kind: str, repo_id: str, revision: str | None) -> None:
        url = f"{constants.ENDPOINT}/api/{kind}s/{repo_id}"
        if revision is not None:
            url += f"/revision/{quote(revision, safe='')}"
        info, _ = _ask(label, "repository", url, _Info)
        prefix = "" if kind == "model" else f"{kind}s/"
        super().__init__(label, f"{constants.ENDPOINT}/{prefix}{repo_id}/resolve/{quote(info.sha, safe='')}")
        for path in (sibling.rfilename for sibling in info.siblings or ()):
            while path:
                path, _, name = path.rpartition("/")
                self.folders.setdefault(path, set()).add(name)

    def names_in(self, folder: str) -> Collection[str]:
        return self.folders.get(folder, ())


class _Bucket(_Tree):
    """A bucket, which may hold millions of files, and so is listed one folder at a time."""

    def __init__(self, bucket_id: str) -> None:
        super().__init__(f"hf://buckets/{bucket_id}", f"{constants.ENDPOINT}/buckets/{bucket_id}/resolve")
        self._listing = f"{constants.ENDPOINT}/api/buckets/{bucket_id}/tree"

    def names_in(self, folder: str) -> Collection[str]:
        if folder not in self.folders:
            inside, names, count = f"{folder}/".lstrip("/"), set[str](), 0
            url = f"{self._listing}/{quote(folder, safe='')}".rstrip("/") + "?recursive=false"
            while url:
                entries, url = _ask(self.label, "bucket", url, list[_BucketEntry])
                count += len(entries) or 1
                limits.enforce(self.label, "the number of files in a folder", count, _MOST_IN_A_FOLDER)
                # The hub takes the folder as a prefix, so for `logs` it lists `logs-old` too.
                names.update(entry.path.removeprefix(inside) for entry in entries if entry.path.startswith(inside))
                self.links.update(entry.path for entry in entries if S_ISLNK((entry.mode or 0) & 0xFFFF))
            self.folders[folder] = {name.partition("/")[0] for name in names if name}
        return self.folders[folder]


class HubPlace(Place):
    """A file or a folder in a bucket, or in one commit of a repository."""

    remote = True

    def __init__(self, tree: _Tree, path: str) -> None:
        self.tree, self.path = tree, "/".join(filter(None, path.split("/")))

    def __str__(self) -> str:
        return f"{self.tree.label}/{self.path}".removesuffix("/")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> HubPlace:
        return HubPlace(self.tree, self.path.rpartition("/")[0])

    def __truediv__(self, name: str) -> HubPlace:
        return HubPlace(self.tree, f"{self.path}/{name}")

    def is_folder(self) -> bool:
        return not self.path or bool(self.tree.names_in(self.path))

    def names(self) -> list[str]:
        return sorted(self.tree.names_in(self.path))

    def has(self, name: str) -> bool:
        return (self / name).exists()

    def exists(self) -> bool:
        return not self.path or self.name in self.tree.names_in(self.parent.path)

    def open(self) -> File:
        if not self.exists() or self.is_folder():
            raise SourceError(self, "there is no such file on the Hugging Face hub", "Check the path.")
        if self.path in self.tree.links:
            cause = "the file is a symbolic link, which cannot be followed in a bucket"
            raise SourceError(self, cause, "Upload the file itself to that path, or convert a local copy.")
        open_with_its_neighbours(self, self.tree.searched)
        opened = self.tree.opened
        if self.path not in opened:
            opened.setdefault(self.path, HubFile(str(self), _FileAddress(f"{self.tree.url}/{quote(self.path)}")))
        return opened[self.path]


def open_on_the_hub(address: str) -> Place:
    """Return the place that `address`, an hf:// URL without its scheme, names."""
    parts = _ADDRESS.fullmatch(address)
    if not parts or (address.startswith("buckets/") and (not parts[1] or parts[3])):
        advice = "Write hf://OWNER/NAME[@REVISION][/PATH], or hf://buckets/OWNER/NAME[/PATH]."
        raise SourceError(f"hf://{address}", "this URL does not name a repository or a bucket", advice)
    kind, repo_id, revision_and_path, path = parts.groups()
    if constants.HF_HUB_OFFLINE:
        raise _offline(f"hf://{address}", repo_id, kind, revision_and_path)
    if kind == "bucket":
        return HubPlace(_Bucket(repo_id), path or "")
    label = f"hf://{address[: parts.end(2)]}"
    if revision_and_path is None:
        return HubPlace(_Commit(label, kind or "model", repo_id, None), path or "")

    without_the_path: list[Place] = []
    absent = ""
    for revision, path in _readings(revision_and_path):
        try:
            place = HubPlace(_Commit(f"{label}@{revision}", kind or "model", repo_id, unquote(revision)), path)
        except NoSuchFileError as error:
            absent = absent or error.problem
        except SourceError:
            if not without_the_path:  # once a revision is known, a mirror may refuse another in any way
                raise
        else:
            if place.exists():
                return place
            without_the_path.append(place)
    if without_the_path:
        return without_the_path[0]
    cause = f"the repository or the revision was not found on the Hugging Face hub ({absent})"
    raise SourceError(f"hf://{address}", cause, f"Check the repository's name and the revision. {_LOG_IN}")


def _readings(text: str) -> Iterator[tuple[str, str]]:
    """Each way to split the text into a revision and a path, since a branch's name may have slashes."""
    parts = text.strip("/").split("/")
    fewest = 3 if parts[0] == "refs" and len(parts) >= 3 else 1  # such as refs/pr/1
    for count in range(fewest, min(len(parts), _MOST_SLASHES + 1) + 1):
        yield "/".join(parts[:count]), "/".join(parts[count:])


def _ask(label: str, what: str, url: str, kind: type[_Answer]) -> tuple[_Answer, str]:
    """The API's answer about a repository or a bucket, and the URL of its next page, if it has one."""

    def fetch() -> tuple[bytearray, str]:
        with HubAddress(url).get({}) as answer:
            if answer.status != 200:
                answer.drain()
                cause, advice = (
                    f"this {what} could not be opened on the Hugging Face hub ({answer.problem})",
                    f"Check the {what}'s name. {_LOG_IN}",
                )
                if answer.status != 404:
                    raise SourceError(label, cause, advice)
                raise NoSuchFileError(label, cause, advice).after(answer)
            body = bytearray()
            for piece in answer.body:
                body += piece
                limits.enforce(label, "the size in bytes of the list of files", len(body), limits.INDEX_BYTES)
            following = _NEXT_PAGE.search(answer.headers.get("link", ""))
            # Only its query, since the token must stay with this host even where a mirror links to the hub itself.
            return body, f"{url.partition('?')[0]}?{following[1]}" if following else ""

    body, following = network.call(partial(retry, label, fetch))
    try:
        return msgspec.json.decode(body, type=kind), following
    except (msgspec.MsgspecError, ValueError, RecursionError):
        advice = "Check HF_ENDPOINT, and whether your network requires you to log in first."
        raise SourceError(
            label, f"the response from {origin(url)} is not one that the Hugging Face hub would send", advice
        ) from None


def _offline(label: str, repo_id: str, kind: str | None, revision: str | None) -> SourceError:
    from huggingface_hub import snapshot_download

    advice = "Unset HF_HUB_OFFLINE, or pass a local folder."
    with suppress(OSError, ValueError):
        cached = snapshot_download(repo_id, repo_type=kind, revision=revision, local_files_only=True)
        advice = f"Unset HF_HUB_OFFLINE, or pass the cached copy: {cached}"
    return SourceError(label, "HF_HUB_OFFLINE is set, so nothing can be read from the Hugging Face hub", advice)
