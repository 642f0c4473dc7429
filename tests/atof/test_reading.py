"""Reading reencoded, compressed and corrupt logs, and validating logs and trajectories."""

import codecs
import copy
import datetime
import gzip
import io
import json
import random
import re
import subprocess

import attrs
import orjson
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import relay
from relay._atof.history import HistoryParser
from relay._atof.splitting import LineSplitter
from tests.support import find_executable, read_jsonl

allow_shared_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def clean_log(quickstart):
    return (quickstart[0] / "quickstart.jsonl").read_bytes()


def convert_timestamps(log):
    def convert_timestamp(index, record):
        timestamp = datetime.datetime.fromisoformat(record["timestamp"])
        micros = (
            timestamp - datetime.datetime.fromtimestamp(0, datetime.UTC)
        ) // datetime.timedelta(microseconds=1)
        zone = datetime.timezone(datetime.timedelta(hours=-index % 11, minutes=30))
        return record | {
            "timestamp": timestamp.astimezone(zone).isoformat() if index % 2 else micros
        }

    return "\n".join(
        json.dumps(convert_timestamp(*indexed_record))
        for indexed_record in enumerate(map(json.loads, log.splitlines()))
    ).encode()


def strip_timestamps(trajectory):
    """Remove timestamp strings, which keep their input format. ``invocation`` has the numbers."""
    return re.sub(r'"timestamp": "[^"]+"', "", json.dumps(trajectory))


def compress_with_maximum_window(log):
    command = [find_executable("zstd"), "--long=31"]
    return subprocess.run(command, input=log, capture_output=True, check=True).stdout


def shuffle_lines(log):
    return b"\n".join(random.Random(1).sample(log.splitlines(), log.count(b"\n")))


def parse_lines(log):
    return [json.loads(line) for line in log.splitlines()]


def dump_separately(log, separator="\n", **options):
    return separator.join(json.dumps(record, **options) for record in parse_lines(log)).encode()


@pytest.mark.parametrize(
    "transform",
    [
        lambda log: [codecs.BOM_UTF8 + log.replace(b"\n", b"\r\n\r\n").rstrip()],
        lambda log: [shuffle_lines(log) + b"\n" + log],
        lambda log: [convert_timestamps(log)],
        lambda log: [b"", *(b"\n".join(log.splitlines()[n::2]) for n in (1, 0)), log],
        lambda log: [dump_separately(log, indent=2)],
        lambda log: [dump_separately(log, indent=0).replace(b"\n", b"\r\n") + b"\n" + log],
        lambda log: [dump_separately(log, separator="")],
        lambda log: [dump_separately(log, separator="") + b"\n"],
        lambda log: [log.replace(b"\n", b"", 1)],
        lambda log: [dump_separately(log, separator="\n\x1e")],
        lambda log: [json.dumps(parse_lines(log)).encode()],
        lambda log: [json.dumps(parse_lines(log), indent="\t").encode()],
        lambda log: [b"[\n" + b",\n".join(log.splitlines()) + b"\n]\n"],
        lambda log: [gzip.compress(log)],
        pytest.param(lambda log: [compress_with_maximum_window(log)], marks=pytest.mark.system),
        lambda log: [zstandard.compress(log[:999]) + zstandard.compress(log[999:])],
    ],
)
def test_reencoded_reordered_and_compressed_logs_read_like_the_original(
    clean_log, tmp_path, transform
):
    (tmp_path / "clean").write_bytes(clean_log)
    paths = []
    for index, content in enumerate(transform(clean_log)):
        paths.append(tmp_path / f"{index}.jsonl")
        paths[-1].write_bytes(content)
    assert len(list(relay.read(*paths, strict=True))) == 24
    actual, expected = (
        relay.to_atif(relay.read(*log_paths, strict=True))
        for log_paths in (paths, [tmp_path / "clean"])
    )
    assert strip_timestamps(actual) == strip_timestamps(expected)


def test_invalid_lines_are_reported_and_valid_lines_are_converted(clean_log, tmp_path, run_cli):
    first, second, *remaining_lines = clean_log.splitlines()
    corrupt_lines = [
        b'"torn',
        first,
        b"\xff\xfe",
        second,
        second.replace(b'"uuid":"', b'"uuid":1,"x":"'),
        *remaining_lines,
    ]
    (tmp_path / "log").write_bytes(b"\n".join(corrupt_lines))
    stdout, stderr = run_cli("convert", "log")
    assert json.loads(stdout) == json.loads(run_cli("convert", "-", stdin=clean_log)[0])
    assert [line.split(": ")[1] for line in stderr.splitlines()] == ["log:1", "log:3", "log:5"]
    assert "uuid: expected a string" in stderr
    assert run_cli("convert", "--strict", "log", status=1)[0] == ""


def record_tool_log(path, output):
    with relay.JsonlSink(path), relay.agent("planner"), relay.tool("measure") as call:
        call.output = output
    return path.read_bytes()


def get_tool_output(path):
    (run,) = relay.runs(path, strict=True)
    return run.spans[0].children[0].output


@pytest.mark.parametrize("indent", [None, 2])
def test_nonfinite_numbers_are_read_as_relay_records_them(tmp_path, indent):
    output = {"values": [float("nan"), float("inf"), float("-inf"), "NaN"]}
    records = parse_lines(record_tool_log(tmp_path / "clean", output))
    records[2]["data"] = output | {"text": "a\ud800"}
    (tmp_path / "saved").write_text("".join(json.dumps(r, indent=indent) + "\n" for r in records))
    expected = get_tool_output(tmp_path / "clean") | {"text": "a\ufffd"}
    assert get_tool_output(tmp_path / "saved") == expected


def test_a_large_indented_event_is_read_and_redacted(tmp_path):
    records = parse_lines(record_tool_log(tmp_path / "log", {}))
    rows = list(range(100_000))
    records[2]["data"] = {"steps": rows, "header": {"name": "password", "value": "x7Kq2mVp9Lw4"}}
    saved_text = "".join(json.dumps(record, indent=2, sort_keys=True) for record in records)
    (tmp_path / "log").write_text(saved_text)
    header = {"name": "password", "value": "[REDACTED]"}
    assert get_tool_output(tmp_path / "log") == {"steps": rows, "header": header}


def test_a_corrupt_indented_event_is_reported_once_at_its_first_line(clean_log, tmp_path):
    texts = [json.dumps(record, indent=2) for record in parse_lines(clean_log)]
    texts[1] = texts[1].replace('"name":', '"name"')
    (tmp_path / "log").write_text("\n".join(texts))
    problems = []
    assert len(list(relay.read(tmp_path / "log", on_problem=problems.append))) == len(texts) - 1
    assert [problem.place for problem in problems] == [texts[0].count("\n") + 2]


def test_a_log_that_has_integers_for_whole_floats_is_replayed(tmp_path):
    @relay.tool
    def scale(factor, label):
        return next(results)

    results = iter(["first", "second", "live"])
    with relay.JsonlSink(tmp_path / "log"):
        scale(2.0, "v1.0")
        scale(2.0, "v1")
    (tmp_path / "log").write_text((tmp_path / "log").read_text().replace(":2.0,", ":2,"))
    with relay.replay(tmp_path / "log", tools=True):
        assert [scale(2.0, "v1"), scale(2.0, "v1.0")] == ["second", "first"]


def test_validate_warns_of_a_log_that_is_not_json_lines(clean_log, run_cli):
    stdout, _ = run_cli("validate", "-", stdin=json.dumps(parse_lines(clean_log)).encode())
    assert "not standard JSON Lines" in stdout and "valid, 1 warning" in stdout


def test_the_events_after_an_oversized_line_are_read(clean_log, tmp_path, monkeypatch):
    monkeypatch.setattr("relay._atof.splitting.MAX_LINE_BYTES", 1 << 19)
    first, remainder = clean_log.split(b"\n", 1)
    (tmp_path / "log").write_bytes(b"\n".join([first, b"a" * (1 << 20), remainder]))
    problems = []
    assert len(list(relay.read(tmp_path / "log", on_problem=problems.append))) == 24
    (problem,) = problems
    assert problem.place == 2 and "longer than the limit" in problem.message


def test_blank_lines_are_counted_but_not_parsed(clean_log, tmp_path):
    (tmp_path / "log").write_bytes(zstandard.compress(b"\n" * 10**7 + clean_log + b"torn"))
    problems = []
    (run,) = relay.runs(tmp_path / "log", on_problem=problems.append)
    assert run.is_complete and [problem.place for problem in problems] == [10**7 + 25]


@pytest.mark.stress
@pytest.mark.parametrize(
    ("filler", "message"),
    [(b" \r\n\n", "blank lines"), (b"aaaa", "oversized lines"), (b"abc\n", "consecutive lines")],
)
def test_a_small_file_that_expands_to_no_events_is_rejected(clean_log, tmp_path, filler, message):
    frames = zstandard.compress(clean_log) + zstandard.compress(filler * (1 << 22)) * 1000
    (tmp_path / "log").write_bytes(frames)
    with pytest.raises(relay.LogError, match=message):
        list(relay.runs(tmp_path / "log"))


def test_tail_reports_a_missing_file_in_one_line(run_cli):
    (line,) = run_cli("tail", "missing.jsonl", status=1)[1].splitlines()
    assert "missing.jsonl" in line


def test_an_unrecognized_category_converts_like_unknown(tmp_path):
    with relay.JsonlSink(tmp_path / "log"), relay.scope("plan", category="unknown") as scope:
        scope.output = {"route": "train"}
    log = (tmp_path / "log").read_bytes()
    (tmp_path / "newer").write_bytes(log.replace(b'"unknown"', b'"planner"'))
    (expected,), (actual,) = relay.runs(tmp_path / "log"), relay.runs(tmp_path / "newer")
    assert actual.trajectory() == expected.trajectory()
    assert actual.spans[0].category == "planner"


def test_a_truncated_gzip_file_yields_its_complete_events(clean_log, tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(clean_log)[:-200])
    problems = []
    assert len(list(relay.read(tmp_path / "log.gz", on_problem=problems.append))) > 5
    assert "truncated" in problems[0].message


@pytest.mark.parametrize(
    ("make_content", "expected_message"),
    [
        (lambda log, _: log.replace(b'"0.1"', b'"1.0"'), "version 1.0"),
        (lambda log, _: b"a,b\n1,2\n" * 100_000, "not an ATOF log"),
        (lambda log, _: b'{"level": "info"}\n', "no atof_version"),
        (lambda log, _: log.decode().encode("utf-16"), "UTF-16"),
        (lambda *_: b"[1, 2]", "not an ATOF log"),
        (lambda _, trajectory: trajectory[:-99], "not valid JSON"),
        (lambda *_: b"\n", "empty"),
    ],
)
def test_input_that_is_not_a_log_is_rejected_with_the_cause(
    clean_log, quickstart, tmp_path, run_cli, make_content, expected_message
):
    (tmp_path / "input").write_bytes(
        make_content(clean_log, (quickstart[0] / "quickstart.json").read_bytes())
    )
    stdout, stderr = run_cli("convert", "input", "-o", "out.json", status=1)
    assert expected_message in stderr and len(stderr.splitlines()) == 1
    assert not stdout and not (tmp_path / "out.json").exists()


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.just(2**70)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3)
    ),
    max_leaves=5,
)
json_objects = st.none() | st.dictionaries(st.text(), json_values, max_size=3)
event_records = st.builds(
    lambda kind_fields, known_fields, unknown_fields: unknown_fields | known_fields | kind_fields,
    st.just({"kind": "mark"})
    | st.fixed_dictionaries(
        {
            "kind": st.just("scope"),
            "scope_category": st.sampled_from(["start", "end"]),
            "attributes": st.sets(st.text()).map(sorted),
        }
    ),
    st.fixed_dictionaries(
        {
            "atof_version": st.sampled_from(["0.1", "0.9"]),
            "uuid": st.uuids().map(str),
            "name": st.text(),
            "timestamp": st.integers(0, 2**52) | st.just("2026-01-02T03:04:05.123456789+05:30"),
        },
        optional={
            "category": st.text(),
            "data": json_values,
            "metadata": json_objects,
            "category_profile": json_objects,
        },
    ),
    st.dictionaries(st.sampled_from(["extra", "status", "_line", "x.y"]), json_values),
)


@allow_shared_tmp_path
@given(event_records)
def test_reading_and_serializing_an_event_is_lossless(tmp_path, record):
    (tmp_path / "log").write_text(json.dumps(record))
    (event,) = relay.read(tmp_path / "log", strict=True)
    assert json.loads(event.to_json()) == record
    changed = json.loads(attrs.evolve(event, name="other").to_json())
    assert changed.keys() >= record.keys() and changed["name"] == "other"


@allow_shared_tmp_path
@given(st.data())
def test_a_corrupt_log_never_crashes_a_command(clean_log, tmp_path, data):
    from relay._cli.main import main

    corrupt_log = bytearray(clean_log)
    insertions = st.binary(max_size=3) | st.sampled_from(
        [b"null", b'"', b"\n", b"[]", b'":7,"', b'":[],"']
    )
    for _ in range(data.draw(st.integers(1, 4))):
        offset = data.draw(st.integers(0, len(corrupt_log)))
        corrupt_log[offset : offset + data.draw(st.integers(0, 12))] = data.draw(insertions)
    events = [json.loads(line) for line in clean_log.splitlines()]
    for _ in range(data.draw(st.integers(0, 3))):
        corrupt_event = data.draw(st.sampled_from(events))
        corrupt_event[data.draw(st.sampled_from(sorted(corrupt_event)))] = data.draw(json_values)
    (tmp_path / "log").write_bytes(
        data.draw(st.sampled_from([corrupt_log, "\n".join(map(json.dumps, events)).encode()]))
    )
    command = data.draw(
        st.sampled_from(["convert", "validate", "show", "show -c", "stats --csv", "view -o -"])
    )
    assert main([*command.split(), str(tmp_path / "log")]) in (0, 1)


@pytest.mark.parametrize(
    ("index", "overrides", "message"),
    [
        (0, {"attributes": ["remote", "parallel"]}, "log:1: attributes: the flags are not sorted"),
        (0, {"category": "custom"}, "log:1: category_profile.subtype: required"),
        (0, {"timestamp": "2026-01-01T00:00:00"}, "has no Z or UTC offset"),
        (0, {"data": "text"}, "log:1: data: expected an object, found a string"),
        (0, {"data_schema": {"name": "x"}}, "log:1: data_schema.version: required"),
        (0, {"uuid": "one"}, "log:24: the scope ends but never starts"),
        (23, {"name": "other"}, "log:24: name: differs from the start at log:1"),
        (23, {"timestamp": 5}, "log:24: timestamp: not later than the start"),
    ],
)
def test_validate_reports_each_invalid_log_field(
    quickstart, tmp_path, run_cli, index, overrides, message
):
    events = read_jsonl(quickstart[0] / "quickstart.jsonl")
    events[index] |= overrides
    (tmp_path / "log").write_text("\n".join(map(json.dumps, events)))
    assert message in run_cli("validate", "log", status=1)[0]


def test_a_run_that_was_killed_is_valid_with_a_warning(clean_log, run_cli):
    truncated_log = b"\n".join(clean_log.splitlines()[:-1])
    assert "warning: the scope never ends" in run_cli("validate", "-", stdin=truncated_log)[0]
    run_cli("validate", "--strict", "-", stdin=truncated_log, status=1)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("schema_version", "ATIF-v2.0", "expected ATIF-v1.0"),
        ("agent.version", "", "required non-empty"),
        ("steps[1].step_id", 7, "expected sequential 2"),
        ("steps[1].tool_calls", [], "only"),
        ("steps[1].timestamp", 5, "invalid ISO 8601"),
        ("steps[1].message", "key sk-" + "a1" * 20, "contains a credential"),
        ("steps[1]", {"step_id": 2, "source": "user", "message": "", "x": 1}, "Unexpected field"),
        ("steps[2].tool_calls[0].arguments", "{}", "required JSON object"),
        ("steps[2].observation.results[0].source_call_id", "zz", "'zz' not found"),
        (
            "steps[3].observation.results[0].subagent_trajectory_ref[0]",
            {"trajectory_id": "zz"},
            "not found in subagent_trajectories",
        ),
        ("subagent_trajectories[0].steps", [], "required non-empty array"),
        ("final_metrics.total_prompt_tokens", 1, "add up to"),
        (
            "steps[1].message",
            [{"type": "image", "source": {"media_type": "image/png", "path": "a.png"}}],
            "no such file",
        ),
    ],
)
def test_validate_reports_each_invalid_trajectory_field(
    quickstart, tmp_path, run_cli, path, value, message
):
    trajectory = container = copy.deepcopy(
        json.loads((quickstart[0] / "quickstart.json").read_text())
    )
    *parent_keys, last_key = (
        int(segment) if segment.isdigit() else segment
        for segment in path.replace("]", "").replace("[", ".").split(".")
    )
    for key in parent_keys:
        container = container[key]
    container[last_key] = value
    (tmp_path / "t.json").write_text(json.dumps(trajectory))
    is_warning = message == "add up to"
    stdout, _ = run_cli("validate", "t.json", status=0 if is_warning else 1)
    assert any(
        line.startswith(f"t.json:$.{path}") and message in line for line in stdout.splitlines()
    ), stdout


history_items = st.lists(
    st.sampled_from([1, 12, 1.5, -1, 1e22, "a", "a]", None, [], [1], {"input": [1]}]), max_size=4
)
line_templates = st.sampled_from(
    [
        '{"data":{"input":[PAD]}}',
        '{"data":{"messages":[PAD],"input":[1]}}',
        '{"data":{"input":[PAD ]}}',
        '{"data":{"input":[PAD2]}}',
        '{"data":{"input":[PAD.5e3]}}',
        '{"data":{"input":[PAD,]}}',
        '{"data":{"input":[PAD',
        '{"metadata":{"input":[PAD]},"data":{"input":[1]}}',
        '{"data":{"input":[PAD],"input":[2]}}',
        '{"data":{"content":{"input":[PAD]}}}',
        '{"data":{"input":[PAD],"x":[1],"x":[2]}}',
        '{"data":{"input":[PAD],"x":[1,3],"x":[2]}}',
        '{"data":{"input":[PAD],"x":"\\u005d"}}',
    ]
)


@given(st.lists(st.tuples(line_templates, history_items), max_size=8))
def test_history_parser_matches_orjson(requests):
    def try_parse(parse, line):
        try:
            return repr(parse(line))
        except orjson.JSONDecodeError as error:
            return error.msg, error.pos

    parser = HistoryParser()
    for template, extra_items in requests:
        line = template.replace(
            "PAD", orjson.dumps(["x" * 16_000, *extra_items]).decode()[1:-1]
        ).encode()
        assert try_parse(parser.parse_json, line) == try_parse(orjson.loads, line)


@pytest.fixture
def ten_lines(tmp_path):
    with relay.JsonlSink(tmp_path / "ten.jsonl"):
        for _ in range(10):
            relay.mark("m")
    return (tmp_path / "ten.jsonl").read_bytes().splitlines(keepends=True)


@pytest.mark.system
def test_a_file_compressed_by_pzstd_is_readable(ten_lines, tmp_path):
    subprocess.run([find_executable("pzstd"), "-q", tmp_path / "ten.jsonl"], check=True)
    assert len(list(relay.read(tmp_path / "ten.jsonl.zst", strict=True))) == 10


@pytest.mark.parametrize("has_checksum", [False, True])
def test_a_zstd_frame_truncated_at_any_offset_is_detected(ten_lines, tmp_path, has_checksum):
    compress = zstandard.ZstdCompressor(write_checksum=has_checksum).compress
    first, second = compress(b"".join(ten_lines[:5])), compress(b"".join(ten_lines[5:]))
    for size in range(1, len(second)):
        (tmp_path / "truncated.zst").write_bytes(first + second[:size])
        with pytest.raises(relay.LogError, match="corrupt or truncated"):
            list(relay.read(tmp_path / "truncated.zst", strict=True))
        assert len(list(relay.read(tmp_path / "truncated.zst", on_problem=id))) >= 5


@pytest.mark.parametrize("indent", [None, 2])
def test_tail_reads_an_event_that_arrives_in_parts(tmp_path, monkeypatch, indent):
    records = parse_lines(record_tool_log(tmp_path / "log", {"text": ['}\\"]', "\\", {}]}))
    monkeypatch.setattr("relay._atof.splitting._BLOCK_BYTES", 1)
    file = io.BufferedReader(io.BytesIO(json.dumps(records, indent=indent).encode()))
    assert [json.loads(line) for _, line in LineSplitter(file, is_followed=True)] == records
