"""Adds the arguments that make a coding agent call the gateway, where variables are not enough."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
lazy import tomllib

from relay._atof.constants import Json
from relay._util.dicts import ensure_dict, get_nonempty_string
from relay._util.platform import open_file

#: Adds an upstream with a name and a base URL, and returns the gateway's URL for it.
type AddUpstream = Callable[[str, str], str]

#: For each agent, the host that serves its account and settings, and its model calls too.
ACCOUNT_HOSTS = {"claude": "api.anthropic.com", "codex": "chatgpt.com"}

_LAUNCHERS = ("npx", "pnpx", "bunx", "pnpm", "yarn", "node", "env")
_match_agent = re.compile(
    r"(?:.*[/\\])?(claude|codex)(?:-code)?(?:@[^/\\]+|\.(?:exe|cmd|js))?", re.IGNORECASE
).fullmatch
is_interpreter = re.compile(
    r"node|deno|bunx?|npx|pnpm|yarn|tsx|ts-node|python\d*|uv|(?:ba|z)?sh|ruby|php|perl|go|java|env"
).fullmatch
_CLAUDE_VARIABLE = "ANTHROPIC_BASE_URL"


class Launch(NamedTuple):
    """The environment, without the gateway's variables, and the working directory of a command."""

    environment: Mapping[str, str]
    directory: Path

    def find_config_directory(self, variable: str, default_name: str) -> Path:
        home = Path(self.environment.get("HOME") or os.path.expanduser("~"))
        return self.directory / (self.environment.get(variable) or home / default_name)


def configure_command(
    arguments: list[str], launch: Launch, add_upstream: AddUpstream, settings_path: Path
) -> list[str]:
    """Return the arguments to execute.

    The user's configuration is only read. `settings_path` is a private file that may be created.
    """
    name, start = find_agent(arguments)
    options = arguments[start:]
    with contextlib.suppress(ValueError):  # The agent itself reports an invalid base URL.
        if name == "codex":
            options = _configure_codex(options, launch, add_upstream)
        elif name == "claude":
            options = _configure_claude(options, launch, add_upstream, settings_path)
    return arguments[:start] + options


def find_agent(arguments: list[str]) -> tuple[str | None, int]:
    """Return the name of the agent that `arguments` start, and the index of its first option."""
    for index, argument in enumerate(arguments):
        is_launcher_option = index and (
            argument.startswith("-")
            or "=" in argument
            or argument in ("dlx", "exec")
            or arguments[index - 1] in ("-p", "--package")
        )
        if not (is_launcher_option or Path(argument).stem in _LAUNCHERS):
            match = _match_agent(argument)
            return match and match[1].lower(), index + 1
    return None, 0


def _iter_options(options: list[str], *names: str) -> Iterator[tuple[slice, str]]:
    """Yield the indexes and the value of each option that has one of `names`."""
    for index, option in enumerate(options):
        if option == "--":
            return
        name, separator, value = option.partition("=")
        if option in names and index + 1 < len(options):
            yield slice(index, index + 2), options[index + 1]
        elif separator and name in names:
            yield slice(index, index + 1), value
        elif option[:2] in names and option[2:]:
            yield slice(index, index + 1), option[2:]


def _get_option(options: list[str], *names: str) -> str | None:
    values = [value for _, value in _iter_options(options, *names)]
    return values[-1] if values else None


def _load_file(path: Path, parse: Callable[[str], Any] = json.loads) -> Json:
    """Return the object in a file. It is empty if the file is invalid, which its agent reports."""
    with contextlib.suppress(OSError, ValueError):
        return ensure_dict(parse(path.read_text(encoding="utf-8-sig")))
    return {}


def _flatten_table(table: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if type(value) is dict:
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _read_codex_settings(options: list[str], home: Path) -> Json:
    """Return Codex's settings by dotted key, from its files and its ``-c`` options."""
    overrides: Json = {}
    for _, override in _iter_options(options, "-c", "--config"):
        key, _, text = override.partition("=")
        try:
            overrides |= _flatten_table({key.strip(): tomllib.loads(f"value={text}")["value"]})
        except ValueError:
            overrides[key.strip()] = text.strip()
    tables = [_load_file(Path("/etc/codex/config.toml"), tomllib.loads)]
    if "--ignore-user-config" not in options:
        tables.append(_load_file(home / "config.toml", tomllib.loads))
    profile = _get_option(options, "-p", "--profile") or (tables[-1] | overrides).get("profile")
    if type(profile) is str:
        tables.append(ensure_dict(ensure_dict(tables[-1].get("profiles")).get(profile)))
        tables.append(_load_file(home / f"{profile}.config.toml", tomllib.loads))
    return {key: value for table in tables for key, value in _flatten_table(table)} | overrides


def _find_codex_default_url(settings: Json, home: Path, environment: Mapping[str, str]) -> str:
    """Return the base URL of Codex's built-in provider, which depends on the kind of login."""
    login = _load_file(home / "auth.json")
    base_url = environment.get("OPENAI_BASE_URL")
    if environment.get("CODEX_API_KEY") or settings.get("forced_login_method") == "api":
        is_chatgpt = False
    elif login:
        is_chatgpt = bool(login.get("tokens")) and login.get("auth_mode") != "apikey"
    else:  # The login is in the system's keyring, or has yet to be made.
        is_chatgpt = not base_url
    if is_chatgpt:
        backend_url = settings.get("chatgpt_base_url") or "https://chatgpt.com/backend-api"
        return f"{str(backend_url).rstrip('/')}/codex"
    return base_url or "https://api.openai.com/v1"


def _configure_codex(options: list[str], launch: Launch, add_upstream: AddUpstream) -> list[str]:
    home = launch.find_config_directory("CODEX_HOME", ".codex")
    settings = _read_codex_settings(options, home)
    if (provider := settings.get("model_provider", "openai")) == "openai":
        key = "openai_base_url"
        url = settings.get(key) or _find_codex_default_url(settings, home, launch.environment)
    elif not (url := settings.get(key := f"model_providers.{provider}.base_url")):
        return options
    # The last override wins, and those after a subcommand may replace all that are before it.
    index = max((item.stop for item, _ in _iter_options(options, "-c", "--config")), default=0)
    override = f"{key}={json.dumps(add_upstream('codex', str(url)))}"
    return [*options[:index], "-c", override, *options[index:]]


def _is_trusted_by_claude(options: list[str], launch: Launch) -> bool:
    """Whether Claude Code applies this directory's settings, which could redirect its API key."""
    path = launch.find_config_directory("CLAUDE_CONFIG_DIR", "") / ".claude.json"
    projects = ensure_dict(_load_file(path).get("projects"))
    working_directory = launch.directory.resolve()
    return not {"-p", "--print"}.isdisjoint(options) or any(
        ensure_dict(projects.get(directory.as_posix())).get("hasTrustDialogAccepted")
        for directory in (working_directory, *working_directory.parents)
    )


def _configure_claude(
    options: list[str], launch: Launch, add_upstream: AddUpstream, path: Path
) -> list[str]:
    """Override a base URL in Claude Code's settings, which take precedence over variables."""
    home = launch.find_config_directory("CLAUDE_CONFIG_DIR", ".claude")
    paths = {"user": home / "settings.json"}
    if _is_trusted_by_claude(options, launch):
        paths["project"] = launch.directory / ".claude/settings.json"
        paths["local"] = launch.directory / ".claude/settings.local.json"
    sources = _get_option(options, "--setting-sources")
    layers = [_load_file(paths[name]) for name in paths if sources is None or name in sources]
    indexes, text = [(slice(0, 0), "{}"), *_iter_options(options, "--settings")][-1]
    try:
        is_inline = text.lstrip().startswith("{")
        content = text if is_inline else (launch.directory / text).read_bytes()
        settings = ensure_dict(json.loads(content))
    except OSError, ValueError:
        return options  # Claude Code reports the invalid option.
    urls = [ensure_dict(layer.get("env")).get(_CLAUDE_VARIABLE) for layer in (*layers, settings)]
    if not (url := next(filter(get_nonempty_string, reversed(urls)), None)):
        return options
    variables = {_CLAUDE_VARIABLE: add_upstream("claude-code", url)}
    with open(path, "x", encoding="utf-8", opener=open_file) as file:
        json.dump(settings | {"env": ensure_dict(settings.get("env")) | variables}, file)
    return [*options[: indexes.start], "--settings", str(path), *options[indexes.stop :]]
