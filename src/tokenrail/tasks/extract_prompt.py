"""The prompt of `extract`. All but its end is the same for every text, and so is cached."""

import contextlib
import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic_core

from tokenrail.errors import RequestError
from tokenrail.grammar.recognizer import recognizer_of, root_of
from tokenrail.grammar.schema.field_list import description_of, field_lines, kind_of
from tokenrail.grammar.schema.text_fields import may_be, record_shape
from tokenrail.tasks.example_quotes import misquote_warning, with_plain_quotes
from tokenrail.types.constraints import JsonSchema

# After examples of so many characters, a small model loses sight of where the last text begins.
_LONG_EXAMPLE = 400
_AFTER_LONG_EXAMPLES = "Those were examples. Now extract the fields from this new text only."


class ExtractPrompt:
    """The examples stand in the one message: a small model copies from them better than from
    earlier turns.
    """

    def __init__(self, schema: JsonSchema, examples: Any, instructions: str | None) -> None:
        if not isinstance(instructions, str | None):
            raise RequestError(f"instructions is a {type(instructions).__name__}. Give a string.")
        self._schema, self._root = schema, root_of(schema)
        self._shape = shape = record_shape(self._root)
        self.nullable = (
            [name for name, at in shape.indices.items() if may_be(shape.node(at), "null")]
            if shape
            else []
        )
        pairs = _pairs(examples)
        self.examples = [
            (text, self._as_shown(text, each, at)) for at, (text, each) in enumerate(pairs, 1)
        ]
        shown = [
            f"{_question(text)} {json.dumps(record, ensure_ascii=False)}"
            for text, record in self.examples
        ]
        if any(len(text) > _LONG_EXAMPLE for text, _ in self.examples):
            shown.append(_AFTER_LONG_EXAMPLES)
        self._prefix = "\n\n".join(filter(None, [*self._task(instructions), *shown]))

    def about(self, text: str) -> str:
        """The prompt that asks for the text's record."""
        return f"{self._prefix}\n\n{_question(text)}"

    def _task(self, instructions: str | None) -> list[str]:
        lines, kind = list(field_lines(self._root)), kind_of(self._root)
        what = "these fields" if self._shape and lines else "the answer"
        task = f"Extract {what} from the text as JSON{kind and f' ({kind})'}."
        if self._schema.has_quotes:
            task += " Copy values exactly from the text."
        if self.nullable:
            task += " Use null for a field that the text does not give."
        elif self._shape and len(self._shape.required) < len(self._shape.names):
            task += " Leave out any field that the text does not give."
        fields = "\n".join(["Fields:", *lines]) if lines else ""
        return [task, description_of(self._root), instructions or "", fields]

    def _as_shown(self, text: str, record: Any, number: int) -> Any:
        """An example's record, with its quotes as the model is to spell them."""
        data = self._as_data(record, number)
        if warning := misquote_warning(self._schema, text, data, number):
            warnings.warn(warning, stacklevel=1)
        if (plain := with_plain_quotes(self._schema, text, data)) != data:
            # A rule, such as a pattern, may ask for the source's own spelling.
            with contextlib.suppress(ValueError):
                self._require_valid(plain)
                return plain
        return data

    def _as_data(self, record: Any, number: int) -> Any:
        """As the model is to write it: in the schema's order, and with null for what it lacks."""
        problems = []
        # An instance is written under its aliases, unless they serve only for output.
        for by_alias in (True, False):
            try:
                data = pydantic_core.to_jsonable_python(record, by_alias=by_alias)
                if self._shape and isinstance(data, dict):
                    data = dict.fromkeys(self.nullable) | data
                    data = {name: data[name] for name in self._shape.names if name in data} | data
                self._require_valid(data)
                return data
            except ValueError as error:
                problems.append(" ".join(str(error).split()))
        raise RequestError(f"Example {number} is not a valid record: {problems[0]}. Correct it.")

    def _require_valid(self, data: Any) -> None:
        for name in data if self._shape and isinstance(data, dict) else ():
            if self._shape and not self._shape.member_nodes(name):
                raise ValueError(f"it has {name!r}, and the fields are {self._shape.names}")
        text = json.dumps(data)
        if self._schema.is_of_type:
            self._schema.value_of(text)
        elif problem := recognizer_of(self._schema).problem(text):
            raise ValueError(problem)


def _question(text: str) -> str:
    return f"Text: {text}\nJSON:"


def _pairs(examples: Any) -> list[tuple[str, Any]]:
    if isinstance(examples, Mapping):
        examples = examples.items()
    pairs = list(examples) if isinstance(examples, Iterable) else [examples] * bool(examples)
    for number, pair in enumerate(pairs, 1):
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise RequestError(
                f"Example {number} is {pair!r:.60}. Give a pair of a text and its record."
            )
    return pairs
