"""Signs a request again if an intercept changed its body after AWS Signature Version 4 did."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

#: Returns the headers that sign a request with another body.
type Signer = Callable[[bytes], dict[str, str]]

# A request is sent right after it is signed, so only the latest signers are needed.
_MAX_SIGNER_COUNT = 1024
# By ``Authorization`` header, because an async SDK may sign in another thread.
_signers: OrderedDict[str, Signer] = OrderedDict()


def add_signer(authorization: str, signer: Signer) -> None:
    _signers[authorization] = signer
    if len(_signers) > _MAX_SIGNER_COUNT:
        _signers.popitem(last=False)


def clear_signers() -> None:
    _signers.clear()


def sign_modified_body(headers: Iterable[tuple[Any, Any]], body: bytes) -> dict[str, str]:
    """Return the headers to replace when `body` replaces the request's.

    Raises:
        RuntimeError: The request is signed, and its signer is unknown.
    """
    values = (value for name, value in headers if _decode_header(name).lower() == "authorization")
    if not (authorization := _decode_header(next(values, ""))).startswith("AWS4-"):
        return {}
    if not (signer := _signers.get(authorization)):
        raise RuntimeError(
            "an intercept changed a request that has an AWS signature, so it was not sent: Relay"
            " can sign a request again only if botocore's SigV4Auth signed it"
        )
    return signer(body)


def _decode_header(text: object) -> str:
    return text.decode("latin-1") if isinstance(text, bytes) else str(text)
