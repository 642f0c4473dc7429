"""1,000 concurrent agents and 1,000,000 events, with forks and failing or blocked subscribers.

It fails unless every event is accounted for and memory does not grow.
"""

import asyncio
import collections
import contextlib
import logging
import multiprocessing
import os
import tempfile
import threading
import time
from pathlib import Path

import relay

AGENTS, WORKERS, TOOLS = 1000, 4, 49
EVENTS_PER_RUN = 2 * TOOLS + 2
BATCH_COUNT = 8
RUNS_PER_WORKER = 500
PARENT_EVENT_COUNT = BATCH_COUNT * AGENTS * EVENTS_PER_RUN
TOTAL_EVENT_COUNT = PARENT_EVENT_COUNT + WORKERS * RUNS_PER_WORKER * EVENTS_PER_RUN


class BlockedSubscriber(relay.Subscriber):
    def __init__(self):
        super().__init__()
        self.unblocked, self.last_micros, self.is_in_order = threading.Event(), 0, True

    def on_fork(self):
        self.unblocked = threading.Event()
        self.unblocked.set()

    def on_event(self, event):
        self.unblocked.wait()
        self.is_in_order &= event.micros > self.last_micros
        self.last_micros = event.micros


def raise_on_agent_event(event):
    if event.category == "agent":
        raise RuntimeError("on purpose")


@relay.tool
async def search(n, text):
    await asyncio.sleep(0)
    if n == 0:
        raise LookupError(text)
    return {"hits": [text] * 3}


@relay.agent
async def agent(number):
    for n in range(TOOLS):
        with contextlib.suppress(LookupError):
            await search(n, f"question {number}")


async def run_batch(count):
    await asyncio.gather(*map(agent, range(count)))


def get_resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def main(log):
    logging.getLogger("relay").setLevel(logging.ERROR)
    start_time, memory, workers = time.monotonic(), [], []
    with (
        relay.JsonlSink(log) as sink,
        relay.subscribe(raise_on_agent_event) as failing,
        BlockedSubscriber() as blocked,
    ):
        for number in range(BATCH_COUNT):
            if number < WORKERS:
                work = lambda: asyncio.run(run_batch(RUNS_PER_WORKER))  # noqa: E731
                workers.append(multiprocessing.get_context("fork").Process(target=work))
                workers[-1].start()
            asyncio.run(run_batch(AGENTS))
            memory.append(get_resident_megabytes())
        blocked.unblocked.set()
        assert blocked.flush(600)
        for worker in workers:
            worker.join(600)
    print(f"resident MB after each wave: {memory}; {time.monotonic() - start_time:.0f} s")
    print(f"file: {sink.stats}\nstalling: {blocked.stats}\nraising: {failing.stats}")
    assert [worker.exitcode for worker in workers] == [0] * WORKERS
    assert (
        sink.stats.delivered == blocked.stats.delivered == PARENT_EVENT_COUNT
        and blocked.is_in_order
    )
    assert (
        failing.stats.failed
        == 2 * BATCH_COUNT * AGENTS
        == PARENT_EVENT_COUNT - failing.stats.delivered
    )
    assert max(memory[BATCH_COUNT // 2 :]) < max(memory[: BATCH_COUNT // 2]) + 30
    phases = collections.Counter(event.scope_category for event in relay.read(log, strict=True))
    with log.open("rb") as file:
        assert sum(1 for _ in file) == TOTAL_EVENT_COUNT == 2 * phases["start"] == 2 * phases["end"]
    print(f"{TOTAL_EVENT_COUNT:,} events in the log, each once")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory) / "soak.jsonl")
