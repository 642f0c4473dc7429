"""Numbers that a log cannot hold exactly still reach the program and the provider unchanged."""

import json
import math

import anthropic
import attrs
import httpx
import pytest

import relay
from tests import provider as mock_provider
from tests.support import make_user_message

pytestmark = pytest.mark.usefixtures("instrumented")

LARGE_INTEGER = 3**70
# The first two round to the same float.
ARGUMENTS = {"terms": [LARGE_INTEGER, LARGE_INTEGER + 1, -(2**63) - 1, 2**64 - 1, 6.02e23]}
REQUEST = {"model": "m", "max_tokens": 1, "messages": [make_user_message("Hi")]}
URL = "http://model.invalid/v1/messages"
EACH_MODE = pytest.mark.parametrize("is_stream", [False, True])


def get_tool_arguments(provider, is_stream):
    messages = anthropic.Anthropic(base_url=provider.url).messages
    request = REQUEST | {"tools": [{"name": "add", "input_schema": {"type": "object"}}]}
    if not is_stream:
        return messages.create(**request).content[-1].input
    with messages.stream(**request) as stream:
        return stream.get_final_message().content[-1].input


def post_request(body, respond):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=respond(request)))
    with httpx.Client(transport=transport) as client:
        return client.post(URL, content=json.dumps(body)).json()


@EACH_MODE
def test_large_integers_are_replayed_exactly(provider, log_path, monkeypatch, is_stream):
    monkeypatch.setattr(mock_provider, "ARGUMENTS", ARGUMENTS)
    with relay.JsonlSink(log_path):
        assert get_tool_arguments(provider, is_stream) == ARGUMENTS
    with relay.replay(log_path):
        assert get_tool_arguments(provider, is_stream) == ARGUMENTS


@EACH_MODE
def test_a_redacted_integer_is_not_in_the_log(provider, log_path, monkeypatch, is_stream):
    monkeypatch.setattr(mock_provider, "ARGUMENTS", {"password": LARGE_INTEGER})
    with relay.JsonlSink(log_path):
        get_tool_arguments(provider, is_stream)
    assert "[REDACTED]" in log_path.read_text()
    assert str(LARGE_INTEGER)[-12:] not in log_path.read_text()


@EACH_MODE
def test_a_sanitizer_removes_the_digits(provider, log_path, monkeypatch, is_stream):
    monkeypatch.setattr(mock_provider, "ARGUMENTS", ARGUMENTS)
    with relay.sanitize(lambda event: attrs.evolve(event, data=None)), relay.JsonlSink(log_path):
        get_tool_arguments(provider, is_stream)
    assert str(LARGE_INTEGER)[-12:] not in log_path.read_text()


def test_an_infinity_is_replayed_as_a_number(log_path):
    response = {"logprob": -math.inf, "text": 'a "<not finite: nan>'}
    with relay.JsonlSink(log_path):
        post_request(REQUEST, lambda request: json.dumps(response))
    with relay.replay(log_path):
        assert post_request(REQUEST, pytest.fail) == response


@pytest.mark.parametrize("value", [ARGUMENTS, math.inf])
def test_an_intercept_keeps_the_numbers_of_a_request_that_it_changes(value):
    with relay.intercept(lambda call: call.input.update(model="other")):
        sent_body = post_request(REQUEST | {"extra": value}, lambda request: request.content)
    assert sent_body == REQUEST | {"extra": value, "model": "other"}
