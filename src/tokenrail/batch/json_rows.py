"""The rows of a JSON Lines file, or of a JSON array."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tokenrail.batch.tables import Row
from tokenrail.files import open_text


def read_json(path: Path, columns: list[str], encoding: str | None) -> Iterator[Row]:
    with open_text(path, encoding=encoding) as file:
        if _is_array(file):
            yield from _array_rows(json.load(file), columns)
            return
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                fields = json.loads(line)
                if not isinstance(fields, dict):
                    raise ValueError("it is not an object")
            except (ValueError, RecursionError) as error:
                yield Row(
                    {"line": line.rstrip("\n")}, f"Line {number} is not a JSON object: {error}."
                )
            else:
                yield Row(fields)


def _is_array(file: TextIO) -> bool:
    """Whether the file is one array. JSON Lines with a bad first row may begin with "[" too."""
    first, second, *_ = *itertools.islice(filter(str.strip, iter(file.readline, "")), 2), "", ""
    file.seek(0)
    return first.lstrip().startswith("[") and not (
        first.rstrip().endswith("]") and second[:1] == "{"
    )


def _array_rows(items: list[Any], columns: list[str]) -> Iterator[Row]:
    for number, item in enumerate(items, 1):
        if isinstance(item, str) and len(columns) == 1:
            item = {columns[0]: item}
        is_object = isinstance(item, dict)
        yield (
            Row(item) if is_object else Row({"item": item}, f"Item {number} is not a JSON object.")
        )
