"""The ``relay collect`` command."""

import argparse
import asyncio
import signal
import ssl
from pathlib import Path
from typing import Any

from relay._cli.reporting import print_error
from relay._redaction.redactor import get_default_redactor
from relay._subscribers.nats.collector import Collector
from relay._subscribers.nats.connection import StreamAddress
from relay._subscribers.nats.maintenance import StoreMaintainer


def main(options: argparse.Namespace) -> None:
    try:
        address = StreamAddress(
            url=options.url,
            stream=options.stream,
            partitions=options.partitions,
            replicas=options.replicas,
            connect_options=_build_connect_options(options),
        )
    except ValueError as error:
        options.parser.error(str(error))
    maintainer = StoreMaintainer(
        Path(options.output).absolute(),
        writes_atif=not options.no_atif,
        max_bytes=options.max_bytes,
        max_age=options.max_age,
        report_error=_report_error,
    )
    collector = Collector(address, options.shard, maintainer, _report_error)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: setattr(collector, "should_stop", True))
    asyncio.run(collector.collect_events(drain=options.drain))


def _report_error(message: str) -> None:
    print_error(get_default_redactor().redact_message(message))


def _build_connect_options(options: argparse.Namespace) -> dict[str, Any]:
    connect_options: dict[str, Any] = {}
    for path in filter(None, (options.creds, options.tls_ca, options.tls_cert, options.tls_key)):
        Path(path).stat()  # Otherwise a missing file would be reported as a connection failure.
    if options.creds:
        connect_options["user_credentials"] = options.creds
    if options.tls_ca or options.tls_cert:
        connect_options["tls"] = context = ssl.create_default_context(cafile=options.tls_ca)
        if options.tls_cert:
            context.load_cert_chain(options.tls_cert, options.tls_key)
    return connect_options
