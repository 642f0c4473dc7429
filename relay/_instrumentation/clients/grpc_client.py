"""Reports a model call over gRPC as a loss, and blocks it during a replay or under a budget."""

import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from relay._http.isolation import raise_if_limited
from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._scopes.interception import raise_if_replaying, registry
from relay._scopes.layers import find_enclosing
from relay._scopes.losses import report_loss
from relay._scopes.pending_calls import find_requestless_call
from relay._util.handle import Handle

# The services of Gemini, Vertex AI and xAI. Others, such as databases, are not blocked.
_is_provider_method = re.compile(
    rb"/(?:google\.ai\.generativelanguage|google\.cloud\.aiplatform\.\w+\.PredictionService|xai_api)\b"
).match
_is_billed_method = re.compile(
    r"/(?!GetDeferred|GetStored|Delete|List)"
    r"\w*(?:Generate|Predict|Embed(?!ding)|Completion|Sample)\w*\Z"
).search


def install_integration(channel: ModuleType) -> Iterator[Handle]:
    for name, stub in vars(channel).items():
        if name.endswith("MultiCallable"):
            for method in vars(stub).keys() & {"__call__", "with_call", "future"}:
                yield patch_attribute(stub, method, _wrap_stub_call)


def _wrap_stub_call(call: AnyFunction) -> AnyFunction:
    def check_and_call(stub: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_provider_method(method := getattr(stub, "_method", b"")):
            _check_provider_call(method.decode())
        return call(stub, *args, **kwargs)

    return check_and_call


def _check_provider_call(method: str) -> None:
    raise_if_replaying(registry.get_handlers(), method)
    is_recorded = find_enclosing("llm") or find_enclosing("embedder") or find_requestless_call()
    if _is_billed_method(method) and not is_recorded:
        raise_if_limited(method, "a gRPC client")
        report_loss("A model call over gRPC outside relay.llm is not recorded")
