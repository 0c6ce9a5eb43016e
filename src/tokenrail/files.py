"""Text files as people save them: with a byte-order mark, in UTF-16, or with CRLF."""

import codecs
import os
from pathlib import Path
from typing import TextIO

from tokenrail.errors import TokenrailError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(head: bytes) -> str:
    """The encoding of a file that begins with these bytes. By default it is UTF-8."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if 0 in head[:2]:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def open_text(path: Path, newline: str | None = None, encoding: str | None = None) -> TextIO:
    """Open a text file. A byte-order mark wins over `encoding`, as it is never there by chance."""
    with path.open("rb") as file:
        head = file.read(4)
    is_marked = head.startswith((codecs.BOM_UTF8, *(mark for mark, _ in _MARKS)))
    return path.open(
        encoding=encoding if encoding and not is_marked else encoding_of(head), newline=newline
    )


def decode(data: bytes, encoding: str | None = None) -> str:
    """A file's bytes as text, in which every line ends with a line feed."""
    return data.decode(encoding or encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | os.PathLike[str], what: str, error_type: type[TokenrailError]) -> str:
    """A whole text file. A failure raises `error_type`, which calls the file `what`."""
    try:
        # Read once, as the path may be a pipe.
        return decode(Path(path).read_bytes())
    except OSError as error:
        raise error_type(
            f"Cannot read the {what} {path}: {error.strerror}. Check the path."
        ) from None
    except UnicodeError as error:
        raise error_type(f"Cannot read the {what} {path}: {error}. Save it as UTF-8.") from None
