"""The command-line options that make up a `RunFilter`."""

import argparse
from collections.abc import Callable

from relay._cli.argument_types import parse_count

# ``--help`` must load neither attrs nor the readers.
lazy from relay._runs import filtering

_MAX_LISTED_NAMES = 20


class _StoreOnce(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if (previous := getattr(namespace, self.dest)) not in (None, values):
            parser.error(f"{option_string} takes one value here, not {previous!r} and {values!r}")
        setattr(namespace, self.dest, values)


def add_filter_options(parser: argparse.ArgumentParser, *, has_two_sides: bool = False) -> None:
    group = parser.add_argument_group("run selectors (a run must match all of them)")
    group.add_argument(
        "--run",
        action="append" if has_two_sides else _StoreOnce,
        dest="runs" if has_two_sides else "run",
        metavar="NAME|UUID",
        help="the run's name or id, or the first or last 6 or more characters of its id"
        + "; repeat it to select the second side" * has_two_sides,
    )
    for option, metavar, help_text in (
        ("tag", "KEY=VALUE", "the run has this tag"),
        ("score", "'NAME>=X'", "a score satisfies this comparison; also >, <, <=, = and !="),
        ("since", "TIME", "started at or after TIME: 2027-01-31T09:00 (UTC), or an age such as 2h"),
        ("until", "TIME", "started before TIME"),
        ("grep", "TEXT", "a message, payload, tag, comment or id contains TEXT, in any case"),
        ("status", "STATUS", "completed, error, cancelled, paused, incomplete or running"),
    ):
        group.add_argument(
            f"--{option}",
            action="append",
            default=[],
            metavar=metavar,
            type=_create_value_parser(option),
            help=help_text,
        )
    group.add_argument("--failed", action="store_true", help="the same as --status error")
    group.add_argument(
        "--sort",
        type=_create_value_parser("sort"),
        metavar="KEY[:asc|:desc]",
        help="start, seconds, cost, tokens, failures or score:NAME (descending by default), "
        "or name, status or tag:KEY (ascending)",
    )
    group.add_argument("--limit", type=parse_count, metavar="N", help="only the first N runs")


def build_run_filter(options: argparse.Namespace) -> filtering.RunFilter:
    statuses = sorted({*options.status, *["error"] * options.failed})
    if len(statuses) > 1:
        options.parser.error(f"no run can have the statuses {' and '.join(statuses)} at once")
    return filtering.RunFilter(
        name_or_id=options.run or None,
        tags=tuple(options.tag),
        scores=tuple(options.score),
        since=max(options.since, default=None),
        until=min(options.until, default=None),
        status=next(iter(statuses), None),
        text=tuple(filter(None, options.grep)),
        sort=options.sort,
        limit=options.limit,
    )


def describe_unknown_names(
    run_filter: filtering.RunFilter, tag_keys: list[str], score_names: list[str]
) -> str:
    """Return clauses, each after a semicolon, on why the tags and the scores may match no run."""
    text = ""
    for noun, selected_names, names in (
        ("tag", [tag.key for tag in run_filter.tags], tag_keys),
        ("score", [score.name for score in run_filter.scores], score_names),
    ):
        listing = ", ".join(names[:_MAX_LISTED_NAMES]) + ", …" * (len(names) > _MAX_LISTED_NAMES)
        for name in selected_names:
            if name not in names:
                text += f"; no run has the {noun} {name!r}"
                text += f" ({noun}s in the input: {listing or 'none'})"
    for score in run_filter.scores:
        if score.numeric_operand is None:
            text += (
                f"; {score.operand!r} was read as a label, so if the score {score.name} is a "
                "boolean or a number, pass true, false or a number"
            )
    return text


def _create_value_parser(option: str) -> Callable[[str], object]:
    def parse_value(text: str) -> object:
        parsers: dict[str, Callable[[str], object]] = {
            "tag": filtering.TagCondition.from_text,
            "score": filtering.ScoreCondition.from_text,
            "since": filtering.parse_time,
            "until": filtering.parse_time,
            "grep": str,
            "status": filtering.parse_status,
            "sort": filtering.SortOrder.from_text,
        }
        try:
            return parsers[option](text)
        except ValueError as error:
            # argparse would replace the message of a ValueError with a generic one.
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_value
