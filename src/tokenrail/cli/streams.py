"""The standard streams, in UTF-8 whatever the system's code page is."""

import io
import sys

from tokenrail.errors import RequestError
from tokenrail.files import decode


def write_any_character() -> None:
    """Set up standard output and standard error so that no text can make a write fail.

    A file or a pipe gets UTF-8. A terminal keeps its encoding, and shows an escape for a character
    that this lacks.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def read_input() -> str:
    """All of standard input: as UTF-8 or UTF-16, and failing that in the system's code page."""
    data = sys.stdin.buffer.read()
    try:
        return decode(data)
    except UnicodeError:
        pass
    try:
        return decode(data, sys.stdin.encoding)
    except UnicodeError as error:
        raise RequestError(f"Cannot read standard input: {error}. Give it as UTF-8.") from None
