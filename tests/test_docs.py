"""The docs' examples run as they stand."""

import re
import shlex
import subprocess

import pytest

from tests.models.mock_server import MockServer
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The address of a served model in the examples. A scripted server stands in for it.
SERVED_AT = "http://127.0.0.1:8000/v1"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_python_example(code):
    exec(compile(code, "example", "exec"), {"__name__": "example"})


def run_shell_example(code, cli):
    for line in code.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program in ("echo", "mkdir", "printf"):
            subprocess.run(["bash", "-c", line], check=True)
        elif program == "tokenrail":
            assert cli(*arguments, *["--help"] * (arguments[0] == "serve")).exit_code == 0


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python")], ids=lambda page: page.name
)
def test_python_examples(page):
    server = MockServer(['{"city": "Kyoto", "seats": 3}'])
    try:
        run_python_example("".join(blocks(page, "python")).replace(SERVED_AT, server.url))
    finally:
        server.stop()


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "sh")], ids=lambda page: page.name)
def test_shell_examples(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_shell_example("".join(blocks(page, "sh")), cli)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


def test_the_demo():
    assert "full_name='Lea Roth', age_in_years=67" in run_python(ROOT / "examples" / "extract.py")
