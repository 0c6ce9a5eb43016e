"""`mypy --strict` passes the docs' examples, and finds a user's slips."""

import re
import subprocess
import sys

import pytest
from mypy.main import define_options

from tests.support import ROOT
from tests.test_docs import PAGES, blocks

PROGRAM = """
import enum
from typing import Any, Literal, assert_type

import pydantic

import tokenrail


class Trip(pydantic.BaseModel):
    city: tokenrail.Quote | None = None


class Mood(enum.Enum):
    GOOD = "good"


llm, later = tokenrail.LLM("name"), tokenrail.AsyncLLM("name")
messages = [{"role": "user", "content": "Hello"}]
(output,) = llm.extract(["text"], Trip, temperature=0, progress=False)
assert_type(output, tokenrail.Output[Trip])
assert_type(output.value.city, tokenrail.Quote | None)
assert_type(output.fields["/city"], tokenrail.FieldReport)
assert_type(llm.extract("text", list[Trip])[0].value, list[Trip])
assert_type(llm.extract("text", Mood)[0].value, Mood)
assert_type(llm.extract("text", set[Mood])[0].value, set[Mood])
assert_type(llm.extract("text", bool)[0].value, bool)
assert_type(llm.extract("text", Literal["a", "b"])[0].value, Literal["a", "b"])
assert_type(llm.extract("text", Mood)[0].fields[""].probabilities, dict[Any, float] | None)
assert_type(llm.classify(["text"], Literal["a", "b"])[0].error, str | None)
assert_type(llm.extract("text", {"type": "object"})[0].value, Any)
assert_type(llm.chat(messages, constraint=Trip, n=2)[0], tokenrail.Result[Trip])
assert_type(llm.generate("text", stop=["."])[0].outputs[0].value, Any)
assert_type(next(llm.stream(messages, constraint=Trip)), tokenrail.Piece[Trip])
assert_type(tokenrail.generate("name", "text", Trip, dtype="float32"), Trip)
assert_type(tokenrail.generate(llm, "text", Trip, n=2), list[Trip])


async def main() -> None:
    assert_type((await later.extract("text", Trip))[0].value, Trip)
    await later.chat(messages, temprature=0)  # wrong


output.value.cty  # wrong
output.vallid  # wrong
llm.extract("text", Trip, temprature=0)  # wrong
llm.generate("text", max_tokens="many")  # wrong
llm.chat(messages, on_length="cut")  # wrong
llm.stream(messages, sead=1)  # wrong
llm.chat("Hello")  # wrong
tokenrail.generate(llm, "text", Trip, temprature=0)  # wrong
tokenrail.LLM("name", max_batchsize=2)  # wrong
tokenrail.Qoute  # wrong
tokenrail.importlib  # wrong
texts: list  # wrong
"""


def strictly(code):
    """`code`, and a comment that turns on mypy's strict flags for this file alone.

    `--strict` would also apply to all that it imports, and so void the cache of `make lint`.
    """
    _, flags, _ = define_options()
    # This one cannot be set for a file. pyproject.toml has it.
    flags.remove("--warn-redundant-casts")
    return f"{code}\n# mypy: {', '.join(flag.removeprefix('--') for flag in flags)}\n"


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """mypy's errors, as a file's name, a line and a message."""
    folder = tmp_path_factory.mktemp("typed")
    (folder / "program.py").write_text(strictly(PROGRAM))
    for page in PAGES:
        (folder / f"page_{page.stem}.py").write_text(strictly("".join(blocks(page, "python"))))
    command = [sys.executable, "-m", "mypy", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "checked" in done.stdout, done.stdout + done.stderr
    return re.findall(r"([^/\n]+?):(\d+): error: (.*)", done.stdout)


def test_the_docs_examples_pass(errors):
    assert [error for error in errors if error[0] != "program.py"] == []


def test_each_slip_is_found_and_nothing_else(errors):
    wrong = {at for at, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert {int(line) for name, line, _ in errors if name == "program.py"} == wrong, errors
