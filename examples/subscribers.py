"""Three ways to consume events: a class, a coroutine function, and an iterator."""

import asyncio
import collections

import relay


class ToolCounter(relay.Subscriber):
    """Runs on a thread of its own, so it may block."""

    def __init__(self):
        super().__init__(categories=["tool"])
        self.calls = collections.Counter()

    def on_event(self, event):
        if event.scope_category == "start":
            self.calls[event.name] += 1


async def report_failure(event):
    """Runs on the program's loop, so it may use the program's clients."""
    if error := (event.metadata or {}).get("relay.error"):
        await asyncio.sleep(0.01)
        print(f"alert: {event.name} failed with {error['type']}")


@relay.tool
async def divide(a, b):
    return a / b


@relay.agent
async def calculator():
    return await asyncio.gather(divide(6, 3), divide(1, 0), return_exceptions=True)


async def main():
    async with ToolCounter() as counter, relay.subscribe(report_failure), relay.events() as stream:
        task = asyncio.create_task(calculator())
        async for event in stream:
            if event.category == "agent" and event.scope_category == "end":
                print(f"pulled: {event.data}")
                break
        await task
    print(f"counted: {dict(counter.calls)}")


asyncio.run(main())
