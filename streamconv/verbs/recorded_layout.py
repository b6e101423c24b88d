"""For `verify`: a folder's streamconv.json may record its layout in other words, as an earlier release had them."""

import json

from msgspec.structs import replace

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.file_names import MANIFEST
from streamconv.core.plans import Plan
from streamconv.core.tensors import Recipe
from streamconv.errors import StreamconvError
from streamconv.mapping.rules import Layout
from streamconv.model.manifest import parse_manifest
from streamconv.model.opening import Opened
from streamconv.options import Options
from streamconv.planning.planner import make_plan
from streamconv.storage.documents import read_document
from streamconv.storage.local import LocalPlace


def with_recorded_layout(plan: Plan, opened: Opened, options: Options, destination: str) -> Plan:
    """The plan with the manifest of the destination's own layout, if that layout gives the very same tensors.

    Every other file is still held against today's layout. Otherwise the plan is unchanged, and the manifest differs.
    """
    planned = next((side.source for side in plan.side_files if side.name == MANIFEST), None)
    if not isinstance(planned, bytes) or not plan.is_folder:
        return plan
    try:
        file = (LocalPlace(destination) / MANIFEST).open()
        recorded = read_document(file)
        if recorded.get("layout") == json.loads(planned)["layout"]:
            return plan
        layout = parse_manifest(ConfigSource(str(file), recorded)).layout
        to = [layout] if isinstance(layout, Layout) else layout
        earlier = make_plan(opened, options, destination, online=False, verifying=True, to=to)
    except StreamconvError:
        return plan
    if _by_name(earlier) != _by_name(plan):
        return plan
    others = [side for side in plan.side_files if side.name != MANIFEST]
    return replace(plan, side_files=[*others, *(side for side in earlier.side_files if side.name == MANIFEST)])


def _by_name(plan: Plan) -> dict[str, Recipe]:
    return {tensor.name: tensor for tensor in plan.tensors}
