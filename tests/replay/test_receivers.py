"""A decorated method's ``self`` selects among recorded calls. Only a setting causes a miss."""

import collections
import dataclasses
import datetime
import enum
import functools
import logging
import secrets
import tempfile
import time
import types
import uuid

import pytest

import relay
from relay._replay.recordings import write_recording
from tests.support import read_jsonl


class Agent:
    def __init__(self, persona, **attributes):
        self.persona = persona
        vars(self).update(attributes)

    @relay.llm
    def ask(self, question):
        return f"{self.persona}: {question}"


@dataclasses.dataclass(slots=True)
class Account:
    id: object
    call_count: int = 0
    state: str = "new"

    @relay.tool
    def get_balance(self):
        self.call_count, self.state = self.call_count + 1, "used"
        return f"{self.id} {self.call_count}"


class Session:
    def __init__(self):
        self.id, self.secret, self.key = uuid.uuid4(), secrets.token_hex(), secrets.token_urlsafe()
        self.run_name, self.seed = secrets.token_urlsafe(6), secrets.randbelow(1000)
        self.times = [time.time(), time.perf_counter(), datetime.datetime.now()]
        self.directory, self.logger = tempfile.mktemp(), logging.getLogger(str(self.id))
        self.prompt = f"You are in session {self.id}."
        self.call_count, self.is_busy, self.state, self.history = 0, False, "new", []

    @relay.tool
    def run_step(self):
        self.call_count += 1
        self.is_busy, self.state = not self.is_busy, f"step {len(self.history)}"
        self.history.append(self.state)
        return len(self.history)


@pytest.mark.parametrize("personas", ["abc", [1, 2, 3], [{"a": [1]}, {"a": [2]}, {"a": [3]}]])
def test_a_method_gets_the_result_for_its_own_instance(log_path, personas):
    first, second, other = personas
    with relay.JsonlSink(log_path):
        expected = [Agent(first).ask("Q"), Agent(second).ask("Q")]
    with relay.replay(log_path):
        assert [Agent(second).ask("Q"), Agent(first, added=1).ask("Q")] == expected[::-1]
    with relay.replay(log_path):
        assert [Agent(other).ask("Q"), Agent(other).ask("Q")] == expected


@pytest.mark.parametrize("ids", [[1, 2], [str(uuid.UUID(int=1)), str(uuid.UUID(int=2))]])
def test_instances_with_slots_and_counters_are_told_apart(log_path, ids):
    def get_balances(ordered_ids):
        accounts = list(map(Account, ordered_ids))
        return {item.id: [item.get_balance(), item.get_balance()] for item in accounts}

    with relay.JsonlSink(log_path):
        expected = get_balances(ids)
    with relay.replay(log_path, tools=True):
        assert get_balances(ids[::-1]) == expected


def test_an_attribute_that_the_program_reassigns_is_compared(log_path):
    def ask_each(personas):
        agent = Agent("")
        return [agent.ask("Q") for agent.persona in personas]

    with relay.JsonlSink(log_path):
        ask_each("abc")
    with relay.replay(log_path):
        assert ask_each("acb") == ["a: Q", "c: Q", "b: Q"]


def test_generated_values_handles_and_counters_may_differ(log_path):
    for context in (lambda: relay.JsonlSink(log_path), lambda: relay.replay(log_path, tools=True)):
        session = Session()
        with context():
            assert [session.run_step() for _ in range(20)] == list(range(1, 21))


def test_calls_keep_their_order_if_replayed_code_modified_the_instance(log_path):
    set_persona = relay.tool("set_persona", exclude=["agent"])(
        lambda agent, persona: setattr(agent, "persona", persona)
    )

    def ask_each(agent):
        return [set_persona(agent, persona) or agent.ask("Q") for persona in "baba"]

    with relay.JsonlSink(log_path):
        expected = ask_each(recorded_agent := Agent("a"))
    for agent in (recorded_agent, Agent("a")):
        with relay.replay(log_path, tools=True):
            assert ask_each(agent) == expected


def test_a_repeated_tool_call_gets_the_last_result_for_its_own_instance(log_path):
    with relay.JsonlSink(log_path):
        expected = [Account(1).get_balance(), Account(2).get_balance()]
    with relay.replay(log_path, tools=True):
        assert [Account(id).get_balance() for id in (1, 2, 1, 2)] == expected * 2


def test_calls_keep_their_order_under_a_sanitizer(log_path):
    with relay.JsonlSink(log_path), relay.sanitize(lambda event: event):
        expected = [Agent(persona).ask("Q") for persona in "ab"]
    with relay.replay(log_path):
        assert [Agent(persona).ask("Q") for persona in "ab"] == expected


@pytest.mark.stress
def test_a_baseline_is_reused_only_for_equal_attributes(tmp_path):
    class CountingAgent(Agent):
        @relay.llm
        def ask(self, question):
            self.call_count += 1
            return f"{self.persona}: {question}"

    agent, answers = CountingAgent("a", call_count=0), []
    for name, agent.persona in [("old", "a"), ("same", "a"), ("changed", "b")]:
        relay.evaluate(
            lambda question: answers.append(agent.ask(question)),
            [{"id": "a", "input": "Q"}],
            name=name,
            baseline=None if name == "old" else "old",
            store=tmp_path,
            quiet=True,
        )
    assert (answers, agent.call_count) == (["a: Q", "a: Q", "b: Q"], 2)


def test_private_attributes_and_credentials_have_no_digest(log_path):
    @dataclasses.dataclass
    class Patient:
        diagnosis: str = dataclasses.field(repr=False)

        @relay.tool
        def get_status(self):
            return "active"

    with relay.JsonlSink(log_path):
        for value in ("first", "second"):
            fields = dict.fromkeys(["_notes", "key", "token", "password", "api_key"], value)
            vars(patient := Patient(value)).update(fields, settings=Agent("a", **fields))
            patient.get_status()
    first, second = (event["metadata"] for event in read_jsonl(log_path)[1::2])
    assert first["relay.argument_digests"] == second["relay.argument_digests"]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, "ba"), ({"exclude": ["self"]}, "ab"), ({"exclude": "id"}, "ab")]
)
def test_a_bound_method_is_matched_by_its_instance_unless_it_has_exclude(
    log_path, options, expected
):
    def get_persona(persona):
        method = types.MethodType(lambda self, id=None: self.persona, Agent(persona))
        return relay.tool("get_persona", **options)(method)()

    with relay.JsonlSink(log_path):
        get_persona("a"), get_persona("b")
    with relay.replay(log_path, tools=True):
        assert get_persona("b") + get_persona("a") == expected
    assert not any(span.metadata for run in relay.runs(log_path) for span in run.walk())


def test_a_test_s_recording_omits_random_attributes_that_select_no_call(log_path):
    contents = set()
    for _ in range(2):
        events, seed = [], uuid.uuid4()
        with relay.subscribe(events.append):
            Session().run_step(), Agent("a", seed=seed).ask("Q"), Agent("b", seed=seed).ask("Q")
            relay.flush()
            with relay.sanitize(lambda event: event):
                relay.tool("search")(lambda agent: None)(Agent("a", seed=seed))
                relay.flush()
        write_recording(log_path, [(None, events)])
        contents.add(log_path.read_text())
    assert len(contents) == 1
    with relay.replay(log_path):
        assert Agent("b").ask("Q") == "b: Q"


MODEL = "small"
CONFIG = {"temperature": 0, "judge_model": "small"}


def create_model_functions(model="small", temperature=0, system="Be brief."):
    """Return a model function for each source of a setting."""
    selected_model, request_id = enum.Enum("Model", {"SELECTED": model}).SELECTED, uuid.uuid4().hex
    options = collections.namedtuple("Options", "model")(model)

    class Client:
        max_tokens = 10 + temperature

        def __init__(self):
            self._model, self.id = model, request_id
            self.config = types.SimpleNamespace(top_p=temperature, run_id=request_id)
            self.params = {"temperature": temperature, "user": request_id}

        def __call__(self):
            return [self.id, self._model]

    functions = {
        "self.max_tokens": lambda self: self.max_tokens,
        "self.config.top_p": lambda self: self.config.top_p,
        "self.params.temperature": lambda self: dict(**self.params),
    }
    return {name: relay.llm(name)(item).__get__(Client()) for name, item in functions.items()} | {
        "system_prompt": lambda: Agent("", system_prompt=system).ask("Q"),
        "self._model": relay.llm("callable")(Client()),
        "system": relay.llm("system")(lambda: system.format(request_id)),
        "selected_model": relay.llm("enum")(lambda: str(selected_model)),
        "model": relay.llm("default")(lambda model=model: model),
        "top_p": relay.llm("partial")(functools.partial(lambda top_p=1: top_p, top_p=temperature)),
        "options.model": relay.llm("tuple")(lambda: options.model),
        "MODEL": relay.llm("global")(lambda: MODEL),
        "CONFIG.temperature": relay.llm("key")(lambda: CONFIG.get("temperature")),
    }


@pytest.mark.parametrize("name", create_model_functions())
def test_a_changed_setting_of_a_model_function_is_a_miss(name, log_path, monkeypatch):
    with relay.subscribe((events := []).append):
        expected = create_model_functions()[name]()
        relay.flush()
    write_recording(log_path, [(None, events)])
    monkeypatch.setitem(CONFIG, "judge_model", "large")
    with relay.replay(log_path):
        assert create_model_functions()[name]() == expected
    monkeypatch.setitem(globals(), "MODEL", "large")
    monkeypatch.setitem(CONFIG, "temperature", 1)
    call_model = create_model_functions("large", 1, "Be thorough.")[name]
    with pytest.raises(relay.ReplayError, match=f"setting {name} differs"), relay.replay(log_path):
        call_model()
    with relay.replay(log_path, ignore=["large", "thorough", r"^1+$"]):
        assert call_model() == expected


def test_a_setting_that_a_model_function_assigns_or_does_not_use_may_differ(log_path):
    def run_program(default_model):
        options = {"temperature": 0}

        @relay.llm
        def ask(model=default_model):
            options["temperature"] = min(options["temperature"] + 1, 2)
            return options["temperature"]

        return [ask("small") for _ in range(3)]

    with relay.JsonlSink(log_path):
        run_program("small")
    with relay.replay(log_path):
        assert run_program("large") == [1, 2, 2]


def test_a_model_or_a_prompt_that_a_replay_does_not_load_is_not_a_miss(log_path):
    class LocalModel:
        def __init__(self, model):
            self.model, self._prompt = model, None

        @relay.llm
        def ask(self):
            self._prompt = self._prompt or "Be brief."

        @relay.llm
        def ask_again(self):
            return self._prompt

    with relay.JsonlSink(log_path):
        (client := LocalModel(object())).ask()
        client.ask_again()
    with relay.replay(log_path):
        (client := LocalModel(None)).ask()
        assert client.ask_again() == "Be brief."


def test_a_setting_in_a_hidden_field_has_no_digest(log_path):
    @dataclasses.dataclass
    class Client:
        prompt: str = dataclasses.field(default="private", repr=False)
        config: object = None

        @relay.llm
        def ask(self):
            return bool([self.prompt, self.config.prompt, self.config])

    with relay.JsonlSink(log_path):
        Client(config=Client()).ask()
    assert "prompt/" not in log_path.read_text()


def test_a_setting_beside_a_request_is_compared_and_selects_among_identical_calls(log_path):
    @relay.llm
    def ask(request, temperature=0, request_id=None):
        return temperature

    request = {"messages": [{"role": "user", "content": "Hi"}]}
    with relay.JsonlSink(log_path):
        assert [ask(request), ask(request, 1, request_id="a")] == [0, 1]
    with relay.replay(log_path):
        assert [ask(request, 1, request_id="b"), ask(request, 0)] == [1, 0]
    with pytest.raises(relay.ReplayError, match="temperature"), relay.replay(log_path):
        ask(request, temperature=2)
