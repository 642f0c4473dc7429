"""Builds the ``http.client`` responses that urllib and urllib3 read from."""

import http.client
import io
from types import SimpleNamespace
from typing import Any

from relay._http.replies import Reply


class _SocketFile(io.BytesIO):
    """Reads like a socket that has received `data`, and then is closed or times out."""

    def __init__(self, data: bytes, timeout_message: str | None) -> None:
        super().__init__(data)
        self._timeout_message = timeout_message

    def readinto(self, buffer: Any) -> int:
        if not (byte_count := super().readinto(buffer)) and self._timeout_message is not None:
            raise TimeoutError(self._timeout_message)
        return byte_count


def build_stdlib_response(reply: Reply) -> Any:
    """Return `reply` as a response whose body fails as the recorded one did."""
    headers = "".join(f"{name}: {value}\r\n" for name, value in reply.headers.items())
    reason, body = http.client.responses.get(reply.status, ""), reply.body
    if body and "transfer-encoding" in reply.headers:
        body = b"%x\r\n%b\r\n" % (len(body), body)
    failure = reply.failure
    file = _SocketFile(
        f"HTTP/1.1 {reply.status} {reason}\r\n{headers}\r\n".encode() + body,
        failure.message if failure and "Timeout" in failure.error_type_name else None,
    )
    socket: Any = SimpleNamespace(makefile=lambda _: io.BufferedReader(file))
    response = http.client.HTTPResponse(socket, method="POST")
    response.begin()
    return response
