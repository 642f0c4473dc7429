"""Gemini's Interactions API, in which a conversation is a list of steps."""

from relay._atof import schemas
from relay._atof.constants import Json
from relay._providers.deltas import finalize_value, merge_fragment
from relay._providers.messages import (
    Assembler,
    Codec,
    LazyMessages,
    Message,
    Request,
    Response,
    Usage,
)
from relay._providers.parts import (
    MessageBuilder,
    get_chunk_fields,
    normalize_role,
    parse_arguments,
    parse_count,
    read_content,
    sum_counts,
)
from relay._providers.usage import read_tool_counts
from relay._util.dicts import ensure_dict, get_nonempty_string
from relay._values.snapshot import to_json_value

ROLES_BY_STEP_TYPE = {"user_input": "user", "system_input": "system", "model_output": "assistant"}
_MEDIA_TYPES = ("image", "audio", "video", "document")


class GeminiInteractions(Codec):
    schema = schemas.INTERACTIONS

    def request(self, data: Json) -> Request | None:
        if (raw_input := data.get("input")) is None:
            return None
        steps = raw_input if type(raw_input) is list else [raw_input]
        if all(type(step) is str or step.get("type") in ("text", *_MEDIA_TYPES) for step in steps):
            steps = [
                {"type": "user_input", "content": raw_input if type(raw_input) is str else steps}
            ]
        return Request(
            LazyMessages(steps, _read_step),
            get_nonempty_string(data.get("system_instruction")),
            data.get("model") or data.get("agent"),
            data.get("tools") or (),
            ensure_dict(data.get("generation_config")).get("thinking_level"),
            get_nonempty_string(data.get("previous_interaction_id")),
        )

    def response(self, data: Json) -> Response | None:
        if type(steps := data.get("steps")) is not list:
            return None
        builder = MessageBuilder()
        for step in steps:
            if step.get("type") not in ("user_input", "system_input"):
                _add_step(builder, step)
        return Response(
            builder.build_message("assistant"),
            data.get("model"),
            _read_usage(usage, data.get("service_tier")) if (usage := data.get("usage")) else None,
            data.get("status"),
            id=get_nonempty_string(data.get("id")),
        )

    def assembler(self, first_chunk: Json) -> Assembler | None:
        return _InteractionAssembler() if "event_type" in first_chunk else None


def _read_usage(usage: Json, service_tier: object) -> Usage:
    tool_counts = {
        str(entry.get("type")).replace("google_search", "web_search"): entry.get("count")
        for entry in map(ensure_dict, usage.get("grounding_tool_count") or ())
    }
    reasoning_tokens = usage.get("total_thought_tokens")
    return Usage(
        sum_counts(usage.get("total_input_tokens"), usage.get("total_tool_use_tokens")),
        sum_counts(usage.get("total_output_tokens"), reasoning_tokens),
        parse_count(usage.get("total_cached_tokens")),
        reasoning_tokens=parse_count(reasoning_tokens),
        service_tier=get_nonempty_string(service_tier),
        billed_tools=read_tool_counts(tool_counts),
    )


def _read_step(step: Json) -> Message:
    builder = MessageBuilder()
    return builder.build_message(_add_step(builder, step))


def _add_step(builder: MessageBuilder, step: Json) -> str:
    """Add `step` to `builder`, and return the step's role."""
    step_type = step.get("type") or ""
    if step_type in ROLES_BY_STEP_TYPE or "role" in step:
        builder.add_content(step.get("content"))
        return ROLES_BY_STEP_TYPE.get(step_type) or normalize_role(step["role"])
    if step_type.endswith("_result"):
        content = read_content(step.get("result"))
        builder.add_tool_result(
            step.get("call_id"), step.get("name"), content, step.get("is_error")
        )
        return "tool"
    if step_type.endswith("_call"):
        name = step.get("name") or step_type.removesuffix("_call")
        builder.add_tool_call(step.get("id"), name, step.get("arguments"))
    elif step_type == "thought":
        builder.add_reasoning(step.get("summary"))
    else:
        builder.add_unknown_block(step)
    return "assistant"


class _InteractionAssembler(Assembler):
    def __init__(self) -> None:
        self._interaction: Json = {}
        self._steps: dict[int, Json] = {}

    def add(self, chunk: object) -> None:
        event = get_chunk_fields(chunk)
        match event.get("event_type"):
            case "step.start":
                merge_fragment(
                    self._steps.setdefault(event["index"], {}), to_json_value(event["step"])
                )
            case "step.delta":
                self.has_token = True
                step = self._steps.setdefault(event["index"], {"type": "model_output"})
                _add_delta(step, to_json_value(event["delta"]))
            case "error":
                self.error = to_json_value(event.get("error"))
            case str(event_type) if event.get("interaction"):
                self._interaction |= to_json_value(event["interaction"])
                self.is_complete = event_type == "interaction.completed"

    def response(self) -> Json:
        steps = [finalize_value(step) for _, step in sorted(self._steps.items())]
        for step in steps:
            if type(step.get("arguments")) is str:
                step["arguments"] = parse_arguments(step["arguments"])
        return self._interaction | {"steps": self._interaction.get("steps") or steps}


def _add_delta(step: Json, delta: Json) -> None:
    delta_type = delta.pop("type", "")
    if delta_type == "text" or delta_type in _MEDIA_TYPES:
        last_block = ensure_dict(step["content"][-1]) if step.get("content") else {}
        if delta_type == "audio" == last_block.get("type"):
            merge_fragment(last_block, delta)
        else:
            merge_fragment(step, {"content": [{"type": delta_type, **delta}]})
    elif delta_type.endswith("annotation_delta") and step.get("content"):
        merge_fragment(step["content"][-1], delta)
    elif delta_type == "thought_summary":
        merge_fragment(step, {"summary": [delta.get("content")]})
    else:
        merge_fragment(step, delta)
