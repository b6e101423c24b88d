"""--push-to-hub: the finished model's files, and nothing else in its folder."""

from collections.abc import Iterator
from contextlib import contextmanager

from streamconv.errors import ResourceError
from streamconv.publishing.destination import Destination
from streamconv.publishing.model_files import model_folder, model_folders


class Upload:
    def __init__(self, repo_id: str, *, public: bool) -> None:
        """Checks the name and the login, so that neither fails after an hour of converting."""
        from huggingface_hub import HfApi, get_token
        from huggingface_hub.utils import validate_repo_id

        self.api, self.public = HfApi(), public
        log_in = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
        if not get_token():
            raise ResourceError(repo_id, "you are not logged in to the hub", log_in)
        with _hub_errors(repo_id, "is no repository's name", "Write it as OWNER/NAME."):
            validate_repo_id(repo_id)
        with _hub_errors(repo_id, "the hub did not accept the login", log_in):
            user = self.api.whoami()
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise ResourceError(repo_id, "the login's token may only read", log_in)
        self.repo_id = repo_id if "/" in repo_id else f"{user['name']}/{repo_id}"

    def commit(self, names: list[str], destination: Destination) -> tuple[str, list[str]]:
        """Upload the published files in one commit, and return the repository's URL and notes.

        The commit also deletes the files of an earlier model that would mislead a loader of this one.
        """
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        paths = [destination.home(name) for name in names]
        files = {path.relative_to(destination.folder).as_posix(): path for path in paths}
        advice = f"The model is complete in {destination}. Upload it with `hf upload`, or run again with --overwrite."
        with _hub_errors(self.repo_id, "the upload failed", advice):
            url = self.api.create_repo(self.repo_id, private=not self.public, exist_ok=True)
            stale = _stale(self.api.list_repo_files(self.repo_id), names) if destination.is_folder else []
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationAdd(name, path) for name, path in files.items()),
                *(CommitOperationDelete(name) for name in stale),
            ]
            self.api.create_commit(self.repo_id, operations, commit_message="Upload the model with streamconv")
        if stale:
            return str(url), [f"Removed from the repository, whose history keeps them: {', '.join(stale)}"]
        return str(url), []


def _stale(present: list[str], names: list[str]) -> list[str]:
    """The model files that `names` do not replace, in the folders where a loader of the new model looks."""
    folders = model_folders(names)
    return [name for name in present if model_folder(name) in folders and name not in names]


@contextmanager
def _hub_errors(repo_id: str, cause: str, advice: str) -> Iterator[None]:
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    shown = not are_progress_bars_disabled()
    if shown:
        disable_progress_bars()
    try:
        yield
    except Exception as error:  # the client raises its HTTP library's errors, which change between its versions
        status = getattr(getattr(error, "response", None), "status_code", None)
        reason = f"HTTP {status}" if status else type(error).__name__
        raise ResourceError(repo_id, f"{cause} ({reason})", advice) from error
    finally:
        if shown:
            enable_progress_bars()
