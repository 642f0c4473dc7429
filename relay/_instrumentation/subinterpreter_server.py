"""Runs a subinterpreter's recording operations in the main interpreter."""

import _interpreters
import contextlib
import itertools
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from relay._atof.constants import INTERCEPTED, Json
from relay._bus.recording_context import DEFAULT_CONTEXT, RecordingContext
from relay._bus.reporting import log_warning, report_bug
from relay._http.destinations import is_provider_address
from relay._http.isolation import block_request, is_blocked_address, raise_if_limited
from relay._scopes import api, blocks
from relay._scopes.decorators import find_request
from relay._scopes.generators import GeneratorRecorder
from relay._scopes.interception import Interception, raise_if_replaying, registry
from relay._scopes.losses import report_loss
from relay._scopes.outcomes import ForwardedError
from relay._scopes.propagation import inject, resume
from relay._scopes.scope import Scope, current
from relay._scopes.scoring import score
from relay._scopes.stack import stack_top
from relay._scopes.subinterpreter.channel import ERROR_TYPES, decode_value
from relay._util.threads import BackgroundThread
from relay._values.snapshot import take_snapshot

_MODEL_CATEGORIES = "llm", "embedder"
_ERROR_NAMES = frozenset(error_type.__name__ for error_type in ERROR_TYPES)
# A subinterpreter does not inherit changes to `sys.path`, which may be what makes Relay importable.
_CONNECT_SCRIPT = """
exec('''
import sys
sys.path.append(directory)
try:
    from relay._scopes.subinterpreter.channel import channel
finally:
    sys.path.pop()
channel.open_pipes(*descriptors)
''', dict(directory={!r}, descriptors={!r}))
"""

_servers: dict[int, _Server] = {}


@contextlib.contextmanager
def connect_interpreter(
    interpreter_id: Any, scope: Scope | None, recording: RecordingContext
) -> Iterator[None]:
    """Record what the interpreter does during the block under `scope`."""
    server = None
    # For an invalid or busy interpreter, the caller's own call raises the error.
    with contextlib.suppress(_interpreters.InterpreterError, TypeError, ValueError):
        if not _interpreters.is_running(interpreter_id, restrict=True):
            server = _servers.get(interpreter_id) or _Server(interpreter_id)
            server.caller = scope, recording
    if server and not server.is_connected:
        with blocks.ScopeActivation(scope, recording):
            server.report_loss("work")
    try:
        yield
    finally:
        if server:
            server.caller = None, DEFAULT_CONTEXT


def _refuse_if_intercepted(category: str, name: str, input: object) -> None:
    """Raise if an intercept or a replay would act on a call. Only an error can be sent back."""
    handlers, subject = registry.get_handlers(), f"{name} in a subinterpreter"
    if category in _MODEL_CATEGORIES:
        raise_if_replaying(handlers, subject)
    original_json = take_snapshot(input)
    interception = Interception(handlers._replace(reuse_call=None), category, name, input)
    if interception.metadata.get(INTERCEPTED) == "replayed":
        raise_if_replaying(handlers, subject)
    if error := interception.error:
        if type(error).__name__ in _ERROR_NAMES:
            raise error
        raise RuntimeError(f"an intercept blocked {subject} with {error!r}")
    is_modified = take_snapshot(interception.call.input) != original_json
    if interception.is_answered or interception.has_result_callbacks or is_modified:
        raise RuntimeError(f"an intercept cannot change the input or the result of {subject}")


class _Server:
    """Serves one subinterpreter on a thread, until it exits. Each operation is a public method."""

    def __init__(self, interpreter_id: int) -> None:
        self.caller: tuple[Scope | None, RecordingContext] = None, DEFAULT_CONTEXT
        self.is_connected = False
        self._interpreter_id = interpreter_id
        self._scopes: dict[int, Scope] = {}
        self._open_scopes: dict[int, Scope] = {}
        self._generator_recorders: dict[int, GeneratorRecorder] = {}
        self._keys = itertools.count(1)
        self._thread = BackgroundThread(self._serve_requests)
        _servers[interpreter_id] = self
        with contextlib.suppress(OSError, RuntimeError), contextlib.ExitStack() as cleanup:
            descriptors: list[int] = []
            cleanup.callback(lambda: list(map(os.close, descriptors)))
            descriptors += os.pipe()
            descriptors += os.pipe()
            self._request_descriptor, request_writer, reply_reader, self._reply_descriptor = (
                descriptors
            )
            self._thread.start()
            descriptors[:] = request_writer, reply_reader  # The thread closes the other two.
            script = _CONNECT_SCRIPT.format(str(Path(__file__).parents[2]), descriptors)
            run_script: Any = _interpreters.run_string  # Unlike `exec`, it is not patched.
            if run_script(interpreter_id, script, restrict=True) is None:
                self.is_connected = True
                cleanup.pop_all()

    def _serve_requests(self) -> None:
        with (
            contextlib.suppress(OSError, EOFError),
            open(self._request_descriptor, "rb") as requests,
            open(self._reply_descriptor, "wb") as replies,
        ):
            while True:
                self._thread.mark_idle()
                request = pickle.load(requests)
                self._thread.mark_busy()
                pickle.dump(self._handle_request(*request), replies)
                replies.flush()
        _servers.pop(self._interpreter_id, None)
        for scope in reversed(self._open_scopes.values()):
            scope.end(error=GeneratorExit())

    def _handle_request(
        self, operation: str, arguments: dict[str, bytes], block: Any, released_keys: list[int]
    ) -> tuple[str | None, object]:
        """Return None and the result, or the name and the message of an error to raise."""
        try:
            with contextlib.ExitStack() as stack:
                self._enter_context(stack, *block)
                values = {name: self._decode_value(data) for name, data in arguments.items()}
                return None, getattr(self, operation)(**values)
        except Exception as error:
            if type(error).__name__ in _ERROR_NAMES:
                return type(error).__name__, str(error)
            report_bug("recording for a subinterpreter", error)
            self.report_loss("operation")
            return None, None
        finally:
            for key in released_keys:
                self._scopes.pop(key, None)

    def _enter_context(
        self,
        stack: contextlib.ExitStack,
        key: int | None,
        carrier: bytes | None,
        tag_blocks: tuple[bytes, ...],
        is_disabled: bool,
        hides_content: bool,
    ) -> None:
        scope, recording = self.caller
        if is_disabled or hides_content:
            recording = recording._replace(
                disabled=is_disabled or recording.disabled,
                hides_content=hides_content or recording.hides_content,
            )
        stack.enter_context(blocks.ScopeActivation(scope, recording))
        if carrier is not None:
            stack.enter_context(resume(self._decode_value(carrier)))
        for tags in tag_blocks:
            stack.enter_context(blocks.tags(**self._decode_value(tags) or {}))
        if key:
            stack.enter_context(blocks.set_variable(stack_top, self._scopes[key]))

    def _decode_value(self, data: bytes) -> Any:
        try:
            return decode_value(data)
        except Exception:
            self.report_loss("value that cannot be copied")
            return None

    def _describe_scope(self, scope: Scope) -> tuple[int, str, str, str]:
        self._scopes[key := next(self._keys)] = scope
        return key, scope.uuid, scope.name, scope.category

    def start_scope(
        self,
        function_name: str,
        name: str | None,
        input: Any,
        metadata: Json | None,
        options: Json | None,
        uuid: str,
        call_name: str | None,
    ) -> tuple[int, str, str, str]:
        if options is None:  # It may have had `exclude` or `capture`.
            options = {"capture": False}
        if type(options.get("parent")) is int:
            options["parent"] = self._scopes[options["parent"]]
        create_scope = getattr(api, function_name)
        if call_name:
            name, _, input = find_request(
                create_scope(name, **options), name or call_name, input or {}
            )
        scope: Scope = create_scope(name, input, metadata=metadata or None, **options)
        if call_name and registry.is_active:
            _refuse_if_intercepted(scope.category, scope.name, input)
        scope._uuid = uuid
        description = self._describe_scope(scope.start())
        self._open_scopes[description[0]] = scope
        return description

    def end_scope(
        self,
        key: int,
        output: object,
        metadata: Json | None,
        is_closed: bool,
        outcomes: list[Json] | None,
    ) -> None:
        if scope := self._open_scopes.pop(key, None):
            scope.metadata.update(metadata or {})
            error = (
                GeneratorExit() if is_closed else ForwardedError(*outcomes) if outcomes else None
            )
            if recorder := self._generator_recorders.pop(key, None):
                recorder.end_scope(error, output)
            else:
                scope.end(output, error=error)

    def start_generator(self, key: int | None) -> None:
        if key:
            self._generator_recorders[key] = recorder = GeneratorRecorder(self._scopes[key])
            recorder.start_scope()

    def record_item(self, key: int, item: object) -> None:
        if recorder := self._generator_recorders.get(key):
            recorder.record_item(item)

    def describe_current_scope(self) -> tuple[int, str, str, str] | None:
        return self._describe_scope(scope) if (scope := current()) else None

    def record_score(self, on: Any, key: int | None, **arguments: Any) -> None:
        score(on=self._scopes[key] if key else on, **arguments)

    record_mark = staticmethod(api.mark)
    inject_scope = staticmethod(inject)

    def report_loss(self, subject: str) -> None:
        if blocks.is_recording():
            report_loss(reason := f"A subinterpreter's {subject} is not recorded")
            log_warning(reason, reason)

    def check_address(self, host: object, port: object) -> None:
        """Fail closed before a connection to a provider, since no HTTP client is instrumented."""
        if not isinstance(host, str):
            return
        port = port if isinstance(port, int) else None
        if is_blocked_address(handlers := registry.get_handlers(), host, port):
            block_request(handlers, "CONNECT", host, port)
        is_in_model_call = (scope := current()) and scope.category in _MODEL_CATEGORIES
        if is_provider_address(host, port) and not is_in_model_call:
            raise_if_limited(host, "a subinterpreter")
            self.report_loss("model call outside relay.llm")
