"""From the text of an option to the `Place` that it names."""

import os
import re
from urllib.parse import unquote

from streamconv.core.files import Place
from streamconv.storage.local import LocalPlace

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(@.+)?")
# The address of a repository's page, or of a folder or a file in it. `re` compiles it only if it is needed.
_HUB_PAGE = (
    r"(?i:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co)/(?P<repository>(?:(?:dataset|space)s/)?[\w.-]+/[\w.-]+?)(?:\.git)?"
    r"(?:/(?:tree|blob|resolve|raw|commit)/(?P<revision>[^/?#]+)(?P<path>/[^?#]*?)??)?/*(?:[?#].*)?"
)
_OF_A_CONFIG = (".json", ".yaml", ".yml", ".toml")


def place_at(text: str) -> Place:
    """Return the place at a URL or a local path."""
    text = as_hub_url(text)
    if not _URL.match(text):
        return LocalPlace(text)
    from streamconv.storage.remote import open_url

    return open_url(text)


def as_hub_url(text: str) -> str:
    """Return the hf:// URL for an address that was copied from huggingface.co. Any other text is returned unchanged."""
    page = re.fullmatch(_HUB_PAGE, text) if ".co/" in text.lower() else None
    if page is None or os.path.lexists(text.partition("/")[0]):  # a local folder may be named after the site
        return text
    revision = f"@{page['revision']}" if page["revision"] else ""
    return f"hf://{page['repository']}{revision}{unquote(page['path'] or '')}"


def config_place(text: str) -> Place:
    """Return the file or folder that --config names. `OWNER/NAME` is on the hub, unless a folder here is `OWNER`."""
    hub_id = _HUB_ID.fullmatch(text)
    is_on_the_hub = hub_id and not os.path.lexists(hub_id[1]) and not text.lower().endswith(_OF_A_CONFIG)
    return place_at(f"hf://{text}" if is_on_the_hub else text)
