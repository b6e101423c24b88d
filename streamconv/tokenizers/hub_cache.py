"""Download tokenizer files from the Hugging Face hub into its cache, and find them there."""

import os
import re
import sys
from pathlib import Path

from streamconv.memory import costs, guard
from streamconv.memory.process import USUAL, baseline, count_child, current_rss
from streamconv.storage.local import LocalPlace
from streamconv.storage.remote.failures import describe, is_of_the_network
from streamconv.support.text import MiB

_REPO_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# The child keeps our working folder, which relative settings such as HF_HOME refer to, but imports nothing from it.
_CHILD = f"""
import sys
sys.path = [sys.argv[1], *filter(None, sys.path)]
from {__name__} import fetch
from streamconv.memory.process import peak_rss
from streamconv.storage.remote.failures import describe
sys.stdout.reconfigure(encoding="utf-8", errors="replace")
try:
    problem = fetch(*sys.argv[2:])
except Exception as error:  # whatever it was, the parent decides what to do
    problem = "the download failed with " + describe(error)
print(problem, peak_rss(), sep="\\n")
"""


def is_repo_id(text: str) -> bool:
    """Return whether the text has the form of a repository id, and not that of a tokenizer file's name."""
    return bool(_REPO_ID.fullmatch(text)) and not text.endswith((".json", ".bin", ".model", ".gguf"))


def cached(repo_id: str) -> LocalPlace | None:
    """Return the repository's snapshot folder in the cache, or None.

    This follows the cache's documented layout, because the hub's client is slow to import.
    """
    repository = Path(_cache(), "models--" + repo_id.replace("/", "--"))
    try:
        commit = (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None
    return LocalPlace(str(repository / "snapshots" / commit))


def is_settled(snapshot: LocalPlace, name: str) -> bool:
    """Return whether the cache has this file, or has recorded that the repository lacks it."""
    folder = Path(str(snapshot))
    return snapshot.has(name) or (folder.parents[1] / ".no_exist" / folder.name / name).exists()


def download(repo_id: str, names: tuple[str, ...], seconds: float) -> str:
    """Download those of the files that exist into the cache. Return what went wrong, or "" on success.

    A child process does the work, because it can be ended when the network hangs, and its memory is freed when it
    exits.
    """
    import subprocess

    child = costs.HUB_DOWNLOAD_PROCESS + baseline().planning - USUAL.planning  # it runs the same interpreter
    limit, needed = guard.limit(), current_rss() + child
    if limit and needed > limit:
        return f"downloading it needs --max-memory {needed // MiB + 2}MiB"
    package_root = str(Path(__file__).parents[2])
    command = [sys.executable, "-c", _CHILD, package_root, _cache(), repo_id, *names]
    quiet = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_XET": "1"}  # Xet has large buffers
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds, env=quiet)
    except subprocess.TimeoutExpired:
        count_child(child)
        return f"the hub did not respond within {seconds:.0f} s"
    if done.returncode != 0:
        count_child(child)
        return f"the download process exited with status {done.returncode}"
    *_, problem, peak = done.stdout.decode(errors="replace").splitlines()
    count_child(int(peak))
    return problem


def fetch(cache: str, repo_id: str, *names: str) -> str:
    """Do the work of `download`, in the child process."""
    from http import HTTPStatus

    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    constants.DOWNLOAD_CHUNK_SIZE = MiB // 4  # in place of 10 MiB, several of which are held
    unreachable = "the hub cannot be reached"
    try:  # one request that is not retried: offline, a download would back off for half a minute
        get_hf_file_metadata(hf_hub_url(repo_id, names[0]))
    except HfHubHTTPError:
        pass  # an answer, which the download will get too
    except Exception as error:  # each version of the client raises its own HTTP library's errors
        if not is_of_the_network(error):
            raise
        return unreachable
    for name in names:
        try:
            hf_hub_download(repo_id, name, cache_dir=cache)
        except LocalEntryNotFoundError as error:
            if not isinstance(error.__cause__, HfHubHTTPError):
                return unreachable
            # A 404 is all that a mirror says of a file that is not there.
            if error.__cause__.response.status_code != HTTPStatus.NOT_FOUND:
                return _answer(error.__cause__)
        except EntryNotFoundError:
            continue
        except HfHubHTTPError as error:
            return _answer(error)
    return ""


def _answer(error: BaseException) -> str:
    return f"the hub answered with status {describe(error).removeprefix('HTTP ')}"


def _cache() -> str:
    from huggingface_hub import constants

    return str(constants.HF_HUB_CACHE)
