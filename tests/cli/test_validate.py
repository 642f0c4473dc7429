"""``relay validate`` on ATIF v2, on references to files, and on other formats."""

import gzip
import json

import atif
import pytest

IMAGE = [{"type": "image", "source": {"media_type": "image/png", "path": "a b.png"}}]
SUBAGENT = {"results": [{"subagent_trajectory_ref": [{"trajectory_path": "a b.png"}]}]}
CALL = {"tool_call_id": "a", "function_name": "delegate", "arguments": {"uri": "absent.txt"}}


def make_trajectory(step_fields=None, **fields):
    step = {"step_id": 1, "source": "agent", "message": "Hello", **(step_fields or {})}
    agent = {"name": "coder", "version": "1"}
    header = {"schema_version": "ATIF-v1.7", "session_id": "s", "trajectory_id": "t"}
    return header | {"agent": agent, "steps": [step], **fields}


def encode_v2(trajectory):
    return atif.dumps(atif.upgrade_v1(atif.v1.Trajectory.model_validate(trajectory)))


def write_events(path, step):
    with atif.EventWriter(path, auto_seq=True) as writer:
        for index, event in enumerate([{"trajectory": {"agent": {"name": "a"}}}, {"step": step}]):
            event |= {"event_id": f"e{index}", "timestamp": "2027-01-01T00:00:00Z"}
            writer.write({"type": "event", "trajectory_id": "t", "event": event})


def test_v2_trajectories_and_events_are_valid_plain_or_compressed(tmp_path, call_cli):
    text = encode_v2(make_trajectory({"tool_calls": [CALL]}))
    (tmp_path / "a.atif.jsonl").write_bytes(text)
    (tmp_path / "b.atif.jsonl.gz").write_bytes(gzip.compress(text))
    write_events(tmp_path / "c.atif-e.jsonl", {"source": "user", "content": [{"text": "Hi"}]})
    assert call_cli("validate", "--strict", tmp_path)[0].count(": valid\n") == 3


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        (b'"source":"agent"', b'"source":"agent","mood":1', "mood"),
        (b'"Hello"', b"Hello", "Invalid JSON"),
        (b"Hello", b"sk-" + b"a1" * 20, "step.content[0].text: contains a credential"),
    ],
)
def test_a_v2_error_is_reported_by_line(tmp_path, call_cli, original, replacement, message):
    text = encode_v2(make_trajectory()).replace(original, replacement)
    (path := tmp_path / "t.atif.jsonl").write_bytes(text)
    lines = call_cli("validate", path, status=1)[0].splitlines()
    prefix = f"{path}:{len(text.splitlines())}: "
    assert any(line.startswith(prefix) and message in line for line in lines), lines


def test_a_truncated_compressed_v2_file_is_invalid(tmp_path, call_cli):
    (path := tmp_path / "t.gz").write_bytes(gzip.compress(encode_v2(make_trajectory()))[:-4])
    stdout, stderr = call_cli("validate", path, status=1)
    assert ": invalid" in stdout and "corrupt or truncated" in stderr


@pytest.mark.parametrize("encode", [lambda value: json.dumps(value).encode(), encode_v2])
@pytest.mark.parametrize(
    "trajectory",
    [
        make_trajectory({"message": IMAGE}),
        make_trajectory({"tool_calls": [CALL], "observation": SUBAGENT}),
        make_trajectory(continued_trajectory_ref="a b.png"),
    ],
)
def test_a_reference_to_a_missing_file_is_an_error(tmp_path, call_cli, encode, trajectory):
    (path := tmp_path / "t.json").write_bytes(encode(trajectory))
    assert "no such file: 'a b.png'" in call_cli("validate", path, status=1)[0]
    (tmp_path / "a b.png").touch()
    call_cli("validate", "--strict", path)


@pytest.mark.parametrize(
    ("uri", "status"),
    [("a%20b.txt", 0), ("{base}/a%20b.txt", 0), ("s3://b/c", 0), ("c.txt", 1), ("{base}/c.txt", 1)],
)
def test_a_blob_must_exist_if_its_uri_is_local(tmp_path, call_cli, uri, status):
    (tmp_path / "a b.txt").touch()
    blob = {"uri": uri.format(base=tmp_path.as_uri()), "media_type": "text/plain"}
    part = {"text": "Hi", "modified_fields": {"text": {"truncation": {"blob": blob}}}}
    write_events(path := tmp_path / "t.atif-e.jsonl", {"source": "user", "content": [part]})
    assert ("no such file" in call_cli("validate", path, status=status)[0]) == bool(status)


@pytest.mark.stress
def test_references_are_not_checked_in_standard_input(run_cli):
    text = gzip.compress(encode_v2(make_trajectory({"message": IMAGE})))
    assert run_cli("validate", "-", stdin=text)[0] == "<stdin>: valid\n"


def test_an_agents_own_log_is_reported_as_readable(tmp_path, call_cli):
    message = {"role": "user", "content": "Hi"}
    record = {"parentUuid": None, "type": "user", "sessionId": "s", "uuid": "u", "message": message}
    (path := tmp_path / "s.jsonl").write_text(json.dumps(record) + "\n")
    assert call_cli("validate", path)[0] == f"{path}: readable as claude-code\n"
    path.write_text(json.dumps(record) + "\ngarbage\n" + json.dumps(record | {"uuid": "v"}) + "\n")
    stdout, _ = call_cli("validate", "--strict", path, status=1)
    assert f"{path}:2: " in stdout


def test_an_agents_own_log_may_be_empty_but_may_not_have_a_credential(tmp_path, call_cli):
    record = {"type": "queue-operation", "sessionId": "s"}
    (path := tmp_path / "s.jsonl").write_text(json.dumps(record) + "\n")
    assert call_cli("validate", path)[0] == f"{path}: readable as claude-code\n"
    path.write_text(json.dumps(record | {"content": "sk-" + "a1" * 20}) + "\n")
    assert f"{path}:1: content: contains a credential" in call_cli("validate", path, status=1)[0]


@pytest.mark.parametrize(("source", "status"), [("agent", 0), ("oracle", 1)])
def test_subagents_are_validated_below_the_depth_limit_of_atif(tmp_path, call_cli, source, status):
    trajectory = make_trajectory({"source": source}, trajectory_id="t0")
    for index in range(70):
        result = {"subagent_trajectory_ref": [{"trajectory_id": f"t{index}"}]}
        trajectory = make_trajectory(
            {"observation": {"results": [result]}},
            trajectory_id=f"t{index + 1}",
            subagent_trajectories=[trajectory],
        )
    (path := tmp_path / "t.json").write_text(json.dumps(trajectory))
    assert "1 warning" in call_cli("validate", path, status=status)[0]
