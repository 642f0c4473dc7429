"""The HTTP interface of ``relay ui``."""

import contextlib
import http.client
import json
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import pytest

import relay
from relay._atof.problems import LogError
from relay._store import directory
from relay._ui import api
from tests.support import record_tool_call

SCORE = {"name": "correct", "value": True, "comment": ""}


def send_request(server, path, *, body=None, headers=None, **parameters):
    """Return the response, with its body as ``text``."""
    headers = {"Authorization": f"Bearer {server.token}"} | (headers or {})
    with contextlib.closing(http.client.HTTPConnection(*server.server_address)) as connection:
        method = "GET" if body is None else "POST"
        connection.request(method, f"{path}?{urlencode(parameters)}", body, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
    return response


def fetch_json(server, name, **parameters):
    response = send_request(server, f"/api/{name}", **parameters)
    assert response.status == 200, response.text
    return json.loads(response.text)


@pytest.fixture
def run_ids(store_path):
    run_ids = []
    with relay.Store(store_path):
        for index in range(3):
            with relay.agent(f"agent {index}", metadata={"session_id": "chat"}) as agent:
                record_tool_call("lookup", {"index": index}, "it's 100% done")
            run_ids.append(agent.uuid)
    return run_ids


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"Authorization": ""}, "token"),
        ({"Authorization": "Bearer é"}, "token"),
        ({"Host": "example.test"}, "Host"),
        ({"Host": "localhost.example.test:80"}, "Host"),
        ({"Origin": "http://127.0.0.1:1"}, "Origin"),
        ({"Origin": "null"}, "Origin"),
    ],
)
def test_a_request_needs_the_token_and_a_local_host_and_origin(server, headers, cause):
    for path, body in (("/", None), ("/api/runs", None), ("/api/scores", b"")):
        response = send_request(server, path, body=body, headers=headers)
        assert response.status == 403 and cause in response.text


def test_the_page_has_a_strict_policy_and_sends_no_referrer(server):
    response = send_request(server, "/", headers={"Authorization": ""}, token=server.token)
    policy = response.getheader("Content-Security-Policy")
    assert server.server_address[0] == "127.0.0.1" and response.status == 200
    assert policy.startswith("default-src 'none'") and policy.endswith("frame-ancestors 'none'")
    assert "unsafe" not in policy
    assert response.getheader("Referrer-Policy") == "no-referrer"


def test_an_absent_store_is_empty_and_is_not_created(server, store_path):
    assert fetch_json(server, "version") is None
    assert fetch_json(server, "runs", limit=10)["count"] == 0
    assert fetch_json(server, "statistics")["buckets"] == []
    assert fetch_json(server, "bundle", run="absent")["runs"] == []
    assert not store_path.exists()


def test_a_directory_of_other_files_is_refused(tmp_path):
    (tmp_path / "run.jsonl").touch()
    with pytest.raises(LogError, match="is not a store"):
        api.StoreApi(tmp_path)


@pytest.mark.parametrize(
    ("name", "parameters", "status", "message"),
    [
        ("runs", {"offset": "-1"}, 400, "offset must be"),
        ("runs", {"sort": "size"}, 400, "not 'size'"),
        ("statistics", {"grouping": "day"}, 400, "grouping must be"),
        ("log", {"run": "absent"}, 404, "run absent is not in the store"),
        ("scores", {}, 404, "no route for GET"),
        ("scores", {"body": b"[]"}, 400, "a score requires"),
        ("scores", {"body": b"{"}, 400, "char 1"),
        ("scores", {"body": b"", "headers": {"Content-Length": "70000"}}, 413, "limit is 65536"),
    ],
)
def test_invalid_input_is_reported_with_its_cause(server, name, parameters, status, message):
    response = send_request(server, f"/api/{name}", **parameters)
    assert response.status == status and message in response.text


def test_search_text_is_never_query_syntax(server, run_ids):
    assert fetch_json(server, "matches", text="it's 100%") == run_ids
    for text in ("' OR 1=1 --", "look* NOT x", "lo_kup"):
        assert fetch_json(server, "matches", text=text) == []


def test_a_score_needs_a_span_of_its_run(server, run_ids):
    body = json.dumps(SCORE | {"run": run_ids[0], "span": run_ids[1]})
    assert send_request(server, "/api/scores", body=body).status == 404


def test_a_run_is_sent_again_only_if_it_has_changed(server, run_ids):
    run_id = run_ids[0]
    digest = fetch_json(server, "bundle", run=run_id)["digest"]
    assert "runs" not in fetch_json(server, "bundle", run=run_id, digest=digest)
    fetch_json(server, "scores", body=json.dumps(SCORE | {"run": run_id, "span": run_id}))
    [run] = fetch_json(server, "bundle", run=run_id, digest=digest)["runs"]
    assert run["scores"] == [["correct", True]]


def test_large_results_are_bounded_and_say_so(server, run_ids, monkeypatch):
    monkeypatch.setattr(api, "_SESSION_MARGIN", 1)
    monkeypatch.setattr(api, "_PREVIEW_RUN_COUNT", 2)
    monkeypatch.setattr(api, "_PREVIEW_TIMEOUT", 600)
    bundle = fetch_json(server, "bundle", run=run_ids[0], session=True)
    assert [run["id"] for run in bundle["runs"]] == run_ids[:2] and bundle["omitted"] == [0, 1]
    for parameters, expected in (({"preview": True}, (2, True)), ({}, (3, False))):
        statistics = fetch_json(server, "statistics", **parameters)
        assert (statistics["totals"]["runs"], statistics["isPreview"]) == expected


def test_the_launch_url_works_once_and_does_not_contain_the_token(server):
    url, headers = server.create_launch_url(), {"Authorization": ""}
    path = urlsplit(url).path
    assert server.token not in url
    assert send_request(server, path, headers=headers | {"Host": "example.test"}).status == 403
    assert send_request(server, path, headers=headers).getheader("Location") == server.url
    assert send_request(server, path, headers=headers).status == 403


@pytest.mark.parametrize(
    ("offset", "limit", "expected"),
    [(0, 1, (1, 2, True)), (1, 1, (1, 3, True)), (2, 1, (1, 3, False)), (9, 1, (0, 3, False))],
)
def test_a_text_filter_counts_only_as_far_as_its_page(server, run_ids, offset, limit, expected):
    page = fetch_json(server, "runs", filter='"100% done"', offset=offset, limit=limit)
    assert (len(page["rows"]), page["count"], page["isCountLowerBound"]) == expected


def test_a_preview_of_the_statistics_ends_at_its_timeout(server, run_ids, monkeypatch):
    monkeypatch.setattr(api, "_PREVIEW_TIMEOUT", 0)
    statistics = fetch_json(server, "statistics", preview=True)
    assert (statistics["totals"]["runs"], statistics["isPreview"]) == (None, True)


def test_a_page_that_times_out_has_the_rows_that_were_found(server, run_ids, monkeypatch):
    monkeypatch.setattr(directory, "_RUNS_PER_BUILD", 1)
    matches = []
    # Each run that is searched takes one second.
    monkeypatch.setattr(directory, "contains_texts", lambda run, _: not matches.append(run))
    monkeypatch.setattr(api, "time", SimpleNamespace(monotonic=lambda: len(matches)))
    for timeout, expected in ((1500, (run_ids[:2], True, True)), (9000, (run_ids, False, False))):
        page = fetch_json(server, "runs", filter='"100% done"', limit=9, timeout=timeout)
        row_ids = [row["id"] for row in page["rows"]]
        assert (row_ids, page["isPartial"], page["isCountLowerBound"]) == expected
