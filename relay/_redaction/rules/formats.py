"""Rules for credentials that have a recognizable format, and need no name."""

from relay._redaction import prefilters
from relay._redaction.key_formats import KEY_FORMATS
from relay._redaction.rule import Rule
from relay._redaction.rules.subpatterns import WORD_START
from relay._redaction.validators import tokens

RULES = (
    Rule(
        "a service's key",
        tuple(map(prefilters.build_key_prefilter, KEY_FORMATS)),
        rb"(?: %b | (?<=%%[0-9A-F]{2}) | (?<=/bot) ) (?P<value> %b ) (?![A-Za-z0-9])"
        % (WORD_START, b"|".join(key_format.key_pattern for key_format in KEY_FORMATS)),
        tokens.is_service_key,
        positive_example="use «gsk_a1B2c3D4e5F6g7H8i9J0k1L2» now",
        negative_example="git checkout feature/sk-1234-fix-login-page",
        is_conclusive=True,
    ),
    Rule(
        "a JSON web token",
        (rb"\.eyJ|eyJhbGciOi",),
        WORD_START + rb"(?P<value> eyJ[\w-]{8,}+ (?: \.[\w-]*+ ){1,3} \.[\w-]++ )",
        tokens.accept_any,
        positive_example="got «eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl».",
        negative_example="sourceMappingURL=data:application/json;base64,eyJhbGciOiJIUzI1NiJ9",
        is_conclusive=True,
    ),
    Rule(
        "a private key in base64",
        (rb"LS0tLS1CRUdJTi",),
        WORD_START + rb"(?P<value> LS0tLS1CRUdJTi[A-Za-z0-9+/]{40,}+ =* )",
        tokens.is_encoded_private_key,
        positive_example="tls.key: «LS0tLS1CRUdJTiBQUklWQVRFIEtFWS0tLS0tCk1JSUV2UUlCQURBTkJna3Fo»",
        negative_example="tls.crt: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUV2UUlCQURBTkJna3Fo",
        is_conclusive=True,
    ),
)
