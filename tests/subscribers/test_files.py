"""File and command behaviour that differs on Windows."""

import json
import threading
import time

import relay
from tests.support import is_private, make_response, read_jsonl, record_llm_call, wait_until


def test_a_trajectory_open_in_a_reader_is_replaced_after_it_is_closed(tmp_path):
    path = tmp_path / "run.json"
    path.write_text("old")
    with relay.AtifExporter() as exporter, relay.agent("a"):
        pass
    writer = threading.Thread(target=exporter.write, args=[path])
    with path.open() as reader:
        writer.start()
        wait_until(lambda: not writer.is_alive() or list(tmp_path.glob(".relay-*")))
        assert reader.read() == "old"
    writer.join()
    assert json.loads(path.read_bytes())["agent"]["name"] == "a"
    assert list(tmp_path.iterdir()) == [path] and is_private(path)


def test_any_agent_name_produces_a_valid_file_name(tmp_path):
    names = ["CON", "nul.txt", 'a<b>:"c|d?*', "..\\up", "trailing. ", "東京"]
    with relay.AtifSink(tmp_path):
        for name in names:
            with relay.agent(name):
                pass
    assert sorted(run.name for run in relay.runs(tmp_path)) == sorted(names)


def test_commands_write_utf8_and_read_standard_input_unchanged(run_cli, tmp_path):
    with relay.JsonlSink(tmp_path / "é 東.jsonl"), relay.agent("東京"):
        record_llm_call("مرحبا\r\n\x1a", make_response("Grüße"))
    log = (tmp_path / "é 東.jsonl").read_bytes()
    assert b"\r" not in log
    assert "Grüße" in run_cli("show", "-c", "é 東.jsonl")[0]
    assert "東京" in run_cli("stats", "--csv", "-", stdin=log)[0]
    assert (
        json.loads(run_cli("convert", "-", stdin=log)[0])["steps"][0]["message"] == "مرحبا\r\n\x1a"
    )


def test_a_call_shorter_than_the_wall_clock_resolution_has_its_duration(captured_events):
    for _ in range(5):
        with relay.tool("brief"):
            deadline = time.perf_counter() + 0.002
            while time.perf_counter() < deadline:
                pass
    pairs = zip(captured_events.starts(), captured_events.ends(), strict=True)
    assert [end.micros - start.micros >= 1990 for start, end in pairs] == [True] * 5


def test_a_program_and_its_spawned_workers_share_a_log_and_a_trajectory(run_cli, tmp_path):
    (tmp_path / "agent.py").write_text(
        "import multiprocessing, relay\n"
        "def run_job(number):\n"
        "    with relay.tool('square', {'n': number}): pass\n"
        "if __name__ == '__main__':\n"
        "    with relay.agent('a'), multiprocessing.get_context('spawn').Pool(2) as pool:\n"
        "        pool.map(run_job, range(4))\n"
        "        pool.close(); pool.join()\n"
    )
    run_cli("run", "-o", "log", "--atif", "runs", "agent.py")
    assert sum(record["name"] == "square" for record in read_jsonl(tmp_path / "log")) == 8
    assert len(list((tmp_path / "runs").iterdir())) == 1
    assert [run.totals.tool_calls for run in relay.runs(tmp_path / "runs")] == [4]
