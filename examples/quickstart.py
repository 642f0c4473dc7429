"""A trip planner, recorded: parallel tools, a subagent and a tool that fails.

The model is scripted, so this needs no key and no network. It shows the run as it happens, and
writes quickstart.jsonl and quickstart.json to the current directory.
"""

import asyncio
import json
from pathlib import Path

import relay

MODEL = "gpt-4.1"
FORECASTS = {"Oslo": {"celsius": 4, "sky": "rain"}, "Lisbon": {"celsius": 17, "sky": "clear"}}


@relay.tool
async def weather(city: str) -> dict:
    await asyncio.sleep(0.05 * len(city))
    return FORECASTS[city]


@relay.tool
async def flights(to: str, api_key: str = "") -> list:
    await asyncio.sleep(0.15)
    raise ConnectionError(f"the flight search for {to} is down")


@relay.tool
async def trains(to: str) -> list:
    await asyncio.sleep(0.2)
    return [{"to": to, "leaves": "21:25", "euros": 64}]


@relay.tool
async def find_route(to: str) -> str:
    return await travel_desk(f"How do I get to {to} on Friday?")


TOOLS = {tool.__name__: tool for tool in (weather, flights, trains, find_route)}


@relay.agent
async def travel_desk(question: str) -> str:
    model = create_scripted_model(
        [("flights", {"to": "Lisbon", "api_key": "demo-4f9a"}), ("trains", {"to": "Lisbon"})],
        "Flight search is down, but a night train leaves at 21:25 for €64.",
    )
    return await run_agent_loop(model, "You find routes.", question)


@relay.agent(version="1.0")
async def planner(question: str) -> str:
    model = create_scripted_model(
        [("weather", {"city": "Oslo"}), ("weather", {"city": "Lisbon"})],
        [("find_route", {"to": "Lisbon"})],
        "Lisbon: 17°C and clear, while Oslo has rain. Take Friday's 21:25 night train, €64.",
    )
    return await run_agent_loop(model, "You plan weekend trips.", question)


async def run_agent_loop(model, instructions, question):
    """The usual agent loop: call the model, run the tools that it requests, and repeat."""
    messages = [{"role": "system", "content": instructions}, {"role": "user", "content": question}]
    while True:
        request = {"model": MODEL, "messages": messages}
        async with relay.llm(MODEL, request) as call:
            call.output = await model(request)
        message = call.output["choices"][0]["message"]
        if not message.get("tool_calls"):
            return message["content"]
        messages += [message, *await asyncio.gather(*map(run_tool, message["tool_calls"]))]


async def run_tool(call):
    function = call["function"]
    try:
        result = await TOOLS[function["name"]](**json.loads(function["arguments"]))
    except ConnectionError as error:
        result = f"error: {error}"
    return {
        "role": "tool",
        "tool_call_id": call["id"],
        "content": result if isinstance(result, str) else json.dumps(result),
    }


def create_scripted_model(*turns):
    """Return a mock OpenAI Chat model. Each turn is an answer, or a list of tool calls."""
    script = iter(turns)

    async def model(request):
        await asyncio.sleep(0.25)
        turn, message_count = next(script), len(request["messages"])
        message = {"role": "assistant", "content": turn}
        if not isinstance(turn, str):
            message["content"] = None
            message["tool_calls"] = [
                {
                    "id": f"call_{name}_{message_count}_{index}",
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments)},
                }
                for index, (name, arguments) in enumerate(turn)
            ]
        usage = {
            "prompt_tokens": 310 + 45 * message_count,
            "completion_tokens": len(str(turn)) // 3,
        }
        return {"model": MODEL, "choices": [{"message": message}], "usage": usage}

    return model


if __name__ == "__main__":
    Path("quickstart.jsonl").unlink(missing_ok=True)
    with relay.Console(), relay.JsonlSink("quickstart.jsonl"), relay.AtifExporter() as atif:
        answer = asyncio.run(planner("Oslo or Lisbon this weekend?"))
    atif.write("quickstart.json")
    print(answer)
    print("Wrote quickstart.jsonl and quickstart.json. Try: relay view quickstart.jsonl")
