"""Selects the parts of a request's URL and headers that affect its response.

The rest is never recorded, since it may have a credential.
"""

import functools
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

from relay._atof.constants import Json

_HEADER_NAMES = (
    *("anthropic-beta", "openai-beta", "x-amzn-bedrock-trace"),
    *("x-amzn-bedrock-guardrailidentifier", "x-amzn-bedrock-guardrailversion"),
)
_NAMES_BY_KEY = {key: name for name in _HEADER_NAMES for key in (name, name.encode())}
_search_deployment = re.compile(
    r"/(?:deployments|endpoints|serving-endpoints|tunedModels)/([^/:]+)"
).search
# Google's APIs have the version in the path, and the method after a colon.
_search_path_version = re.compile(r"/(v\d\w*)/(?:models|projects|publishers)/.*:\w+\Z").search


def select_request_options(path: str, query: str, headers: Iterable[tuple[Any, Any]]) -> Json:
    options = dict(_select_url_options(path, query))
    for key, value in headers:
        if name := _NAMES_BY_KEY.get(key.lower()):
            text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
            # A header may be repeated. Anthropic's SDK adds an OAuth flag for some credentials.
            flags = set(re.findall(r"[^,\s]+", f"{options.get(name, '')},{text}"))
            if text := ",".join(sorted(flag for flag in flags if not flag.startswith("oauth-"))):
                options[name] = text
    return options


@functools.lru_cache(256)
def _select_url_options(path: str, query: str) -> frozendict[str, str]:
    deployment, version = _search_deployment(path), _search_path_version(path)
    options = {
        "deployment": deployment and deployment[1],
        "api-version": version[1] if version else dict(parse_qsl(query)).get("api-version"),
    }
    return frozendict({name: value for name, value in options.items() if value})
