"""The memory that --push-to-hub takes.

The hub has two ways to take a large file. LFS streams it in next to no memory, so it is used wherever the hub allows.
Xet holds several blocks of 64 MiB, and an index that grows with the upload.
"""

from collections.abc import Iterable

from streamconv.core.plans import SideFile, WeightsFile
from streamconv.support.text import MiB

CLIENT_MEMORY = 26 * MiB  # from the check of the login on, so beside the conversion's own
LARGEST_BY_LFS = 50 * 10**9
XET_SETTINGS = {
    "HF_XET_HIGH_PERFORMANCE": "0",
    "HF_XET_HP": "0",
    "HF_XET_FIXED_UPLOAD_CONCURRENCY": "2",
    "HF_XET_MAX_CONCURRENT_UPLOADS": "2",  # the same, in older versions
}
_XET_MEMORY = 1024 * MiB
_STREAMS_MEMORY = 12 * MiB
_LARGEST_IN_A_COMMIT = 10 * MiB  # a file up to this size may travel inside the commit's own request
_COPIES_IN_A_COMMIT = 5  # as bytes, as base64, as JSON, and joined


def upload_memory(files: Iterable[WeightsFile], side_files: Iterable[SideFile]) -> int:
    """Beside the client, and in place of the workers' buffers."""
    side_sizes = [file.size for file in side_files]
    largest = max([*side_sizes, *(file.size for file in files)])
    in_commits = sum(size for size in side_sizes if size <= _LARGEST_IN_A_COMMIT)
    return (_XET_MEMORY if largest > LARGEST_BY_LFS else _STREAMS_MEMORY) + _COPIES_IN_A_COMMIT * in_commits
