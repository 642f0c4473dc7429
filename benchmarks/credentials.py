"""Redaction's two error rates, on synthetic layouts or on real files.

``python -m benchmarks.credentials`` prints how many synthetic keys are found. Given paths, it
prints every line that redaction changes in their text files. It then replaces each placeholder in
them, such as ``YOUR_API_KEY``, with a made-up credential, and prints those that are not redacted.
"""

import base64
import collections
import difflib
import gzip
import itertools
import json
import random
import re
import string
import sys
from pathlib import Path

import relay
from relay._redaction.known_secrets import known_secrets

ALPHABETS = {
    "B": string.ascii_letters + string.digits,
    "W": string.ascii_letters + string.digits + "-_",
    "S": string.ascii_letters + string.digits + "+/",
    "H": "0123456789abcdef",
    "U": string.ascii_uppercase + "234567",
    "L": string.ascii_lowercase + string.digits,
    "D": string.digits,
}
UUID = "{H8}-{H4}-{H4}-{H4}-{H12}"

# The variable that each service's documentation uses, and its key's form.
PREFIXED_KEY_FORMATS = {
    "OPENAI_API_KEY": "sk-proj-{W74}T3BlbkFJ{W74}",
    "ANTHROPIC_API_KEY": "sk-ant-api03-{W93}AA",
    "GEMINI_API_KEY": "AIzaSy{W33}",
    "GOOGLE_CLIENT_SECRET": "GOCSPX-{W28}",
    "AWS_BEARER_TOKEN_BEDROCK": "ABSKQmVkcm9ja0FQSUtleS{S108}==",
    "NVIDIA_API_KEY": "nvapi-{W64}",
    "HF_TOKEN": "hf_{B34}",
    "GROQ_API_KEY": "gsk_{B52}",
    "XAI_API_KEY": "xai-{B80}",
    "OPENROUTER_API_KEY": "sk-or-v1-{H64}",
    "DEEPSEEK_API_KEY": "sk-{H32}",
    "PERPLEXITY_API_KEY": "pplx-{B48}",
    "REPLICATE_API_TOKEN": "r8_{B37}",
    "CEREBRAS_API_KEY": "csk-{L48}",
    "FIREWORKS_API_KEY": "fw_{B24}",
    "ELEVENLABS_API_KEY": "sk_{H48}",
    "TAVILY_API_KEY": "tvly-dev-{B32}",
    "FIRECRAWL_API_KEY": "fc-{H32}",
    "E2B_API_KEY": "e2b_{H40}",
    "PINECONE_API_KEY": "pcsk_{B6}_{B63}",
    "LANGSMITH_API_KEY": "lsv2_pt_{H32}_{H10}",
    "LANGFUSE_SECRET_KEY": "sk-lf-" + UUID,
    "GITHUB_TOKEN": "ghp_{B36}",
    "GH_PAT": "github_pat_{B22}_{B59}",
    "GITLAB_TOKEN": "glpat-{W20}",
    "DOCKER_PAT": "dckr_pat_{W27}",
    "NPM_TOKEN": "npm_{B36}",
    "TWINE_PASSWORD": "pypi-AgEIcHlwaS5vcmc{W150}",
    "SLACK_BOT_TOKEN": "xoxb-{D12}-{D13}-{B24}",
    "TELEGRAM_BOT_TOKEN": "{D10}:AA{W33}",
    "STRIPE_SECRET_KEY": "sk_live_{B99}",
    "SHOPIFY_ACCESS_TOKEN": "shpat_{H32}",
    "SENDGRID_API_KEY": "SG.{W22}.{W43}",
    "RESEND_API_KEY": "re_{B8}_{B24}",
    "SUPABASE_KEY": "sb_secret_{B22}_{B8}",
    "DATABRICKS_TOKEN": "dapi{H32}",
    "DIGITALOCEAN_TOKEN": "dop_v1_{H64}",
    "VAULT_TOKEN": "hvs.{W90}",
    "LINEAR_API_KEY": "lin_api_{B40}",
    "NOTION_TOKEN": "ntn_{D11}{B35}",
    "SENTRY_AUTH_TOKEN": "sntryu_{H64}",
    "QDRANT_API_KEY": "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.eyJ{B40}.{W43}",
}
GENERIC_KEY_FORMATS = {
    "AWS_SECRET_ACCESS_KEY": "{S40}",
    "AZURE_OPENAI_API_KEY": "{H32}",
    "AZURE_STORAGE_KEY": "{S86}==",
    "AZURE_CLIENT_SECRET": "{B3}8Q~{W34}",
    "MISTRAL_API_KEY": "{B32}",
    "CO_API_KEY": "{B40}",
    "VOYAGE_API_KEY": "pa-{W43}",
    "FAL_KEY": UUID + ":{H32}",
    "EXA_API_KEY": UUID,
    "SERPAPI_API_KEY": "{H64}",
    "BRAVE_API_KEY": "BSA{W28}",
    "DEEPGRAM_API_KEY": "{H40}",
    "WANDB_API_KEY": "{H40}",
    "TWILIO_AUTH_TOKEN": "{H32}",
    "CLOUDFLARE_API_TOKEN": "{W40}",
    "DISCORD_TOKEN": "MT{B24}.{W6}.{W38}",
    "VERCEL_TOKEN": "{B24}",
    "RABBITMQ_DEFAULT_PASS": "{B16}",
}
#: What documentation and tests write where a credential belongs.
PLACEHOLDER = re.compile(
    r"(?i)<(?:your|my)[ _-](?:[a-z]+[ _-]){0,2}(?:key|token|secret|password)(?:[ _-]here)?>"
    r"|(?<![\w<$./-])(?:your[_-](?:[a-z]+[_-]){0,2}(?:key|token|secret|password)(?:[_-]here)?"
    r"|my-?(?:secret-?)?pass(?:w(?:or)?d)?|s[3e]kr[3ei]t|s3cr[3e]t|hunter2|changeme|p[@4]ssw[0o]rd"
    r"|passw0rd|(?:password|secret)123\d*|(?:top|super)-?secret)(?![\w(-])"
)
CONTEXT_CHARACTERS = 1000


def to_camel_case(name):
    return re.sub("_(.)", lambda match: match[1].upper(), name.lower())


def split_key(key):
    return [key[offset : offset + 5] for offset in range(0, len(key), 5)]


# What a tool returns. The last three give no name, so only a shape can find the key there.
LAYOUTS = {
    "field": lambda name, key: {name.lower(): key},
    "environment file": lambda name, key: f"DEBUG=1\n{name}={key}\nPORT=80\n",
    "shell": lambda name, key: f'export {name}="{key}" && python app.py',
    "JSON file": lambda name, key: json.dumps({"service": {to_camel_case(name): key}}, indent=2),
    "YAML": lambda name, key: f"service:\n  {name.lower()}: {key}\n  retries: 3\n",
    "TOML": lambda name, key: f'[service]\n{name.lower()} = "{key}"\n',
    "Kubernetes": lambda name, key: f"env:\n- name: {name}\n  value: {key}\n",
    "Dockerfile": lambda name, key: f"FROM python\nENV {name} {key}\n",
    "Python default": lambda name, key: f'key = os.getenv("{name}", "{key}")\n',
    "JavaScript": lambda name, key: f"const key = process.env.{name} || '{key}';\n",
    "XML": lambda name, key: (
        f"<config><{to_camel_case(name)}>{key}</{to_camel_case(name)}></config>"
    ),
    "curl": lambda name, key: f"curl -H 'Authorization: Bearer {key}' https://example.com",
    "URL": lambda name, key: f"GET https://example.com/v1?q=1&{name.lower()}={key} 200",
    "option": lambda name, key: f"tool --{name.lower().replace('_', '-')} {key} run",
    "repr in a log": lambda name, key: json.dumps({"message": f"using { ({name: key})!r}"}),
    "grep in colour": lambda name, key: f".env:\x1b[01;31m\x1b[K{name}\x1b[m\x1b[K={key}\n",
    "bytes": lambda name, key: f"HOME=/root\0{name}={key}\0".encode(),
    "prose": lambda name, key: f"I tried {key}, and it was refused.",
    "diff": lambda name, key: f'-    client = connect("{key}")\n+    client = connect()\n',
    "stream": lambda name, key: iter(["Here", " it is: ", *split_key(key), "."]),
}
UNNAMED_LAYOUTS = ("prose", "diff", "stream")


def make_key(key_format, generator):
    def generate_characters(match):
        return "".join(generator.choices(ALPHABETS[match[1]], k=int(match[2])))

    return re.sub(r"\{([A-Z])(\d+)\}", generate_characters, key_format)


@relay.tool
def stream_chunks(chunks):
    yield from chunks


def record_values(values):
    """Each value as subscribers see it, when it is a tool's result."""
    captured_events = []
    with relay.subscribe(captured_events.append):
        for value in values:
            if hasattr(value, "__next__"):
                list(stream_chunks(value))
            else:
                with relay.tool("t") as call:
                    call.output = {"result": value}
    return [event.data["result"] for event in captured_events[1::2]]


def find_unredacted_keys(seed):
    """Return the key count, and the service and layout of each key not fully redacted."""
    generator = random.Random(seed)
    cases = [
        (name, layout, make_key(key_format, generator))
        for name, key_format in (PREFIXED_KEY_FORMATS | GENERIC_KEY_FORMATS).items()
        for layout in LAYOUTS
        if name in PREFIXED_KEY_FORMATS or layout not in UNNAMED_LAYOUTS
    ]
    results = record_values(LAYOUTS[layout](name, key) for name, layout, key in cases)
    missed = []
    for (name, layout, key), result in zip(cases, results, strict=True):
        text = "".join(result) if layout == "stream" else json.dumps(result)
        text = base64.b64decode(result).decode() if layout == "bytes" else text
        if any(key[offset : offset + 10] in text for offset in range(len(key) - 9)):
            missed.append((name, layout))
    return len(cases), missed


def iter_text_files(root):
    """Yield the path and text of each UTF-8 file under `root`, which may be compressed by gzip."""
    for path in [root] if root.is_file() else sorted(root.rglob("*")):
        try:
            data = path.read_bytes()
            text = (gzip.decompress(data) if path.suffix == ".gz" else data).decode()
        except OSError, UnicodeDecodeError:
            continue
        if not path.is_symlink():
            yield path, text


def redact_text(text):
    known_secrets.clear()
    return record_values([text])[0]


def iter_inserted_credentials(text, generator):
    """Yield each placeholder's line with a credential in it, and whether that is redacted."""
    for match in PLACEHOLDER.finditer(text):
        is_key = re.search("(?i)key|token", match[0])
        secret = make_key("{B30}a1" if is_key else "{B12}a1", generator)
        before = text[max(match.start() - CONTEXT_CHARACTERS, 0) : match.start()]
        after = text[match.end() : match.end() + CONTEXT_CHARACTERS]
        line = before.rpartition("\n")[2][-70:] + secret + after.partition("\n")[0][:30]
        yield line.strip(), secret not in redact_text(before + secret + after)


def _iter_replaced_lines(text, redacted):
    old, new = text.split("\n"), redacted.split("\n")
    if len(old) == len(new):
        yield from (pair for pair in zip(old, new, strict=True) if pair[0] != pair[1])
        return
    for tag, start, _, new_start, _ in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag == "replace":
            yield old[start], new[new_start]


def measure_files(roots):
    counts, generator = collections.Counter(), random.Random(0)
    for path, text in itertools.chain.from_iterable(map(iter_text_files, roots)):
        counts.update(files=1, characters=len(text), lines=text.count("\n"))
        if (redacted := redact_text(text)) != text:
            for old, new in _iter_replaced_lines(text, redacted):
                offset = max(new.find("[REDACTED]") - 50, 0)
                print(f"changed {path}: {old[offset : offset + 130].strip()!r}")
                counts["changed lines"] += 1
        for line, is_redacted in iter_inserted_credentials(text, generator):
            counts.update({"inserted credentials": 1, "missed credentials": not is_redacted})
            if not is_redacted:
                print(f"missed {path}: {line!r}")
    print(*(f"{count:,} {name}" for name, count in counts.items()), sep="\n")


def measure_synthetic_keys():
    rounds = [find_unredacted_keys(seed) for seed in range(10)]
    missed = [case for _, cases in rounds for case in cases]
    key_count = sum(count for count, _ in rounds)
    print(*missed, sep="\n")
    print(f"{key_count - len(missed):,} of {key_count:,} keys were removed completely")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_files(map(Path, sys.argv[1:]))
    else:
        measure_synthetic_keys()
