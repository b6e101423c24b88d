"""Say what converting would do at a destination, without writing anything."""

from msgspec.structs import replace

from streamconv.core.notes import Note
from streamconv.core.plans import Plan
from streamconv.errors import DestinationError, os_errors
from streamconv.options import Options
from streamconv.publishing.changes import find_changes
from streamconv.publishing.destination import Destination
from streamconv.publishing.model_card import checked_card
from streamconv.publishing.refusals import refuse_if_source, require_publishable


def plan(planned: Plan, destination: str | None, options: Options) -> Plan:
    """The plan, with the free space at the destination and notes on what would be lost or refused there."""
    if options.push_to_hub:
        checked_card(planned, options.push_to_hub)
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
            reason = " ".join([refusal.where, refusal.cause, "; ".join(refusal.details)]).rstrip()
            notes = [Note("output", f"convert would refuse: {reason}. {refusal.advice}")]
    return replace(planned, destination=destination).with_notes(notes)
