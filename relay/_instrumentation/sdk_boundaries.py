"""Patches the SDK functions that must let an intercept's exception through unchanged."""

import functools
from collections.abc import Iterator
from types import ModuleType

from relay._http.tunneling import unwrap_errors
from relay._instrumentation.patching import patch_attribute, wrap_in_context
from relay._util.handle import Handle

#: For each module, the functions that retry or wrap the exceptions of an HTTP client.
SDK_BOUNDARIES = {
    "openai._base_client": ("SyncAPIClient.request", "AsyncAPIClient.request"),
    "anthropic._base_client": ("SyncAPIClient.request", "AsyncAPIClient.request"),
    "groq._base_client": ("SyncAPIClient.request", "AsyncAPIClient.request"),
    "botocore.client": ("BaseClient._make_api_call",),
    "aiobotocore.client": ("AioBaseClient._make_api_call",),
    "requests.adapters": ("HTTPAdapter.send",),
    "litellm": ("completion", "acompletion", "embedding", "aembedding"),
    "dspy.clients.execution": ("execute", "aexecute"),
}


def install_integration(module: ModuleType) -> Iterator[Handle]:
    wrap = functools.partial(wrap_in_context, lambda *args, **kwargs: unwrap_errors())
    for name in SDK_BOUNDARIES[module.__name__]:
        yield patch_attribute(module, name, wrap)
