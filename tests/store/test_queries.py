"""A store selects the same runs as a plain log with the same events."""

import json
import random
import sqlite3

import attrs
import pytest

import relay
from relay._runs.filtering import (
    Comparison,
    RunFilter,
    ScoreCondition,
    SortOrder,
    TagCondition,
)
from relay._runs.statistics import compute_statistics
from relay._runs.summary import summarize_run
from relay._store import conditions, directory, paging, writer
from relay._store.directory import StoreDirectory
from relay._store.reader import EventReader
from tests.store.support import capture_lines, record_run
from tests.support import make_response, record_llm_call, record_tool_call

PHRASES = (
    *(
        "Refund policy",
        "STRASSE Straße",
        "退款申请已提交",
        "order 48213-b",
        "naïve café",
        "50% _off_",
    ),
    *('say "NEAR" OR (x*)', "'; DROP TABLE run; --", "line\nbreak", "x" * 40, "🙂 ok", "a\0b"),
)
VALUES = ("a", "B", "1", 1, 2.5, True, None, ["a", 1], [], {"k": 1}, 10**19)
OPERANDS = (
    "a",
    "b",
    "1",
    "1.0",
    "2.5",
    "true",
    "null",
    "0",
    "200",
    "completed",
    "0.0004",
    "\udcff",
)


def record_random_work(generator, depth=0):
    phrase, kind = generator.choice(PHRASES), generator.randrange(6 if depth < 3 else 3)
    if kind == 0:
        model = generator.choice(["gpt-4.1", "private-model"])
        usage = generator.randrange(300), 20
        record_llm_call(phrase, make_response(generator.choice(PHRASES), usage=usage, model=model))
    elif kind == 1:
        record_tool_call("lookup", {"query": phrase}, generator.choice(VALUES))
    elif kind == 2:
        relay.mark("note", {"text": phrase})
    else:
        scope = relay.scope("step") if kind == 3 else relay.agent(generator.choice("pq"))
        with scope as current:
            for _ in range(generator.randrange(4)):
                record_random_work(generator, depth + 1)
        if generator.random() < 0.5:
            value = generator.choice([0, 1, 2.5, True, "a", "1"])
            relay.score(generator.choice("ks"), value, comment=phrase, on=current.uuid)
        relay.score("n", generator.choice([0, 1, 2.5, True]), on=current.uuid)


def record_random_runs(generator):
    for _ in range(25):
        tags = {key: generator.choice(VALUES) for key in "kt" if generator.random() < 0.6}
        with relay.tags(session_id=generator.choice("xyz"), **tags):
            record_random_work(generator)


def generate_filter(generator, runs):
    choose, run = generator.choice, generator.choice(runs)
    phrase = choose([*PHRASES, run.id, "absent", "a\udcff"])
    start = generator.randrange(len(phrase))
    names = "k", "s", "n", "t", "cost", "tokens", "status", "name", "failures"
    criteria = {
        "name_or_id": choose([run.name, run.id[:30], run.id[-5:]]),
        "tags": (TagCondition(choose("kt"), choose(OPERANDS)),),
        "scores": (ScoreCondition(choose("ks"), choose(["=", "!="]), choose(OPERANDS)),),
        "comparisons": (
            Comparison(choose(names), choose(["=", "!=", "<", ">="]), choose(OPERANDS)),
        ),
        "text": (phrase[start : start + generator.randrange(1, 14)].upper(),),
        choose(["since", "until"]): run.start,
        "status": choose(["completed", "incomplete"]),
        "session_id": choose("xyz"),
    }
    sort_keys = "start", "seconds", "cost", "tokens", "status", "name", "question", "tags"
    order = SortOrder(choose([*sort_keys, "score:s", "score:n", "tag:t"]), choose([True, False]))
    return RunFilter(
        **dict(generator.sample(list(criteria.items()), generator.randrange(3))),
        sort=choose([None, SortOrder("start", is_descending=True), order, order]),
        limit=choose([None, 1, 2, 5, 9]),
    )


def select_aggregates(statistics):
    """Return the part of `statistics` that SQL computes, with rounded costs."""
    omitted_fields = "seconds", "p50_seconds", "p95_seconds", "cached_tokens", "cache_hit_rate"
    return (
        attrs.evolve(statistics.total, **dict.fromkeys(omitted_fields)),
        statistics.bucket_seconds,
        [attrs.evolve(row, cost_usd=round(row.cost_usd, 8)) for row in statistics.buckets],
    )


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(4))
def test_selectors_agree_with_a_plain_log_in_any_order_of_events(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(writer, "_MIN_FRAME_CONTENT_BYTES", 4000)
    monkeypatch.setattr(writer, "_LONGEST_LINES_PER_FRAME", 1)
    monkeypatch.setattr(conditions, "_MIN_LARGE_SET_SIZE", 3)
    monkeypatch.setattr(paging, "_WINDOW_ENDS", (2, 7))
    generator = random.Random(seed)
    lines = capture_lines(lambda: record_random_runs(generator))[:-3]
    (tmp_path / "log.jsonl").write_bytes(b"".join(lines))
    runs = list(relay.runs(tmp_path / "log.jsonl", on_problem=id))
    if seed % 4:
        generator.shuffle(lines)
    with (
        StoreDirectory(tmp_path / "store", create=True) as store,
        store.open_writer() as first_writer,
        store.open_writer() as second_writer,
    ):
        for line in lines:
            generator.choice([first_writer, second_writer]).write_lines(line)
            if generator.random() < 0.1:
                store.refresh()
    with StoreDirectory(tmp_path / "store") as store:
        assert store.list_summaries() == list(map(summarize_run, runs))
        for _ in range(150):
            run_filter = generate_filter(generator, runs)
            matches = list(map(summarize_run, filter(run_filter.matches, runs)))
            expected_ids = [run.id for run in run_filter.sort_and_limit(matches)]
            assert [row.id for row in store.list_summaries(run_filter)] == expected_ids, run_filter
            assert store.count_runs(run_filter) == len(matches), run_filter
            offset, unlimited_filter = generator.randrange(20), attrs.evolve(run_filter, limit=None)
            expected_ids = [run.id for run in unlimited_filter.sort_and_limit(matches)][offset:]
            page = store.list_summaries(run_filter, offset)
            assert [row.id for row in page] == expected_ids[: run_filter.limit], run_filter
            if statistics := store.aggregate_runs(unlimited_filter):
                expected = compute_statistics(matches, None)
                assert select_aggregates(statistics) == select_aggregates(expected), run_filter


def test_pages_neither_repeat_nor_omit_runs_with_equal_values_and_times(tmp_path):
    def record_runs():
        for index in range(12):
            with relay.agent("support"):
                record_llm_call("question", make_response("answer", usage=(index % 3, 1)))

    events = (json.loads(line) for line in capture_lines(record_runs))
    lines = (json.dumps(event | {"timestamp": "2026-01-01T00:00:00Z"}) + "\n" for event in events)
    with StoreDirectory(tmp_path, create=True) as store, store.open_writer() as store_writer:
        store_writer.write_lines("".join(lines).encode(), sync=True)
        store.refresh()
        order = SortOrder("tokens", is_descending=True)
        expected = sorted(store.list_summaries(), key=order.compute_key, reverse=True)
        run_filter = RunFilter(sort=order, limit=5)
        pages = (store.list_summaries(run_filter, offset) for offset in (0, 5, 10))
        assert [summary for page in pages for summary in page] == expected


@pytest.fixture
def store(tmp_path):
    with relay.Store(tmp_path):
        for index in range(5):
            run_id = record_run(f"question {index}", user=f"u{index % 2}")
            relay.score("correct", index > 2, on=run_id)
    with StoreDirectory(tmp_path) as directory:
        yield directory


@pytest.mark.parametrize(
    "run_filter",
    [RunFilter(), RunFilter(text=("question ",)), RunFilter(sort=SortOrder("name"))],
)
def test_offset_and_limit_select_a_page(store, run_filter):
    page = store.list_summaries(attrs.evolve(run_filter, limit=2), offset=2)
    assert [summary.question for summary in page] == ["question 2", "question 3"]


def test_a_run_and_its_lines_are_read_by_id(store):
    run_id = store.list_summaries()[4].id
    assert store.read_run(run_id).scores == {"correct": True}
    assert len(store.read_lines(run_id)) == 7
    assert (store.read_run("absent"), store.read_lines("absent")) == (None, [])
    assert (store.list_tag_keys(), store.list_score_names()) == (["user"], ["correct"])


@pytest.mark.parametrize("grouping", ["model", "tool", "tag:user"])
def test_statistics_equal_those_of_the_runs(store, grouping):
    statistics = compute_statistics(store.iter_summaries(), grouping)
    assert statistics == compute_statistics(map(summarize_run, store.read_runs()), grouping)
    assert (statistics.total.runs, statistics.total.scores) == (5, {"correct": 0.4})
    assert sum(bucket.tokens for bucket in statistics.buckets) == 600


def test_a_price_applies_only_to_the_process_that_set_it(store):
    expensive = RunFilter(comparisons=(Comparison("cost", ">", "1"),))
    with relay.set_price("gpt-4.1", input=1e6, output=0):
        (store.path / "index.sqlite").unlink()
        assert [row.totals.cost for row in store.list_summaries(expensive)] == [100] * 5
    assert store.count_runs(expensive) == 0
    assert store.list_summaries()[0].totals.cost == pytest.approx(0.00036)


def test_refresh_returns_a_new_number_only_after_a_change(store):
    generation = store.refresh()
    assert store.refresh() == generation
    with relay.Store(store.path):
        record_run("another")
    assert store.refresh() != generation


def test_a_substring_of_a_long_encoded_value_is_found(tmp_path):
    encoded_value = random.Random(0).randbytes(110_000).hex()
    with relay.Store(tmp_path / "store"), relay.agent("a"):
        record_tool_call("download", None, encoded_value)
    with StoreDirectory(tmp_path / "store") as directory:
        assert directory.count_runs(RunFilter(text=(encoded_value[5000:5020],))) == 1
        assert directory.count_runs(RunFilter(text=("abcdef" * 4,))) == 0


def test_the_work_to_index_and_read_a_run_does_not_grow_with_the_store(tmp_path, monkeypatch):
    connect, step_counts = sqlite3.connect, []

    def connect_and_count_steps(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_progress_handler(lambda: step_counts.append(step_counts.pop() + 1), 1)
        return database

    with StoreDirectory(tmp_path, create=True) as store:
        for run_count in (1, 30):
            with relay.Store(tmp_path):
                run_ids = [record_run("question") for _ in range(run_count)]
            store.refresh()
            step_counts.append(0)
            with monkeypatch.context() as patch:
                patch.setattr(sqlite3, "connect", connect_and_count_steps)
                assert store.read_run(run_ids[0]).status == "completed"
    assert 0 < step_counts[1] < step_counts[0] + 30


@pytest.mark.parametrize(("sort", "expected"), [("name", "bc"), ("tag:rank:desc", "gf")])
def test_a_sorted_page_of_a_phrase_reads_only_its_runs(tmp_path, monkeypatch, sort, expected):
    with relay.Store(tmp_path):
        for name in "dgaebhcf":
            record_run("twice charged" if name in "ah" else "charged twice", name, rank=name)
    run_filter = RunFilter(text=("charged twice",), sort=SortOrder.from_text(sort), limit=2)
    build_run, build_calls = EventReader.build_run, []

    def count_build_run(*arguments):
        build_calls.append(arguments)
        return build_run(*arguments)

    with StoreDirectory(tmp_path) as store:
        monkeypatch.setattr(EventReader, "build_run", count_build_run)
        assert "".join(summary.name for summary in store.list_summaries(run_filter)) == expected
    assert len(build_calls) <= 3


@pytest.mark.stress
def test_text_is_found_in_a_run_that_has_a_large_encoded_payload(tmp_path):
    encoded_text = random.Random(0).randbytes(150_000).hex()
    with relay.Store(tmp_path):
        for name, output in (("large", f"ORD42X {encoded_text}"), ("small", "ORD43X")):
            with relay.agent(name), relay.tool("fetch") as call:
                call.output = output
    for text, expected_names in (
        (encoded_text[500:530], ["large"]),
        ("ord42x", ["large"]),
        ("ord43x", ["small"]),
        ("ord44x", []),
    ):
        assert [run.name for run in relay.runs(tmp_path, grep=text)] == expected_names


def test_the_index_finds_substrings_of_words_in_any_script(tmp_path):
    texts = {"a": "Привет, мир в café", "b": "привет42 日本語", "c": "ж" * 30 + " مرحبا"}
    with relay.Store(tmp_path):
        for name, text in texts.items():
            with relay.agent(name, text):
                pass
    queries = "ПРИВЕТ", "рив", "в", "ир в", "р в к", "fé", "т4", "本", "жж", "ж" * 25, "رحب", "я"
    with StoreDirectory(tmp_path) as store:
        for query in queries:
            names = [run.name for run in store.list_summaries(RunFilter(text=(query,)))]
            assert names == [name for name in texts if query.casefold() in texts[name].casefold()]


def test_a_repeated_search_reads_only_the_runs_that_changed(tmp_path, monkeypatch):
    searched_ids, contains_texts = [], directory.contains_texts

    def record_search(run, queries):
        searched_ids.append(run.id)
        return contains_texts(run, queries)

    monkeypatch.setattr(directory, "contains_texts", record_search)
    with relay.Store(tmp_path):
        for question in ("twice charged again", "charged twice"):
            record_run("Why?", note=f"a {question} b charged c twice")
    run_filter = RunFilter(text=("charged twice",))
    with StoreDirectory(tmp_path) as store:
        first_id, second_id = (summary.id for summary in store.list_summaries())
        assert [store.count_runs(run_filter) for _ in range(2)] == [1, 1]
        with relay.Store(tmp_path):
            relay.score("verdict", 0, on=first_id, comment="charged twice")
        store.refresh()
        assert store.count_runs(run_filter) == 2
    assert searched_ids == [first_id, second_id, first_id]
