"""The summary of `layouts --draft`."""

from collections.abc import Iterator

from streamconv.summaries import shared
from streamconv.summaries.screen import Section
from streamconv.support.text import counted
from streamconv.verbs.draft import Draft


def of_draft(result: Draft, verbose: bool) -> Iterator[Section]:
    """What the draft rests on, what is left to check, and the next step."""
    yield Section("Result", [f"Drafted a {result.architecture} layout. {result.outcome}"])
    if result.guesses:
        count = counted(len(result.guesses), "GUESS comment")
        yield Section(
            "Guesses", [f"Check the layout's {count} against your model's code: {'; '.join(result.guesses)}."]
        )
    if result.unmapped:
        yield Section("No rule", [*result.unmapped, "convert refuses these tensors until you drop them or add rules."])
    yield from shared.notes(result.notes)
    yield shared.done(result.seconds, result.peak_rss)
    next_step = "Save the layout as mine.toml, and run `streamconv convert SRC DST --from mine.toml`"
    yield Section("Next", [f"{next_step} with the same --tokenizer, --config and other options."])
