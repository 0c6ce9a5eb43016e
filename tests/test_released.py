"""What each release offered and stored still works.

`data/released/COMMIT` has that commit's examples from the docs, and batches that it wrote. Never
edit them. In 52a1e60, `whole.*` is from an unbroken run, and `out.*` is cut off in the middle of a
row. Later releases list each cut-off output with its command in `batches.json`, and keep the
unbroken runs in `whole/`.
"""

import json
import re
import shlex
import shutil

import pytest

from tests.support import ROOT, SMOL, read_table
from tests.test_docs import PAGES, blocks, run_python_example, run_shell_example

RELEASED = ROOT / "tests" / "data" / "released"


def examples(language):
    """Each text once, and none that today's docs have, as `test_docs.py` runs those."""
    seen = {"".join(blocks(page, language)).strip() for page in PAGES}
    for path in sorted(RELEASED.glob("*/examples.json")):
        for page, lines in json.loads(path.read_text())[language].items():
            if (code := "\n".join(lines).strip()) not in seen:
                seen.add(code)
                yield pytest.param(code, id=f"{path.parent.name}-{page}")


def batches(classifies):
    return [
        pytest.param(path.parent, name, shlex.split(command)[1:], id=f"{path.parent.name}-{name}")
        for path in sorted(RELEASED.glob("*/batches.json"))
        for name, command in json.loads(path.read_text()).items()
        if ("--classify" in command) == classifies
    ]


@pytest.fixture
def resume(cli, tmp_path, monkeypatch):
    def run(release, name, arguments):
        """Finish the batch in a copy of the release's folder, and return the output's rows."""
        shutil.copytree(release, tmp_path, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        result = cli(*arguments)
        assert result.exit_code == 0 and "3 were done before" in result.stderr, result.stderr
        if (release / name).exists():
            whole_lines = (release / name).read_bytes().rpartition(b"\n")[0]
            assert (tmp_path / name).read_bytes().startswith(whole_lines)
        assert not list(tmp_path.glob(f"{name}.partial"))
        return read_table(tmp_path / name)

    return run


@pytest.mark.parametrize("code", list(examples("python")))
def test_python_examples(code):
    run_python_example(code)


@pytest.mark.parametrize("code", list(examples("sh")))
def test_shell_examples(code, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_shell_example(code, cli)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_half_done_batch_of_the_first_release_resumes(suffix, cli, tmp_path):
    release = RELEASED / "52a1e60"
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    target = tmp_path / f"out.{suffix}"
    result = cli(
        *("batch", tmp_path / "reviews.csv", target, "--model", SMOL, "--backend", "cpu"),
        *("--template", "Is this good or bad? {review}", "--choice", "good", "--choice", "bad"),
        *("--seed", 0, "--temperature", 0),
    )
    assert result.exit_code == 0 and "were done before" in result.stderr
    assert target.read_bytes() == (release / f"whole.{suffix}").read_bytes()


def with_stated_seats(expected, row):
    """The expected row with its text's own number. That release made one up, or copied it."""
    stated = re.search(r"\d+", row["request"])
    record = json.loads(expected["text"]) | {"seats": stated and int(stated[0])}
    for column in ("text", "value"):
        assert {"seats": None} | json.loads(row[column]) == record
    assert str(row["seats"] or "") == (stated[0] if stated else "")
    changed = ["seats", "seats_confidence", "text", "value"]
    if not stated:
        # The city's confidence had in it the chance that such a number follows.
        assert 0 < float(row["city_confidence"]) <= 1
        changed.append("city_confidence")
    return expected | {key: row[key] for key in changed}


@pytest.mark.parametrize(("release", "name", "arguments"), batches(classifies=False))
def test_a_resumed_batch_equals_an_unbroken_run(release, name, arguments, resume):
    rows, unbroken = resume(release, name, arguments), read_table(release / "whole" / name)
    assert rows[:3] == unbroken[:3]
    for row, expected in zip(rows[3:], unbroken[3:], strict=True):
        assert list(row) == list(expected)
        if "seats" in row:
            expected = with_stated_seats(expected, row)
        for column, cell in expected.items():
            if column.endswith("_confidence") and cell:
                # Its last digit depends on the processor's rounding.
                assert float(row[column]) == pytest.approx(float(cell), abs=1e-3)
            else:
                assert row[column] == cell


@pytest.mark.parametrize(("release", "name", "arguments"), batches(classifies=True))
def test_a_resumed_classification_keeps_its_rows_and_labels_the_rest(
    release, name, arguments, resume
):
    """The prompt of `--classify` may improve, so new rows may get other labels."""
    rows, unbroken = resume(release, name, arguments), read_table(release / "whole" / name)
    assert rows[:3] == unbroken[:3]
    for row, expected in zip(rows[3:], unbroken[3:], strict=True):
        assert list(row) == list(expected)
        assert row["label"] in ("booking", "complaint")
        # It is the likelier of two.
        assert 0.5 <= float(row["label_confidence"]) <= 1
        answer = dict.fromkeys(["label", "text", "value"], row["label"])
        assert row == expected | answer | {"label_confidence": row["label_confidence"]}
