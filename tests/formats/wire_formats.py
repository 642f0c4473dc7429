"""Encodes a conversation in each provider's wire format, without Relay's codecs.

A conversation is a list of turns, each a role and a list of parts. A part is a tuple:
``("text", text)``, ``("reasoning", text)``, ``("image", base64)``, ``("pdf", base64)``,
``("call", id, name, arguments)``, ``("result", id, name, text)`` or ``("unknown",)``.
"""

import json

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
UNKNOWN_BLOCK = {"type": "hologram", "scene": "harbor"}


def get_values(parts, kind):
    return [part[1:] for part in parts if part[0] == kind]


def join_text(parts, kind="text"):
    return "".join(text for (text,) in get_values(parts, kind))


class Chat:
    #: None if Relay can infer the format from the payloads.
    schema = None
    part_kinds = ("text", "image", "pdf")
    max_choice_count = 3
    has_call_ids = True
    previous_id_key = None
    finish_reasons = ("stop", "length", "content_filter")

    def encode_part(self, part):
        match part:
            case "text", text:
                return {"type": "text", "text": text}
            case "image", data:
                return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
            case "pdf", data:
                url = f"data:application/pdf;base64,{data}"
                return {"type": "file", "file": {"file_data": url}}
        return UNKNOWN_BLOCK

    def encode_turn(self, role, parts):
        if role == "tool":
            return [{"role": role, "tool_call_id": part[1], "content": part[3]} for part in parts]
        if role == "user":
            return [{"role": role, "content": list(map(self.encode_part, parts))}]
        message = {"role": role, "content": join_text(parts) or None, "refusal": None}
        message["reasoning_content"] = join_text(parts, "reasoning") or None
        message["tool_calls"] = [
            {
                "id": id_,
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(value)},
            }
            for id_, name, value in get_values(parts, "call")
        ]
        return [message | ({"hologram": "harbor"} if ("unknown",) in parts else {})]

    def encode_turns(self, turns):
        return [item for turn in turns for item in self.encode_turn(*turn)]

    def build_request(self, system, tool_names, turns):
        messages = [{"role": "system", "content": system}] * bool(system) + self.encode_turns(turns)
        functions = [{"name": name, "parameters": SCHEMA} for name in tool_names]
        tools = [{"type": "function", "function": function} for function in functions]
        return {"model": "m", "messages": messages, "tools": tools}

    def build_response(self, response_id, choices):
        return {
            "choices": [
                {"message": self.encode_turn("assistant", parts)[0], "finish_reason": reason}
                for parts, reason in choices
            ]
        }


class Ollama(Chat):
    part_kinds = ("text", "image")
    max_choice_count = 1
    has_call_ids = False
    finish_reasons = ("stop", "length", "unload")

    def encode_turn(self, role, parts):
        if role == "tool":
            return [{"role": role, "tool_name": part[2], "content": part[3]} for part in parts]
        message = {
            "role": role,
            "content": join_text(parts),
            "thinking": join_text(parts, "reasoning"),
            "images": [data for (data,) in get_values(parts, "image")],
            "tool_calls": [
                {"function": {"name": name, "arguments": value}}
                for _, name, value in get_values(parts, "call")
            ],
        }
        return [message | ({"hologram": "harbor"} if ("unknown",) in parts else {})]

    def build_response(self, response_id, choices):
        ((parts, reason),) = choices
        message = self.encode_turn("assistant", parts)[0]
        return {"message": message, "done": True, "done_reason": reason}


class Responses(Chat):
    max_choice_count = 1
    previous_id_key = "previous_response_id"
    finish_reasons = ("completed", "incomplete", "content_filter")

    def encode_part(self, part):
        match part:
            case "text", text:
                return {"type": "input_text", "text": text}
            case "image", data:
                return {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
            case "pdf", data:
                return {"type": "input_file", "file_data": f"data:application/pdf;base64,{data}"}
        return UNKNOWN_BLOCK

    def encode_item(self, part):
        match part:
            case "text", text:
                content = [{"type": "output_text", "text": text, "annotations": []}]
                return {"type": "message", "role": "assistant", "content": content}
            case "reasoning", text:
                summary = [{"type": "summary_text", "text": text}]
                return {"type": "reasoning", "summary": summary, "encrypted_content": "AAAA"}
            case "call", id_, name, value:
                fields = {"call_id": id_, "name": name, "arguments": json.dumps(value)}
                return {"type": "function_call", "status": "completed", **fields}
            case "result", id_, _, text:
                return {"type": "function_call_output", "call_id": id_, "output": text}
        return UNKNOWN_BLOCK

    def encode_turn(self, role, parts):
        if role == "user":
            return [{"role": role, "content": list(map(self.encode_part, parts))}]
        return list(map(self.encode_item, parts))

    def build_request(self, system, tool_names, turns):
        tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in tool_names]
        items = self.encode_turns(turns)
        return {"model": "m", "instructions": system, "input": items, "tools": tools}

    def build_response(self, response_id, choices):
        ((parts, reason),) = choices
        response = {"id": response_id, "object": "response", "status": reason}
        if reason != "completed":
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return response | {"output": self.encode_turn("assistant", parts)}


class Interactions(Responses):
    schema = "gemini/interactions"
    previous_id_key = "previous_interaction_id"
    finish_reasons = ("completed", "incomplete", "cancelled")

    def encode_part(self, part):
        match part:
            case "text", text:
                return {"type": "text", "text": text}
            case "image", data:
                return {"type": "image", "mime_type": "image/png", "data": data}
            case "pdf", data:
                return {"type": "document", "mime_type": "application/pdf", "data": data}
        return UNKNOWN_BLOCK

    def encode_item(self, part):
        match part:
            case "text", _:
                return {"type": "model_output", "content": [self.encode_part(part)]}
            case "reasoning", text:
                summary = [{"type": "text", "text": text}]
                return {"type": "thought", "summary": summary, "signature": "AAAA"}
            case "call", id_, name, value:
                return {"type": "function_call", "id": id_, "name": name, "arguments": value}
            case "result", id_, name, text:
                return {"type": "function_result", "call_id": id_, "name": name, "result": text}
        return UNKNOWN_BLOCK

    def encode_turn(self, role, parts):
        if role == "user":
            return [{"type": "user_input", "content": list(map(self.encode_part, parts))}]
        return list(map(self.encode_item, parts))

    def build_request(self, system, tool_names, turns):
        request = super().build_request(None, tool_names, turns)
        del request["instructions"]
        return request | {"system_instruction": system}

    def build_response(self, response_id, choices):
        ((parts, reason),) = choices
        return {"id": response_id, "status": reason, "steps": self.encode_turn("assistant", parts)}


class Anthropic(Chat):
    max_choice_count = 1
    finish_reasons = ("end_turn", "max_tokens", "refusal")

    def encode_part(self, part):
        match part:
            case "text", text:
                return {"type": "text", "text": text}
            case "reasoning", text:
                return {"type": "thinking", "thinking": text, "signature": "AAAA"}
            case "image", data:
                source = {"type": "base64", "media_type": "image/png", "data": data}
                return {"type": "image", "source": source}
            case "pdf", data:
                source = {"type": "base64", "media_type": "application/pdf", "data": data}
                return {"type": "document", "source": source}
            case "call", id_, name, value:
                return {"type": "tool_use", "id": id_, "name": name, "input": value}
            case "result", id_, _, text:
                return {"type": "tool_result", "tool_use_id": id_, "content": text}
        return dict(UNKNOWN_BLOCK)

    def encode_turn(self, role, parts):
        blocks = list(map(self.encode_part, parts))
        return [{"role": "user" if role == "tool" else role, "content": blocks}]

    def build_request(self, system, tool_names, turns):
        messages = self.encode_turns(turns)
        messages[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
        tools = [{"name": name, "input_schema": SCHEMA} for name in tool_names]
        return {"model": "m", "system": system, "messages": messages, "tools": tools}

    def build_response(self, response_id, choices):
        ((parts, reason),) = choices
        message = self.encode_turn("assistant", parts)[0]
        return message | {"id": response_id, "type": "message", "stop_reason": reason}


class Bedrock(Anthropic):
    finish_reasons = ("end_turn", "max_tokens", "guardrail_intervened")

    def encode_part(self, part):
        match part:
            case "text", text:
                return {"text": text}
            case "reasoning", text:
                return {"reasoningContent": {"reasoningText": {"text": text, "signature": "AAAA"}}}
            case "image", data:
                return {"image": {"format": "png", "source": {"bytes": data}}}
            case "pdf", data:
                return {"document": {"format": "pdf", "source": {"bytes": data}}}
            case "call", id_, name, value:
                return {"toolUse": {"toolUseId": id_, "name": name, "input": value}}
            case "result", id_, _, text:
                return {"toolResult": {"toolUseId": id_, "content": [{"text": text}]}}
        return {"hologram": {}}

    def build_request(self, system, tool_names, turns):
        messages = self.encode_turns(turns)
        messages[-1]["content"].append({"cachePoint": {"type": "default"}})
        tools = [
            {"toolSpec": {"name": name, "inputSchema": {"json": SCHEMA}}} for name in tool_names
        ]
        request = {"modelId": "m", "messages": messages, "toolConfig": {"tools": tools}}
        return request | {"system": [{"text": system}] * bool(system)}

    def build_response(self, response_id, choices):
        ((parts, reason),) = choices
        message = self.encode_turn("assistant", parts)[0]
        return {"output": {"message": message}, "stopReason": reason}


class Gemini(Chat):
    has_call_ids = False
    finish_reasons = ("STOP", "MAX_TOKENS", "SAFETY")

    def encode_part(self, part):
        match part:
            case "text", text:
                return {"text": text}
            case "reasoning", text:
                return {"text": text, "thought": True}
            case "image" | "pdf" as kind, data:
                media_type = "image/png" if kind == "image" else "application/pdf"
                url_safe_data = data.replace("+", "-").replace("/", "_")
                return {"inlineData": {"mimeType": media_type, "data": url_safe_data}}
            case "call", _, name, value:
                return {"functionCall": {"name": name, "args": value}, "thoughtSignature": "AAAA"}
            case "result", _, name, text:
                return {"functionResponse": {"name": name, "response": {"result": text}}}
        return {"hologram": {}}

    def encode_turn(self, role, parts):
        role = "model" if role == "assistant" else "user"
        return [{"role": role, "parts": list(map(self.encode_part, parts))}]

    def build_request(self, system, tool_names, turns):
        schema = {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}}
        declarations = [{"name": name, "parameters": schema} for name in tool_names]
        request = {"contents": self.encode_turns(turns)}
        request["tools"] = [{"functionDeclarations": declarations}]
        return request | ({"systemInstruction": {"parts": [{"text": system}]}} if system else {})

    def build_response(self, response_id, choices):
        return {
            "candidates": [
                {"content": self.encode_turn("assistant", parts)[0], "finishReason": reason}
                for parts, reason in choices
            ]
        }


WIRE_FORMATS = {
    wire_format.__name__: wire_format()
    for wire_format in (Chat, Responses, Anthropic, Gemini, Interactions, Bedrock, Ollama)
}
