"""The variables that cover the calls of a program that ignores the base URL variables.

Node.js loads a script that sends its model requests to the gateway. Any other program can only be
stopped, by making the gateway its proxy, since the gateway has no certificate for a provider.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from relay._bus.recording_context import get_limiters
from relay._http import destinations, endpoints
from relay._http.isolation import LOOPBACK_HOST, normalize_address
from relay._replay import base_urls
from relay._replay.budgets import Budget
from relay._scopes.interception import registry
lazy from relay._gateway.proxies import find_proxy_url, is_supported_proxy
lazy from relay._gateway.server import Route

_PRELOAD_PATH = Path(__file__).with_name("startup") / "preload.cjs"
_is_plain_url = re.compile(r"[^/]*//[^/@?]*(?:/[^?]*)?").fullmatch
# Nothing can listen on port 0, so a call fails instead of escaping a replay or a limit.
_UNREACHABLE_URL = "http://127.0.0.1:0/{}"
_LOOPBACK_HOSTS = ["localhost", "127.0.0.1", "0.0.0.0", "::1"]
CODEX_HOME_VARIABLE = "CODEX_HOME"
# No variable gives Codex a base URL, and a proxy cannot refuse every URL in its configuration. It
# exits if its home does not exist, and prints the path. The launcher restores the original value.
# It has no spaces, since a shell would split an unquoted $CODEX_HOME into relative paths.
_INVALID_CODEX_HOME = "/dev/null/a-Relay-replay-or-limit-hides-CODEX_HOME/start-codex-by-its-name"
# Otherwise it is only detected: Codex writes a trace of each session to the directory in this.
CODEX_TRACE_VARIABLE = "CODEX_ROLLOUT_TRACE_ROOT"


def must_block_calls() -> bool:
    """Whether a replay or a limit forbids a call that the gateway does not see."""
    has_budget = any(isinstance(limiter, Budget) for limiter in get_limiters())
    return has_budget or registry.get_handlers().blocked_addresses is not None


def add_preload(environment: Mapping[str, str]) -> str:
    """Return the ``NODE_OPTIONS`` of `environment` with the preload, which must be first."""
    option = f"--require {json.dumps(str(_PRELOAD_PATH), ensure_ascii=False)}"
    options = environment.get("NODE_OPTIONS", "")
    return options if option in options else f"{option} {options}".rstrip()


def build_client_variables(
    environment: Mapping[str, str],
    route: Route | None,
    launcher: Sequence[str] = (),
    trace_directory: Path | None = None,
) -> dict[str, str]:
    """Return the base URL and proxy variables for `route`, and those that load the Node.js preload.

    Without a `route`, every call fails. If there is a `launcher` command, Node.js starts Codex with
    it, and a replay or a limit keeps Codex from starting without it. Otherwise such a Codex creates
    `trace_directory`.
    """
    get_base_url = route.get_base_url if route else _UNREACHABLE_URL.format
    upstreams, names = base_urls.find_upstreams(environment)
    variables = base_urls.build_variables(environment, names, get_base_url)
    # Only the gateway can use a base URL that has credentials or a query.
    upstreams = {name: url for name, url in upstreams.items() if _is_plain_url(url)}
    restored_names = [name for name in names if names[name] in upstreams]
    if route and must_block_calls():
        variables |= _build_proxy_variables(environment, route)
        restored_names += variables.keys() & {"http_proxy", "HTTP_PROXY"}
    if launcher and must_block_calls():
        variables[CODEX_HOME_VARIABLE] = _INVALID_CODEX_HOME
        restored_names.append(CODEX_HOME_VARIABLE)
    elif launcher and trace_directory and CODEX_TRACE_VARIABLE not in environment:
        variables[CODEX_TRACE_VARIABLE] = str(trace_directory)
        restored_names.append(CODEX_TRACE_VARIABLE)
    patterns = {
        "providerHost": destinations.build_provider_host_pattern(),
        "modelPath": endpoints.build_model_path_pattern(),
    }
    settings: dict[str, object] = {
        name: pattern.replace(r"\A", "^").replace(r"\Z", "$") for name, pattern in patterns.items()
    }
    settings |= {
        "url": get_base_url(""),
        "suffixes": endpoints.MODEL_CALL_SUFFIXES,
        "isBlocking": must_block_calls(),
        "upstreamUrls": list(upstreams.values()),
        "variables": {name: (environment.get(name), variables[name]) for name in restored_names},
        "launcher": launcher,
    }
    return variables | {
        "NODE_OPTIONS": add_preload(environment),
        "RELAY_GATEWAY": json.dumps(settings),
    }


def _build_proxy_variables(environment: Mapping[str, str], route: Route) -> dict[str, str]:
    """Return the variables that make `route` the proxy. They take precedence over ``ALL_PROXY``."""
    variables: dict[str, str] = {}
    for scheme in ("http", "https"):
        if is_supported_proxy(find_proxy_url(environment, scheme) or scheme):
            names = f"{scheme}_proxy", f"{scheme.upper()}_PROXY"
            variables |= dict.fromkeys(names, route.enable_proxy(environment, scheme))
    # A proxy changes the error for a closed port, so loopback bypasses it unless it has a provider.
    has_both_proxies = {"http_proxy", "https_proxy"} <= variables.keys()
    is_loopback_proxied = has_both_proxies and _has_loopback_provider(environment)
    hosts = [route.address] if is_loopback_proxied else _LOOPBACK_HOSTS
    return variables | base_urls.build_no_proxy_variables(environment, *hosts)


def _has_loopback_provider(environment: Mapping[str, str]) -> bool:
    urls = base_urls.find_upstreams(environment)[0].values()
    addresses = [normalize_address(urlsplit(url).hostname or "", None) for url in urls]
    addresses += registry.get_handlers().blocked_addresses or ()
    return any(host == LOOPBACK_HOST for host, _ in addresses)
