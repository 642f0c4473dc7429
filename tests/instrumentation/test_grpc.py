"""Model calls over gRPC, which Relay does not decode."""

import pytest

pytestmark = pytest.mark.framework

PROGRAM = """
import contextlib
from concurrent.futures import ThreadPoolExecutor
import grpc, relay

class Echo(grpc.GenericRpcHandler):
    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(lambda request, context: request)

server = grpc.server(ThreadPoolExecutor(1), [Echo()])
channel = grpc.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
server.start()
names = []
relay.subscribe(lambda event: names.append(event.name))
relay.instrument()

for method, create_block in (
    ("/xai_api.Chat/GetCompletion", contextlib.nullcontext),
    ("/xai_api.Chat/GetCompletion", lambda: relay.llm("grok")),
    ("/xai_api.Models/ListEmbeddingModels", contextlib.nullcontext),
    ("/xai_api.Chat/DeleteStoredCompletion", contextlib.nullcontext),
    ("/shop.Orders/Generate", contextlib.nullcontext),
):
    names.clear()
    with relay.agent("agent"), create_block():
        assert channel.unary_unary(method)(b"Hi") == b"Hi"
    relay.flush()
    print("lost" if "relay.unrecorded" in names else "complete", end=" ")
    try:
        with relay.budget(calls=5), create_block():
            print(channel.unary_unary(method)(b"sent").decode())
    except relay.BudgetExceeded:
        print("refused")
server.stop(0)
"""


def test_an_unrecorded_model_call_is_reported_and_a_budget_refuses_it(run_program):
    assert run_program(PROGRAM)[0].splitlines() == ["lost refused", *["complete sent"] * 4]
