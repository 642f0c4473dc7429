import asyncio
import os

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI

model = OpenAI(model="gpt-4.1", api_base=os.environ["OPENAI_BASE_URL"])


async def weather(city: str) -> str:
    return f"4°C in {city}"


async def research(city: str) -> str:
    researcher = FunctionAgent(tools=[weather], llm=model, system_prompt="Look it up.")
    return str(await researcher.run(city))


async def run_planner():
    return await FunctionAgent(tools=[research], llm=model, system_prompt="Plan.").run("Where to?")


print(asyncio.run(run_planner()))
