"""Plain text and Markdown, which a model reads as they are."""

from pathlib import Path

from tokenrail.documents.limits import MOST_CHARACTERS
from tokenrail.files import open_text


def read_plain(path: Path, encoding: str | None = None) -> str:
    with open_text(path, encoding=encoding) as file:
        # One more, so that a text past the limit is seen to be so.
        return require_text(file.read(MOST_CHARACTERS + 1))


def require_text(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds binary data, and not text. Give it its right extension")
    return text
