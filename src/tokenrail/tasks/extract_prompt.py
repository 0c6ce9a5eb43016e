"""The prompt of `extract`. All but its end is the same for every text, and so is cached."""

import json
from collections.abc import Sequence

from tokenrail.errors import RequestError
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.field_list import description_of, field_lines, kind_of
from tokenrail.grammar.schema.text_fields import record_shape
from tokenrail.tasks.examples import Example, RecordChecker
from tokenrail.types.constraints import JsonSchema

# After examples of so many characters, a small model loses sight of where the last text begins.
_LONG_EXAMPLE = 400
_AFTER_LONG_EXAMPLES = "Those were examples. Now extract the fields from this new text only."


class ExtractPrompt:
    """The examples stand in the one message: a small model copies from them better than from
    earlier turns.
    """

    def __init__(
        self, schema: JsonSchema, examples: Sequence[Example], instructions: str | None
    ) -> None:
        if not isinstance(instructions, str | None):
            raise RequestError(f"instructions is a {type(instructions).__name__}. Give a string.")
        self._schema, self._root = schema, root_of(schema)
        self._shape = record_shape(self._root)
        self.nullable, self.examples = RecordChecker(schema).nullable, list(examples)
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


def _question(text: str) -> str:
    return f"Text: {text}\nJSON:"
