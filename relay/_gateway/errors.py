"""The gateway's own errors, in the format of the provider that the client expects."""

import errno
import re
from urllib.parse import quote

import orjson

from relay._atof.constants import Json
from relay._gateway.connection import Head
from relay._http.replies import Reply, create_reply
from relay._util.errors import RelayError

# The error type at Anthropic and OpenAI, and the status name at Google.
_ERROR_TYPES = {
    400: ("invalid_request_error", "INVALID_ARGUMENT"),
    403: ("permission_error", "PERMISSION_DENIED"),
    404: ("not_found_error", "NOT_FOUND"),
    407: ("authentication_error", "UNAUTHENTICATED"),
    413: ("request_too_large", "INVALID_ARGUMENT"),
    426: ("invalid_request_error", "FAILED_PRECONDITION"),
    502: ("api_error", "UNAVAILABLE"),
}


class GatewayError(RelayError):
    """A request that the gateway rejects with `status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ConnectError(ConnectionError):
    """The upstream is unreachable. A replay to httpx raises its exception of the same name."""

    status = 502


def _describe_error(error: BaseException) -> tuple[int, str]:
    """Return the status and the message that a client receives for `error`."""
    message = str(error).encode(errors="replace").decode()
    if isinstance(error, GatewayError | ConnectError):
        return error.status, f"Relay gateway: {message}"
    # It is a replay's, a budget's or an intercept's. No SDK retries a 400.
    return 400, f"Relay gateway: {type(error).__name__}: {message}"


def _find_error_code(message: str) -> str:
    """Return the code that Node.js has for a connection failure. A recording has only `message`."""
    if match := re.search(r"\[Code (\w+)\]", message, re.ASCII):
        return match[1]
    if match := re.search(r"\[Errno (-?\d+)\]", message):
        return errno.errorcode.get(int(match[1]), "ENOTFOUND")
    if "[SSL" in message:
        return "EPROTO"
    return "ETIMEDOUT" if "timed out" in message else "ECONNREFUSED"


def build_error_event(error: BaseException) -> Json:
    """Return `error` as an event of the Responses WebSocket."""
    status, message = _describe_error(error)
    details = {"message": message, "type": _ERROR_TYPES[status][0], "param": None, "code": None}
    return {"type": "error", "status": status, "error": details}


def build_error_reply(request: Head, error: BaseException) -> Reply:
    status, message = _describe_error(error)
    error_type, status_name = _ERROR_TYPES[status]
    path = request.target.partition(b"?")[0]
    body: object
    if "anthropic-version" in request.headers or path.endswith(b"/messages"):
        body = {"type": "error", "error": {"type": error_type, "message": message}}
    elif "x-goog-api-key" in request.headers or b"enerateContent" in path:
        body = {"error": {"code": status, "message": message, "status": status_name}}
    else:
        body = {"error": build_error_event(error)["error"]}
    headers = {"x-should-retry": "false"} if status < 500 else {}
    if status == 502:  # The Node.js preload turns this into the client's connection error.
        headers["relay-connect-error"] = f"{_find_error_code(message)} {quote(message)}"
    if status == 407:
        headers["proxy-authenticate"] = 'Basic realm="relay"'
    return create_reply(status, orjson.dumps(body), headers)
