"""A file of examples: the documents' column, and a column for each field or for the label.

The file that the review page saves is one too. Its rows have `review`, `text` and `record`.
"""

import contextlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pydantic

from tokenrail.batch.readers import Reading, read_rows
from tokenrail.batch.task import as_text
from tokenrail.errors import ConfigError, unknown_name
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.text_fields import may_be, record_shape
from tokenrail.tasks.excerpts import excerpt
from tokenrail.types.constraints import Choice, JsonSchema

logger = logging.getLogger("tokenrail")
# Every prompt has all the examples, and a person may have reviewed hundreds of records.
_MOST_REVIEWED_CHARACTERS = 6000
Example = tuple[str, Any]


class _ReviewedRow(pydantic.BaseModel):
    text: str
    record: Any
    spans: dict[str, tuple[int, int]]


def _rows(path: Path, needed: list[str], encoding: str | None) -> list[dict[str, Any]]:
    rows = []
    for number, (fields, error) in enumerate(read_rows(path, needed, reading=Reading(encoding)), 1):
        missing = [name for name in needed if fields.get(name) in (None, "")]
        if missing and not _is_reviewed(fields):
            error = error or f"It has no {missing[0]!r}. Its columns are: {', '.join(fields)}."
        if error:
            raise ConfigError(f"Example {number} of {path} cannot be used. {error}")
        rows.append(fields)
    return rows


def _is_reviewed(fields: dict[str, Any]) -> bool:
    """Whether the review page wrote the row."""
    is_marked = fields.get("review") in ("corrected", "confirmed")
    return is_marked and "record" in fields and isinstance(fields.get("spans"), dict)


def _examples(
    path: Path, needed: list[str], encoding: str | None, example_of: Callable[[dict], Example]
) -> list[Example]:
    """Each row's example. Of reviewed rows it takes excerpts, and only the first that fit."""
    examples, room, left_out = [], _MOST_REVIEWED_CHARACTERS, 0
    for number, fields in enumerate(_rows(path, needed, encoding), 1):
        if not _is_reviewed(fields):
            examples.append(example_of(fields))
            continue
        if room > 0:
            text, record = _reviewed_example(fields, f"Example {number} of {path}")
            room -= len(text) + len(as_text(record))
            examples.append((text, record))
        else:
            left_out += 1
    if left_out:
        logger.warning(
            f"The prompt has the first {len(examples):,} examples of {path}, and no room for the "
            f"other {left_out:,}. To use one of those, move its line to the top."
        )
    return examples


def _reviewed_example(fields: dict[str, Any], name: str) -> Example:
    try:
        row = _ReviewedRow.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(
            f"{name} cannot be used. Its {first['loc'][0]!r} is wrong: {first['msg']}. Save the "
            "file from the review page again."
        ) from None
    return excerpt(row.text, row.record, row.spans)


def read_records(
    path: Path, column: str, schema: JsonSchema, encoding: str | None
) -> list[tuple[str, Any]]:
    """Read the examples of `extract`, as pairs of a text and its record.

    In place of the fields' columns, a column `record` may hold the whole record.
    """
    shape = record_shape(root_of(schema))
    indices = shape.indices if shape else {}

    def example_of(fields: dict[str, Any]) -> Example:
        text = as_text(fields[column] if column in indices else fields.pop(column))
        if "record" in fields and "record" not in indices:
            return text, _parsed(fields["record"])
        record = {name: cell for name, cell in fields.items() if cell not in (None, "")}
        for name, cell in record.items():
            if shape and name in indices:
                node = shape.node(indices[name])
                # In a CSV file all is text, and in a workbook a text of digits is a number.
                is_text = may_be(node, "string") and (
                    isinstance(cell, str) or not may_be(node, "integer")
                )
                record[name] = as_text(cell) if is_text else _parsed(cell)
        return text, record

    return _examples(path, [column], encoding, example_of)


def _parsed(cell: Any) -> Any:
    if isinstance(cell, str):
        with contextlib.suppress(ValueError):
            return json.loads(cell.lower() if cell.isalpha() else cell)
    return cell


def read_labels(
    path: Path, column: str, labels: Choice, encoding: str | None
) -> list[tuple[str, Any]]:
    pairs = _examples(path, [column, "label"], encoding, lambda row: (row[column], row["label"]))
    examples = [(as_text(text), as_text(label)) for text, label in pairs]
    for _, label in examples:
        if label not in labels.values:
            raise ConfigError(f"{path}: {unknown_name('label', label, labels.values)}")
    return examples
