"""What each release offered and stored still works.

`data/released/COMMIT` has that commit's examples from the docs, and batches that it wrote:
`whole.*` from an unbroken run, and `out.*` cut off in the middle of a row. Never edit them.
"""

import json
import shutil

import pytest

from tests.support import ROOT, SMOL
from tests.test_docs import run_python_example, run_shell_example

RELEASES = sorted((ROOT / "tests" / "data" / "released").iterdir())


def examples(language):
    return [
        pytest.param("\n".join(lines), id=f"{release.name}-{page}")
        for release in RELEASES
        for page, lines in json.loads((release / "examples.json").read_text())[language].items()
    ]


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples(code):
    run_python_example(code)


@pytest.mark.parametrize("code", examples("sh"))
def test_shell_examples(code, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_shell_example(code, cli)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_half_done_batch_resumes(release, suffix, cli, tmp_path):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    target = tmp_path / f"out.{suffix}"
    result = cli(
        *("batch", tmp_path / "reviews.csv", target, "--model", SMOL, "--backend", "cpu"),
        *("--template", "Is this good or bad? {review}", "--choice", "good", "--choice", "bad"),
        *("--seed", 0, "--temperature", 0),
    )
    assert result.exit_code == 0 and "were done before" in result.stderr
    assert target.read_bytes() == (release / f"whole.{suffix}").read_bytes()
