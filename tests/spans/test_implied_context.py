"""Invariant: the steps before a model call contain exactly the messages of its request."""

import contextlib
import itertools
import json
import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import relay
from tests.spans.provider_formats import FORMATS, flatten_messages
from tests.support import get_results, validate_trajectory, walk_trajectories


def get_implied_contexts(root):
    """Map the uuid of each model call to the context that the preceding steps imply."""
    contexts = {}
    for trajectory in walk_trajectories(root):
        system, context, previous_context = [], [], []
        for step in trajectory["steps"]:
            extra = step.get("extra", {})
            if "context_management" in extra:
                system, previous_context, context = [], context, []
            elif kept_range := extra.get("kept_context"):
                context += previous_context[kept_range["start"] : kept_range["stop"]]
            elif extra.get("is_system_prompt"):
                system = [("system", step["message"])]
            elif step.get("llm_call_count") == 1:
                uuid = extra["ancestry"]["function_id"]
                contexts[uuid] = system + [item for items in context for item in items]
                if extra["invocation"]["status"] == "completed":
                    context.append(get_step_items(step))
            elif step.get("llm_call_count") is None and "side_conversation" not in extra:
                context.append(get_step_items(step))
    return contexts


def get_step_items(step):
    items = [(step["source"], step["message"])] * bool(step["message"])
    for call in step.get("tool_calls", ()):
        items.append(("call", call["function_name"], json.dumps(call["arguments"])))
    return items + [("result", result["content"]) for result in get_results(step)]


class RandomAgent:
    """Edits its history at random, as real agents do, and stores each request that it sends."""

    def __init__(self, rng, format_name, has_scopes):
        self.rng, self.has_scopes = rng, has_scopes
        self.build_request, self.build_response, self.max_choices = FORMATS[format_name]
        self.id_counter = itertools.count()
        self.sent_requests = {}

    def make_text(self, label):
        return f"{label} number {next(self.id_counter)}"

    def open_scope(self, category, *arguments):
        if self.has_scopes:
            return relay.scope(*arguments, category=category)
        return contextlib.nullcontext()

    def call_model(self, system, messages, *, may_call=False):
        rng = self.rng
        while True:
            call = relay.llm("m", self.build_request(system, messages)).start()
            self.sent_requests[call.uuid] = flatten_messages(system, messages)
            if rng.random() > 0.1:
                break
            call.end(error=OSError("overloaded"))
        choices = []
        for _ in range(rng.choice([1, 1, self.max_choices])):
            calls = [
                (
                    f"call_{next(self.id_counter)}",
                    rng.choice("tu"),
                    {"task": self.make_text("task")},
                )
                for _ in range(rng.choice([0, 1, 2]) * may_call)
            ]
            choices.append(("" if calls else self.make_text("answer"), calls))
        call.end(self.build_response(choices))
        return ("agent", *rng.choice(choices))

    def run_conversation(self, task, depth=0):
        rng = self.rng
        system, messages = rng.choice([None, self.make_text("rules")]), [("user", task)]
        for _ in range(rng.randint(1, 3 if depth else 8)):
            messages.append(answer := self.call_model(system, messages, may_call=True))
            messages += [self.call_tool(*call, depth) for call in answer[2]]
            if not answer[2]:
                messages.append(("user", rng.choice(["yes", self.make_text("question")])))
            system, messages = self.mutate_history(system, messages)
        return self.call_model(system, messages)[1]

    def call_tool(self, call_id, name, arguments, depth):
        with self.open_scope("tool", name, arguments) as tool:
            result = self.make_text("result")
            if depth < 2 and self.rng.random() < 0.3:
                result = self.run_conversation(arguments["task"], depth + 1)
            if tool:
                tool.output = result
        return "result", call_id, name, self.rng.choice([result, f"Cut short: {result[:9]}"])

    def mutate_history(self, system, messages):
        rng = self.rng
        split_indexes = [n for n, message in enumerate(messages) if message[0] != "result"]
        split_index = rng.choice(split_indexes)
        match rng.choice(
            ["edit", "compact", "slide", "judge", "instruct", "redo", *["continue"] * 4]
        ):
            case "edit":
                return system, [*messages[:split_index], ("user", self.make_text("edited"))]
            case "compact":
                summary = self.call_model("Summarise.", [("user", repr(messages))])[1]
                return system, [("user", f"So far: {summary}"), *messages[split_index:]]
            case "slide":
                return system, messages[split_index:]
            case "judge":
                with self.open_scope("evaluator", "judge"):
                    self.call_model(
                        "Be harsh.", [("user", f"Is {messages[-1]} the reference answer?")]
                    )
            case "instruct":
                return rng.choice([None, self.make_text("rules")]), messages
            case "redo" if messages[split_index][0] == "agent" and split_index:
                return system, messages[:split_index]
        return system, messages


@pytest.mark.parametrize("format_name", FORMATS)
@settings(max_examples=60)
@example(seed=311099442, has_scopes=False)
@given(seed=st.integers(0, 2**32), has_scopes=st.booleans())
def test_the_context_that_a_trajectory_implies_is_the_request_that_was_sent(
    format_name, seed, has_scopes
):
    agent = RandomAgent(random.Random(seed), format_name, has_scopes)
    with relay.AtifExporter() as exporter, agent.open_scope("agent", "a"):
        agent.run_conversation("the task")
    assert get_implied_contexts(validate_trajectory(exporter.export())) == agent.sent_requests


def test_a_sliding_window_implies_its_requests_with_a_linear_step_count(captured_events):
    agent, messages = RandomAgent(random.Random(1), "chat", False), []
    for turn in range(400):
        messages = [*messages[-200:], ("user", f"question {turn}")]
        messages.append(agent.call_model(None, messages))
    trajectory = validate_trajectory(captured_events.trajectory())
    assert get_implied_contexts(trajectory) == agent.sent_requests
    assert sum(len(member["steps"]) for member in walk_trajectories(trajectory)) < 400 * 12
