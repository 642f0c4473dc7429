import contextlib
import threading

import pytest

from relay._ui.api import StoreApi
from relay._ui.server import UiServer
from tests.formats.html.conftest import browser as browser


@contextlib.contextmanager
def serve_store(path):
    with contextlib.closing(StoreApi(path)) as api, UiServer(api, path.name, 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / ".relay"


@pytest.fixture
def server(store_path):
    """A server that starts before its store exists."""
    with serve_store(store_path) as server:
        yield server
