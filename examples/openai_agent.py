"""A tool-using agent on the OpenAI SDK. Needs OPENAI_API_KEY; writes to trajectories/."""

import json

import openai

import relay

relay.instrument()
relay.Console().register()
relay.AtifSink("trajectories").register()


@relay.tool
def weather(city: str) -> str:
    """The temperature in a city."""
    return f"4°C in {city}"


@relay.tool
def clock(city: str) -> str:
    """The time in a city."""
    return f"noon in {city}"


TOOLS = {"weather": weather, "clock": clock}
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@relay.agent
def guide(question: str) -> str:
    client = openai.OpenAI()
    tools = [
        {"type": "function", "name": name, "description": tool.__doc__, "parameters": CITY_SCHEMA}
        for name, tool in TOOLS.items()
    ]
    items = [{"role": "user", "content": question}]
    while True:
        response = client.responses.create(
            model="gpt-4.1-mini", instructions="Be brief.", input=items, tools=tools
        )
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        items += response.output
        for call in calls:
            output = TOOLS[call.name](**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": output}
            )


print(guide("What is it like in Oslo?"))
