"""Say what converting would do at a destination, without writing anything."""

from msgspec.structs import replace

from streamconv.core.notes import Note
from streamconv.core.plans import Plan
from streamconv.errors import DestinationError, ResourceError, StreamconvError, os_errors
from streamconv.options import Options
from streamconv.publishing import xet
from streamconv.publishing.changes import find_changes
from streamconv.publishing.destination import Destination
from streamconv.publishing.model_card import checked_card
from streamconv.publishing.refusals import refuse_if_source, require_publishable
from streamconv.publishing.upload import Upload


def plan(planned: Plan, destination: str | None, options: Options) -> Plan:
    """The plan, with the free space at the destination and notes on what would be lost or refused there."""
    if options.push_to_hub:
        checked_card(planned, options.push_to_hub)
        planned = _with_upload(planned, options.push_to_hub, options)
    output = Destination.of(planned, "." if destination is None else destination)
    with os_errors(DestinationError, output, "Check the path and its permissions."):
        planned = replace(planned, disk_free=output.free_space())
        if destination is None:
            return planned
        changes = find_changes(output, planned)
        refuse_if_source(output, planned, changes)
        try:
            require_publishable(output, planned, changes, overwrite=options.overwrite)
            notes = changes.notes()
        except DestinationError as refusal:
            notes = [_note_on(refusal)]
    return replace(planned, destination=destination).with_notes(notes)


def _with_upload(planned: Plan, repo_id: str, options: Options) -> Plan:
    """The plan with the upload's memory, for which the hub is asked. Nothing there is created or changed."""
    takes_only_xet = None
    try:
        upload = Upload(repo_id, public=options.public)
        takes_only_xet = upload.takes_only_xet(planned)
        upload.choose_transport(planned, takes_only_xet)
    except ResourceError as refusal:
        planned = planned.with_notes([_note_on(refusal)])
    return xet.planned_for(planned, options, takes_only_xet)


def _note_on(refusal: StreamconvError) -> Note:
    reason = " ".join([refusal.where, refusal.cause, "; ".join(refusal.details)]).rstrip()
    return Note("output", f"convert would refuse: {reason}. {refusal.advice}")
