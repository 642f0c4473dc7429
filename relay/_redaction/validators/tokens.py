"""Checks of a value whose syntax identifies it: a key format, a header, a URL or a DSN."""

import re

from relay._redaction import values
from relay._redaction.base64_text import decode_digits
from relay._redaction.patterns import compile_lazily
from relay._redaction.rule import Candidate
from relay._redaction.values import is_password_like, is_random

_match_host_without_port = compile_lazily(rb"@([\w.-]++)/\w").fullmatch
_is_package_scheme = compile_lazily(
    rb"(?i:gh|git(?:hub|lab)?|bitbucket|[jh]sr|hf|pkg|file|docker|oci|uses|node|deno|workspace):"
).fullmatch
_is_revision = compile_lazily(
    rb"v?\d+(?:\.\d+){0,2}(?:-[\w.]+)?|main|master|latest|next|stable|develop|HEAD|[\da-f]{7,}"
).fullmatch
_is_generic_word = compile_lazily(
    rb"(?i)(?:my|the|some|db)?[_-]?(?:pass(?:w(?:or)?d)?|pwd?|secret|token|(?:api[_-]?)?key|port)"
).fullmatch


def accept_any(_: Candidate) -> bool:
    return True


def is_random_value(candidate: Candidate) -> bool:
    return is_random(candidate.value, 16)


def is_scheme_token(candidate: Candidate) -> bool:
    value = candidate.value
    return candidate.is_in_error or is_random(value, 8) or _is_base64_login(value)


def is_non_generic(candidate: Candidate) -> bool:
    return not _is_generic_word(candidate.value)


def is_service_key(candidate: Candidate) -> bool:
    """Check what follows a service's prefix, which ``sk-1234-fix-login-page`` also has."""
    longest_run = max(re.findall(rb"[A-Za-z0-9]+", candidate.value[:300]), key=len)
    has_digits = len(re.findall(rb"\d", longest_run)) >= 4
    is_unbroken = len(longest_run) >= 12 or not candidate.value.startswith(b"sk-")
    return (is_unbroken and is_random(candidate.value)) or (
        len(longest_run) >= 16
        and (has_digits or len(set(longest_run)) < 4 or is_random(longest_run))
    )


def is_encoded_private_key(candidate: Candidate) -> bool:
    """Accept base64 that decodes to a private key, and not to a certificate."""
    return b"PRIVATE KEY" in _decode_base64(candidate.value)


def is_authorization_token(candidate: Candidate) -> bool:
    """Accept a header's token, but not a parameter such as ``realm=example``."""
    return is_scheme_token(candidate) and b"=" not in candidate.value.rstrip(b"=")


def is_secret_cookie(candidate: Candidate) -> bool:
    """Accept cookies that are not a template, if one has a value of three characters or more."""
    return not values.has_template(candidate.value) and bool(
        re.search(rb"=[^;]{3}", candidate.value)
    )


def is_url_password(candidate: Candidate) -> bool:
    """Accept a URL's password unless it is a generic word or a template."""
    return is_non_generic(candidate) and not values.has_template(candidate.value)


def is_data_source_password(candidate: Candidate) -> bool:
    """Accept a password, but not the package in ``github:owner/name@branch/file``."""
    value = candidate.value
    host = _match_host_without_port(candidate.suffix) if b"/" in value else None
    if host and (
        _is_package_scheme(candidate.prefix) or _is_revision(host[1]) or value.endswith(b"/")
    ):
        return False
    return is_url_password(candidate)


def is_seed_phrase(candidate: Candidate) -> bool:
    return values.is_seed_phrase(candidate.value)


def is_url_signature(candidate: Candidate) -> bool:
    """Accept a value that looks random without its percent escapes."""
    return not candidate.value.isdigit() and is_random(re.sub(rb"%..", b"", candidate.value), 8)


def is_sql_password(candidate: Candidate) -> bool:
    """Accept a statement's password, but not the quoted name in "identified by 'name'"."""
    is_statement = b"identified by" not in candidate.prefix or is_password_like(candidate.value)
    return is_statement and is_url_password(candidate)


def is_password_like_value(candidate: Candidate) -> bool:
    return is_password_like(candidate.value)


def _is_base64_login(value: bytes) -> bool:
    return bool(re.fullmatch(rb"[ -~]+:[ -~]*", _decode_base64(value)))


def _decode_base64(value: bytes) -> bytes:
    return decode_digits(re.sub(rb"[^\w+/-]", b"", value[:400]))
