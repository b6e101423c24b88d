"""--push-to-hub: check the login, and upload the finished model's files, and nothing else in its folder."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from streamconv.core.notes import Note
from streamconv.core.plans import Plan
from streamconv.errors import ConfigError, ResourceError, StreamconvError, causes
from streamconv.planning.budget import LARGEST_BY_LFS
from streamconv.publishing.destination import Destination
from streamconv.publishing.model_card import CARD, FIX_THE_CARD, checked_card
from streamconv.publishing.model_files import is_entry_point, model_folder, model_folders, publishing_order
from streamconv.storage.remote.retries import BUSY, LONGEST_WAIT, PAUSES, asked_wait, tell_of_wait
from streamconv.support.background import Background, pause

_XET_SETTINGS = {  # with which Xet stays within its estimate
    "HF_XET_HIGH_PERFORMANCE": "0",
    "HF_XET_HP": "0",
    "HF_XET_FIXED_UPLOAD_CONCURRENCY": "2",
    "HF_XET_MAX_CONCURRENT_UPLOADS": "2",  # the same, in older versions
}
_MOST_IN_A_QUESTION = 256  # files, as in the hub's own client
_NOT_ALLOWED = (401, 403)
_NO_REPOSITORY = (*_NOT_ALLOWED, 404)
_TRY_LATER = "Check the connection and the hub's status."
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
_Result = TypeVar("_Result")

_uploaders = Background(6)  # the client's own threads could not be left behind at Ctrl-C

MOST_IN_A_COMMIT = 90  # the hub advises fewer than 100 files, or the request may time out
GITIGNORE = ".gitignore"
_KNOWN_ENTITIES = ("user", "org", "model", "dataset", "space", "collection", "bucket")


class CommitChange(NamedTuple):
    """One file that a commit adds or deletes."""

    name: str
    adds: bool  # or else it deletes


class Upload:
    """An upload to one repository. Call `check` before converting, and `commit` once the files are published."""

    def __init__(self, repo_id: str, *, public: bool) -> None:
        """Check the name and the write access now, so that neither fails after an hour of converting."""
        from huggingface_hub import HfApi, constants, get_token
        from huggingface_hub.utils import validate_repo_id

        self.api, self.public = HfApi(), public
        if constants.HF_HUB_OFFLINE:
            raise ResourceError(repo_id, "HF_HUB_OFFLINE is set, so nothing can be uploaded", "Unset it.")
        if not get_token():
            raise ResourceError(repo_id, "you are not logged in to the hub", _LOG_IN)
        with _hub_errors(repo_id, "is not a valid repository name", "Write it as OWNER/NAME."):
            validate_repo_id(repo_id)
        with _hub_errors(repo_id, "the hub did not accept the login", _LOG_IN):
            user = _ask(self.api.whoami)
            self.repo_id = repo_id if "/" in repo_id else f"{user['name']}/{repo_id}"
            refusal = why_not_writable(user, self.repo_id) or _uploaders.call(self._hubs_refusal)
        if refusal:
            raise ResourceError(self.repo_id, refusal, _LOG_IN)

    def _hubs_refusal(self) -> str | None:
        """Ask the hub for write access. It only knows of existing repositories, and older clients lack this call."""
        from huggingface_hub.utils import build_hf_headers, get_session

        url = f"{self.api.endpoint}/api/models/{self.repo_id}/auth-check/write"
        answer = get_session().get(url, headers=build_hf_headers(), timeout=20)
        return "the hub says that the login may not write to it" if answer.status_code == 403 else None

    def check(self, plan: Plan, destination: Destination) -> None:
        """Refuse a model card that the hub rejects, and files that it would drop, before anything is sent."""
        card = checked_card(plan, self.repo_id)
        with _hub_errors(self.repo_id, "the hub could not check the upload", _TRY_LATER):
            if card is not None:
                answer = self._post("validate-yaml", {"content": card, "repoType": "model"}, expected=(400,))
                if answer.status_code == 400:
                    faults = [str(error.get("message")) for error in answer.json().get("errors", [])]
                    raise ConfigError(CARD, "the hub rejects this model card's metadata:", FIX_THE_CARD, faults)
            self._require_none_ignored(list(_files(plan, destination)), _gitignore(plan), expected=_NO_REPOSITORY)

    def commit(self, plan: Plan, destination: Destination) -> tuple[str, list[Note]]:
        """Upload the published files, and return the repository's URL and notes.

        This also deletes the files of an earlier model that would mislead a loader of this one.
        """
        files, gitignore = _files(plan, destination), _gitignore(plan)
        with _hub_errors(self.repo_id, "the upload failed", _TRY_LATER), _transport_for(list(files.values())):
            url = _ask(partial(self.api.create_repo, self.repo_id, private=not self.public, exist_ok=True))
            self._require_none_ignored(list(files), gitignore)  # the repository may be new, or have changed
            present = self._listing()
            stale = stale_files(present, list(files)) if destination.is_folder else []
            commits = plan_commits(list(files), stale, present)
            # An entry point may be deleted in between, after which the client would skip it as unchanged.
            sent = self._send({name: path for name, path in files.items() if not is_entry_point(name)}, gitignore)
            for number, changes in enumerate(commits, 1):
                part = f" ({number} of {len(commits)})" if len(commits) > 1 else ""
                self._make_commit(changes, files, sent, f"Upload the model with streamconv{part}")
        if stale:
            return str(url), [
                Note("files", f"Removed from the repository, whose history keeps them: {', '.join(stale)}")
            ]
        return str(url), []

    def _require_none_ignored(self, names: list[str], gitignore: str | None, expected: Collection[int] = ()) -> None:
        """Refuse files that a .gitignore on the hub matches, which the client would silently skip.

        No public call gives that answer, so this asks as the client does before it uploads an empty file.
        """
        rules = {} if gitignore is None else {"gitIgnore": gitignore}
        ignored: list[str] = []
        for start in range(0, len(names), _MOST_IN_A_QUESTION):
            files = [{"path": name, "sample": "", "size": 0} for name in names[start : start + _MOST_IN_A_QUESTION]]
            answer = self._post(f"models/{self.repo_id}/preupload/main", {"files": files} | rules, expected)
            if answer.status_code not in expected:
                ignored += (file["path"] for file in answer.json()["files"] if file["shouldIgnore"])
        if ignored:
            cause = (
                f"the hub would drop these files, which the {'source' if rules else 'repository'}'s .gitignore matches:"
            )
            raise ResourceError(self.repo_id, cause, "Remove the lines that match them from that .gitignore.", ignored)

    def _make_commit(
        self, changes: list[CommitChange], files: dict[str, Path], sent: dict[str, Any], message: str
    ) -> None:
        """Commit, and confirm that the new files arrived before a later commit deletes any old one."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        operations = [
            (sent.get(name) or CommitOperationAdd(name, files[name])) if adds else CommitOperationDelete(name)
            for name, adds in changes
        ]
        _ask(partial(self.api.create_commit, self.repo_id, operations, commit_message=message))
        if missing := sorted({name for name, adds in changes if adds}.difference(self._listing())):
            advice = "Check the repository's .gitignore. Its history keeps any file that was deleted."
            raise ResourceError(self.repo_id, "the hub accepted a commit, but left out these files:", advice, missing)

    def _listing(self) -> list[str]:
        return _ask(partial(self.api.list_repo_files, self.repo_id))

    def _post(self, route: str, body: Mapping[str, Any], expected: Collection[int]) -> Any:
        """Post to the hub's API and return the response. An error status raises, unless it is `expected`."""
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        def post() -> Any:
            url = f"{self.api.endpoint}/api/{route}"
            answer = get_session().post(url, json=body, headers=build_hf_headers(), timeout=60)
            if answer.status_code not in expected:
                hf_raise_for_status(answer)
            return answer

        return _ask(post)

    def _send(self, files: dict[str, Path], gitignore: str | None) -> dict[str, Any]:
        """Send the large files' bytes, which changes nothing that a loader sees. Returns each file's operation."""
        from huggingface_hub import CommitOperationAdd, constants

        preupload = partial(self.api.preupload_lfs_files, self.repo_id, free_memory=False, gitignore_content=gitignore)

        def send(name: str) -> Any:
            operation = CommitOperationAdd(name, files[name])
            _with_retries(partial(preupload, [operation]))
            return operation

        if not constants.HF_HUB_DISABLE_XET:  # each call would have buffers of its own
            return {name: _uploaders.call(partial(send, name)) for name in files}
        tasks = {name: _uploaders.start(partial(send, name)) for name in files}
        try:
            return {name: task.result() for name, task in tasks.items()}
        finally:
            for task in tasks.values():
                task.abandon()


def _files(plan: Plan, destination: Destination) -> dict[str, Path]:
    """The published files, by their names in the repository."""
    return {path.relative_to(destination.folder).as_posix(): path for path in map(destination.home, plan.names)}


def _gitignore(plan: Plan) -> str | None:
    """The upload's own .gitignore, which the hub applies in place of the repository's."""
    texts = (b"".join(side.blocks()).decode() for side in plan.side_files if side.name == GITIGNORE)
    return next(texts, None)


def _ask(call: Callable[[], _Result]) -> _Result:
    return _uploaders.call(partial(_with_retries, call))


def _with_retries(call: Callable[[], _Result]) -> _Result:
    """Retry the call while the hub is busy, waiting as long as it asks."""
    for usual_pause in PAUSES:
        try:
            return call()
        except Exception as error:
            response = _response(error)
            if response is None or response.status_code not in BUSY:
                raise
            seconds = asked_wait(response.status_code, response.headers) or usual_pause
            if seconds > LONGEST_WAIT:
                raise
        tell_of_wait("The hub", seconds)
        pause(seconds)
    return call()


def _response(error: BaseException) -> Any:
    responses = (getattr(each, "response", None) for each in causes(error))
    return next((response for response in responses if response is not None), None)


@contextmanager
def _transport_for(paths: list[Path]) -> Iterator[None]:
    """Make the client use LFS or Xet, whichever the plan's memory estimate assumed."""
    from huggingface_hub import constants

    was_disabled, environment = constants.HF_HUB_DISABLE_XET, {name: os.environ.get(name) for name in _XET_SETTINGS}
    if max(path.stat().st_size for path in paths) <= LARGEST_BY_LFS:
        constants.HF_HUB_DISABLE_XET = True
    os.environ.update(_XET_SETTINGS)
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = was_disabled
        for name, value in environment.items():
            del os.environ[name]
            if value is not None:
                os.environ[name] = value


@contextmanager
def _hub_errors(repo_id: str, cause: str, advice: str) -> Iterator[None]:
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    shown = not are_progress_bars_disabled()
    if shown:
        disable_progress_bars()
    try:
        yield
    except StreamconvError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors, which change between its versions
        response = _response(error)
        reason = type(error).__name__ if response is None else f"HTTP {response.status_code}"
        if response is not None and response.status_code in _NOT_ALLOWED:
            advice = _LOG_IN
        raise ResourceError(repo_id, f"{cause} ({reason})", advice) from None  # their texts may quote the token
    finally:
        if shown:
            enable_progress_bars()


def plan_commits(names: list[str], stale: list[str], present: list[str]) -> list[list[CommitChange]]:
    """Divide an upload into commits, so that no loader finds half a model and the old weights are deleted late.

    Few enough files make one commit. Otherwise the entry points, such as the index, are deleted first and added last.
    In between, the other new files are added before the other old ones are deleted. A new .gitignore comes first, so
    that it applies to all of them.
    """
    in_several = len(names) + len(stale) > MOST_IN_A_COMMIT
    replaced = [name for name in set(names).intersection(present) if in_several and is_entry_point(name)]
    changes = [CommitChange(name, adds=False) for name in reversed(publishing_order([*stale, *replaced]))]
    changes += [CommitChange(name, adds=True) for name in publishing_order(names)]

    def turn(change: CommitChange) -> int:
        if is_entry_point(change.name):
            return 4 if change.adds else 1
        return 0 if change.name == GITIGNORE else 2 if change.adds else 3

    changes.sort(key=turn)
    # Cut from the end, so that the entry points come together.
    stops = range(len(changes), 0, -MOST_IN_A_COMMIT)
    return [changes[max(0, stop - MOST_IN_A_COMMIT) : stop] for stop in reversed(stops)]


def stale_files(present: list[str], names: list[str]) -> list[str]:
    """Return the repository's model files that `names` do not replace, but a loader of the new model would find."""
    folders = model_folders(names)
    return [name for name in present if model_folder(name) in folders and name not in names]


def why_not_writable(user: dict[str, Any], repo_id: str) -> str | None:
    """Return why this `whoami` answer rules out writing to the repository, or None if it does not."""
    owner = repo_id.partition("/")[0]
    token = (user.get("auth") or {}).get("accessToken") or {}
    if token.get("role") == "read":
        return "the login's token may only read"
    if grants := token.get("fineGrained"):
        scopes = (scope for scope in grants.get("scoped") or () if _writes(scope.get("permissions")))
        if _writes(grants.get("global")) or any(_covers(scope.get("entity") or {}, repo_id) for scope in scopes):
            return None
        return f"the login's fine-grained token may write neither to this repository nor to all of {owner}'s"
    if token.get("role") == "write" and "orgs" in user:
        homes = [user["name"], *(organization["name"] for organization in user["orgs"])]
        if owner.lower() not in map(str.lower, homes):
            return f"you are logged in as {user['name']}, who is not a member of {owner}"
    return None


def _writes(permissions: list[str] | None) -> bool:
    """Whether any permission allows writing, as `repo.write` and `repo.contribute.write` do."""
    return any(name.startswith("repo.") and name.endswith(".write") for name in permissions or ())


def _covers(entity: dict[str, Any], repo_id: str) -> bool:
    kind, name = entity.get("type"), str(entity.get("name", "")).lower()
    if kind not in _KNOWN_ENTITIES or not name:  # such as a resource group, whose repositories are not listed
        return True
    if kind in ("user", "org"):
        return name == repo_id.lower().partition("/")[0]
    return kind == "model" and name == repo_id.lower()
