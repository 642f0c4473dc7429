"""Remembers how botocore signed a request, so that it can be signed again with another body."""

import functools
import hashlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from relay._http import signing
from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._scopes.interception import registry
from relay._util.handle import Handle

_HASH_HEADER = "X-Amz-Content-SHA256"
_SIGNATURE_HEADERS = ("Authorization", "Date", "X-Amz-Date", _HASH_HEADER)


def install_integration(auth: ModuleType) -> Iterator[Handle]:
    yield patch_attribute(auth.SigV4Auth, "add_auth", _wrap_add_auth)
    yield Handle(signing.clear_signers)


def _wrap_add_auth(add_auth: AnyFunction) -> AnyFunction:
    def sign_and_remember(signer: Any, request: Any) -> Any:
        result = add_auth(signer, request)
        if registry.is_active and (authorization := request.headers.get("Authorization")):
            create_request = functools.partial(
                request.__class__, request.method, request.url, params=request.params
            )
            sign = functools.partial(add_auth, signer)
            signing.add_signer(
                authorization,
                functools.partial(_sign_body, sign, create_request, dict(request.headers)),
            )
        return result

    return sign_and_remember


def _sign_body(
    sign: AnyFunction, create_request: AnyFunction, original_headers: Any, body: bytes
) -> dict[str, str]:
    request = create_request(headers=original_headers, data=body)
    headers = request.headers
    if "Content-Length" in headers:
        headers.replace_header("Content-Length", str(len(body)))
    if headers.get(_HASH_HEADER, "UNSIGNED-PAYLOAD") != "UNSIGNED-PAYLOAD":
        headers.replace_header(_HASH_HEADER, hashlib.sha256(body).hexdigest())
    sign(request)
    return {name: headers[name] for name in _SIGNATURE_HEADERS if name in headers}
