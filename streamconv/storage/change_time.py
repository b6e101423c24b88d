"""When a file last changed on Windows, where `os.stat` has the time of its creation instead."""

import ctypes
import sys
from contextlib import suppress

_FILE_BASIC_INFO = 0
_CHANGE_TIME = 3  # it follows the times of creation, of the last access and of the last write


def change_time(path: str) -> int:
    """Zero where the file system keeps none, or a writer lets nobody open the file."""
    if sys.platform != "win32":
        return 0
    import msvcrt

    information = (ctypes.c_int64 * 5)()
    found = False
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
        ask = ctypes.windll.kernel32.GetFileInformationByHandleEx
        found = ask(handle, _FILE_BASIC_INFO, information, ctypes.sizeof(information))
    return int(information[_CHANGE_TIME]) if found else 0
