"""The manual's examples run, and its links resolve."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def get_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if get_code_blocks(page, "python")], ids=lambda page: page.name
)
@pytest.mark.manual
def test_python_examples_run(page, run_program, pytester):
    source = "\n".join(get_code_blocks(page, "python"))
    assert "Traceback" not in run_program(source)[1]
    if "def test_" in source:
        pytester.makepyfile(source)
        pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.manual
def test_shell_examples_run(quickstart, tmp_path):
    shutil.copytree(quickstart[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "package").mkdir()
    for program in ("agent.py", "package/agent.py"):
        (tmp_path / program).write_text("")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "BROWSER": "true", "TMPDIR": str(tmp_path)}
    commands = [
        line
        for page in PAGES
        for block in get_code_blocks(page, "sh")
        for line in block.splitlines()
    ]
    for command in (line for line in commands if line.startswith("relay ")):
        process = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, capture_output=True
        )
        assert process.returncode == 0, (command, process.stderr)


def test_the_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.build_reference()


def test_ci_runs_the_readmes_command():
    script = (ROOT / ".ci" / "run").read_text()
    assert f"\n{get_code_blocks(ROOT / 'README.md', 'sh')[1]}" in script
    assert "\n.venv/bin/nox -s full\n" in script


@pytest.mark.parametrize(
    "path",
    [ROOT / "constraints.txt", *sorted(ROOT.glob("tests/frameworks/constraints/*.txt"))],
    ids=lambda path: path.name,
)
def test_constraints_are_exact_versions_without_urls(path):
    requirements = [Requirement(line) for line in path.read_text().splitlines()]
    operators = {tuple(spec.operator for spec in pin.specifier) for pin in requirements}
    assert operators == {("==",)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
