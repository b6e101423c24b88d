"""What to tell a user whose run has stopped: where the output is, and which command finishes the job."""

from streamconv.publishing.staging import Phase, Staging
from streamconv.storage.remote.ranges import RemoteFile


def way_forward(staging: Staging) -> str:
    """Nothing before the run is known to be allowed, since its command may yet be refused."""
    if staging.phase is Phase.CHECKING:
        return ""
    complete = f"The model is complete in {staging.destination}."
    if staging.phase is Phase.FINISHED:
        return f"{complete} Nothing is left to do. To write it again, give --overwrite."
    staged = f"The staged files are in {staging.folder}."
    state = {
        Phase.STAGING: staged,
        Phase.PUBLISHING: f"{staged} Some may have been moved, so {staging.destination} may not load yet.",
        Phase.PUBLISHED: complete,
    }[staging.phase]
    unpinned = (file for file in staging.plan.inputs if isinstance(file, RemoteFile) and not file.validators)
    if file := next(unpinned, None):
        again = "run it again" if staging.phase is Phase.STAGING else "run it again with --overwrite"
        return (
            f"{state} {file} has neither ETag nor Last-Modified, so the work cannot be reused. To start over, {again}."
        )
    return f"{state} The same command resumes from there."
