import subprocess
import sys

import pytest

from tests.nats_server import NatsServer


@pytest.fixture
def nats_server(tmp_path):
    with NatsServer(tmp_path / "nats") as server:
        yield server


@pytest.fixture
def start_collector(tmp_path):
    processes = []

    def start_process(url, *options):
        command = [sys.executable, "-m", "relay", "collect", url, "-o", tmp_path / "out", *options]
        processes.append(subprocess.Popen(command))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()
