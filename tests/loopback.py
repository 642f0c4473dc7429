"""The base classes of the tests' HTTP servers."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class SilentHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


class LoopbackServer(ThreadingHTTPServer):
    """Serves on a free loopback port, from its creation until its `with` block ends."""

    def __init__(self, handler_class, poll_interval=0.01):
        super().__init__(("127.0.0.1", 0), handler_class)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[poll_interval], daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # Tests disconnect during a stream deliberately.

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()
