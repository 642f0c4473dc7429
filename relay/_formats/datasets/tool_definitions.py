"""Converts any provider's tool definitions to OpenAI's chat format, or raises `InexactError`."""

from collections.abc import Iterable, Iterator
from typing import Any

from relay._atof.constants import Json
from relay._formats.datasets.omissions import check_keys, create_unsupported_error
from relay._formats.datasets.wire_blocks import normalize_keys, require_text

_SCHEMA_KEYS = ("parameters", "inputSchema", "parametersJsonSchema")
#: OpenAI's chat format has no field for these. Gemini's SDK derives one from a return annotation.
_RESULT_SCHEMA_KEYS = ("response", "responseJsonSchema", "outputSchema")
_FUNCTION_KEYS = frozenset(
    {"type", "name", "description", "strict", "cacheControl", "eagerInputStreaming"}
    | {*_SCHEMA_KEYS, *_RESULT_SCHEMA_KEYS}
)
_GEMINI_TOOLS = {
    "googleSearch": "google_search",
    "codeExecution": "code_execution",
    "urlContext": "url_context",
}
_COUNT_KEYS = frozenset(
    bound + noun for bound in ("min", "max") for noun in ("Items", "Length", "Properties")
)


def convert_tools(tools: Iterable[Json]) -> Iterator[Json]:
    for raw_tool in tools:
        tool = normalize_keys(raw_tool)
        tool_type = tool.get("type")
        if tool.get("deferLoading") or "cachePoint" in tool:
            continue  # A deferred tool is not in the context until a search has loaded it.
        if specification := tool.get("function") or tool.get("toolSpec") or tool.get("custom"):
            check_keys(tool, {"type", "function", "toolSpec", "custom", "cacheControl"})
            yield _convert_function(normalize_keys(specification), is_custom="custom" in tool)
        elif tool_type == "namespace":
            yield from _convert_namespace(tool)
        elif tool_type in (None, "function", "custom") and "name" in tool:
            is_custom = tool_type == "custom" and "inputSchema" not in tool
            yield _convert_function(tool, is_custom=is_custom)
        elif tool_type is None:
            yield from _convert_gemini_tool(tool)
        elif tool_type.startswith("mcp"):  # The provider fetches these definitions.
            raise create_unsupported_error("tool", tool_type)
        else:
            # The provider defines this tool, and a request has only its name and its settings.
            yield _convert_function({"name": tool.get("name") or tool_type})


def _convert_gemini_tool(tool: Json) -> Iterator[Json]:
    for key, value in tool.items():
        if key == "functionDeclarations":
            for declaration in map(normalize_keys, value):
                if "parameters" in declaration:
                    declaration["parameters"] = _convert_openapi_schema(declaration["parameters"])
                yield _convert_function(declaration)
        elif key in _GEMINI_TOOLS:
            yield _convert_function({"name": _GEMINI_TOOLS[key]})
        else:
            raise create_unsupported_error("tool", key)


def _convert_namespace(namespace: Json) -> Iterator[Json]:
    check_keys(namespace, {"type", "name", "description", "tools"})
    description = namespace.get("description")
    for tool in convert_tools(namespace["tools"]):
        function = tool[tool["type"]]
        function["name"] = f"{namespace['name']}.{function['name']}"
        if description:
            function["description"] = f"{description}\n\n{function.get('description', '')}".strip()
            description = None
        yield tool


def _convert_function(specification: Json, *, is_custom: bool = False) -> Json:
    function: Json = {"name": require_text(specification["name"])}
    if description := specification.get("description"):
        function["description"] = require_text(description)
    if is_custom:
        check_keys(specification, {"type", "name", "description", "format"})
        if input_format := specification.get("format"):
            if "definition" in input_format:  # The Responses API does not nest the grammar.
                grammar = {key: input_format[key] for key in ("definition", "syntax")}
                input_format = {"type": "grammar", "grammar": grammar}
            function["format"] = input_format
        return {"type": "custom", "custom": function}
    check_keys(specification, _FUNCTION_KEYS)
    if schema := next(filter(None, map(specification.get, _SCHEMA_KEYS)), None):
        schema = schema["json"] if schema.keys() == {"json"} else schema  # Bedrock's wrapper.
        is_openapi = schema.get("type") == "OBJECT"
        function["parameters"] = _convert_openapi_schema(schema) if is_openapi else schema
    if specification.get("strict"):
        function["strict"] = True
    return {"type": "function", "function": function}


def _convert_openapi_schema(openapi_schema: Any) -> Any:
    """Convert Gemini's subset of OpenAPI 3.0 to JSON Schema."""
    if type(openapi_schema) is not dict:
        return openapi_schema
    schema: Json = {}
    for key, value in normalize_keys(openapi_schema).items():
        if key == "type" and type(value) is str:
            if value != "TYPE_UNSPECIFIED":
                schema[key] = value.lower()
        elif key in ("properties", "defs", "$defs"):
            schemas = {name: _convert_openapi_schema(item) for name, item in value.items()}
            schema["$defs" if key == "defs" else key] = schemas
        elif key in ("items", "additionalProperties"):
            schema[key] = _convert_openapi_schema(value)
        elif key == "anyOf":
            schema[key] = list(map(_convert_openapi_schema, value))
        elif key == "ref":
            schema["$ref"] = value.replace("#/defs/", "#/$defs/")
        else:
            schema[key] = int(value) if key in _COUNT_KEYS else value  # An int64 is a string.
    if schema.pop("nullable", False):
        if type(schema.get("type")) is str:
            schema["type"] = [schema["type"], "null"]
        for key, null_option in (("enum", None), ("anyOf", {"type": "null"})):
            if key in schema:
                schema[key] = [*schema[key], null_option]
    return schema
