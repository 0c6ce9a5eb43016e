"""A file of examples: the documents' column, and a column for each field or for the label."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenrail.batch.readers import Reading, read_rows
from tokenrail.batch.task import as_text
from tokenrail.errors import ConfigError, unknown_name
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.text_fields import may_be, record_shape
from tokenrail.types.constraints import Choice, JsonSchema


def _rows(path: Path, needed: list[str], encoding: str | None) -> Iterator[dict[str, Any]]:
    for number, (fields, error) in enumerate(read_rows(path, needed, reading=Reading(encoding)), 1):
        if missing := [name for name in needed if fields.get(name) in (None, "")]:
            error = error or f"It has no {missing[0]!r}. Its columns are: {', '.join(fields)}."
        if error:
            raise ConfigError(f"Example {number} of {path} cannot be used. {error}")
        yield fields


def read_records(
    path: Path, column: str, schema: JsonSchema, encoding: str | None
) -> list[tuple[str, Any]]:
    """Read the examples of `extract`, as pairs of a text and its record.

    In place of the fields' columns, a column `record` may hold the whole record.
    """
    shape, examples = record_shape(root_of(schema)), []
    indices = shape.indices if shape else {}
    for fields in _rows(path, [column], encoding):
        text = as_text(fields[column] if column in indices else fields.pop(column))
        if "record" in fields and "record" not in indices:
            examples.append((text, _parsed(fields["record"])))
            continue
        record = {name: cell for name, cell in fields.items() if cell not in (None, "")}
        for name, cell in record.items():
            if shape and name in indices:
                node = shape.node(indices[name])
                # In a CSV file all is text, and in a workbook a text of digits is a number.
                is_text = may_be(node, "string") and (
                    isinstance(cell, str) or not may_be(node, "integer")
                )
                record[name] = as_text(cell) if is_text else _parsed(cell)
        examples.append((text, record))
    return examples


def _parsed(cell: Any) -> Any:
    if isinstance(cell, str):
        with contextlib.suppress(ValueError):
            return json.loads(cell.lower() if cell.isalpha() else cell)
    return cell


def read_labels(
    path: Path, column: str, labels: Choice, encoding: str | None
) -> list[tuple[str, Any]]:
    rows = _rows(path, [column, "label"], encoding)
    examples = [(as_text(fields[column]), as_text(fields["label"])) for fields in rows]
    for _, label in examples:
        if label not in labels.values:
            raise ConfigError(f"{path}: {unknown_name('label', label, labels.values)}")
    return examples
