"""Write the review page. It holds the items as JSON, and its script draws one when it is opened."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pydantic_core

from tokenrail.documents.images import data_url
from tokenrail.errors import ConfigError, RequestError
from tokenrail.review.forms import forms_of, widen
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.results import FieldReport, Output
from tokenrail.view.pages import asset

_PLACE_OF_DATA = "<!-- data -->"
_MOST_OPTIONS = 3
_MOST_PICTURES, _PICTURE_PIXELS = 16, 1200


class ReviewItem(NamedTuple):
    """An output of `extract`, and what to call it, such as its file's name."""

    name: str
    output: Output[Any]
    # What is known to be wrong with it.
    mistakes: Sequence[str] = ()
    # The images of Pillow's that its source is a transcript of.
    pictures: Iterable[Any] = ()


def write_review(
    path: str | os.PathLike[str], items: Iterable[ReviewItem], schema: JsonSchema | None = None
) -> None:
    """Write one self-contained page with all the items, of which only one is in memory at a time.

    `schema` tells the page each field's type and choices. Without it, the page knows only the
    fields and types that some record has.
    """
    path = Path(path)
    unfinished = path.with_name(f"{path.name}.unfinished")
    try:
        # The escape of a lone surrogate is the same in JSON.
        with unfinished.open("w", encoding="utf-8", errors="backslashreplace") as file:
            _write_page(file, items, schema)
        unfinished.replace(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Check the path.") from None
    finally:
        if unfinished.is_file():
            unfinished.unlink()


def _write_page(file: TextIO, items: Iterable[ReviewItem], schema: JsonSchema | None) -> None:
    head, tail = asset("review/page.html").split(_PLACE_OF_DATA)
    file.write(head)
    seen: dict[str, Any] = {}
    for name, output, mistakes, pictures in items:
        item, own = _item(str(name), output), {"mistakes": list(mistakes)}
        file.write(_data_block("item", item | own | {"pictures": _shown(pictures)}))
        if schema is None and item["record"]:
            widen(seen, json.loads(item["record"]))
    file.write(_data_block("forms", forms_of(schema or JsonSchema(seen))))
    file.write(tail)


def _shown(pictures: Iterable[Any]) -> list[str]:
    """The first pictures as small `data:` URLs. One that can no longer be read ends the list."""
    urls = []
    with contextlib.suppress(RequestError):
        for picture in itertools.islice(pictures, _MOST_PICTURES):
            picture.thumbnail((_PICTURE_PIXELS, _PICTURE_PIXELS))
            urls.append(data_url(picture, "jpeg"))
    return urls


def _data_block(kind: str, data: Any) -> str:
    # With no "<" in it, no text can end the block or start a comment there.
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" class="{kind}">{text}</script>\n'


def _item(name: str, output: Output[Any]) -> dict[str, Any]:
    record = _record_of(output) if output.valid else None
    identity = json.dumps([name, output.source, record]).encode()
    return {
        # The browser keeps corrections under it, so they outlast writing the page again.
        "id": hashlib.sha256(identity).hexdigest()[:32],
        "name": name,
        "source": output.source or "",
        "record": record,
        "error": None if output.valid else output.error or "There is no record.",
        "fields": {pointer: _report(report) for pointer, report in output.fields.items()},
    }


def _record_of(output: Output[Any]) -> str:
    """The record as JSON text, in which a number keeps all its digits."""
    # The text of a `Choice` is the bare label.
    is_label = isinstance(output.value, str) and output.value == output.text
    return json.dumps(output.text) if is_label else output.text


def _report(report: FieldReport) -> dict[str, Any]:
    likeliest = sorted((report.probabilities or {}).items(), key=lambda each: -each[1])
    options = {pydantic_core.to_jsonable_python(k): v for k, v in likeliest[:_MOST_OPTIONS]}
    return dataclasses.asdict(dataclasses.replace(report, probabilities=options or None))
