"""Lets SDKs create clients and send requests during a replay, when there is no API key."""

import contextlib
import os
from collections.abc import Iterator

from relay._instrumentation.instrument import Integrations
from relay._replay.base_urls import PLACEHOLDER_API_KEY
from relay._util.threads import create_reentrant_lock

API_KEY_VARIABLES = (
    *("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "MISTRAL_API_KEY"),
    "GOOGLE_GENERATIVE_AI_API_KEY",
)
# Has a variable's name once for each active replay that uses its placeholder.
_placeholder_variables: list[str] = []
_placeholder_lock = create_reentrant_lock()

_key_check_patches = Integrations({"anthropic": "clients.anthropic_key_check"})


@contextlib.contextmanager
def use_placeholder_api_keys() -> Iterator[list[str]]:
    """Set the missing API key variables during the block, and yield their names."""
    with contextlib.ExitStack() as stack:
        with _placeholder_lock:
            missing_names = [name for name in API_KEY_VARIABLES if name not in os.environ]
            for name in dict.fromkeys([*missing_names, *_placeholder_variables]):
                os.environ.setdefault(name, PLACEHOLDER_API_KEY)
                _placeholder_variables.append(name)
                stack.callback(_release_placeholder, name)
        if "ANTHROPIC_API_KEY" in _placeholder_variables:
            stack.enter_context(_key_check_patches.acquire_patches(stack))
        yield missing_names


def _release_placeholder(name: str) -> None:
    """Unset the variable `name` when the last replay that uses its placeholder ends."""
    with _placeholder_lock:
        _placeholder_variables.remove(name)
        if name not in _placeholder_variables and os.environ.get(name) == PLACEHOLDER_API_KEY:
            del os.environ[name]
