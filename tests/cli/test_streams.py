"""The standard streams under code pages that are not UTF-8."""

import io
import os
import subprocess
import sys

import pytest

from tests.support import COMMAND
from tokenrail import RequestError
from tokenrail.cli import main
from tokenrail.cli.streams import read_input, write_any_character


def stream(encoding, data=b""):
    return io.TextIOWrapper(io.BytesIO(data), encoding, write_through=True)


@pytest.mark.parametrize("code_page", ["cp1252", "cp932"])
def test_an_answer_is_redirected_as_utf_8(code_page, tiny_folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", stream(code_page, "Ёж Ł?".encode()))
    monkeypatch.setattr(sys, "stdout", stream(code_page))
    with pytest.raises(SystemExit, match="0"):
        main(["generate", "--model", tiny_folder, "--choice", "Łódź 🙂"])
    assert sys.stdout.buffer.getvalue().decode() == "Łódź 🙂\n"


def test_an_error_is_redirected_as_utf_8():
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([*COMMAND, "Łódź"], env=environment, capture_output=True)
    assert done.returncode == 2 and "Łódź" in done.stderr.decode()


def test_a_terminal_keeps_its_encoding(monkeypatch):
    class Terminal(io.TextIOWrapper):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", Terminal(io.BytesIO(), "latin-1"))
    write_any_character()
    print("Łó", end="", flush=True)
    assert sys.stdout.buffer.getvalue() == b"\\u0141\xf3"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_input_is_read_as_it_was_written(encoding, monkeypatch):
    monkeypatch.setattr(sys, "stdin", stream("cp1252", "Ávila, 5 €\r\n".encode(encoding)))
    assert read_input() == "Ávila, 5 €\n"


def test_input_that_is_no_text_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "stdin", stream("utf-8", b"caf\xe9"))
    with pytest.raises(RequestError, match="standard input.*UTF-8"):
        read_input()
