"""Runs that overlap in one process, each with an exporter that sees only its own events."""

import asyncio

import relay


@relay.agent
async def solver(task: str) -> str:
    async with relay.llm("echo", {"messages": [{"role": "user", "content": task}]}) as call:
        await asyncio.sleep(0.01)
        call.output = {"content": task.upper()}
    return call.output["content"]


async def evaluate_task(task: str) -> dict:
    async with relay.AtifExporter(f"eval-{task}", "solver", "1.0", local=True) as exporter:
        await solver(task)
    return exporter.export()


async def main():
    for trajectory in await asyncio.gather(*map(evaluate_task, ["red", "green", "blue"])):
        print(trajectory["session_id"], [step["message"] for step in trajectory["steps"]])


asyncio.run(main())
