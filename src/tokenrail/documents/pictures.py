"""The pictures of a document: the pages of an image file, or a PDF file's scanned ones."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenrail.documents import images
from tokenrail.documents.reading import is_document, read_document
from tokenrail.types.document import Document


def is_image_file(path: Path) -> bool:
    """Whether it has an image's suffix, for which no plugin has a reader."""
    return path.suffix.lower() in images.SUFFIXES and not is_document(path)


def document_of(given: Any, sees: bool, encoding: str | None = None) -> Document:
    """Make a document of a text, a file or an image. With `sees`, a model will read its scans."""
    if isinstance(given, str | Document):
        return Document(given) if isinstance(given, str) else given
    if not isinstance(given, Path) or is_image_file(given):
        return Document("", pictured=given)
    document = read_document(given, encoding, keeps_scans=sees)
    return dataclasses.replace(document, pictured=given) if sees and document.scans else document


def pictures_of(source: Any, scans: Sequence[int] = ()) -> Iterator[Any]:
    """Yield those pages of a PDF file as images of Pillow's, or else all the pages of an image."""
    if not scans:
        yield from images.pages_of(source)
        return
    from tokenrail.documents.pdf import picture_of_page

    with images.reporting_faults():
        yield from (picture_of_page(source, number) for number in scans)
