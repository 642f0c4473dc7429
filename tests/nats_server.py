"""A real nats-server on a loopback port, which can be killed and started again."""

import socket
import subprocess

from tests.support import find_executable, wait_until


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class NatsServer:
    def __init__(self, directory, *options):
        self.port = find_free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        server_options = ["-a", "127.0.0.1", "-p", str(self.port), "-sd", directory]
        self._command = [find_executable("nats-server"), "-js", *server_options, *options]

    def start(self):
        self._process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        wait_until(self._is_listening)
        return self

    def kill(self, *exc_info):
        self._process.kill()
        self._process.wait()

    __enter__, __exit__ = start, kill

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
