import gc
import logging
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import hypothesis
import pytest

import relay
from relay._cli.main import main
from tests.otlp_receiver import run_receiver
from tests.provider import Provider
from tests.warning_log import WarningLog

# Disable the telemetry of the libraries under test, and hide real API keys from them.
os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", DO_NOT_TRACK="1")
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
for _name in list(os.environ):
    if _name.startswith(
        ("OTEL_", "ANTHROPIC_", "GOOGLE_API", "GEMINI_", "OPENAI_API", "OPENAI_BASE")
    ):
        del os.environ[_name]

# A shell's background job ignores SIGINT, and the subprocesses that tests interrupt inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["pytester"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile("fuzz", max_examples=20_000, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

SAMPLES = Path(__file__).parents[2] / "shared" / "samples"

#: The marker of every test in a directory with one of these names.
DIRECTORY_MARKERS = {"html": "browser", "nats": "nats"}


def pytest_itemcollected(item):
    if marker := DIRECTORY_MARKERS.get(item.path.parent.name):
        item.add_marker(marker)


@pytest.fixture(scope="session", autouse=True)
def warning_log(tmp_path_factory):
    log = WarningLog(tmp_path_factory.mktemp("warnings") / "warnings.txt")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in log.get_environment().items():
            patch.setenv(name, value)
        yield log


@pytest.fixture(autouse=True)
def _fail_on_warnings(warning_log):
    """Fail a test if Relay raised a warning, in any thread or subprocess."""
    with warning_log.record_current_process():
        yield
    if messages := warning_log.pop_messages():
        pytest.fail("\n".join(["Relay raised warnings:", *dict.fromkeys(messages)]), pytrace=False)


@pytest.fixture
def pytester(pytester, monkeypatch):
    """Its subprocesses load only these plugins, since the SDKs' plugins take seconds to import."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p relay -p asyncio -p xdist -p sitecustomize")
    return pytester


class MessageCollector(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []
        self.is_expected = False

    def emit(self, record):
        self.messages.append(record.getMessage())


@pytest.fixture(autouse=True)
def _log_collector(_fail_on_warnings):
    """Fail a test if Relay logs an unexpected message, which is how it reports its errors."""
    from relay._bus import reporting
    from relay._redaction.known_secrets import known_secrets

    known_secrets.clear()
    reporting._topics.clear()
    handler = MessageCollector()
    logging.getLogger("relay").addHandler(handler)
    yield handler
    relay.flush(5)
    logging.getLogger("relay").removeHandler(handler)
    unexpected = [
        message
        for message in handler.messages
        if not handler.is_expected or "internally" in message
    ]
    assert not unexpected
    assert relay.current() is None


@pytest.fixture
def log_messages(_log_collector):
    """The messages that Relay logged. Requesting this fixture marks them as expected."""
    _log_collector.is_expected = True
    return _log_collector.messages


@pytest.fixture
def captured_events(relay_capture):
    return relay_capture


@pytest.fixture
def configure():
    yield relay.configure
    relay.configure(capture=True, redact=True, sigterm=True, vectors=False, sample=1)


@pytest.fixture
def samples_directory():
    if not SAMPLES.is_dir():
        pytest.skip(f"the samples directory {SAMPLES} does not exist")
    return SAMPLES


@pytest.fixture
def start_program(tmp_path):
    """A function that starts Python source as a script in ``tmp_path``."""
    processes = []

    def start_script(source, *arguments, **options):
        path = tmp_path / f"program_{len(processes)}.py"
        path.write_text("import relay\n" + textwrap.dedent(source))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, str(path), *map(str, arguments)]
        processes.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes | options))
        return processes[-1]

    yield start_script
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run_program(start_program):
    def run_script(source, *arguments, status=0, timeout=120, **options):
        process = start_program(source, *arguments, **options)
        stdout, stderr = process.communicate(timeout=timeout)
        assert process.returncode == status, stderr
        assert "internally" not in stderr
        return stdout, stderr

    return run_script


@pytest.fixture
def call_cli(tmp_path, monkeypatch, capfd):
    """Run a command in this process, in ``tmp_path``, and return its output and its errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYDANTIC_DISABLE_PLUGINS", "__all__")

    def call_command(*arguments, status=0):
        try:
            exit_status = main(list(map(str, arguments)))
        except SystemExit as error:
            exit_status = error.code
        stdout, stderr = capfd.readouterr()
        assert exit_status == status, stderr
        return stdout, stderr

    thresholds = gc.get_threshold()
    yield call_command
    gc.set_threshold(*thresholds)


@pytest.fixture
def run_cli(tmp_path):
    def run_command(*arguments, status=0, stdin=b""):
        command = [sys.executable, "-m", "relay", *map(str, arguments)]
        process = subprocess.run(
            command, cwd=tmp_path, input=stdin, capture_output=True, timeout=120
        )
        stdout, stderr = process.stdout.decode(), process.stderr.decode()
        assert process.returncode == status, stderr or stdout
        assert arguments[0] == "run" or "Traceback" not in stderr
        return stdout, stderr

    return run_command


@pytest.fixture(scope="session")
def quickstart(tmp_path_factory):
    """The quickstart's working directory and its ``CompletedProcess``."""
    directory = tmp_path_factory.mktemp("quickstart")
    script = Path(__file__).parents[1] / "examples" / "quickstart.py"
    process = subprocess.run(
        [sys.executable, script], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return directory, process


@pytest.fixture
def provider(monkeypatch):
    """A scripted model server, which the SDKs find through their environment variables."""
    with Provider() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.fixture
def otlp_receiver():
    with run_receiver() as server:
        yield server


@pytest.fixture
def instrumented(provider):
    with relay.instrument():
        yield
