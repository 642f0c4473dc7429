"""The ``relay ui`` command."""

import argparse
import contextlib
import sys
import threading
import webbrowser
from pathlib import Path

from relay._atof.problems import LogError
from relay._cli.reporting import print_error
from relay._store.layout import is_store
from relay._ui.api import StoreApi
from relay._ui.server import UiServer


def main(options: argparse.Namespace) -> None:
    path = Path(options.store).expanduser()
    if path.is_file():
        raise LogError(f"{path} is not a store; use relay view, or add it to one with relay import")
    # Each query waits for the GIL several times while another thread computes statistics.
    sys.setswitchinterval(0.0002)
    with contextlib.closing(StoreApi(path)) as api:
        try:
            server = UiServer(api, options.store, options.port)
        except OSError as error:
            raise OSError(f"cannot listen on port {options.port}: {error.strerror}") from None
        with server, contextlib.suppress(KeyboardInterrupt):
            print(server.url, flush=True)
            verb = "serving" if is_store(path) else "waiting for"
            print_error(f"{verb} the store {path}; press Ctrl+C to stop")
            if not options.no_browser:
                # A terminal browser does not return until it exits.
                launch_url = server.create_launch_url()
                threading.Thread(target=webbrowser.open, args=[launch_url], daemon=True).start()
            threading.Thread(target=api.warm_up, daemon=True).start()
            server.serve_forever()
