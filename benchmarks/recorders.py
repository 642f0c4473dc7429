"""The same few calls on Relay and on each peer, each by its fastest lossless path."""

import os


class Relay:
    lines_per_scope = 2

    def __init__(self, directory, *, log=True, atif=False):
        import relay

        self.relay = relay
        self.path = directory / "events.jsonl"
        if log:
            relay.JsonlSink(self.path).register()
        self.exporter = relay.AtifExporter("run", "agent", "1").register() if atif else None

    def open_agent(self):
        return self.relay.agent("agent")

    def record_empty_scope(self):
        with self.relay.scope("step"):
            pass

    def record_mark(self, data):
        self.relay.mark("checkpoint", data)

    def record_tool(self, arguments, result, call_id=None):
        with self.relay.tool("search", arguments, call_id=call_id) as call:
            call.output = result

    def record_llm(self, request, response):
        with self.relay.llm("gpt-4.1", request) as call:
            call.output = response

    def decorate_tool(self, function):
        return self.relay.tool(function)

    def add_subscriber(self, index, function):
        self.relay.subscribe(function)

    def finish_recording(self):
        assert self.relay.flush(600)
        return self.exporter and self.exporter.export_json()


class Nemo:
    """NeMo Relay's manual calls, which skip its middleware."""

    lines_per_scope = 2
    uses_codec = False

    def __init__(self, directory, *, log=True, atif=False):
        import nemo_relay

        self.nemo = nemo_relay
        self.path = directory / "events.jsonl"
        self.log = self.exporter = None
        if log:
            config = nemo_relay.AtofExporterConfig()
            config.output_directory, config.filename = str(directory), self.path.name
            self.log = nemo_relay.AtofExporter(config)
            self.log.register("log")
        if atif:
            self.exporter = nemo_relay.AtifExporter("run", "agent", "1")
            self.exporter.register("atif")
        self.codec = nemo_relay.codecs.OpenAIChatCodec() if self.uses_codec else None
        self.function = nemo_relay.ScopeType.Function

    def open_agent(self):
        return self.nemo.scope.scope("agent", self.nemo.ScopeType.Agent)

    def record_empty_scope(self):
        scope = self.nemo.scope
        scope.pop(scope.push("step", self.function))

    def record_mark(self, data):
        self.nemo.scope.event("checkpoint", data=data)

    def record_tool(self, arguments, result, call_id=None):
        nemo = self.nemo
        handle = nemo.tools.call("search", arguments, tool_call_id=call_id)
        nemo.tools.call_end(handle, nemo.ToolExecutionResult(result))

    def record_llm(self, request, response):
        nemo = self.nemo
        wrapped = nemo.LLMRequest({}, request)
        handle = nemo.llm.call("chat", wrapped, model_name="gpt-4.1", codec=self.codec)
        if hasattr(response, "model_dump"):
            response = response.model_dump(exclude_unset=True)
        nemo.llm.call_end(handle, response, response_codec=self.codec)

    def decorate_tool(self, function):
        # It has no decorator, so this is the least that a user would write.
        def wrapper(**arguments):
            self.record_tool(arguments, result := function(**arguments))
            return result

        return wrapper

    def add_subscriber(self, index, function):
        self.nemo.subscribers.register(f"subscriber {index}", function)

    def finish_recording(self):
        self.nemo.subscribers.flush()
        if self.log:
            self.log.force_flush()
        return self.exporter and self.exporter.export_json()


class NemoWithCodec(Nemo):
    uses_codec = True


class Otel:
    """A batch processor with a queue that loses nothing, and the cheapest JSON we could write."""

    lines_per_scope = 1

    def __init__(self, directory, *, log=True, atif=False):
        import orjson
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult

        self.path = directory / "events.jsonl"
        file = self.path.open("wb")

        class Exporter:
            def export(self, spans):
                for span in spans:
                    record = {
                        "name": span.name,
                        "trace_id": f"{span.context.trace_id:032x}",
                        "span_id": f"{span.context.span_id:016x}",
                        "parent_id": span.parent and f"{span.parent.span_id:016x}",
                        "start": span.start_time,
                        "end": span.end_time,
                        "attributes": dict(span.attributes),
                    }
                    file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))
                file.flush()
                return SpanExportResult.SUCCESS

            def shutdown(self):
                file.close()

        self.provider = TracerProvider()
        self.processor = BatchSpanProcessor(Exporter(), max_queue_size=1 << 22)
        self.provider.add_span_processor(self.processor)
        self.span = self.provider.get_tracer("bench").start_as_current_span
        self.dumps = orjson.dumps

    def open_agent(self):
        return self.span("agent")

    def record_empty_scope(self):
        with self.span("step"):
            pass

    def record_tool(self, arguments, result, call_id=None):
        with self.span("search", attributes={"input": self.dumps(arguments).decode()}) as span:
            span.set_attribute("output", self.dumps(result).decode())

    def record_llm(self, request, response):
        with self.span("chat", attributes={"input": self.dumps(request).decode()}) as span:
            is_model = hasattr(response, "model_dump_json")
            output = response.model_dump_json() if is_model else self.dumps(response).decode()
            span.set_attribute("output", output)

    decorate_tool = Nemo.decorate_tool

    def finish_recording(self):
        assert self.processor.force_flush(600_000)


class Logfire(Otel):
    """Logfire with its default scrubbing, into the same processor. Only it and Relay redact."""

    def __init__(self, directory, *, log=True, atif=False):
        os.environ["LOGFIRE_CHECK_FOR_UPDATES"] = "false"
        # By default, its scrubbing queue drops the spans of a burst.
        os.environ["OTEL_BSP_MAX_QUEUE_SIZE"] = str(1 << 22)
        import logfire

        super().__init__(directory)
        offline_options = {"send_to_logfire": False, "console": False, "metrics": False}
        self.logfire = logfire.configure(
            **offline_options,
            inspect_arguments=False,
            data_dir=directory,
            additional_span_processors=[self.processor],
        )
        self.span = lambda name, attributes=frozendict(): logfire.span(name, **attributes)

    def finish_recording(self):
        assert self.logfire.force_flush(600_000)  # It has a queue before the processor's.


RECORDERS = {
    "relay": Relay,
    "nemo": Nemo,
    "nemo+codec": NemoWithCodec,
    "otel": Otel,
    "logfire": Logfire,
}


def count_lines(path):
    with path.open("rb") as file:
        return sum(1 for _ in file)
