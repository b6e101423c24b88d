"""Check that the model cards to upload do not reveal local paths."""

import re
from collections.abc import Iterator
from posixpath import basename

from streamconv.core.plans import Plan, SideFile
from streamconv.errors import ConfigError
from streamconv.support import limits
from streamconv.support.privacy import has_absolute_path

CARD = "README.md"
FIX_THE_CARD = (
    f"Edit the source's {CARD}. Or convert without --push-to-hub, edit the output's copy, and run `hf upload`."
)
_METADATA = re.compile(r"\ufeff?\s*---[\r\n].*?[\r\n]---", re.DOTALL)
# A path under any root is known by being a whole value of the metadata, or the whole text of a link.
_BETWEEN_VALUES, _AROUND_LINKS = re.compile(r"""[\s:,"'\[\]{}]+"""), re.compile(r"[\[\]]")
_CODE = re.compile(r"`[^`]*`|^(?: {4}|\t).*")
_IN_A_HOME = re.compile(r"[/\\](?:home\d*|Users)[/\\]")


def checked_card(plan: Plan, repo_id: str) -> str | None:
    """Refuse any model card in the plan that has a local path. Return the top-level card's text, or None."""
    cards = {side.name: _text(side) for side in plan.side_files if basename(side.name) == CARD}
    found = [f"{name}, line {number}" for name, text in cards.items() for number in _lines_with_paths(text)]
    if found:
        advice = f"Remove each path, or replace it with a hub id if it names the base model. {FIX_THE_CARD}"
        raise ConfigError(repo_id, "the model card would publish local paths from your machine:", advice, found)
    return cards.get(CARD)


def _text(card: SideFile) -> str:
    limits.enforce(card.name, "the size in bytes", card.size, limits.CONFIG_BYTES)
    try:
        return b"".join(card.blocks()).decode()
    except UnicodeDecodeError:
        raise ConfigError(card.name, "the model card is not UTF-8, which the hub requires", FIX_THE_CARD) from None


def _lines_with_paths(text: str) -> Iterator[int]:
    """Yield the lines with a local path. Code examples often use /data, so there only a home folder counts."""
    metadata = _METADATA.match(text)
    lines_of_metadata = metadata[0].count("\n") + 1 if metadata else 0
    in_code = False
    for number, line in enumerate(text.split("\n"), 1):
        in_metadata = number <= lines_of_metadata
        if not in_metadata and line.lstrip().startswith(("```", "~~~")):
            in_code = not in_code
        checked = line if in_metadata else _if_in_a_home(line) if in_code else _without_examples(line)
        parts = (_BETWEEN_VALUES if in_metadata else _AROUND_LINKS).split(checked)
        if any(map(has_absolute_path, [checked, *parts])):
            yield number


def _without_examples(prose: str) -> str:
    return _CODE.sub(lambda code: _if_in_a_home(code[0]), prose)


def _if_in_a_home(code: str) -> str:
    return code if _IN_A_HOME.search(code) else ""
