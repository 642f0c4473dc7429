"""A real Jupyter kernel."""

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support import read_jsonl

pytestmark = pytest.mark.framework

SETUP = """
import relay
sink = relay.JsonlSink('log').register()
relay.Console().register()
event_names = []
relay.subscribe(lambda event: event_names.append(event.name))
relay.intercept(lambda call: call.input.update(n=call.input["n"] + 1));
"""


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, client = start_new_kernel(cwd=tmp_path)

    def execute_cell(code):
        outputs = []
        reply = client.execute_interactive(code, output_hook=outputs.append, timeout=60)
        assert reply["content"]["status"] == "ok", reply
        contents = [output["content"] for output in outputs]
        return "".join(
            content.get("text") or content.get("data", {}).get("text/html", "")
            for content in contents
        )

    yield execute_cell
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_setup_cell_can_be_run_twice_and_lines_stay_with_their_cell(run_cell, tmp_path):
    for _ in range(2):
        run_cell(SETUP)
    for name in ("first", "second", "third"):
        printed = run_cell(f"async with relay.agent({name!r}): pass")
        assert [name in line for line in printed.splitlines()] == [True, True]
    run_cell("relay.flush(); assert len(event_names) == 6")
    run_cell("sink.deregister()\nrelay.mark('late')\nrelay.flush()")
    assert len(read_jsonl(tmp_path / "log")) == 6
    run_cell("assert relay.tool(lambda n: n)(1) == 2")
    assert run_cell("next(relay.runs('log'))").startswith("<iframe")
