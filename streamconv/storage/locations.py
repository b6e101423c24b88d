"""From the text of an option to the `Place` that it names."""

import os
import re

from streamconv.core.files import Place
from streamconv.storage.local import LocalPlace

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(@.+)?")
_OF_A_CONFIG = (".json", ".yaml", ".yml", ".toml")


def place_at(text: str) -> Place:
    """Return the place at a URL or a local path."""
    if not _URL.match(text):
        return LocalPlace(text)
    from streamconv.storage.remote import open_url

    return open_url(text)


def config_place(text: str) -> Place:
    """Return the file or folder that --config names. `OWNER/NAME` is on the hub, unless a folder here is `OWNER`."""
    hub_id = _HUB_ID.fullmatch(text)
    is_on_the_hub = hub_id and not os.path.lexists(hub_id[1]) and not text.lower().endswith(_OF_A_CONFIG)
    return place_at(f"hf://{text}" if is_on_the_hub else text)
