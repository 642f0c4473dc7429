import asyncio

from google.adk.agents import LlmAgent
from google.adk.runners import InMemoryRunner
from google.genai import types


async def run_agent(name, tool, text):
    runner = InMemoryRunner(LlmAgent(name=name, model="gemini-2.5-flash", tools=[tool]))
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="u")
    events = runner.run_async(
        user_id="u", session_id=session.id, new_message=types.UserContent(text)
    )
    return [event async for event in events][-1].content.parts[-1].text


def weather(city: str) -> str:
    """The temperature."""
    return f"4°C in {city}"


async def research(city: str) -> str:
    """Asks a researcher."""
    return await run_agent("researcher", weather, city)


print(asyncio.run(run_agent("planner", research, "Where to?")))
