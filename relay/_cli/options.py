"""Declares every command and its options."""

import argparse

import relay
from relay._cli import argument_types
from relay._cli.selection import add_filter_options


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="relay", description="A flight recorder for agents.")
    parser.add_argument("--version", action="version", version=f"relay {relay.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_options, summary in (
        ("run", _add_run_options, "record a Python script or any command, unmodified"),
        ("gateway", _add_gateway_options, "record or replay the calls of other programs"),
        ("convert", _add_convert_options, "convert runs to trajectories, a log or a data set"),
        ("validate", _add_validate_options, "validate ATOF logs and ATIF trajectories"),
        ("show", _add_show_options, "print each run's span tree or conversation"),
        ("diff", _add_diff_options, "show where two runs diverge; exit 0 if they are equivalent"),
        ("compare", _add_compare_options, "say whether an experiment is better than a baseline"),
        ("tail", _add_tail_options, "follow a store or logs while other processes write them"),
        ("stats", _add_stats_options, "summarize calls, latency, tokens and cost"),
        ("view", _add_view_options, "open runs as one HTML page"),
        ("import", _add_import_options, "add logs, trajectories or stores to a store"),
        ("delete", _add_delete_options, "erase the selected runs from a store"),
        ("ui", _add_ui_options, "browse a store in the browser, with live updates"),
        ("collect", _add_collect_options, "write events from NATS JetStream to a store"),
    ):
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = subparsers.add_parser(name, help=summary, description=description)
        subparser.set_defaults(parser=subparser)
        add_options(subparser)
    return parser


def _add_input_files(parser: argparse.ArgumentParser) -> None:
    help_text = "stores, logs, trajectories or directories; - is stdin (default: .relay)"
    parser.add_argument("files", nargs="*", default=[".relay"], metavar="PATH", help=help_text)


def _add_reader_options(parser: argparse.ArgumentParser, *, has_two_sides: bool = False) -> None:
    add_filter_options(parser, has_two_sides=has_two_sides)
    parser.add_argument("--strict", action="store_true", help="fail on an invalid line")
    _add_redaction_and_price_options(parser)


def _add_redaction_and_price_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-redact", action="store_true", help="do not redact credentials")
    _add_price_option(parser)


def _add_price_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prices", metavar="FILE", help="a JSON file of custom model prices")


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "relay run [OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGS ...]"
    _add_recording_options(parser)
    add_argument = parser.add_argument
    add_argument(
        "--subprocesses", action="store_true", help="record a Python script's subprocesses too"
    )
    add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    add_argument(
        "script", nargs=argparse.REMAINDER, help="the script or the command, and its arguments"
    )


def _add_gateway_options(parser: argparse.ArgumentParser) -> None:
    help_text = "the loopback port to listen on (default: any free port)"
    parser.add_argument(
        "--port", type=argument_types.parse_port, default=0, metavar="N", help=help_text
    )
    _add_recording_options(parser)


def _add_recording_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "-o",
        "--output",
        metavar="STORE|LOG",
        help="a store directory or a log file (default: .relay, unless --atif or --replay)",
    )
    add_argument("--atif", metavar="DIR", help="write each run's trajectory to this directory")
    add_argument("--console", action="store_true", help="show the runs on standard error")
    add_argument(
        "--replay",
        action="append",
        metavar="STORE|LOG",
        help="replay model responses from this store or log",
    )
    add_argument(
        "--replay-tools", action="store_true", help="replay the results of decorated tools too"
    )
    add_argument(
        "--live-on-miss", action="store_true", help="send model calls that are not in the log"
    )
    add_argument(
        "--live-on-tool-miss", action="store_true", help="run tool calls that are not in the log"
    )
    add_argument(
        "--ignore", action="append", metavar="REGEX", help="text to ignore when matching requests"
    )
    add_argument(
        "--max-cost",
        type=argument_types.parse_cost,
        metavar="DOLLARS",
        help="refuse model calls once all processes together have spent this much",
    )
    add_argument(
        "--max-calls",
        type=argument_types.parse_count,
        metavar="N",
        help="refuse model calls once all processes together have made this many",
    )
    _add_price_option(parser)
    add_argument(
        "--upstream",
        type=argument_types.parse_upstream,
        action="append",
        metavar="NAME=URL",
        help="forward the calls made to $NAME_BASE_URL to this URL (repeatable)",
    )


def _add_convert_options(parser: argparse.ArgumentParser) -> None:
    _add_input_files(parser)
    _add_reader_options(parser)
    add_argument = parser.add_argument
    formats = "atif atif-v2 atof chat trl preference tokens rollouts table".split()
    add_argument("--to", choices=formats, help="the output format (default: atif)")
    add_argument(
        "-o", "--output", metavar="FILE|DIR/", help="a file, or a directory for one file per run"
    )
    add_argument(
        "--reward",
        metavar="SCORE",
        help="the score that ranks a preference pair (default: the only numeric score)",
    )
    add_argument(
        "--group", metavar="TAG", help="the tag that a preference pair shares (default: case)"
    )
    add_argument("--agent-name", metavar="NAME", help="the agent name in each trajectory")
    add_argument("--agent-version", metavar="VERSION", help="the agent version in each trajectory")
    add_argument("--session-id", metavar="ID", help="the session id in each trajectory")
    add_argument(
        "--observations",
        choices=("agent", "system"),
        default="agent",
        help="the source of the steps that contain tool results (default: agent)",
    )
    add_argument("--no-marks", action="store_true", help="omit marks")
    add_argument(
        "--raw-payloads", action="store_true", help="copy requests and responses into steps"
    )


def _add_validate_options(parser: argparse.ArgumentParser) -> None:
    _add_input_files(parser)
    parser.add_argument("--strict", action="store_true", help="treat warnings as errors")


def _add_show_options(parser: argparse.ArgumentParser) -> None:
    _add_input_files(parser)
    _add_reader_options(parser)
    add_argument = parser.add_argument
    add_argument(
        "-c", "--conversation", action="store_true", help="print every message, untruncated"
    )
    add_argument("-l", "--list", action="store_true", help="print one line per run")
    add_argument("--failures", action="store_true", help="only failed spans")
    add_argument(
        "--category", action="append", metavar="NAME", help="only this category (repeatable)"
    )


def _add_diff_options(parser: argparse.ArgumentParser) -> None:
    _add_reader_options(parser, has_two_sides=True)
    add_argument = parser.add_argument
    help_text = "the baseline: a store, a log, a trajectory or a directory (default: .relay)"
    add_argument("a", nargs="?", default=".relay", metavar="A", help=help_text)
    help_text = "the runs to compare with A (default: A, if --run is given twice)"
    add_argument("b", nargs="?", metavar="B", help=help_text)
    add_argument(
        "--view", action="store_true", help="open a side-by-side comparison in the browser"
    )
    add_argument(
        "-o", "--output", metavar="OUT.html", help="write the comparison page to this file"
    )


def _add_compare_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("baseline", metavar="BASELINE", help="the experiment tag before the change")
    add_argument("candidate", metavar="CANDIDATE", help="the experiment tag after the change")
    _add_input_files(parser)
    add_argument(
        "--fail-if-worse",
        action="append",
        default=[],
        metavar="SCORE",
        help="exit 1 if this score, or cost, tokens, seconds or errors, is worse (repeatable)",
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--markdown", action="store_true", help="print Markdown")
    _add_price_option(parser)


def _add_tail_options(parser: argparse.ArgumentParser) -> None:
    help_text = "stores, logs or trajectories; - is standard input (default: .relay)"
    parser.add_argument("files", nargs="*", metavar="PATH", help=help_text)
    parser.add_argument("--new", action="store_true", help="skip the existing events")
    _add_redaction_and_price_options(parser)


def _add_stats_options(parser: argparse.ArgumentParser) -> None:
    _add_input_files(parser)
    _add_reader_options(parser)
    parser.add_argument(
        "--by",
        type=argument_types.parse_grouping,
        action="append",
        metavar="run|model|tool|tag:KEY[,KEY]",
        help="group by this key (repeatable; default: run, model and tool)",
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--csv", action="store_true", help="print CSV")


def _add_view_options(parser: argparse.ArgumentParser) -> None:
    _add_input_files(parser)
    _add_reader_options(parser)
    help_text = "write the page to this file instead of opening it"
    parser.add_argument("-o", "--output", metavar="OUT.html", help=help_text)


def _add_import_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    help_text = "logs, trajectories, stores or directories; - is standard input"
    add_argument("files", nargs="+", metavar="PATH", help=help_text)
    add_argument(
        "-o", "--output", default=".relay", metavar="STORE", help="the store (default: .relay)"
    )
    add_argument("--strict", action="store_true", help="fail on an invalid line")
    add_argument("--no-redact", action="store_true", help="do not redact credentials")


def _add_delete_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "store", nargs="?", default=".relay", metavar="STORE", help="the store (default: .relay)"
    )
    add_filter_options(parser)
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask for confirmation")


def _add_ui_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "store", nargs="?", default=".relay", metavar="PATH", help="the store (default: .relay)"
    )
    help_text = "the loopback port to listen on (default: any free port)"
    add_argument("--port", type=argument_types.parse_port, default=0, metavar="N", help=help_text)
    add_argument("--no-browser", action="store_true", help="only print the URL")


def _add_collect_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("url", help="nats://host:port, or a comma-separated list of URLs")
    add_argument("-o", "--output", metavar="DIR", required=True, help="the store to write")
    add_argument("--stream", default="relay", help="the stream's name (default: relay)")
    add_argument(
        "--shard",
        type=argument_types.parse_shard,
        default=(1, 1),
        metavar="K/N",
        help="collect shard K of N",
    )
    for option, default, noun in (("--partitions", 16, "partition"), ("--replicas", 1, "replica")):
        help_text = f"the {noun} count of a new stream (default: {default})"
        add_argument(option, type=int, default=default, metavar="N", help=help_text)
    add_argument("--drain", action="store_true", help="exit when no messages are pending")
    add_argument("--no-atif", action="store_true", help="write no trajectories")
    help_text = "remove the oldest runs above this size, such as 50G"
    add_argument("--max-bytes", type=argument_types.parse_size, metavar="SIZE", help=help_text)
    help_text = "remove a run this long after its last event, such as 30d"
    add_argument("--max-age", type=argument_types.parse_age, metavar="AGE", help=help_text)
    add_argument("--creds", metavar="FILE", help="a NATS credentials file")
    add_argument("--tls-ca", metavar="FILE", help="the CA certificates that verify the server")
    add_argument("--tls-cert", metavar="FILE", help="the client certificate")
    add_argument("--tls-key", metavar="FILE", help="the private key of the client certificate")
