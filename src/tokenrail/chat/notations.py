"""The ways in which model families write a value that is not a bare string."""

import ast
import contextlib
import json
import re
import warnings
from dataclasses import dataclass
from typing import Any

_PYTHON_PARTS = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[][{}]|[-+.\w]+|[\s,:]""", re.DOTALL
)
_WORD = re.compile(r"[-+.\w]+")
_DEPTH_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1}
_CONSTANTS = {"True": True, "False": False, "None": None}


def _refuse(constant: str) -> None:
    raise ValueError(constant)


_DECODER = json.JSONDecoder(parse_constant=_refuse)


@dataclass(frozen=True)
class Notation:
    """How a family writes a value: as JSON, and with `has_python` as Python's literals too.

    With `quote` it is neither: keys are bare, and a string stands unescaped between two of those.
    """

    has_python: bool = False
    quote: str = ""
    is_compact: bool = False

    @property
    def separators(self) -> tuple[str, str]:
        return (",", ":") if self.is_compact else (", ", ": ")

    def write(self, value: Any) -> str:
        comma, colon = self.separators
        if self.quote and isinstance(value, str):
            return self.quote + value + self.quote
        if self.quote and isinstance(value, list):
            return f"[{comma.join(map(self.write, value))}]"
        if self.quote and isinstance(value, dict):
            return "{" + comma.join(k + colon + self.write(v) for k, v in value.items()) + "}"
        return json.dumps(value, ensure_ascii=False, separators=(comma, colon))

    def read(self, text: str, start: int) -> tuple[Any, int]:
        """The value at `start`, and where it ends. Raises ValueError if there is none."""
        try:
            if self.quote:
                return self._read_bare(text, start)
            if not self.has_python:
                return _DECODER.raw_decode(text, start)
            with contextlib.suppress(ValueError):
                return _DECODER.raw_decode(text, start)
            return _read_python(text, start)
        except RecursionError:
            raise ValueError("the value is nested too deeply") from None

    def _read_bare(self, text: str, at: int) -> tuple[Any, int]:
        comma, colon = self.separators
        if text.startswith(self.quote, at):
            end = text.index(self.quote, at + len(self.quote))
            return text[at + len(self.quote) : end], end + len(self.quote)
        if not (closer := {"[": "]", "{": "}"}.get(text[at : at + 1])):
            word = _WORD.match(text, at)
            if word and word[0] in _CONSTANTS:
                return _CONSTANTS[word[0]], word.end()
            return _DECODER.raw_decode(text, at)
        keys: list[str] = []
        items: list[Any] = []
        at += 1
        while not text.startswith(closer, at := past_blanks(text, at)):
            if items and text.startswith(comma, at):
                at += len(comma)
            if closer == "}":
                key_end = text.index(colon, at)
                keys.append(text[at:key_end].strip())
                at = key_end + len(colon)
            item, at = self._read_bare(text, past_blanks(text, at))
            items.append(item)
        return dict(zip(keys, items, strict=True)) if closer == "}" else items, at + 1


JSON = Notation()


def past_blanks(text: str, at: int) -> int:
    """Find the first place from `at` on that has no white space of JSON's."""
    while text.startswith((" ", "\t", "\n", "\r"), at):
        at += 1
    return at


def _read_python(text: str, start: int) -> tuple[Any, int]:
    end, depth = start, 0
    while (part := _PYTHON_PARTS.match(text, end)) and (depth or end == start):
        end = part.end()
        depth += _DEPTH_CHANGES.get(part[0], 0)
    try:
        with warnings.catch_warnings(action="ignore"):
            # Python has values that JSON lacks, and this refuses those.
            return json.loads(json.dumps(ast.literal_eval(text[start:end]), allow_nan=False)), end
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(error) from None
