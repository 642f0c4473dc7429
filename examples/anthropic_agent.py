"""A streaming agent on the Anthropic SDK. Needs ANTHROPIC_API_KEY; writes to trajectories/.

Its tools are not decorated. Their results are taken from the next request.
"""

import asyncio

import anthropic

import relay

TOOL_RESULTS = {"weather": "4°C", "clock": "noon"}
TOOLS = [
    {
        "name": name,
        "description": f"The {name} in a city.",
        "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}},
    }
    for name in TOOL_RESULTS
]


@relay.agent
async def guide(question: str) -> None:
    client = anthropic.AsyncAnthropic()
    settings = {"model": "claude-haiku-4-5", "max_tokens": 500, "system": "Be brief."}
    messages = [{"role": "user", "content": question}]
    while True:
        async with client.messages.stream(**settings, tools=TOOLS, messages=messages) as stream:
            async for text in stream.text_stream:
                print(text, end="", flush=True)
            response = await stream.get_final_message()
        results = [
            {
                "type": "tool_result",
                "tool_use_id": block.id,
                "content": f"{TOOL_RESULTS[block.name]} in {block.input['city']}",
            }
            for block in response.content
            if block.type == "tool_use"
        ]
        if not results:
            return print()
        messages.append({"role": "assistant", "content": response.content})
        messages.append({"role": "user", "content": results})


with relay.instrument(), relay.AtifSink("trajectories"):
    asyncio.run(guide("What is it like in Oslo?"))
