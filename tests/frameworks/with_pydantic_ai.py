import asyncio

from pydantic_ai import Agent

researcher = Agent("openai-chat:m", name="researcher", instructions="Look it up.")
planner = Agent("openai-chat:m", name="planner", instructions="Plan.")


@researcher.tool_plain
def weather(city: str) -> str:
    return f"4°C in {city}"


@planner.tool_plain
async def research(city: str) -> str:
    return (await researcher.run(city)).output


print(asyncio.run(planner.run("Where to?")).output)
