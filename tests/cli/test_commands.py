import json
import re
import shutil

import pytest

from tests.support import EXTRACTION, ROOT, install, run_python, with_python_path, write_lines


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (["--regex", r"\d{3}"], r"\d{3}"),
        (["--choice", "a", "--choice", "b", "--raw"], "a|b"),
        (["--schema", '{"const": [1, 2]}', "--whitespace", "compact"], r"\[1,2\]"),
        (["--grammar", 'root ::= "x"+', "--max_tokens", 3], "x+"),
        (["--grammar", "arithmetic", "--max-tokens", 3], r"[-+*/(). \d]+"),
    ],
)
def test_generate(options, pattern, cli, tiny_folder):
    result = cli("generate", "--model", tiny_folder, *options, input="From standard input")
    assert result.exit_code == 0 and re.fullmatch(pattern, result.stdout.removesuffix("\n"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_with_a_mark_and_crlf(encoding, cli, tiny_folder, tmp_path):
    files = {
        "s.json": '{\n"const": "é"}',
        "g.gbnf": 'root ::= (\n"é")\n',
        "c.yaml": f"model: {tiny_folder}\nbackend: Torch\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    common = ("generate", "Hi", "--config", tmp_path / "c.yaml")
    assert json.loads(cli(*common, "--schema", tmp_path / "s.json").stdout) == "é"
    assert cli(*common, "--grammar", tmp_path / "g.gbnf").stdout == "é\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["Hi", "--regex", "("], "position 0"),
        (["Hi", "--schema", "absent.json"], "absent.json"),
        (["Hi", "--top-p", 3], "top_p"),
        (["Hi", "--backend", "tpu"], "Choose from"),
        (["Hi", "--model", "/no/such/model"], "/no/such/model"),
        ([""], "prompt is empty"),
    ],
)
def test_bad_input_is_one_message_and_status_2(options, message, cli, tiny_folder):
    result = cli("generate", "--model", tiny_folder, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr and result.stderr.count("\n") == 1


def test_check(cli):
    schema = json.dumps(
        {"properties": {"a": {"uniqueItems": True}, "b": {"maximum": 5}}, "required": ["a", "b"]}
    )
    valid = cli("check", "--schema", schema, ' {"b": 1,\n "a": 2}')
    assert (
        valid.exit_code == 0
        and "native" in valid.stdout
        and "#/properties/a/uniqueItems" in valid.stdout
    )
    invalid = cli("check", "--schema", schema, "--text", '{"a": [],\n "b": 70}')
    assert invalid.exit_code == 1 and "line 2, column 8" in invalid.stdout
    assert (
        "position 2"
        in cli("check", "--regex", r"\d+", "--grammar-backend", "llguidance", "12x").stdout
    )
    assert "ends too early" in cli("check", "--choice", "yes", "ye").stdout


@pytest.mark.parametrize("command", ["throughput", "latency"])
def test_bench(command, cli, tiny_folder, tmp_path):
    lines = [
        {"task_id": 0, "input_ids": [5, 6], "output_tokens": 7},
        {"task_id": 1, "prompt": "Hi", "output_tokens": 9, "constraint": {"regex": r"\d{4}"}},
        EXTRACTION[0],
    ]
    options = [
        "--dataset",
        write_lines(tmp_path / "d.jsonl", lines),
        "--num_requests",
        2,
        "--report_json",
        tmp_path / "r.json",
    ]
    result = cli("bench", command, "--model", tiny_folder, "--backend", "NUMBA", *options)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["output_tokens"], report["valid_outputs"], report["backend"]) == (
        7 + 5,
        1,
        "cpu",
    )
    assert (
        report["time_to_first_token_ms"]["p99"] > 0 and "valid outputs per second" in result.stdout
    )
    assert "Backend: CPU (numba)\n" in result.stderr


def test_help_and_import_load_no_torch():
    program = (
        "import sys, tokenrail.cli\ntokenrail.cli.main(['--help'], "
        "standalone_mode=False)\nprint('torch' in sys.modules)"
    )
    assert run_python("-c", program).endswith("False\n")


def test_the_wheel_works_outside_the_checkout(tmp_path, family_folders):
    install(tmp_path, "--no-deps", ROOT)
    # test_jit.py compiles the kernels in a new install, so this one borrows the checkout's.
    for cached in (ROOT / "src").rglob("__pycache__/*.nb[ic]"):
        copy = tmp_path / cached.relative_to(ROOT / "src")
        copy.parent.mkdir(exist_ok=True)
        shutil.copy(cached, copy)
    program = f"""
from importlib import resources
import tokenrail, tokenrail.cli
assert tokenrail.__file__.startswith({str(tmp_path)!r})
for name in ("py.typed", "server/playground.html", "review/editor.js", "view/view.css"):
    assert resources.files("tokenrail").joinpath(name).is_file()
for alias, folder in { {alias: str(folder) for alias, folder in family_folders.items()}!r}.items():
    tokenizer = tokenrail.load_tokenizer(folder, custom_tokenizer=alias)
    print(__import__(type(tokenizer).__module__).__file__)
tokenrail.cli.main(["check", "--grammar", "sql", "SELECT * FROM t"])
"""
    printed = run_python("-c", program, cwd=tmp_path, env=with_python_path(tmp_path))
    assert printed.count(str(tmp_path)) == 2 and "The text is valid" in printed
