"""The files of a folder: those that a batch reads, and those that it skips."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tokenrail.batch.parquet import is_parquet
from tokenrail.documents.pictures import is_image_file
from tokenrail.documents.reading import document_suffixes, is_document
from tokenrail.errors import ConfigError

# What Office, macOS and Windows leave beside documents.
_HIDDEN = (".", "~$", "__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
_ABOUT_A_DATA_SET = ("readme", "license", "licence")
# These formats keep the rows that were deleted or replaced, and a log that says which count.
_TABLE_LOGS = {
    "_delta_log": "Delta Lake",
    "metadata/*.metadata.json": "Iceberg",
    ".hoodie": "Hudi",
}
_MOST_NAMED = 20
# Finds out whether the batch's model has a vision tower. Of a served one that is not known.
Sees = Callable[[], bool | None]


class Listing(NamedTuple):
    """A folder's documents or else its Parquet parts, in order, and a sentence on the rest."""

    documents: list[Path]
    parts: list[Path]
    skipped: str | None


def list_folder(folder: Path, is_own: Callable[[Path], bool], sees: Sees) -> Listing:
    """Look through a folder and those in it. `is_own` tells the files that the batch writes.

    Images count as documents for a model that sees, and for a served one if there are no others.
    """
    for pattern, name in _TABLE_LOGS.items():
        if any(folder.glob(pattern)):
            raise ConfigError(
                f"{folder} is a {name} table, whose parts also hold rows that were deleted. "
                "Export it as plain Parquet."
            )
    files, skipped = _walk(folder)
    files = [path for path in files if not is_own(path)]
    # Spark's `_SUCCESS` and `_temporary` hold no rows, but a partition may be `_day=1`.
    parts = [
        path
        for path in files
        if is_parquet(path)
        and not any(name[0] == "_" and "=" not in name for name in path.relative_to(folder).parts)
    ]
    documents = list(filter(is_document, files))
    if parts and all(path.stem.lower() in _ABOUT_A_DATA_SET for path in documents):
        documents = []
    else:
        parts = []
        if any(map(is_image_file, files)) and (sees() or (sees() is None and not documents)):
            documents = [path for path in files if is_document(path) or is_image_file(path)]
    skipped += set(files).difference(documents, parts)
    kind = "a Parquet part" if parts else "a document"
    sentence = _about_skipped([path.relative_to(folder).as_posix() for path in skipped], kind)
    if not (documents or parts):
        raise ConfigError(
            f"{folder} has no Parquet parts, and no documents ({', '.join(document_suffixes())}). "
            f"Give a table's own path, or a model that sees. {sentence or ''}".strip()
        )
    return Listing(documents, parts, sentence)


def _walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files in order, and what is hidden or is a link to a folder."""
    try:
        # Windows would sort the paths themselves whatever their case.
        paths = sorted(folder.iterdir(), key=lambda path: path.name)
    except OSError as error:
        raise ConfigError(f"Cannot list {folder}: {error.strerror}. Check the path.") from None
    files: list[Path] = []
    skipped: list[Path] = []
    for path in paths:
        if path.name.startswith(_HIDDEN):
            skipped.append(path)
        elif not os.path.isdir(path):  # noqa: PTH112 (It never raises.)
            files.append(path)
        elif path.is_symlink() or not os.access(path, os.R_OK | os.X_OK):
            skipped.append(path)
        else:
            inner, left_out = _walk(path)
            files += inner
            skipped += left_out
    return files, skipped


def _about_skipped(names: list[str], kind: str) -> str | None:
    if not names:
        return None
    # Hidden files matter least, so they are named last.
    names.sort(key=lambda name: (Path(name).name.startswith((*_HIDDEN, "_")), name))
    named, others = ", ".join(names[:_MOST_NAMED]), names[_MOST_NAMED:]
    if others:
        suffixes = sorted({Path(name).suffix.lower() or "no extension" for name in others})
        named += f" and {len(others):,} more ({', '.join(suffixes[:_MOST_NAMED])})"
    return f"Skipped, as hidden or not {kind}: {named}."
