"""A credential is found wherever it is in a long string, of which only parts are decoded."""

import hashlib
import json

import pytest

import relay
from relay._redaction.known_secrets import known_secrets
from relay._redaction.redactor import Redactor

KEY = "gsk_a1B2c3D4e5F6g7H8i9J0k1L2"
PADDING = 'print("caf\u00e9\\n")\n' * 400
TABLE_ROWS = "".join(f"user{index},«sunshine»\n" for index in range(400))


@pytest.fixture
def redactor():
    known_secrets.clear()
    yield Redactor(relay.Redaction())
    known_secrets.clear()


@pytest.mark.parametrize(
    "template",
    [
        f"{PADDING}use «{KEY}»\n{PADDING}password: «hunter2»\n{PADDING}",
        f"{PADDING}use «{KEY}»\n\nuser,password\n{TABLE_ROWS}\n{PADDING}",
        f"{PADDING}Cookie: «sid={'a1' * 3000}»\n{PADDING}",
        json.dumps(
            {"lines": PADDING.split(), "password": "«sunshine»"}, indent=1, ensure_ascii=False
        ),
        f"{PADDING}{[{'type': 'password', 'value': '«sunshine»'}]}\n\n{PADDING}",
    ],
    ids=["distant", "table", "line", "document", "literal"],
)
def test_a_long_string_is_redacted_completely(redactor, template):
    parts = template.replace("»", "«").split("«")
    text = "".join(parts)
    parts[1::2] = ["[REDACTED]"] * (len(parts) // 2)
    assert redactor.redact_value({"result": text}) == {"result": "".join(parts)}


def test_a_numbered_data_frame_is_redacted_if_its_arrows_are_escaped(redactor):
    text = json.dumps(f"{PADDING}     1→  user password role\n     2→0  ann sunshine  dev\n")
    assert redactor.redact_value(text) == text.replace("sunshine", "[REDACTED]")


@pytest.mark.parametrize("prefix", ["\n", "\\n", "\x01", "\\u00a0", "%20", " \x1b[0m"])
def test_a_key_is_redacted_after_an_escape_that_ends_with_a_letter_or_digit(redactor, prefix):
    assert redactor.redact_value(f"a{prefix}{KEY}") == f"a{prefix}[REDACTED]"


def test_many_known_secrets_are_found_before_and_after_the_searcher_is_compiled(redactor):
    secrets = [hashlib.sha256(bytes([index])).hexdigest()[:24] for index in range(100)]
    redactor.redact_value([{"password": secret} for secret in secrets])
    for padding in ("", "word " * 200_000):
        assert redactor.redact_value([padding, *secrets]) == [padding, *["[REDACTED]"] * 100]


@pytest.mark.parametrize("encode", [str, repr, lambda text: "got " + json.dumps([repr(text)])])
@pytest.mark.parametrize("line_count", [0, 230, 1000])
def test_color_codes_do_not_hide_a_credential(redactor, encode, line_count):
    diff = "\x1b[32m+ added\x1b[m\n" * line_count
    template = diff + "DB_PASS\x1b[01;31m\x1b[KWORD\x1b[m=\x1b[32m{}\x1b[m\n" + diff
    # The second text resends the first, so only the part that changed is scanned.
    for value, expected in [("$PASSWORD", "$PASSWORD"), ("correct-horse", "[REDACTED]")]:
        redacted = redactor.redact_value({"data": encode(template.format(value))})
        assert redacted == {"data": encode(template.format(expected))}
