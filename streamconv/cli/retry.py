"""The command that gets past an error: the one that was typed, with the arguments that the error asks for."""

import shlex
import subprocess
import sys

from streamconv.errors import StreamconvError
from streamconv.support.text import escaped


def error_text(error: StreamconvError, typed: list[str]) -> str:
    """Return the error as the command line prints it. It ends with the command to run, if the error has arguments."""
    if not error.arguments:
        return f"error: {error}"
    end = typed.index("--") if "--" in typed else len(typed)
    command = ["streamconv", *typed[:end], *error.arguments, *typed[end:]]
    quoted = subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)
    return f"error: {error}\nThe whole command is then:\n  {escaped(quoted)}"
