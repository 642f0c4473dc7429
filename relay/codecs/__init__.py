"""Decodes each provider's requests, responses and streams into one neutral message model.

Subclass `Codec` and `register` it to add support for another provider.
"""

from relay._providers.messages import (
    Assembler,
    Codec,
    Media,
    Message,
    Request,
    Response,
    ToolCall,
    ToolResult,
    Usage,
)
from relay._providers.registry import decode_request, decode_response, register

__all__ = [
    "Assembler",
    "Codec",
    "Media",
    "Message",
    "Request",
    "Response",
    "ToolCall",
    "ToolResult",
    "Usage",
    "decode_request",
    "decode_response",
    "register",
]
