"""Programs that ignore the base URL variables. Every host is on loopback."""

import base64
import contextlib
import subprocess
from os import system
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import relay
from relay._gateway.commands import ACCOUNT_HOSTS
from relay._http import destinations
from relay._replay.subprocesses import add_child, cover_subprocesses
from tests.gateway.peers import CHAT_REQUEST, Client, ManualUpstream, post, serve_route
from tests.provider import Provider
from tests.support import find_executable, make_response, record_llm_call

SCRIPT_PATH = Path(__file__).with_name("direct.mjs")


@pytest.fixture(autouse=True)
def _make_localhost_a_provider(monkeypatch):
    """Make ``localhost`` a provider's host. ``127.0.0.1`` remains any other host."""
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setattr(destinations, "build_provider_host_pattern", lambda: r"\Alocalhost\Z")
    destinations._find_base_paths.cache_clear()
    yield
    destinations._find_base_paths.cache_clear()


@pytest.fixture
def upstream():
    with ManualUpstream() as server:
        yield server


def run_script(url, *client_names):
    command = [find_executable("node"), SCRIPT_PATH, url, *client_names]
    with cover_subprocesses():
        return subprocess.check_output(command, text=True, timeout=60).split()


def build_proxy_header(proxy_url, password=None):
    credentials = f"{urlsplit(proxy_url).username}:{password or urlsplit(proxy_url).password}"
    return f"proxy-authorization: Basic {base64.b64encode(credentials.encode()).decode()}"


def request_tunnel(proxy_url, port, host="127.0.0.1", password=None):
    client, header = Client(proxy_url), build_proxy_header(proxy_url, password)
    client.socket.sendall(f"CONNECT {host}:{port} HTTP/1.1\r\n{header}\r\n\r\n".encode())
    return client


@pytest.mark.system
def test_a_hard_coded_url_in_node_is_recorded_replayed_and_limited(captured_events):
    names = "fetch", "request", "ambiguous", "http"
    with Provider() as server:
        with relay.agent("agent"):
            assert run_script(server.url, *names) == ["200"] * 4
        (run,) = captured_events.runs
        assert run.totals.llm_calls == len(server.requests) == 4
        with pytest.raises(relay.ReplayError), relay.replay(run):
            assert run_script(server.url, *names, "fetch") == ["200"] * 4 + ["400"]
        with relay.budget(calls=1):
            assert run_script(server.url, "fetch", "http") == ["200", "400"]
        assert len(server.requests) == 5


@pytest.mark.system
def test_other_requests_of_node_and_its_options_are_unchanged(upstream, monkeypatch):
    monkeypatch.setenv("NODE_OPTIONS", "--import data:text/javascript,console.log(1)")
    command = [find_executable("node"), SCRIPT_PATH, upstream.url, "other"]
    with cover_subprocesses(), subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        connection, lines, _ = upstream.accept_request()
        connection.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
        assert process.stdout.read().split() == [b"1", b"204"]
    assert "connection: keep-alive" in lines  # The gateway would have removed it.


@pytest.mark.system
def test_node_gets_its_connection_error_and_reaches_its_own_server():
    assert run_script("", "unreachable") == ["ECONNREFUSED"]
    with relay.budget(calls=0):
        assert run_script("", "ownServer") == ["/v1/chat/completions"]


@pytest.mark.system
def test_a_redirected_response_in_node_has_the_final_url(upstream):
    command = [find_executable("node"), SCRIPT_PATH, upstream.url, "redirected"]
    with Provider() as server, cover_subprocesses():
        url = f"{server.url}/v1/chat/completions?a=1"
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            head = f"HTTP/1.1 307 Moved\r\nlocation: {url}\r\ncontent-length: 0\r\n\r\n"
            upstream.accept_request()[0].sendall(head.encode())
            assert process.stdout.read().strip() == url


@pytest.mark.system
def test_a_base_url_in_a_dotenv_file_is_used_and_recorded(tmp_path, monkeypatch, captured_events):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_BASE", "http://127.0.0.1:0")  # It replaces the default URL.
    program = """fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`,
        { method: "POST", body: '{"model": "m", "messages": [{"role": "user"}]}' })"""
    command = [find_executable("node"), "--env-file=.env", "-e", program]
    with Provider() as server, relay.agent("agent"), cover_subprocesses():
        (tmp_path / ".env").write_text(f'OPENAI_BASE_URL="{server.url}/v1"\n')
        subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    assert captured_events.runs[0].totals.llm_calls == len(server.requests) == 1


@pytest.mark.system
def test_a_socket_of_node_to_a_provider_is_reported_or_refused(
    upstream, log_messages, captured_events
):
    url = f"http://localhost:{upstream.port}"
    with relay.agent("agent"):
        assert run_script(url, "socket") == ["connected"]
    assert "connected to localhost directly" in str(captured_events.runs[0].unrecorded)
    assert "connected to localhost directly" in str(log_messages)
    with relay.budget(calls=9):
        assert run_script(url, "socket") == ["failed"]


@pytest.mark.system
def test_a_replay_refuses_the_https_connection_of_any_program(upstream, provider, captured_events):
    record_llm_call("Go", make_response("Done"))
    command = [find_executable("curl"), "-sS", "-m", "20", f"https://localhost:{upstream.port}"]
    with pytest.raises(relay.ReplayError, match="CONNECT localhost"):
        with relay.replay(captured_events.runs[0]):
            assert "400" in subprocess.run(command, capture_output=True, text=True).stderr
    with cover_subprocesses():
        assert b"https_proxy" not in subprocess.check_output(["env"])


@pytest.mark.parametrize("has_own_proxy", [False, True])
def test_a_tunnel_to_another_host_carries_exact_bytes(upstream, has_own_proxy):
    environment = {"HTTPS_PROXY": upstream.url} if has_own_proxy else {}
    with relay.budget(calls=0), serve_route() as route:
        with request_tunnel(route.enable_proxy(environment), upstream.port) as client:
            if has_own_proxy:
                connection, lines, _ = upstream.accept_request()
                assert lines[0] == f"CONNECT 127.0.0.1:{upstream.port} HTTP/1.1"
                connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                connection = upstream.accept_connection()
            assert client.socket.recv(1024).startswith(b"HTTP/1.1 200")
            client.socket.sendall(b"\x16\x03")
            assert connection.recv(1024) == b"\x16\x03"
            connection.sendall(b"\x17\x03")
            connection.close()
            assert client.read() == b"\x17\x03"


def test_a_proxy_request_with_an_absolute_url_is_limited(provider):
    with relay.budget(calls=1), serve_route() as route:
        proxy_url = route.enable_proxy({})
        for expected_status in (200, 400):
            with Client(proxy_url) as client:
                url, header = f"{provider.url}/v1/chat/completions", build_proxy_header(proxy_url)
                client.send_request(url, CHAT_REQUEST, header)
                response = client.read_response()
                assert (response.status, bool(response.read())) == (expected_status, True)
    assert len(provider.requests) == 1


def test_a_proxy_request_with_an_absolute_url_uses_the_original_proxy(upstream):
    with serve_route() as route:
        proxy_url = route.enable_proxy({"HTTPS_PROXY": upstream.url})
        with Client(proxy_url) as client:
            client.send_request("http://127.0.0.1:2/a", b"", build_proxy_header(proxy_url))
            assert upstream.accept_request()[1][0] == "POST http://127.0.0.1:2/a HTTP/1.1"


def test_a_client_of_the_proxy_follows_a_redirect_without_sending_the_token(upstream):
    with relay.budget(calls=9), serve_route() as route:
        route.add_upstream("local", upstream.url)
        proxy_url, path = route.enable_proxy({}), "/old"
        for expected_path in ("/old", "/new"):
            with Client(proxy_url) as client:
                header = build_proxy_header(proxy_url)
                client.socket.sendall(
                    f"GET {upstream.url}{path} HTTP/1.1\r\n{header}\r\n\r\n".encode()
                )
                connection, lines, _ = upstream.accept_request()
                assert lines[0] == f"GET {expected_path} HTTP/1.1"
                connection.sendall(
                    b"HTTP/1.0 302 Found\r\nlocation: /new\r\ncontent-length: 0\r\n\r\n"
                )
                path = client.read_response().headers["location"]


@pytest.mark.system
def test_a_hard_coded_http_url_is_limited_and_other_requests_pass(provider, upstream, monkeypatch):
    curl = [find_executable("curl"), "-sS", "-m", "20"]
    call = [*curl, "-w%{http_code}", "-o/dev/null", f"{provider.url}/v1/chat/completions"]
    call += ["-d", '{"model": "m", "messages": [{"role": "user", "content": "a"}]}']
    with relay.budget(calls=1), cover_subprocesses():
        assert [subprocess.check_output(call) for _ in "ab"] == [b"200", b"400"]
        command = [*curl, "-i", "--path-as-is", "-HHost: a", "-dbody", f"{upstream.url}/a/../b"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            connection, lines, body = upstream.accept_request()
            assert (lines[:2], body) == (["POST /a/../b HTTP/1.1", "Host: a"], b"body")
            head = b"HTTP/1.1 302 Found\r\nlocation: /c\r\ncontent-length: 1\r\n"
            connection.sendall(head + b"\r\nd")
            assert process.stdout.read() == head + b"Connection: close\r\n\r\nd"
        assert subprocess.call([*curl, "http://127.0.0.1:2"], stderr=subprocess.DEVNULL)
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (b"HTTP/1.1 200 OK\r\n\r\na", b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\na"),
        (
            b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 OK\r\nconnection: keep-alive\r\n\r\n",
            b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 OK\r\nConnection: close\r\n\r\n",
        ),
        (b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\n\r\na", None),
    ],
)
def test_a_proxied_response_announces_that_its_connection_closes(upstream, response, expected):
    with relay.budget(calls=0), serve_route() as route:
        proxy_url = route.enable_proxy({})
        with Client(proxy_url) as client:
            head = f"GET {upstream.url}/a HTTP/1.1\r\n{build_proxy_header(proxy_url)}\r\n\r\n"
            client.socket.sendall(head.encode())
            connection = upstream.accept_request()[0]
            connection.sendall(response)
            connection.close()
            assert client.read() == (expected or response)


@pytest.mark.parametrize("method", ["CONNECT", "GET"])
def test_other_traffic_still_uses_a_socks_proxy(upstream, method):
    environment = {"ALL_PROXY": f"socks5h://user:p%40@127.0.0.1:{upstream.port}"}
    with relay.budget(calls=0), serve_route() as route:
        proxy_url = route.enable_proxy(environment)
        target = "a.test:80" if method == "CONNECT" else "http://a.test/b"
        with Client(proxy_url) as client:
            head = f"{method} {target} HTTP/1.1\r\n{build_proxy_header(proxy_url)}\r\n\r\n"
            client.socket.sendall(head.encode())
            connection = upstream.accept_connection()
            for expected, reply in (
                (b"\5\2\0\2", b"\5\2"),
                (b"\1\4user\2p@", b"\1\0"),
                (b"\5\1\0\3\6a.test\0\x50", b"\5\0\0\1" + bytes(6)),
            ):
                assert connection.recv(1024) == expected
                connection.sendall(reply)
            if method == "GET":
                assert connection.recv(1024).startswith(b"GET /b HTTP/1.1\r\nHost: a.test\r\n")
            connection.sendall(b"data")
            connection.close()
            assert client.read().endswith(b"data")


def test_the_gateway_is_not_an_open_proxy(upstream):
    with relay.budget(calls=9), serve_route() as route:
        origin_url = route.get_base_url(upstream.url)
        assert post(origin_url, "/inbox").status == 403
        token = urlsplit(origin_url).path.split("/")[1]
        with request_tunnel(origin_url, upstream.port, password=token) as client:
            assert client.read_response().status == 403
        proxy_url = route.enable_proxy({})
        with request_tunnel(proxy_url, upstream.port, password="incorrect") as client:
            assert client.read_response().status == 407
        with request_tunnel(proxy_url, upstream.port, "localhost") as client:
            assert b"the budget cannot be enforced" in client.read_response().read()


def test_a_coding_agent_may_reach_the_host_of_its_account(upstream, monkeypatch):
    monkeypatch.setitem(ACCOUNT_HOSTS, "codex", "localhost")
    with relay.budget(calls=0), contextlib.closing(child := add_child()):
        child.configure_arguments(["codex"])
        with request_tunnel(child.environment["https_proxy"], upstream.port, "localhost") as client:
            assert client.socket.recv(1024).startswith(b"HTTP/1.1 200")


@pytest.mark.system
def test_only_a_configured_codex_has_its_home_under_a_limit(tmp_path, monkeypatch):
    (path := tmp_path / "codex").write_text('#!/bin/sh\ntest -d "$CODEX_HOME"\n')
    path.chmod(0o700)
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    commands = [path], ["sh", "-c", "codex"], ["sh", "-c", path]
    with relay.budget(calls=0), cover_subprocesses():
        assert list(map(subprocess.call, commands)) == [0, 0, 1]
        assert subprocess.check_output("set -- $CODEX_HOME; echo $#", shell=True) == b"1\n"
    with cover_subprocesses():
        assert subprocess.call(commands[-1]) == 0


@pytest.mark.system
def test_a_codex_that_a_shell_starts_by_its_path_is_reported(tmp_path, log_messages):
    (path := tmp_path / "codex").write_text('#!/bin/sh\nmkdir "$CODEX_ROLLOUT_TRACE_ROOT"\n')
    path.chmod(0o700)
    for command, is_reported in (([path], False), (["sh", "-c", path], True)):
        with cover_subprocesses():
            subprocess.call(command, stderr=subprocess.DEVNULL)
        assert ("started Codex by its path" in str(log_messages)) == is_reported


@pytest.mark.system
def test_a_function_that_was_imported_from_os_is_covered():
    command = 'test -n "$RELAY_GATEWAY"'
    with cover_subprocesses():
        assert system(command) == 0
    assert system(command) != 0
