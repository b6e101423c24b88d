"""Say what converting would do at a destination, without writing anything."""

from msgspec.structs import replace

from streamconv.core.plans import Plan
from streamconv.errors import DestinationError, os_errors
from streamconv.options import Options
from streamconv.publishing.destination import Destination


def plan(planned: Plan, destination: str | None, options: Options) -> Plan:
    """The plan, with the free space at the destination and notes on what would be lost or refused there."""
    target = Destination("." if destination is None else destination, is_folder=planned.is_folder)
    with os_errors(DestinationError, target, "Check the path and its permissions."):
        planned = replace(planned, disk_free=target.free_space())
        if destination is None:
            return planned
        target.refuse_if_source(planned)
        try:
            target.require_vacant(overwrite=options.overwrite)
            notes = target.losses(planned)
        except DestinationError as refusal:
            notes = [f"convert would refuse: {refusal.where} {refusal.cause}. {refusal.advice}"]
    return replace(planned, destination=destination).with_notes(notes)
