"""--push-to-hub: the finished model's files, and nothing else in its folder."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from streamconv.errors import ResourceError, causes
from streamconv.planning.uploading import LARGEST_BY_LFS, XET_SETTINGS
from streamconv.publishing.destination import Destination
from streamconv.publishing.model_files import is_entry_point, model_folder, model_folders, publishing_order
from streamconv.publishing.write_access import why_not_writable
from streamconv.storage.remote.pacing import BUSY, LONGEST_WAIT, PAUSES, asked_wait, tell_of_wait
from streamconv.support.background import Background, pause

MOST_IN_A_COMMIT = 90  # the hub advises fewer than 100 files, or the request may time out
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
_Result = TypeVar("_Result")

_uploaders = Background(6)  # the client's own threads could not be left behind at Ctrl-C


class Change(NamedTuple):
    name: str
    adds: bool  # or else it deletes


class Upload:
    def __init__(self, repo_id: str, *, public: bool) -> None:
        """Checks the name and the right to write, so that neither fails after an hour of converting."""
        from huggingface_hub import HfApi, constants, get_token
        from huggingface_hub.utils import validate_repo_id

        self.api, self.public = HfApi(), public
        if constants.HF_HUB_OFFLINE:
            raise ResourceError(repo_id, "HF_HUB_OFFLINE is set, so nothing can be uploaded", "Unset it.")
        if not get_token():
            raise ResourceError(repo_id, "you are not logged in to the hub", _LOG_IN)
        with _hub_errors(repo_id, "is no repository's name", "Write it as OWNER/NAME."):
            validate_repo_id(repo_id)
        with _hub_errors(repo_id, "the hub did not accept the login", _LOG_IN):
            user = _ask(self.api.whoami)
            self.repo_id = repo_id if "/" in repo_id else f"{user['name']}/{repo_id}"
            refusal = why_not_writable(user, self.repo_id) or _uploaders.call(self._hubs_refusal)
        if refusal:
            raise ResourceError(self.repo_id, refusal, _LOG_IN)

    def _hubs_refusal(self) -> str | None:
        """The hub can speak only of a repository that exists. Older clients have no call for this."""
        from huggingface_hub.utils import build_hf_headers, get_session

        url = f"{self.api.endpoint}/api/models/{self.repo_id}/auth-check/write"
        answer = get_session().get(url, headers=build_hf_headers(), timeout=20)
        return "the hub says that the login may not write to it" if answer.status_code == 403 else None

    def commit(self, names: list[str], destination: Destination) -> tuple[str, list[str]]:
        """Upload the published files, and return the repository's URL and notes.

        This also deletes the files of an earlier model that would mislead a loader of this one.
        """
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        files = {path.relative_to(destination.folder).as_posix(): path for path in map(destination.home, names)}
        advice = f"The model is complete in {destination}. Upload it with `hf upload`, or run again with --overwrite."
        try:
            with _hub_errors(self.repo_id, "the upload failed", advice), _transport_for(list(files.values())):
                url = _ask(partial(self.api.create_repo, self.repo_id, private=not self.public, exist_ok=True))
                present = _ask(partial(self.api.list_repo_files, self.repo_id))
                stale = _stale(present, names) if destination.is_folder else []
                commits = plan_commits(list(files), stale, present)
                # An entry point may be deleted in between, after which the client would skip it as unchanged.
                sent = self._send({name: path for name, path in files.items() if not is_entry_point(name)})
                for number, changes in enumerate(commits, 1):
                    operations = [
                        (sent.get(name) or CommitOperationAdd(name, files[name]))
                        if adds
                        else CommitOperationDelete(name)
                        for name, adds in changes
                    ]
                    part = f" ({number} of {len(commits)})" if len(commits) > 1 else ""
                    message = f"Upload the model with streamconv{part}"
                    _ask(partial(self.api.create_commit, self.repo_id, operations, commit_message=message))
        except KeyboardInterrupt:
            raise KeyboardInterrupt(advice) from None
        if stale:
            return str(url), [f"Removed from the repository, whose history keeps them: {', '.join(stale)}"]
        return str(url), []

    def _send(self, files: dict[str, Path]) -> dict[str, Any]:
        """Send the large files' bytes, which changes nothing that a loader sees. Returns each file's operation."""
        from huggingface_hub import CommitOperationAdd, constants

        def send(name: str) -> Any:
            operation = CommitOperationAdd(name, files[name])
            _patiently(partial(self.api.preupload_lfs_files, self.repo_id, [operation], free_memory=False))
            return operation

        if not constants.HF_HUB_DISABLE_XET:  # each call would have buffers of its own
            return {name: _uploaders.call(partial(send, name)) for name in files}
        tasks = {name: _uploaders.start(partial(send, name)) for name in files}
        try:
            return {name: task.result() for name, task in tasks.items()}
        finally:
            for task in tasks.values():
                task.abandon()


def plan_commits(names: list[str], stale: list[str], present: list[str]) -> list[list[Change]]:
    """One commit, if the files are few enough. Otherwise no loader must find half a model between two commits.

    So the files that a loader starts from, such as the index, are deleted first and added last.
    """
    in_several = len(names) + len(stale) > MOST_IN_A_COMMIT
    replaced = [name for name in set(names).intersection(present) if in_several and is_entry_point(name)]
    changes = [Change(name, adds=False) for name in reversed(publishing_order([*stale, *replaced]))]
    changes += [Change(name, adds=True) for name in publishing_order(names)]
    # Cut from the end, so that the entry points come together.
    stops = range(len(changes), 0, -MOST_IN_A_COMMIT)
    return [changes[max(0, stop - MOST_IN_A_COMMIT) : stop] for stop in reversed(stops)]


def _stale(present: list[str], names: list[str]) -> list[str]:
    """The model files that `names` do not replace, in the folders where a loader of the new model looks."""
    folders = model_folders(names)
    return [name for name in present if model_folder(name) in folders and name not in names]


def _ask(call: Callable[[], _Result]) -> _Result:
    return _uploaders.call(partial(_patiently, call))


def _patiently(call: Callable[[], _Result]) -> _Result:
    """Make the call again while the hub is busy, after as long as it says."""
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
    """LFS or Xet, as the plan's memory has it."""
    from huggingface_hub import constants

    was_disabled, environment = constants.HF_HUB_DISABLE_XET, {name: os.environ.get(name) for name in XET_SETTINGS}
    if max(path.stat().st_size for path in paths) <= LARGEST_BY_LFS:
        constants.HF_HUB_DISABLE_XET = True
    os.environ.update(XET_SETTINGS)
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
    except Exception as error:  # the client raises its HTTP library's errors, which change between its versions
        response = _response(error)
        reason = type(error).__name__ if response is None else f"HTTP {response.status_code}"
        raise ResourceError(repo_id, f"{cause} ({reason})", advice) from None  # their texts may quote the token
    finally:
        if shown:
            enable_progress_bars()
