"""`--help` of a command: its options in groups, and then examples."""

import inspect
from typing import Any

import click


class GroupedOption(click.Option):
    """An option that `--help` lists under the title of its group. Without a group it is not listed, but completed."""

    def __init__(self, *arguments: Any, group: str | None, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.group = group


class GroupedCommand(click.Command):
    """A command whose `epilog` is its examples, one on each line."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from streamconv.support.wrapping import wrapped

        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            group = getattr(parameter, "group", "Printing")  # --help is click's own
            if isinstance(parameter, click.Option) and group and (record := parameter.get_help_record(ctx)):
                groups.setdefault(group, []).append(record)
        column = max(len(flags) for records in groups.values() for flags, _ in records) + 4
        for group, records in groups.items():
            with formatter.section(group):
                for flags, text in records:
                    lines = wrapped(text, formatter.width, f"  {flags}".ljust(column), " " * column)
                    formatter.write("".join(f"{line}\n" for line in lines))

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            formatter.write("".join(f"  {line}\n" for line in inspect.cleandoc(self.epilog or "").strip().splitlines()))
