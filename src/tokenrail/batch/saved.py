"""A batch's results by key, with the sources and spans that its output has no place for."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tokenrail.batch.layouts import Results
from tokenrail.batch.writers import Writer

Key = int | str


class Answer(NamedTuple):
    """One input's results, the cells that the output copies, and the text that spans index."""

    results: Results
    cells: dict[str, Any]
    source: str | None


class SavedResults:
    """A mapping in a JSON Lines file, which only grows and may be cut off at any byte.

    Of the lines with one key, the last counts.
    """

    def __init__(self, target: Path) -> None:
        self._path = target.with_name(target.name + ".tokenrail-results")
        # Where each key's line starts, for the lines before `_indexed`.
        self._places: dict[Key, int] = {}
        self._indexed = 0

    def resume(self) -> None:
        """Drop a torn last line."""
        if self._path.exists():
            Writer(self._path, []).resume()

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
        self._places, self._indexed = {}, 0

    def put(self, key: Key, value: Any) -> None:
        with self._path.open("ab") as file:
            line = json.dumps([key, value], ensure_ascii=False, default=str)
            file.write(line.encode(errors="backslashreplace") + b"\n")

    def get(self, key: Key) -> Any:
        return json.loads(self._line(key))[1] if key in self.index() else None

    def answer(self, key: Key) -> Answer:
        return Answer(*self.get(key))

    def has_succeeded(self, key: Key) -> bool:
        return key in self.index() and self.answer(key).results["error"] is None

    def index(self) -> dict[Key, int]:
        """Where each key's line starts."""
        if self._path.exists() and self._path.stat().st_size > self._indexed:
            with self._path.open("rb") as file:
                file.seek(self._indexed)
                for line in file:
                    # What a power cut has spoilt is only done again.
                    with contextlib.suppress(ValueError):
                        self._places[json.loads(line)[0]] = self._indexed
                    self._indexed += len(line)
        return self._places

    def keep_only(self, keys: Iterable[Key]) -> None:
        self.index()
        unfinished = self._path.with_name(self._path.name + ".new")
        with unfinished.open("wb") as file:
            file.writelines(map(self._line, keys))
        unfinished.replace(self._path)
        self._places, self._indexed = {}, 0

    def _line(self, key: Key) -> bytes:
        with self._path.open("rb") as file:
            file.seek(self._places[key])
            return file.readline()
