"""Text that only resembles a credential is kept, and a doubtful match is not remembered."""

import pytest

import relay
from relay._redaction.known_secrets import known_secrets
from relay._redaction.redactor import Redactor


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("HKCU\\App\\token={}", "gUYhpmMOeXHtStJshyqb4OpvQRJg"),
        ("\bpwd={}", "Al7XKDbmHPlJ"),
        ("<client_secret>{}</client_secret>", "vWhaBTZBjypfEHTTI?rQh"),
        ("HTTP_AUTHORIZATION={}", "correcthorsebatterystaple"),
    ],
)
def test_a_credential_that_resembles_a_false_positive_is_redacted(template, secret):
    known_secrets.clear()
    redacted = Redactor(relay.Redaction()).redact_value(template.format(secret))
    assert redacted == template.format("[REDACTED]")


@pytest.mark.parametrize(
    "value",
    [
        "Unpacking gir1.2-secret-1:arm64 (0.20.5-3) ...\nSetting up node-cookie:ppc64el.",
        "ii  python3-secret:i386  libpam-password:s390x",
        "image: example/external-secrets:v0.9.11-ubi\nimage: example/secret:3f2b8c1e9a4d4e7b8c2f",
        "arn:aws:secretsmanager:us-east-1:123456789012:secret:shop-Xk3vQz9Lw2Rt",
        "Run keytool -genkeypair with the -signerkeypass option",
        """<input name="set-password" value="{% translate 'Save' %}">""",
        'dependencies = [("auth", "0004_alter_user_email_max_length")]',
        "/etc/passwd:12:daemon1",
        "PASS: ld-x86-64/pr23486b\n--- PASS: TestX509Parse2 (0.01s)\nPASS: t4013a",
        "secret: 1.4.2-rc1\npassword: 2026-01-08T10:00:00Z\npassword: scram-sha-256",
        "secret: certs/tls2.pem\npassword: 30000ms\ncheck secret=config/v2/app",
        {"pwd": "src/app2", "private_key": "~/.ssh/id_ed25519", "credentials": "gcp-2.json"},
        {"password": ["Ensure this value has 8 characters.", "is too short"]},
        {"password": "must not be blank", "api_key": "Missing", "secret": "rotated"},
        "NAME   READY   SECRET         AGE\nweb    True    web-tls-2024   12d",
        "name,secret\napp,shop-frontend-2",
        "TLS_SECRET=shop-2024\nexistingSecret: regcred2\nsecret: shop-settings-g9hdh4k2mt",
        "secret: shop-tls-2024\nexistingSecret: 'postgres-15'\ntlsSecret:\n  wildcard-2024\n",
        "imagePullSecrets:\n  - registry-eu1\nhelm install --set auth.existingSecret=redis-7",
        {"secret": "db-creds-2024", "existingSecret": "postgres-15", "pullSecrets": ["quay-2"]},
        {"authorization": "manual", "credentials": "PhD"},
    ],
)
def test_words_versions_and_paths_are_unchanged(value):
    assert Redactor(relay.Redaction()).redact_value(value) == value


@pytest.mark.parametrize(
    ("labeled", "text"),
    [
        ("secret: release2024", "release2024"),
        ({"secret": "frontend-bundle-staging"}, "frontend-bundle-staging"),
        ({"cookie": "variant2"}, "variant2"),
        ({"password": "x86_64"}, "x86_64"),
        ("DB_PASSWORD=build/out2/main", "build/out2/main"),
        ("pytest -k mysql -pno:cacheprovider", "no:cacheprovider"),
        ("pytest -m mysql -pno:flake8", "no:flake8"),
        (["pytest", "-k", "mysql", "-pno:flake8"], "no:flake8"),
        ("push app:build123@registry:5000", "build123"),
        ("push app:build123@registry/team", "build123"),
        ("AUTH v2beta1\n", "v2beta1"),
        ("my password is sunshine and it does not work", "sunshine"),
        ("The password is purple monkey dishwasher.", "purple monkey dishwasher"),
        ('The secret is "practice makes it perfect".', "practice makes it perfect"),
        ('password: "confirmation mismatch"', "confirmation mismatch"),
        ("echo registry2 | get-login | docker login --password-stdin", "registry2"),
        ("name,secret\napp,release2024", "release2024"),
        ("example.com\tTRUE\t/\tTRUE\t0\tlayout\tvariant2", "variant2"),
    ],
)
def test_a_doubtful_match_is_redacted_but_not_remembered(labeled, text):
    redactor = Redactor(relay.Redaction())
    assert text not in str(redactor.redact_value(labeled))
    assert redactor.redact_value(f"Built {text} today") == f"Built {text} today"
    assert redactor.redact_message(f"Cannot build {text}") == f"Cannot build {text}"


@pytest.mark.parametrize(
    "template",
    [
        "password: {}",
        "user:ann password:{}",
        "pg://ann:{}@db",
        "ann:{}@tcp(db)/shop",
        "cd a && sudo /opt/db/mysql -p{}",
        "docker exec db mysql -uroot -p{}",
        "Command '['mysql', '-p{}']' failed",
        "db:6379> AUTH {}",
        "machine example.com login ann password {}",
        "echo {} | docker login --password-stdin",
        "user,password\nann,{}",
    ],
)
def test_an_explicitly_labeled_password_is_remembered(template):
    redactor = Redactor(relay.Redaction())
    redactor.redact_value(template.format("Winter2024x"))
    assert redactor.redact_value("Try Winter2024x.") == "Try [REDACTED]."


@pytest.mark.parametrize("template", ['password = "{}"', 'My password is "{}".'])
def test_a_long_passphrase_is_remembered(template):
    redactor = Redactor(relay.Redaction())
    known_secrets.clear()
    redactor.redact_value(template.format("my dog has fleas"))
    assert redactor.redact_value("Try my dog has fleas.") == "Try [REDACTED]."


@pytest.mark.parametrize("template", ["AUTH {}", "app:{}@db/shop", "ssh db mysql -p{}"])
def test_a_random_value_is_remembered_in_any_context(template):
    redactor = Redactor(relay.Redaction())
    redactor.redact_value(template.format("q7Lm2Xv9Rt4Kp8Zw"))
    assert redactor.redact_value("Try q7Lm2Xv9Rt4Kp8Zw.") == "Try [REDACTED]."


def test_a_known_secret_is_redacted_completely_if_another_is_its_prefix():
    redactor = Redactor(relay.Redaction())
    redactor.redact_value([{"password": "hunter2"}, {"password": "hunter2-x9!"}])
    assert redactor.redact_value("Try hunter2-x9! now") == "Try [REDACTED] now"
