"""Failures, early stops and compactions read the same from a log and from its trajectory."""

import contextlib
import json

import pytest

import relay
from relay._cli.main import main
from tests.support import make_response, make_user_message, record_llm_call


@pytest.fixture(params=["log", "trajectory"])
def record_run(request, tmp_path, capsys):
    """A function that records an agent, and returns its run and the output of `relay show`."""

    def record_agent(body):
        path = tmp_path / "log.jsonl"
        with relay.JsonlSink(path), contextlib.suppress(Exception), relay.agent("a"):
            body()
        if request.param == "trajectory":
            trajectory = next(relay.runs(path)).trajectory()
            (path := tmp_path / "trajectory.json").write_text(json.dumps(trajectory))
        main(["show", str(path)])
        return next(relay.runs(path)), capsys.readouterr().out

    return record_agent


@relay.tool
def read_file():
    raise OSError("no disk")


def propagate_error():
    with relay.scope("step"), relay.tool("outer"), relay.scope("inner"):
        read_file()


def wrap_error():
    try:
        read_file()
    except OSError as error:
        raise RuntimeError("gave up") from error


def group_errors():
    errors = []
    for _ in range(2):
        try:
            read_file()
        except OSError as error:
            errors.append(error)
    raise ExceptionGroup("both", errors)


def raise_equal_error():
    with contextlib.suppress(OSError):
        read_file()
    raise OSError("no disk")


@pytest.mark.parametrize(
    ("body", "expected_count"),
    [(propagate_error, 1), (wrap_error, 1), (group_errors, 2), (raise_equal_error, 2)],
)
def test_each_exception_is_one_failure(record_run, body, expected_count):
    run, _ = record_run(body)
    assert (run.status, run.totals.failures) == ("error", expected_count)


def make_chat_response(finish_reason, **message):
    choice = {"message": {"role": "assistant", **message}, "finish_reason": finish_reason}
    return {"object": "chat.completion", "choices": [choice]}


def make_responses_response(part, **fields):
    output = [{"type": "message", "role": "assistant", "content": [part]}]
    return {"object": "response", "status": "completed", "output": output, **fields}


@pytest.mark.parametrize(
    ("response", "expected_labels"),
    [
        (make_chat_response("stop", content="Hi", refusal=None), []),
        (make_chat_response("length", content="Hi"), ["truncated"]),
        (make_chat_response("stop", content=None, refusal="No"), ["refused"]),
        (make_responses_response({"type": "refusal", "refusal": "No"}), ["refused"]),
        (
            make_responses_response(
                {"type": "output_text", "text": "Hi"},
                incomplete_details={"reason": "max_output_tokens"},
            ),
            ["truncated"],
        ),
        (
            {"type": "message", "role": "assistant", "content": [], "stop_reason": "refusal"},
            ["refused"],
        ),
        ({"candidates": [{"finishReason": "MAX_TOKENS"}]}, ["truncated"]),
        ({"candidates": [], "promptFeedback": {"blockReason": "OTHER"}}, ["refused"]),
    ],
)
def test_an_early_stop_is_labelled(record_run, response, expected_labels):
    _, output = record_run(lambda: relay.llm(lambda model, messages: response)("m", []))
    assert [label for label in ("truncated", "refused") if label in output] == expected_labels


def test_a_compaction_is_a_row_between_its_calls(record_run):
    def compact_history():
        history = [{"role": "system", "content": "Be brief"}, make_user_message("Go")]
        for text in ("One", "Two"):
            history += [
                record_llm_call(history, make_response(text)),
                make_user_message(f"{text}?"),
            ]
        record_llm_call(
            [history[0], make_user_message("Summary"), *history[-2:]], make_response("End")
        )

    _, output = record_run(compact_history)
    assert [line.split()[-1] for line in output.splitlines()[1:]] == [
        "One",
        "Two",
        "compaction",
        "End",
    ]


def test_a_small_cost_has_two_significant_digits(record_run):
    response = make_response("Hi", usage=(10, 1), model="gpt-4.1-mini")
    _, output = record_run(lambda: record_llm_call("Go", response))
    assert "$0.0000056" in output
