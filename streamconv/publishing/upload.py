"""--push-to-hub: check the login, and upload the finished model's files, and nothing else in its folder."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from streamconv.core.notes import Note
from streamconv.core.plans import Plan
from streamconv.errors import ConfigError, ResourceError, StreamconvError, causes
from streamconv.memory.process import return_freed_memory
from streamconv.options import Options
from streamconv.publishing import xet
from streamconv.publishing.destination import Destination
from streamconv.publishing.model_card import CARD, FIX_THE_CARD, checked_card
from streamconv.publishing.model_files import is_entry_point, model_folder, model_folders, publishing_order
from streamconv.storage.remote.failures import (
    CHECK_THE_PACKAGES,
    describe,
    describe_response,
    importing_a_client,
    is_of_the_network,
    response_of,
)
from streamconv.storage.remote.retries import BUSY, LONGEST_WAIT, PAUSES, asked_wait, tell_of_wait
from streamconv.support.background import Background, pause

_MOST_IN_A_QUESTION = 256  # files, as in the hub's own client
_BINARY_SAMPLE = "AAAA"  # of a file's first bytes, in base64
_NOT_ALLOWED = (401, 403)
_NO_REPOSITORY = (*_NOT_ALLOWED, 404)
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that has write access."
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
    """An upload to one repository. Call `check_card` and `prepare` before converting, and `commit` after publishing."""

    def __init__(self, repo_id: str, *, public: bool) -> None:
        """Check the name and the write access now, so that neither fails after an hour of converting."""
        with importing_a_client(repo_id):
            from huggingface_hub import HfApi, constants, get_token
            from huggingface_hub.utils import validate_repo_id

        self.api, self.public, self.url, self.by_xet = HfApi(), public, "", False
        if constants.HF_HUB_OFFLINE:
            raise ResourceError(repo_id, "HF_HUB_OFFLINE is set, so nothing can be uploaded", "Unset HF_HUB_OFFLINE.")
        with _hub_errors(repo_id, "this is not a valid repository name", "Write the name as OWNER/NAME."):
            validate_repo_id(repo_id)
        with _hub_errors(repo_id, "streamconv cannot upload to this repository"):
            if not get_token():
                raise ResourceError(repo_id, "you are not logged in to the hub", _LOG_IN)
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
        if answer.status_code != 403:
            return None
        return f"the hub says that your login has no write access to this repository ({describe_response(answer)})"

    def check_card(self, plan: Plan) -> None:
        """Refuse a model card that has a local path, or that the hub rejects."""
        if (card := checked_card(plan, self.repo_id)) is None:
            return
        with _hub_errors(self.repo_id, "the hub could not check the model card"):
            answer = self._request("POST", "validate-yaml", {"content": card, "repoType": "model"}, expected=(400,))
            if answer.status_code == 400:
                faults = [str(error.get("message")) for error in answer.json().get("errors", [])]
                faults = faults or [describe_response(answer)]
                raise ConfigError(CARD, "the hub rejects this model card's metadata:", FIX_THE_CARD, faults)

    def takes_only_xet(self, plan: Plan) -> bool | None:
        """Ask the repository how it takes the plan's files, and refuse any that it would drop. None if it is new."""
        with _hub_errors(self.repo_id, "the hub could not check the upload"):
            modes = self._upload_modes(plan.sizes, _gitignore(plan))
        return "xet" in modes if modes else None

    def prepare(self, plan: Plan, options: Options) -> Plan:
        """Create the repository, since only then does the hub say how it takes files. Return the plan for that."""
        with _hub_errors(self.repo_id, "the repository could not be created"):
            self.url = str(_ask(partial(self.api.create_repo, self.repo_id, private=not self.public, exist_ok=True)))
        takes_only_xet = self.takes_only_xet(plan)
        self.choose_transport(plan, takes_only_xet)
        return xet.planned_for(plan, options, takes_only_xet)

    def choose_transport(self, plan: Plan, takes_only_xet: bool | None) -> None:
        """Choose Xet where LFS will not do, and refuse if the client then cannot use it."""
        from huggingface_hub import CommitOperationAdd

        if why := xet.why_needed(plan, takes_only_xet):
            xet.require_available(self.repo_id, why)
            self.by_xet = True
            self._require_xet_access()
        if takes_only_xet:  # a client that is too old for that fails on even an empty file, which is never sent
            empty = [CommitOperationAdd("model.safetensors", b"")]
            cause = "this repository accepts only Xet uploads, which the installed huggingface_hub does not support"
            with _hub_errors(self.repo_id, cause, "Run: pip install -U huggingface_hub"):
                _ask(partial(self.api.preupload_lfs_files, self.repo_id, empty))

    def _require_xet_access(self) -> None:
        """Ask for the access that hf_xet will ask for, since it leaves out the hub's reason for a refusal."""
        with _hub_errors(self.repo_id, "the hub refused access to Xet"):
            self._request("GET", f"models/{self.repo_id}/xet-write-token/main", expected=self._if_new)

    @property
    def _if_new(self) -> Collection[int]:
        """The statuses that only mean that the repository is yet to be created."""
        return () if self.url else _NO_REPOSITORY

    def commit(self, plan: Plan, destination: Destination) -> tuple[str, list[Note]]:
        """Upload the published files, and return the repository's URL and notes.

        This also deletes the files of an earlier model that would mislead a loader of this one.
        """
        files, gitignore = _files(plan, destination), _gitignore(plan)
        with _hub_errors(self.repo_id, "the upload failed"), xet.transport(plan, by_xet=self.by_xet):
            # The .gitignore may have changed during the conversion.
            self._upload_modes({name: path.stat().st_size for name, path in files.items()}, gitignore)
            present = self._listing()
            stale = stale_files(present, list(files)) if destination.is_folder else []
            commits = plan_commits(list(files), stale, present)
            # An entry point may be deleted in between, after which the client would skip it as unchanged.
            sent = self._send({name: path for name, path in files.items() if not is_entry_point(name)}, gitignore)
            for number, changes in enumerate(commits, 1):
                part = f" ({number} of {len(commits)})" if len(commits) > 1 else ""
                self._make_commit(changes, files, sent, f"Upload the model with streamconv{part}")
        removed = Note("files", f"Removed from the repository (they remain in its history): {', '.join(stale)}")
        return self.url, [removed] if stale else []

    def _upload_modes(self, sizes: dict[str, int], gitignore: str | None) -> set[str]:
        """Return the ways in which the hub takes such files. Refuse those that the client would silently skip.

        No public call gives those answers, so this asks as the client does before it uploads a binary file.
        """
        rules = {} if gitignore is None else {"gitIgnore": gitignore}
        files = [{"path": name, "sample": _BINARY_SAMPLE, "size": size} for name, size in sizes.items()]
        answers: list[dict[str, Any]] = []
        for start in range(0, len(files), _MOST_IN_A_QUESTION):
            question = {"files": files[start : start + _MOST_IN_A_QUESTION], "supportsXetUploadMode": True} | rules
            answer = self._request("POST", f"models/{self.repo_id}/preupload/main", question, expected=self._if_new)
            if answer.status_code not in self._if_new:
                answers += answer.json()["files"]
        ignored = [file["path"] for file in answers if file["shouldIgnore"]]
        if ignored:
            cause = (
                f"the hub would skip these files, because the {'source' if rules else 'repository'}'s .gitignore "
                "matches them:"
            )
            raise ResourceError(self.repo_id, cause, "Remove the lines that match them from that .gitignore.", ignored)
        return {file["uploadMode"] for file in answers}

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
            advice = "Check the repository's .gitignore. Any deleted file is still in the repository's history."
            raise ResourceError(self.repo_id, "the hub accepted a commit, but left out these files:", advice, missing)

    def _listing(self) -> list[str]:
        return _ask(partial(self.api.list_repo_files, self.repo_id))

    def _request(
        self, method: str, route: str, body: Mapping[str, Any] | None = None, *, expected: Collection[int]
    ) -> Any:
        """Call the hub's API and return the response. An error status raises, unless it is `expected`."""
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        def send() -> Any:
            url = f"{self.api.endpoint}/api/{route}"
            answer = get_session().request(method, url, json=body, headers=build_hf_headers(), timeout=60)
            if answer.status_code not in expected:
                hf_raise_for_status(answer)
            return answer

        return _ask(send)

    def _send(self, files: dict[str, Path], gitignore: str | None) -> dict[str, Any]:
        """Send the large files' bytes, which changes nothing that a loader sees. Returns each file's operation."""
        from huggingface_hub import CommitOperationAdd

        preupload = partial(self.api.preupload_lfs_files, self.repo_id, free_memory=False, gitignore_content=gitignore)

        def send(name: str) -> Any:
            return_freed_memory()  # of the workers, or of the last file
            operation = CommitOperationAdd(name, files[name])
            _with_retries(partial(preupload, [operation]))
            return operation

        if self.by_xet:
            try:  # one at a time, since each call has buffers of its own
                return {name: _uploaders.call(partial(send, name)) for name in files}
            except OSError:
                self._require_xet_access()
                raise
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
            response = response_of(error)
            if response is None or response.status_code not in BUSY:
                raise
            seconds = asked_wait(response.status_code, response.headers) or usual_pause
            if seconds > LONGEST_WAIT:
                raise
        tell_of_wait("The hub", seconds)
        pause(seconds)
    return call()


@contextmanager
def _hub_errors(repo_id: str, cause: str, advice: str = "") -> Iterator[None]:
    """Raise our error for any of the client's, with its reason. `advice` is for a failure that is not the network's."""
    try:
        with _quiet():
            yield
    except StreamconvError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors, which change between its versions
        status = getattr(response_of(error), "status_code", None)
        if status == 401:
            cause += ", because the hub did not accept your login"
        if status in _NOT_ALLOWED:
            advice = f"If the cause is your login: {_LOG_IN}" if status == 403 else _LOG_IN
        elif status and status not in BUSY:
            advice = advice or "Fix the problem that the hub reports, and run the command again."
        elif any(map(is_of_the_network, causes(error))) and not isinstance(error, ImportError):
            advice = "Check the connection and the hub's status."
        raise ResourceError(repo_id, f"{cause} ({describe(error)})", advice or CHECK_THE_PACKAGES) from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Turn off the client's progress bars, and its warnings of retries, which quote signed URLs."""
    from huggingface_hub import logging
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    shown, verbosity = not are_progress_bars_disabled(), logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    if shown:
        disable_progress_bars()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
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
        return "your token has only read access"
    if grants := token.get("fineGrained"):
        scopes = (scope for scope in grants.get("scoped") or () if _writes(scope.get("permissions")))
        if _writes(grants.get("global")) or any(_covers(scope.get("entity") or {}, repo_id) for scope in scopes):
            return None
        return f"your fine-grained token has no write access to this repository, or to all repositories of {owner}"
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
