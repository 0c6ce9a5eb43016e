"""The review page of a batch, with the rows of all its runs."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenrail.batch.column_tasks import ColumnTask, output_of
from tokenrail.batch.inputs import Documents, Input
from tokenrail.batch.readers import read_rows
from tokenrail.batch.saved import Answer, SavedResults
from tokenrail.documents.pictures import pictures_of
from tokenrail.errors import ConfigError
from tokenrail.review import ReviewItem, write_review

_SUFFIXES = (".html", ".htm")
_MARK = b"<title>tokenrail review</title>"


def is_review_page(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.suffix.lower() in _SUFFIXES and path.is_file():
            with path.open("rb") as file:
                return _MARK in file.read(1000)
    return False


def require_reviewable(path: Path) -> None:
    """Refuse, before any work, a path that the page could not or must not be written to."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"--review writes a web page, and not {path}. End its name with .html.")
    if not os.access(path.parent, os.W_OK):
        raise ConfigError(f"Cannot write {path}: its folder is missing or locked. Check the path.")
    if path.exists() and not is_review_page(path):
        raise ConfigError(f"{path} exists, and is not a review page. Choose another name.")


def write_review_of(
    path: Path, task: ColumnTask, given: Input, saved: SavedResults, target: Path
) -> None:
    """Write the page for a batch whose output, `target`, is finished."""
    if any(key not in saved.index() for key in given.keys):
        _recover(task, given, saved, target)

    def items() -> Iterator[ReviewItem]:
        for number, key in enumerate(given.keys, 1):
            results, cells, source = saved.answer(key)
            name = cells["file"] if isinstance(given, Documents) else f"Row {number}"
            pictures: Iterable[Any] = ()
            if isinstance(given, Documents) and "scans" in results:
                pictures = pictures_of(given.path_of(key), results["scans"])
            yield ReviewItem(name, output_of(results, source), pictures=pictures)

    write_review(path, items(), task.review_schema)


def _recover(task: ColumnTask, given: Input, saved: SavedResults, target: Path) -> None:
    """Take the results that an earlier release did not save from its output. They have no spans."""
    layout, written = task.layout(has_pages=False), read_rows(target, ["finish_reason"])
    for (key, row), (cells, _) in zip(given.rows(lambda key: True), written, strict=False):
        if key in saved.index():
            continue
        confidences = layout.confidences_in(cells).items()
        results = {
            "text": cells.get("text"),
            "valid": not cells.get("error"),
            "error": cells.get("error") or None,
            "fields": {
                at: {"confidence": float(c)} for at, c in confidences if c not in (None, "")
            },
        }
        saved.put(key, Answer(results, {}, task.source_in(row.fields)))
