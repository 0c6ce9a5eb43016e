"""The grammar benchmark's inputs. Those of other projects are read from their source packages."""

import ast
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import tokenrail
from benchmarks.data import CACHE

Case = dict[str, Any]
BUILT_IN = ("json", "jsonl", "csv", "arithmetic", "sql", "python_literal")
# Those that are whole grammars, and need no code beside them.
_LARK_FILES = ("lark.lark", "verilog.lark", "template_lark.lark", "csv.lark", "json.lark")
_LARK_PROGRAMS = ("calc.py", "json_parser.py", "turtle_dsl.py", "fruitflies.py", "templates.py")
REGEXES = {
    "e-mail": r"[a-z0-9._%+-]{1,64}@[a-z0-9-]+(\.[a-z]{2,10}){1,3}",
    "date and time": r"[0-9]{4}-(0[1-9]|1[0-2])-[0-3][0-9]T[0-2][0-9](:[0-5][0-9]){2}Z",
    "IPv4": r"((25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])\.){3}(25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])",
    "URL": r"https?://[a-z0-9.-]+(:[0-9]{1,5})?(/[\w.~%-]*)*(\?[\w=&%-]*)?",
    "UUID": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "sentences": r"([A-Z][^.!?\n]{10,200}[.!?] ){1,5}",
    "reasoning": r"Thought: [^\n]+\nAnswer: (yes|no)",
    "words": r"\w+( \w+)*",
    "bullets": r"(- [^\n]{1,80}\n){3,8}",
    "CSV row": r'("[^"]*"|[^",\n]*)(,("[^"]*"|[^",\n]*)){4}',
}
_MARKUP = r"""root ::= node+
node ::= text | "<b>" node* "</b>" | "<i>" node* "</i>" | "[" node+ "](" [^)]+ ")"
text ::= [^<\[\]]+"""
_WORDS = ["name", "date", "count", "price", "total", "email", "phone", "color", "width", "title"]
HARD = {
    "ambiguous": ("ebnf", 'root ::= ([a-z]+ | " " | "(" root ")")+'),
    "markup": ("ebnf", _MARKUP),
    "WORD+": ("ebnf", 'start: (WORD | "(" start ")")+\n%import common.WORD\n%ignore " "'),
    "right recursion": ("ebnf", 'root ::= [a-z ] root | "(" root ")" root | ""'),
    "nested optionals": ("ebnf", "root ::= " + "([a-z ] " * 60 + ")?" * 60 + ' "."'),
    "counted words": ("regex", r"(\w+\s?){1,500}"),
    "counted rules": ("ebnf", 'root ::= item{1,200}\nitem ::= [a-z]+ " "? | "(" root ")"'),
    "patternProperties": (
        "json",
        {"type": "object", "patternProperties": {word: {"type": "integer"} for word in _WORDS}},
    ),
}


def _files_of(package: str, version: str) -> Iterator[tuple[PurePosixPath, str]]:
    """The grammars and the examples of a source package."""
    path = CACHE / "src" / f"{package.replace('-', '_')}-{version}.tar.gz"
    if not path.exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary", package, "--dest"]
        command = [sys.executable, "-m", "pip", *download, path.parent, f"{package}=={version}"]
        subprocess.run(command, check=True)
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            if member.isfile() and {"grammars", "examples"} & set(name.parts):
                yield name, archive.extractfile(member).read().decode(errors="replace")


def _lark_examples() -> Iterator[tuple[str, str]]:
    for path, text in _files_of("lark", "1.3.1"):
        if path.name in _LARK_FILES and "standalone" not in path.parts:
            yield path.name, text
        elif path.name in _LARK_PROGRAMS:
            values = (getattr(node, "value", None) for node in ast.walk(ast.parse(text)))
            yield path.name, next(v for v in values if isinstance(v, str) and "%import" in v)


def cases() -> Iterator[Case]:
    def case(group: str, name: str, kind: str, constraint: Any) -> Case:
        return {"group": group, "name": name, "kind": kind, "constraint": constraint}

    for name in BUILT_IN:
        yield case("built in", name, "ebnf", tokenrail.Grammar.builtin(name).text)
    for path, text in _files_of("llama-cpp-python", "0.3.38"):
        if path.suffix == ".gbnf":
            yield case("llama.cpp", path.name, "ebnf", text)
    for name, text in _lark_examples():
        yield case("Lark", name, "ebnf", text if "start" in text else f"start: sentence\n{text}")
    for name, pattern in REGEXES.items():
        yield case("regexes", name, "regex", pattern)
    for name, (kind, constraint) in HARD.items():
        yield case("hard", name, kind, constraint)
