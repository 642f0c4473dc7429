"""A sampled run stays in the W3C trace that it was started in."""

import relay

TRACE_ID, SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def test_an_agent_under_an_unsampled_scope_keeps_its_trace_id(captured_events, configure):
    configure(sample=0)
    with relay.resume({"traceparent": f"00-{TRACE_ID}-{SPAN_ID}-01"}), relay.scope("request"):
        configure(sample=1)
        with relay.agent("planner"):
            pass
    (start,) = captured_events.starts()
    assert (start.name, start.parent_uuid) == ("planner", None)
    assert start.metadata == {"trace_id": TRACE_ID, "span_id": SPAN_ID}
