"""``nox`` runs the quick checks, and ``nox -s full`` the rest. ``nox -l`` lists every session."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

nox.needs_version = ">=2026.12.24"
nox.options.default_venv_backend = "uv"
# The tests outside CORE_TESTS need fork, signals or pseudo-terminals.
nox.options.sessions = ["windows" if os.name == "nt" else "quick"]

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
CONSTRAINTS = ROOT / "constraints.txt"

#: A marker expression that selects the tests of the ``full`` session. ``quick`` has the others.
FULL_TESTS = " or ".join(
    marker.partition(":")[0] for marker in PROJECT["tool"]["pytest"]["ini_options"]["markers"]
)

FRAMEWORKS = {
    "pydantic_ai": ["pydantic-ai-slim[openai]"],
    "adk": ["google-adk"],
    "strands": ["strands-agents[openai]"],
    "litellm": ["litellm"],
    "dspy": ["dspy"],
    "mcp": ["mcp", "openai"],
    "llama_index": ["llama-index-core", "llama-index-llms-openai"],
}

WINDOWS_PYTHON = ROOT.parent / "shared" / "tools" / "windows-python"
#: The exit status of WINDOWS_PYTHON when there is no Windows build of PYTHON_VERSION.
NO_WINDOWS_BUILD = 77
CORE_TESTS = [
    f"tests/{name}"
    for name in (
        "atof cli redaction runs scopes values bus/test_bus.py replay/test_intercepts.py"
        " subscribers/test_jsonl.py subscribers/test_files.py test_stored.py"
    ).split()
]
# NumPy is omitted, because it crashes under Wine.
CORE_REQUIREMENTS = (
    "anthropic atif hypothesis mypy nats-py openai opentelemetry-exporter-otlp-proto-http"
    " pytest pytest-asyncio pytest-timeout pywin32 starlette trio uvicorn zstandard"
).split()

#: The tests start hundreds of interpreters, which must not each compile the same modules.
WRITE_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}

define_session = functools.partial(nox.session, python=PYTHON_VERSION)


def get_framework_constraints(framework):
    return ROOT / "tests" / "frameworks" / "constraints" / f"{framework}.txt"


def install_pinned(session, *requirements, constraints=CONSTRAINTS):
    """Install ``requirements`` at the versions in ``constraints``.

    uv caches the wheels that it builds, so a source distribution is built once for all sessions.
    """
    session.install("-c", str(constraints), "--build-constraints", str(CONSTRAINTS), *requirements)


def get_requirements(*groups):
    """Return Relay with every extra, and the members of the dependency ``groups``."""
    return ["-e", ".[all]", *nox.project.dependency_groups(PROJECT, *groups)]


def run_linters(session):
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")
    session.run("mypy")


def check_javascript(session):
    """Install the packages of tests/package.json, then lint and type-check the ES modules."""
    if not (shutil.which("npm") or os.environ.get("CI")):
        session.warn("npm is not installed, so the JavaScript checks and tests are skipped")
        return
    with session.chdir(ROOT / "tests"):
        session.run("npm", "install", "--prefer-offline", external=True, silent=True)
        session.run("npm", "run", "--silent", "check", external=True)


def run_pytest(session, *arguments):
    parallel = ["-n", "2", "--dist", "worksteal"]
    session.run("pytest", "-q", *parallel, *arguments, *session.posargs, env=WRITE_BYTECODE)


def run_concurrently(session, *commands):
    """Run two single-threaded `commands` at a time, and print the output of each as it ends."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(functools.partial(subprocess.run, **options), commands):
            print(result.stdout, end="", flush=True)
            if result.returncode:
                session.error(f"{' '.join(result.args)} exited with status {result.returncode}")


def run_quick_checks(session):
    # mypy uses one core. On the other, collection compiles the modules that the tests import.
    command = [shutil.which("pytest", path=session.bin), "--collect-only"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | WRITE_BYTECODE):
        run_linters(session)
    run_pytest(session, "-m", f"not ({FULL_TESTS})")


@define_session
def quick(session):
    """Lint, types, and the unit and integration tests. Needs no system packages."""
    install_pinned(session, *get_requirements("lint", "test"))
    run_quick_checks(session)


@define_session
def full(session):
    """Everything that `quick` omits: marked tests, frameworks, installs and Windows."""
    install_pinned(session, *get_requirements("lint", "test"))
    check_javascript(session)
    run_pytest(session, "-m", FULL_TESTS)
    names = [f"frameworks(framework={name!r})" for name in FRAMEWORKS]
    names += ["trl", "package(source='wheel')", "package(source='git')", "windows"]
    mypy = shutil.which("mypy", path=session.bin)
    run_concurrently(
        session,
        [mypy, "--platform", "win32", "--cache-dir", ".mypy_cache/win32"],
        *([sys.executable, "-m", "nox", "-s", name] for name in names),
    )


@define_session
def lint(session):
    """Only the lint and type checks of `quick`."""
    install_pinned(session, *get_requirements("lint", "test"))
    run_linters(session)


@nox.session(venv_backend="none")
def javascript(session):
    """Only the JavaScript lint and type checks of `full`. Needs Node.js 26."""
    check_javascript(session)


@define_session
@nox.parametrize("framework", list(FRAMEWORKS))
def frameworks(session, framework):
    """Record and replay one framework. Each has its own environment, since their pins conflict."""
    constraints = get_framework_constraints(framework)
    install_pinned(session, "-e", ".[otlp]", *FRAMEWORKS[framework], constraints=constraints)
    session.run("python", "-m", "tests.frameworks.check", framework, env=WRITE_BYTECODE)


@define_session
def trl(session):
    """Load exported data sets with `datasets`, and render them with TRL's chat templates."""
    install_pinned(session, "-e", ".", *nox.project.dependency_groups(PROJECT, "trl"))
    # TRL depends on PyTorch, which its templates do not need.
    install_pinned(session, "--no-deps", "trl", constraints=get_framework_constraints("trl"))
    # Transformers stays out of the other sessions, where LangChain would import it.
    environment = WRITE_BYTECODE | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    session.run("pytest", "-q", "--noconftest", "tests/frameworks/check_trl.py", env=environment)


@define_session
@nox.parametrize("source", ["wheel", "git"])
def package(session, source):
    """Check that an installed copy, with no extras, works outside the checkout."""
    with tempfile.TemporaryDirectory() as directory, session.chdir(directory):
        if source == "wheel":
            options = ["--build-constraints", str(CONSTRAINTS), "--out-dir", directory]
            session.run_install("uv", "build", "-q", *options, str(ROOT))
            install_pinned(session, str(*Path(directory).glob("*.whl")))
        else:
            install_pinned(session, f"atof-relay @ git+{ROOT.as_uri()}")
        shutil.copy(ROOT / "examples" / "quickstart.py", directory)
        session.run("python", "quickstart.py", silent=True)
        session.run("relay", "validate", "--strict", "quickstart.jsonl", "quickstart.json")
        session.run("relay", "view", "quickstart.jsonl", "-o", "page.html")
        typed = "import importlib.resources as r; assert (r.files('relay') / 'py.typed').is_file()"
        session.run("python", "-c", typed)
        connected = "import sys; assert 'relay' in sys.modules"
        session.run("relay", "run", "--", "python", "-I", "-c", connected, silent=True)


@define_session
def windows(session):
    """Run the quickstart and the core tests on Windows, or on its CPython under Wine."""
    quickstart = str(ROOT / "examples" / "quickstart.py")
    with tempfile.TemporaryDirectory() as directory:
        if os.name == "nt":
            install_pinned(session, "-e", ".", *CORE_REQUIREMENTS)
            session.run("pytest", "-q", *CORE_TESTS)
            with session.chdir(directory):
                session.run("python", quickstart)
            return
        if not WINDOWS_PYTHON.exists():
            session.skip(f"this is not Windows, and {WINDOWS_PYTHON} does not exist")
        install_pinned(session, "uv")
        environment = {
            "PATH": f"{session.bin}{os.pathsep}{os.environ['PATH']}",
            "UV_CONSTRAINT": CONSTRAINTS.name,
            "VERSION": PYTHON_VERSION,
            "WITH": " ".join(CORE_REQUIREMENTS),
        }
        # session.run() does not return the exit status.
        command = [WINDOWS_PYTHON, quickstart]
        status = subprocess.call(command, env=os.environ | environment | {"IN": directory})
        if status == NO_WINDOWS_BUILD:
            session.skip(f"there is no Windows build of Python {PYTHON_VERSION} to run under Wine")
        if status:
            session.error(f"the quickstart exited with status {status}")
        # Wine lacks calls that Trio makes, and that the platform module makes through _wmi.
        source = "import sys; sys.modules['_wmi'] = None; import pytest; sys.exit(pytest.main())"
        options = ["-q", "-p", "no:cacheprovider", "-k", "not trio", *CORE_TESTS]
        session.run(str(WINDOWS_PYTHON), "-c", source, *options, env=environment, external=True)


@define_session
def latest(session):
    """Run the checks of `quick` on the latest release of each dependency, without constraints."""
    session.install(*get_requirements("lint", "test"))
    run_quick_checks(session)


@define_session
def constraints(session):
    """Regenerate the constraints files. Existing pins are kept, except with `-- --upgrade`."""
    command = ["uv", "pip", "compile", "-q", "--universal", "--no-header", "--no-annotate"]
    command += ["--python-version", PYTHON_VERSION, *session.posargs]
    groups = [f"--group={group}" for group in PROJECT["dependency-groups"]]
    session.run(*command, "pyproject.toml", "--all-extras", *groups, "-o", str(CONSTRAINTS))
    for framework, requirements in FRAMEWORKS.items():
        input_path = Path(session.create_tmp()) / f"{framework}.in"
        input_path.write_text("\n".join(requirements))
        output_path = get_framework_constraints(framework)
        # The framework is listed first, so that the resolver prefers its latest release.
        inputs = [str(input_path), "pyproject.toml", "--extra=otlp"]
        session.run(*command, *inputs, "-o", str(output_path))
    input_path = Path(session.create_tmp()) / "trl.in"
    input_path.write_text("trl")
    session.run(*command, "--no-deps", str(input_path), "-o", str(get_framework_constraints("trl")))


@define_session
def soak(session):
    """Send a million events through stalled, failing and forked subscribers."""
    install_pinned(session, "-e", ".")
    session.run("python", "-m", "benchmarks.soak")


@define_session
def fuzz(session):
    """Run the property tests, unseeded and with many more examples."""
    install_pinned(session, *get_requirements("test"))
    run_pytest(session, "-m", "hypothesis", "--hypothesis-profile", "fuzz")


@define_session
def bench(session):
    """Run the benchmarks."""
    install_pinned(session, "--compile-bytecode", *get_requirements("bench", "test"))
    session.run("python", "-m", "benchmarks", *session.posargs)
