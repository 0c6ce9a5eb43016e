"""Read a document, with the reader that is registered for its suffix.

A reader refuses a file with a ValueError that says the cause and then the fix.
"""

import dataclasses
import logging
import os
import stat
from pathlib import Path
from typing import Any

from tokenrail.documents import limits
from tokenrail.errors import ConfigError, RequestError, TokenrailError, describe
from tokenrail.registry.builtin import TABLE_READERS
from tokenrail.registry.hooks import call_with_accepted
from tokenrail.registry.plugins import installed
from tokenrail.types.document import Document

logger = logging.getLogger("tokenrail")

# The libraries of the `documents` extra.
_EXTRA = ("inscriptis", "lxml", "mammoth", "pypdfium2", "w3lib")
_MOST_PAGES_NAMED = 20


def document_suffixes() -> list[str]:
    """The suffixes whose readers may give a text."""
    return [suffix for suffix in installed().readers.claims if suffix not in TABLE_READERS]


def is_document(path: Path) -> bool:
    return installed().readers.suffix_of(path.name) in document_suffixes()


def read_document(
    path: str | os.PathLike[str], encoding: str | None = None, keeps_scans: bool = False
) -> Document:
    """Read a file's text. Whatever is wrong with the file raises a `RequestError`.

    `encoding` is that of a text or HTML file which neither is UTF-8 nor says what it is. With
    `keeps_scans` the caller reads the scanned pages itself, so they are no fault.
    """
    try:
        document = _read(Path(path), encoding)
        if not (keeps_scans and document.scans):
            document = _without_scans(document)
    except (OSError, ValueError, TokenrailError) as error:
        raise RequestError(f"Cannot read {path}: {_reason(error)}.") from None
    except Exception as error:
        # No library lists all that a strange file can make it raise.
        raise RequestError(
            f"Cannot read {path}: its reader raised {describe(error)}. It may be damaged, so save "
            "it again."
        ) from error
    if document.warning:
        logger.warning("%s: %s", path, document.warning)
    return document


def _read(path: Path, encoding: str | None) -> Document:
    status = path.stat()
    # To open a pipe or a device could take for ever.
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is a folder, or not an ordinary file. Give a document's own path")
    reader = _reader_for(path)
    if not status.st_size:
        raise ValueError("it is empty. Save it again")
    limits.require_within(limits.MOST_FILE_BYTES, status.st_size, "bytes")
    content = call_with_accepted(reader, path, columns=["text"], encoding=encoding, sheet=None)
    document = Document(content) if isinstance(content, str) else content
    if not isinstance(document, Document):
        raise ValueError(
            "its reader gives rows, and not one text. Give it alone to tokenrail batch"
        )
    limits.require_within(limits.MOST_CHARACTERS, len(document.text), "characters")
    return document


def _without_scans(document: Document) -> Document:
    """Add a warning that names any scanned pages. A document with no other text is refused."""
    if scans := document.scans:
        pages = enumerate(document.pages(), 1)
        if not any(text for number, text in pages if number not in scans):
            raise ValueError(
                "it is a scan, with no text that can be copied. Run OCR on it first, or use a "
                "local vision-language model"
            )
        named = ", ".join(map(str, scans[:_MOST_PAGES_NAMED]))
        if len(scans) > _MOST_PAGES_NAMED:
            named += f" and {len(scans) - _MOST_PAGES_NAMED:,} more"
        subject = f"Pages {named} have" if len(scans) > 1 else f"Page {named} has"
        own = f"{subject} pictures in place of text. If they count, run OCR first."
        return dataclasses.replace(document, warning=f"{own} {document.warning or ''}".strip())
    if not document.text.strip():
        advice = document.warning or "If it is a scan or shows pictures of text, run OCR on it."
        raise ValueError(f"it has no text. {advice}")
    return document


def _reader_for(path: Path) -> Any:
    plugins = installed()
    if not is_document(path):
        known = ", ".join(document_suffixes())
        message = f"its extension is not that of a document. Save it as one of: {known}."
        raise ValueError(" ".join([message, *plugins.failures]))
    try:
        return plugins.readers.resolve(plugins.readers.suffix_of(path.name) or "")
    except ConfigError as error:
        cause = error.__cause__
        if isinstance(cause, ImportError) and (cause.name or "").partition(".")[0] in _EXTRA:
            raise ValueError(
                "that needs the documents extra. Install it with: pip install '.[documents]'"
            ) from None
        raise


def _reason(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return (
            f"it is not {error.encoding}. Save it as UTF-8, or give tokenrail batch its "
            "--encoding, such as cp1252"
        )
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}. Check the path"
    return str(error).rstrip(".")
