"""Steps for the input and the output of an agent's scope."""

from typing import Any

from relay._atof.text import to_text
from relay._spans.request_items import extract_text
from relay._spans.span import Span
from relay._spans.step_writer import INITIAL_ORDER
from relay._spans.transcript import Step

_INPUT_KEYS = ("input", "prompt", "question", "query", "task", "goal", "message", "text", "request")
_OUTPUT_KEYS = ("result", "output", "answer", "response", "content", "text", "final_output")


def build_io_steps(agent: Span, steps: list[Step]) -> list[Step]:
    """Return steps for the agent's input and output, unless its conversation contains them."""
    io_steps = []
    if agent.input not in (None, {}):
        input_text = _unwrap_text(agent, agent.input, _INPUT_KEYS)
        prompt_steps = [step for step in steps if step.kind in ("message", "instructions")]
        has_prompt = any(step.source == "user" for step in prompt_steps)
        # If there is a user prompt, arguments other than text are settings, not messages.
        prompts = (extract_text(step.content) for step in prompt_steps)
        is_unsent = input_text and not any(input_text.strip() in prompt for prompt in prompts)
        if not has_prompt or is_unsent:
            order, content = INITIAL_ORDER - 1, input_text or to_text(agent.input)
            io_steps.append(Step("input", "user", order, content, agent))
            # The model was not sent this input, so a boundary excludes it from the context.
            if prompt_steps:
                io_steps.append(Step("boundary", "system", order, span=agent, cause="restart"))
    if agent.output is not None:
        output_text = _unwrap_text(agent, agent.output, _OUTPUT_KEYS)
        answers = (step for step in reversed(steps) if step.kind == "answer")
        last_answer = next((extract_text(step.content).strip() for step in answers), None)
        if not (last_answer == output_text.strip() if output_text else last_answer):
            content = output_text or to_text(agent.output)
            io_steps.append(Step("output", "agent", agent.end_order, content, agent))
    return io_steps


def _unwrap_text(agent: Span, value: Any, keys: tuple[str, ...]) -> str | None:
    """Return `value` if it is text, or the text in a dict whose only key is one of `keys`."""
    if type(value) is dict and len(value) == 1:
        ((key, value),) = value.items()
        if key not in keys and not agent.is_opaque:
            return None
    return value if type(value) is str else None
