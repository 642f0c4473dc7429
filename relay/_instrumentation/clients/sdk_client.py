"""Marks the requests of a provider's SDK with its base URL, and skips its delays in a replay."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._util.handle import Handle


def install_integration(base_client: ModuleType) -> Iterator[Handle]:
    yield patch_attribute(base_client.BaseClient, "_build_request", _wrap_build_request)
    yield patch_attribute(base_client.BaseClient, "_calculate_retry_timeout", _wrap_retry_delay)


def _wrap_retry_delay(calculate_delay: AnyFunction) -> AnyFunction:
    def calculate_unless_replayed(*args: Any, **kwargs: Any) -> Any:
        is_replayed = any(hasattr(arg, "_relay_is_replayed") for arg in (*args, *kwargs.values()))
        return 0.0 if is_replayed else calculate_delay(*args, **kwargs)

    return calculate_unless_replayed


def _wrap_build_request(build_request: AnyFunction) -> AnyFunction:
    def build_and_mark(client: Any, *args: Any, **kwargs: Any) -> Any:
        request = build_request(client, *args, **kwargs)
        url, base_url = request.url._uri_reference, client.base_url._uri_reference
        if (url.host, url.port) == (base_url.host, base_url.port):
            # Azure's client sends some requests outside the path of its deployment.
            is_under_base = base_url.path and url.path.startswith(base_url.path)
            request._relay_base_path = base_url.path if is_under_base else "/"
        return request

    return build_and_mark
