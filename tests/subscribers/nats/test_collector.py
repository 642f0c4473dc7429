"""Workers, a real NATS server and collectors."""

import base64
import collections
import json
import os
import re
import resource
import ssl
import subprocess

import nats
import pytest

import relay
from tests.nats_server import NatsServer
from tests.subscribers.nats.support import read_collected_events
from tests.support import (
    find_executable,
    make_response,
    record_llm_call,
    record_tool_call,
    summarize_steps,
    wait_until,
    walk_trajectories,
)

WORKER_PROGRAM = """
    import sys
    sink = relay.NatsSink(sys.argv[1]).register()
    for stage in range(5):
        for run in range(50):
            with relay.agent("run", "go"):
                for n in range(49):
                    with relay.tool("t", {"n": n}):
                        pass
        print(flush=True)
        input()
    assert relay.flush(100)
"""


def test_events_are_collected_exactly_once_across_server_and_collector_crashes(
    nats_server, start_collector, start_program, run_cli, tmp_path
):
    def get_log_size():
        return sum(path.stat().st_size for path in tmp_path.glob("out/*.zst"))

    def advance_workers():
        for worker in workers:
            worker.stdout.readline()
            print(file=worker.stdin, flush=True)

    collector = start_collector(nats_server.url)
    workers = [start_program(WORKER_PROGRAM, nats_server.url) for _ in range(4)]
    wait_until(get_log_size)
    advance_workers()
    nats_server.kill()
    advance_workers()
    previous_size = get_log_size()
    nats_server.start()
    advance_workers()
    wait_until(lambda: get_log_size() > previous_size)
    collector.kill()
    collector.wait()
    advance_workers()
    collector, previous_size = start_collector(nats_server.url), get_log_size()
    advance_workers()
    assert [worker.wait(120) for worker in workers] == [0] * 4
    wait_until(lambda: get_log_size() > previous_size)
    collector.terminate()
    assert collector.wait(60) == 0
    run_cli("collect", nats_server.url, "-o", "out", "--drain")

    events = collections.Counter(
        (event["uuid"], event["scope_category"]) for event in read_collected_events(tmp_path)
    )
    assert (len(events), set(events.values())) == (100_000, {1})
    trajectories = [
        json.loads(path.read_text()) for path in tmp_path.glob("out/trajectories/*.json")
    ]
    assert [
        len(trajectory["steps"][1]["observation"]["results"]) for trajectory in trajectories
    ] == [49] * 1000


def test_sharded_collectors_never_split_a_run(nats_server, run_cli, run_program, tmp_path):
    remote_program = """
        import json, sys
        relay.NatsSink(sys.argv[1]).register()
        for carrier in json.loads(sys.argv[2]):
            with relay.resume(carrier), relay.scope("request"), relay.agent("remote", "the task"):
                pass
    """
    carriers = []
    with relay.NatsSink(nats_server.url), relay.scope("service"):
        for n in range(30):
            with relay.agent("local"):
                record_llm_call(f"q{n}", make_response(None, ("c", "delegate", {})))
                with relay.tool("delegate", {}):
                    carriers.append(relay.inject())
    for _ in range(2):
        for shard in ("1/2", "2/2"):
            previous_count = len(read_collected_events(tmp_path))
            run_cli("collect", nats_server.url, "-o", "out", "--drain", "--shard", shard)
            assert len(read_collected_events(tmp_path)) > previous_count
        run_program(
            remote_program, nats_server.url.replace("127.0.0.1", "localhost"), json.dumps(carriers)
        )
        carriers = []
    trajectories = [json.loads(path.read_text()) for path in tmp_path.glob("out/trajectories/*")]
    assert [
        [member["agent"]["name"] for member in walk_trajectories(trajectory)]
        for trajectory in trajectories
    ] == [["local", "remote"]] * 30


def test_an_event_larger_than_the_servers_limit_is_collected(
    nats_server, start_collector, tmp_path
):
    random_text = os.urandom(3_000_000).hex()
    start_collector(nats_server.url)
    with relay.NatsSink(nats_server.url), relay.agent("big"):
        record_tool_call("t", None, random_text)
    (path,) = wait_until(lambda: list(tmp_path.glob("out/trajectories/*.json")))
    assert summarize_steps(json.loads(path.read_text())) == [("results", [random_text])]
    assert {
        path.stat().st_mode & 0o777 for path in tmp_path.glob("out/**/*") if path.is_file()
    } == {0o600}


def test_tls_and_password_authentication_are_supported(tmp_path, run_cli):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    openssl_arguments = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [
            find_executable("openssl"),
            *openssl_arguments.split(),
            "-keyout",
            key,
            "-out",
            certificate,
        ],
        check=True,
        capture_output=True,
    )
    options = [
        "--tls",
        "--tlscert",
        certificate,
        "--tlskey",
        key,
        "--user",
        "u",
        "--pass",
        "opensesame",
    ]
    with NatsServer(tmp_path / "nats", *options) as server:
        tls = ssl.create_default_context(cafile=certificate)
        with relay.NatsSink(
            server.url, connect={"tls": tls, "user": "u", "password": "opensesame"}
        ):
            relay.mark("m")
        command = ["-o", "out", "--drain", "--tls-ca", certificate]
        _, stderr = run_cli(
            "collect", server.url.replace("//", "//u:wrongword@"), *command, status=1
        )
        assert "Authorization" in stderr and "wrongword" not in stderr
        run_cli("collect", server.url.replace("//", "//u:opensesame@"), *command)
    assert [event["name"] for event in read_collected_events(tmp_path)] == ["m"]


def test_a_forked_subagent_stays_in_its_run(nats_server, run_program, run_cli, tmp_path):
    run_program(f"""
        import multiprocessing
        relay.NatsSink({nats_server.url!r}).register()
        with relay.agent("caller"):
            relay.flush()
            run_worker = relay.agent("worker")(lambda: "done")
            child = multiprocessing.get_context("fork").Process(target=run_worker)
            child.start()
            child.join()
    """)
    run_cli("collect", nats_server.url, "-o", "out", "--drain")
    (path,) = tmp_path.glob("out/trajectories/*")
    assert [
        member["agent"]["name"] for member in walk_trajectories(json.loads(path.read_text()))
    ] == [
        "caller",
        "worker",
    ]


def test_a_backlog_of_large_messages_causes_no_slow_consumer_error(tmp_path, run_cli):
    log = tmp_path / "server.log"
    with NatsServer(tmp_path / "nats", "--log", log) as server:
        with relay.NatsSink(server.url):
            for _ in range(150):
                # The text of a plain scope is not indexed, which would double the time.
                with relay.scope("screenshot") as scope:
                    scope.output = base64.b64encode(os.urandom(900_000)).decode()
        run_cli("collect", server.url, "-o", "out", "--drain", "--no-atif")
    assert len(read_collected_events(tmp_path)) == 300 and "Slow Consumer" not in log.read_text()


@pytest.mark.parametrize("retention", ["workqueue", "limits"])
async def test_an_existing_stream_is_used_with_its_own_limits(
    nats_server, run_cli, tmp_path, retention
):
    client = await nats.connect(nats_server.url)
    await client.jetstream().add_stream(
        name="relay", subjects=["relay.0"], retention=retention, max_msg_size=4096
    )
    await client.close()
    random_text = os.urandom(100_000).hex()
    async with relay.NatsSink(nats_server.url):
        relay.mark("large", random_text)
    run_cli("collect", nats_server.url, "-o", "out", "--drain")
    assert [event["data"] for event in read_collected_events(tmp_path)] == [{"input": random_text}]


def test_an_account_that_requires_max_bytes_is_supported(tmp_path, run_cli):
    limits = "{max_file: 100M, max_mem: 1M, max_bytes_required: true}"
    (tmp_path / "conf").write_text(
        f"accounts {{A {{jetstream {limits}, users: [{{user: u}}]}}}}\nno_auth_user: u"
    )
    with NatsServer(tmp_path / "nats", "-c", tmp_path / "conf") as server:
        with relay.NatsSink(server.url):
            relay.mark("m")
        run_cli("collect", server.url, "-o", "out", "--drain")
    assert [event["name"] for event in read_collected_events(tmp_path)] == ["m"]


@pytest.mark.parametrize("payload_size", [0, 100_000])
def test_a_collector_reports_a_full_disk_and_loses_no_events(
    nats_server, start_program, tmp_path, payload_size
):
    """The index reaches the file size limit first if payload_size is 0, and otherwise a segment."""
    source = """
        import resource, sys
        from relay._cli.main import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, resource.RLIM_INFINITY))
        sys.exit(main(["collect", sys.argv[1], "-o", "out", "--no-atif"]))
    """
    collector = start_program(source, nats_server.url)
    with relay.NatsSink(nats_server.url) as sink:
        for _ in range(2000 if not payload_size else 3):
            with relay.agent("a", os.urandom(payload_size).hex()):
                pass
    assert re.fullmatch(r"relay: .*; trying again\n", collector.stderr.readline())
    resource.prlimit(collector.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    wait_until(lambda: len(read_collected_events(tmp_path)) == sink.stats.delivered)
    collector.terminate()
    assert collector.wait(30) == 0 and "Traceback" not in collector.stderr.read()
    assert len(read_collected_events(tmp_path)) == sink.stats.delivered
