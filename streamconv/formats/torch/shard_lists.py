"""Skip a ShardedTensor's list of all ranks' shards, which every rank's pickle repeats and nothing here reads.

The records differ only in their numbers, so a regular expression passes a run of them twenty times as fast as the
unpickler builds it. A record that does not match is left to the unpickler.
"""

import re
from io import BufferedReader
from typing import Any

from streamconv.formats.torch.objects import SKIPPED

SHARD_METADATA = "torch.distributed._shard.metadata.ShardMetadata"
LIST_KEY = "shards_metadata"
_BLOCK = 1 << 15

# In protocol 2, which torch.save writes.
_GET, _PUT, _INTEGER = rb"(?:h.|j....)", rb"r....", rb"(?:K.|M..|J....)"
_LIST = rb"\]%s(?:\(%s+e|%sa)" % (_PUT, _INTEGER, _INTEGER)
_FIELDS = rb"\}%s\(" % _PUT
_DEVICE = rb"%s(?:X\x03\0\0\0...|X\x04\0\0\0....)%s(?:\x85|%s\x86)%sR%s" % (_GET, _PUT, _INTEGER, _PUT, _PUT)
_PLACEMENT = rb"%s\)\x81%s%s%sN%s%s%s%sub" % (_GET, _PUT, _FIELDS, _GET, _GET, _INTEGER, _GET, _DEVICE)
# A newer torch's class has slots, so its state is a pair of None and the fields.
_RECORD = rb"%s\)\x81%sN?%s%s%s%s%s%s%su(?:\x86%s)?b" % (
    _GET,
    _PUT,
    _FIELDS,
    _GET,
    _LIST,
    _GET,
    _LIST,
    _GET,
    _PLACEMENT,
    _PUT,
)
_RUN = rb"(?:%s)+" % _RECORD  # compiled at its first use, which most commands never reach


def skip_records(stream: BufferedReader) -> bool:
    """Move past the records that follow, and return whether there were any."""
    start = at = stream.tell()
    while run := re.match(_RUN, stream.read(_BLOCK), re.DOTALL):
        at = stream.seek(at + run.end())
    return stream.seek(at) > start


class MemoWithGaps(dict[int, Any]):
    """The memo of a pickle whose records were skipped. A tensor's sharding spec fetches parts of them."""

    def __missing__(self, index: int) -> object:
        return SKIPPED
