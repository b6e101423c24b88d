"""Tokenizer files from the Hugging Face hub, through its cache."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from streamconv.storage.local import LocalPlace

_REPO_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_repo_id(text: str) -> bool:
    return bool(_REPO_ID.fullmatch(text)) and not text.endswith((".json", ".bin", ".model"))


def cached(repo_id: str) -> LocalPlace | None:
    """The cache's documented layout, read directly: the client takes longer to import than a plan may."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "models--" + repo_id.replace("/", "--"))
    try:
        return LocalPlace(str(repository / "snapshots" / (repository / "refs" / "main").read_text().strip()))
    except OSError:
        return None


def download(repo_id: str, names: tuple[str, ...], seconds: float) -> str:
    """Fill the cache with those files that exist, and say what went wrong, if anything.

    A child process can be ended when the network hangs, and takes the client's memory with it.
    """
    import subprocess

    command = [sys.executable, "-m", __name__, repo_id, *names]
    quiet = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    try:  # it runs beside the package, so that no module in the user's folder is imported in its place
        done = subprocess.run(command, capture_output=True, timeout=seconds, env=quiet, cwd=Path(__file__).parents[2])
    except subprocess.TimeoutExpired:
        return f"the hub did not answer in {seconds:.0f} s"
    return done.stdout.decode(errors="replace").strip()


def _fetch(repo_id: str, *names: str) -> None:
    import logging

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    class GiveUp(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if "Retrying" in record.getMessage():  # offline, the client would back off for half a minute
                raise LocalEntryNotFoundError("")

    logging.getLogger("huggingface_hub").addHandler(GiveUp())
    for name in names:
        with suppress(EntryNotFoundError):
            try:
                hf_hub_download(repo_id, name)
            except LocalEntryNotFoundError:
                raise ConnectionError("the hub cannot be reached") from None


if __name__ == "__main__":
    try:
        _fetch(*sys.argv[1:])
    except Exception as error:  # whatever it was, the parent goes on without a tokenizer
        print(error if isinstance(error, ConnectionError) else f"the hub answered with {type(error).__name__}")
