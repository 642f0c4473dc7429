"""Real text of several kinds, from this machine. What redaction costs depends on the kind."""

import base64
import gettext
import json
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[1]
_MAX_CORPUS_LENGTH = 8_000_000


def _read_files(paths):
    texts, size = [], 0
    for path in sorted(paths):
        texts.append(path.read_text("utf-8", errors="replace")[: _MAX_CORPUS_LENGTH // 20])
        if (size := size + len(texts[-1])) > _MAX_CORPUS_LENGTH:
            break
    return "".join(texts)


def read_source():
    library = Path(sysconfig.get_path("stdlib"))
    return _read_files(
        p for name in (".", "asyncio", "email", "http") for p in (library / name).glob("*.py")
    )


def read_coding_run():
    """Tool and model outputs from a real agent's run, about a password field."""
    texts = {}
    for path in (ROOT.parent / "shared" / "samples" / "nemo-fabric").glob("*.jsonl"):
        for event in map(json.loads, path.read_bytes().splitlines()):
            if event.get("category") in ("tool", "llm") and event["scope_category"] == "end":
                texts |= dict.fromkeys(_iter_strings(event["data"]))
    return "\n".join(texts)


def _iter_strings(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)
    elif isinstance(value, str):
        yield value


def read_json_and_locks():
    """The installed packages' JSON files, and their lists of files with checksums."""
    packages = Path(sysconfig.get_path("purelib"))
    return _read_files(packages.glob("*/RECORD"))[: _MAX_CORPUS_LENGTH // 2] + _read_files(
        packages.glob("*/*/*.json")
    )


def read_logs():
    return _read_files(
        path for path in Path("/var/log").glob("**/*.log") if path.stat().st_mode & 0o004
    )


def read_prose():
    """The system's messages in Arabic, Japanese and Russian."""
    catalogues = (
        Path("/usr/share/locale", language, "LC_MESSAGES") for language in ("ar", "ja", "ru")
    )
    messages = []
    for path in sorted(path for directory in catalogues for path in directory.glob("[a-g]*.mo")):
        with path.open("rb") as file:
            messages += gettext.GNUTranslations(file)._catalog.values()
    return "\n".join(messages)


def read_images():
    return "".join(base64.b64encode(path.read_bytes()).decode() for path in ROOT.glob("docs/*.png"))


#: A kind that this machine lacks returns no text, and is skipped.
KINDS = {
    "source": read_source,
    "coding_run": read_coding_run,
    "json_and_locks": read_json_and_locks,
    "logs": read_logs,
    "prose": read_prose,
    "images": read_images,
}
