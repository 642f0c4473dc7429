"""Whether a credential is found must depend little on which characters a generator chose."""

import json
import random
import string

import pytest

import relay
from relay._redaction.document import built_in_matcher
from relay._redaction.known_secrets import known_secrets
from relay._redaction.redactor import Redactor

LAYOUTS = [
    "environment:\n  POSTGRES_PASSWORD: {}\n",
    "spring.datasource.password={}\n",
    "connect(user='ann', password='{}')",
    "helm install --set adminPassword={}",
    "Username: ann\nPassword: {}\n",
    "page.fill('#password', '{}')",
    "<password>{}</password>",
]
ALPHANUMERIC = string.ascii_letters + string.digits


@pytest.fixture
def redact_text():
    redactor = Redactor(relay.Redaction())

    def redact_alone(text):
        known_secrets.clear()
        return redactor.redact_value(text)

    yield redact_alone
    known_secrets.clear()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "password",
    [
        "xKqLmZrtBvWn",
        "n4GxQ8wbTz2Lrk",
        "s1Z8bodg1Bhk",
        "blueTiger2024",
        "blue_tiger_42",
        "Blue.tiger2024",
        "83920174",
        "G%m0KG@%B7Eb9s",
    ],
)
def test_a_password_that_could_be_an_identifier_is_redacted(redact_text, layout, password):
    assert redact_text(layout.format(password)) == layout.format("[REDACTED]")


@pytest.mark.parametrize("alphabet", [ALPHANUMERIC, ALPHANUMERIC + "!@#$%^&*"])
def test_nearly_every_generated_password_of_twelve_characters_is_redacted(redact_text, alphabet):
    generator = random.Random(0)
    passwords = ["".join(generator.choices(alphabet, k=12)) for _ in range(140)]
    leaked_passwords = [
        password
        for password, layout in zip(passwords, LAYOUTS * 20, strict=True)
        if password in redact_text(layout.format(password))
    ]
    assert len(leaked_passwords) <= 2


@pytest.mark.parametrize("encode", [str, repr, lambda text: json.dumps({"output": text})])
@pytest.mark.parametrize(
    "template",
    [
        "Use this token to call the staging API: «5d8e2b71-c4a9-4f36-9e07-b1a63f82d5c4»",
        "Enter the following password to continue:\n\n«8c2f5e91b7a04d63ae18f09c4b72d5e6»\n",
        "The root password for the lab (do not share): «n0rthW1nd!x»",
        "crypto isakmp key «Tunn3l!Branch4» address 198.51.100.7",
        "config.set :password, '«Xy7!kq92»'",
        "I tried «Biscuit1975» as the password.",
        "When sudo asks for the password type «Lantern903!»",
        "page.getByLabel('Password').fill('«Juniper$4410»')",
        "Your API key has been created. Copy it now.\n\n«d93a5f17-6e2c-48b0-a7d4-1f8c0b63e925»",
        "Login successful! Welcome User123!",
        "kinit: Password incorrect for User01@EXAMPLE",
        "Returns the private key, see {@link X509Certificate#getEncoded}",
        "  password: $(value)\n- task: DotNetCoreCLI@2",
        "type User {\n  password: String!\n  created: ISO8601DateTime!\n}",
        "apiKey = process.env.GCP_SA!\nPassword = TextBox2\npassword: S3Config",
        "Rotate the API key in CI.\n3f9a1c7e5b2d8f04a6c1e9b7d3f5a2c8e4b6d0f1 Add tests",
        "Could not find the API key for tenant: 5d8e2b71-c4a9-4f36-9e07-b1a63f82d5c4",
        "Failed to refresh token for tenant: 5d8e2b71-c4a9-4f36-9e07-b1a63f82d5c4",
        "Password reset requested for user 8fKq2LmZx7RtB4vNc8WpY3sDh6J2",
        "The fingerprint of your API key has this hash:\n8c2f5e91b7a04d63ae18f09c4b72d5e6",
        "The password prompt crashed in Dialog@1b6d3586. Closes: Bug#54039",
        "secret = Hash.sha256\npassword = pbkdf2_sha256\npassword: 128\nsecret = 1234567",
        "The key is in Sheet1!B12.",
        "password = cfgDBPwd\npassword: Utf8String",
        "secret: Base64Value\nlogin(password=newPassword2)",
        "client: Pick<Client, 'apiKey' | 'baseURL'>,",
    ],
)
def test_a_generated_value_near_a_name_is_redacted_unless_it_is_an_id(
    redact_text, encode, template
):
    parts = template.replace("»", "«").split("«")
    text = "".join(parts)
    parts[1::2] = ["[REDACTED]"] * (len(parts) // 2)
    assert redact_text(encode(text)) == encode("".join(parts))


def test_the_ids_in_a_log_have_no_hit_to_process_on_every_turn():
    line = b"INFO login ok user=5d8e2b71-c4a9-4f36-9e07-b1a63f82d5c4 job=8fKq2LmZx7RtB4vNc8Wp\n"
    assert built_in_matcher.scan_text(line * 3) == []


def test_a_scrambled_value_has_one_hit():
    hits = built_in_matcher.scan_text(b"password=xKqLmZrtBvWn")
    assert len(hits) == 1
