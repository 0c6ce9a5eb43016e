"""A file of examples: the documents' column, and a column for each field or for the label.

The file that the review page saves is one too: its rows have `review`, `text` and `record`. So is
the output of a batch, without the rows that failed or need a review.
"""

import contextlib
import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pydantic

from tokenrail.batch.layouts import NEEDS_REVIEW, RecordLayout
from tokenrail.batch.readers import AS_FOUND, Reading, read_rows
from tokenrail.batch.saved import SavedResults
from tokenrail.batch.task import as_text
from tokenrail.batch.writers import unguarded
from tokenrail.errors import ConfigError, unknown_name
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.text_fields import is_quote, may_be, record_shape
from tokenrail.tasks.examples import Example
from tokenrail.tasks.excerpts import excerpt
from tokenrail.tasks.findings import fields_of
from tokenrail.types.constraints import Choice, JsonSchema
from tokenrail.types.results import Span

logger = logging.getLogger("tokenrail")
Cells = dict[str, Any]
# It gives the record in a row's other cells.
RecordIn = Callable[[Cells], Any]


class _ReviewedRow(pydantic.BaseModel):
    text: str
    record: Any
    spans: dict[str, tuple[int, int]]


class Examples:
    """The examples of a file. `whole` has the pairs of a text and its record."""

    def __init__(self) -> None:
        self.whole: list[Example] = []
        # Where the values of each reviewed example stand, by its place in `whole`.
        self._spans: dict[int, dict[str, Span]] = {}

    def add(self, text: str, record: Any, spans: dict[str, Span] | None = None) -> None:
        if spans is not None:
            self._spans[len(self.whole)] = spans
        self.whole.append((text, record))

    def for_prompt(self) -> list[Example]:
        """The pairs, with an excerpt in place of each reviewed one."""
        return [
            excerpt(*pair, self._spans[at]) if at in self._spans else pair
            for at, pair in enumerate(self.whole)
        ]


class _ExamplesFile:
    """`answers` has the column of a batch's output for each column that an example needs."""

    def __init__(self, path: Path, column: str, answers: dict[str, str]) -> None:
        self._path, self._column, self._answers = path, column, answers

    def examples(self, needed: list[str], reading: Reading, record_in: RecordIn) -> Examples:
        rows = read_rows(self._path, [self._column, *needed], reading=reading)
        examples, left_out = Examples(), 0
        for number, (cells, error) in enumerate(rows, 1):
            name = f"Example {number} of {self._path}"
            missing = [each for each in [self._column, *needed] if cells.get(each) in (None, "")]
            if error:
                raise ConfigError(f"{name} cannot be used. {error}")
            if _is_reviewed(cells):
                row = _reviewed_row(cells, name)
                examples.add(row.text, row.record, row.spans)
            elif {"valid", "error", "finish_reason"} <= cells.keys():
                if cells["error"] or cells.get(NEEDS_REVIEW):
                    left_out += 1
                else:
                    examples.add(*self._of_output(cells, name, record_in))
            elif missing:
                raise ConfigError(
                    f"{name} cannot be used. It has no {missing[0]!r}. Its columns are: "
                    f"{', '.join(cells)}."
                )
            else:
                # The texts' column may be a field too.
                own = {k: v for k, v in cells.items() if k != self._column or k in self._answers}
                examples.add(as_text(cells[self._column]), record_in(own))
        if left_out:
            logger.warning(
                f"{left_out:,} rows of {self._path} failed or need a review, and are left out. "
                "They do not count in the numbers of the examples."
            )
        return examples

    def _of_output(self, cells: Cells, name: str, record_in: RecordIn) -> Example:
        """The example in a row of a batch's output. A person may have corrected its cells."""
        if {"item", "fields"} <= cells.keys() - self._answers.values():
            raise ConfigError(
                f"{name} is only one item of a record. Run that batch without --each."
            )
        if self._path.suffix.lower() in (".csv", ".tsv"):
            cells = {column: unguarded(cell) for column, cell in cells.items()}
        text = cells.get(f"input_{self._column}")
        if text is None and self._column != "text":
            text = cells.get(self._column)
        if text is None and "file" in cells:
            text = self._documents.get(cells["file"])
        if text is None:
            raise ConfigError(
                f"{name} is a batch's output, and has no {self._column!r} of its input. Name that "
                "column. For documents, keep the batch's other files beside it."
            )
        if missing := [column for column in self._answers.values() if column not in cells]:
            raise ConfigError(f"{name} has no {missing[0]!r}. Give the schema of that batch.")
        return as_text(text), record_in({key: cells[each] for key, each in self._answers.items()})

    @functools.cached_property
    def _documents(self) -> dict[str, str | None]:
        """The text of each file of a batch, which only its saved results have."""
        saved = SavedResults(self._path)
        answers = (saved.answer(key) for key in saved.index() if " " in str(key))
        return {answer.cells["file"]: answer.source for answer in answers}


def _is_reviewed(cells: Cells) -> bool:
    """Whether the review page wrote the row."""
    is_marked = cells.get("review") in ("corrected", "confirmed")
    return is_marked and "record" in cells and isinstance(cells.get("spans"), dict)


def _reviewed_row(cells: Cells, name: str) -> _ReviewedRow:
    try:
        return _ReviewedRow.model_validate(cells)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(
            f"{name} cannot be used. Its {first['loc'][0]!r} is wrong: {first['msg']}. Save the "
            "file from the review page again."
        ) from None


def reading_beside(source: Path, reading: Reading, examples: Path, sheet: str | None) -> Reading:
    """How to read the examples of `source`. `sheet` is the one that was named for them.

    The source's own sheet settles a choice too, but not within its own workbook: a row is no
    example for itself.
    """
    is_same = source.exists() and examples.exists() and source.samefile(examples)
    return Reading(reading.encoding, sheet, preferred_sheet=None if is_same else reading.sheet)


def read_records(
    path: Path, column: str, schema: JsonSchema, reading: Reading = AS_FOUND
) -> Examples:
    """Read the examples of `extract`.

    In place of the fields' columns, a column `record` may hold the whole record.
    """
    shape = record_shape(root_of(schema))
    indices = shape.indices if shape else {}
    needed_texts = [
        field.name
        for field in (fields_of(shape) if shape else ())
        if not field.is_optional and may_be(field.node, "string") and not is_quote(field.node)
    ]

    def record_in(fields: Cells) -> Any:
        if "record" in fields and "record" not in indices:
            return _parsed(fields["record"])
        if "label" in fields and not shape:
            is_text = may_be(root_of(schema), "string")
            return as_text(fields["label"]) if is_text else _parsed(fields["label"])
        record = {name: cell for name, cell in fields.items() if cell not in (None, "")}
        # An empty cell is an absent field, unless that can only be an empty string.
        record |= {name: "" for name in needed_texts if fields.get(name) == ""}
        for name, cell in record.items():
            if shape and name in indices:
                node = shape.node(indices[name])
                # In a CSV file all is text, and in a workbook a text of digits is a number.
                is_text = may_be(node, "string") and (
                    isinstance(cell, str) or not may_be(node, "integer")
                )
                record[name] = as_text(cell) if is_text else _parsed(cell)
        return record

    answers = RecordLayout(schema, None, has_pages=False).columns or {"record": "text"}
    return _ExamplesFile(path, column, answers).examples([], reading, record_in)


def _parsed(cell: Any) -> Any:
    if isinstance(cell, str):
        with contextlib.suppress(ValueError):
            return json.loads(cell.lower() if cell.isalpha() else cell)
    return cell


def read_labels(path: Path, column: str, labels: Choice, reading: Reading = AS_FOUND) -> Examples:
    file = _ExamplesFile(path, column, {"label": "label"})
    examples = file.examples(["label"], reading, lambda row: row["label"])
    examples.whole = [(text, as_text(label)) for text, label in examples.whole]
    for number, (_, label) in enumerate(examples.whole, 1):
        if label not in labels.values:
            problem = unknown_name("label", label, labels.values)
            raise ConfigError(f"Example {number} of {path}: {problem}")
    return examples
