"""Run a task over an input, so that a killed run goes on where it stopped."""

import collections
import contextlib
import functools
import itertools
import shutil
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from tokenrail.batch.column_tasks import ColumnTask
from tokenrail.batch.folders import Sees
from tokenrail.batch.inputs import Documents, digest_of, input_at
from tokenrail.batch.layouts import RESULT_TYPES, Results
from tokenrail.batch.readers import Reading
from tokenrail.batch.reviews import is_review_page, require_reviewable, write_review_of
from tokenrail.batch.saved import Answer, Key, SavedResults
from tokenrail.batch.state import as_begun, claim, locked, stamp_of
from tokenrail.batch.tables import Row
from tokenrail.batch.task import BatchTask, failed
from tokenrail.batch.writers import writer_for
from tokenrail.types.document import Document

Worker = Callable[[Iterable[tuple[Key, Row]]], Iterator[tuple[Row, Results]]]

_LOG_SECONDS = 30
# The key under which the hash of a finished output is saved.
_WRITTEN = "output"


class Summary(NamedTuple):
    """How many rows the output has, from how many inputs, and how those went."""

    rows: int
    inputs: int
    resumed: int
    # Of the inputs that this run did.
    failed: int


def output_names(columns: Iterable[str], results: Iterable[str] = RESULT_TYPES) -> dict[str, str]:
    """Each input column's name in the output. One that has a result's name gets a prefix."""
    names, results = {name: name for name in columns}, list(results)
    for name in results:
        while name in names and (
            names[name] in results or list(names.values()).count(names[name]) > 1
        ):
            names[name] = "input_" + names[name]
    return names


class Job:
    """One run of a batch. Bad input raises when it is made. `say` tells the user something."""

    def __init__(
        self,
        source: Path,
        target: Path,
        task: BatchTask,
        reading: Reading,
        review: Path | None,
        say: Callable[[str], object],
        sees: Sees,
    ) -> None:
        self._target, self._task, self._review, self._say = target, task, review, say
        if review:
            require_reviewable(review)
        self._input = input_at(
            source,
            target,
            task.columns,
            as_begun(reading, target),
            self._is_own,
            functools.cache(sees),
        )
        self.has_documents = isinstance(self._input, Documents)
        self._layout = task.layout(has_pages=self.has_documents)
        self._names = output_names(self._input.columns, self._layout.types)
        self._writer = writer_for(
            target,
            [*self._names.values(), *self._layout.types],
            self._layout.types,
            self._input.parquet,
        )
        self._writer.require_room(len(self._input.keys))
        self._saved = SavedResults(target)
        # Where the output's rows cannot be matched with the input's by their places, it is written
        # anew from the saved results.
        self._rewrites = self.has_documents or self._layout.has_items
        self._failed = 0
        if self._input.skipped:
            say(self._input.skipped)

    def _is_own(self, path: Path) -> bool:
        name = self._target.name
        is_beside = path.name == name or path.name.startswith(f"{name}.")
        return (is_beside and path.parent.samefile(self._target.parent)) or is_review_page(path)

    def run(self, settings: dict[str, Any], start_worker: Callable[[], Worker]) -> Summary:
        self._worker = functools.cache(start_worker)
        self._shows_progress = settings.get("progress") is not False
        with locked(self._target):
            if claim(self._writer, stamp_of(self._input.stamp | self._task.stamp(), settings)):
                self._saved.clear()
                # The model loads first, so that a wrong name leaves no output behind.
                self._worker()
            self._saved.resume()
            rows, resumed = self._rewrite() if self._rewrites else self._append()
            if self._review and isinstance(self._task, ColumnTask):
                write_review_of(self._review, self._task, self._input, self._saved, self._target)
        return Summary(rows, len(self._input.keys), resumed, self._failed)

    def _append(self) -> tuple[int, int]:
        """Go on after the output's last whole row. Return its rows, and how many it had."""
        done = self._writer.resume()
        answers = self._answers(lambda number: number >= done, done)
        self._writer.write(row for answer in answers for row in self._rows_of(answer))
        return len(self._input.keys), done

    def _rewrite(self) -> tuple[int, int]:
        """Do the inputs that are new or have failed. Return the rows, and how many were done."""
        keys, saved = self._input.keys, self._saved
        to_do = {key for key in keys if not saved.has_succeeded(key)}
        answers = self._answers(to_do.__contains__, len(keys) - len(to_do))
        if written := saved.get(_WRITTEN):
            # A finished output stays whole for as long as it can.
            collections.deque(answers, maxlen=0)
            self._keep_edits(written)
            saved.put(_WRITTEN, None)
        counts = []

        def rows() -> Iterator[dict[str, Any]]:
            for key in keys:
                answer = (key in to_do and next(answers, None)) or saved.answer(key)
                counts.append(len(own := self._rows_of(answer)))
                yield from own

        self._writer.restart()
        with contextlib.closing(answers):
            self._writer.write(rows(), counts if self._layout.has_items else None)
        self._report_removed()
        saved.keep_only(keys)
        saved.put(_WRITTEN, digest_of(self._target))
        return sum(counts), len(keys) - len(to_do)

    def _keep_edits(self, written: str) -> None:
        target = self._target
        if target.exists() and digest_of(target) != written:
            names = (target.with_stem(f"{target.stem}.edited-{n}") for n in itertools.count(1))
            copy = shutil.copy2(target, next(path for path in names if not path.exists()))
            self._say(f"{target} was changed after it was written. That version is now {copy}.")

    def _report_removed(self) -> None:
        earlier = self._saved.index().keys() - {_WRITTEN}
        if isinstance(self._input, Documents) and (gone := self._input.gone(earlier)):
            self._say(f"The rows of files that are gone were removed: {', '.join(gone):.1000}.")

    def _answers(
        self, is_wanted: Callable[[Any], bool], done: int
    ) -> Generator[Answer, None, None]:
        """Answer the wanted rows, in order. Each is saved before it is given."""
        total = len(self._input.keys)
        answered = self._answered(self._input.rows(is_wanted)) if done < total else ()
        with tqdm(
            initial=done,
            total=total,
            unit="file" if self.has_documents else "row",
            mininterval=0.2 if sys.stderr.isatty() else _LOG_SECONDS,
            disable=not self._shows_progress,
        ) as progress:
            for (row, results), key in zip(
                answered, filter(is_wanted, self._input.keys), strict=True
            ):
                cells = {k: v for k, v in row.fields.items() if not isinstance(v, Document)}
                source = self._task.source_in(row.fields)
                if transcript := results.pop("transcript", None):
                    source, cells["warning"] = transcript.text, transcript.warning
                    results["scans"] = transcript.scans
                answer = Answer(results, cells, source)
                if self._rewrites:
                    self._saved.put(key, answer)
                elif isinstance(self._task, ColumnTask):
                    # A later run may be asked for a review of these rows too.
                    self._saved.put(key, answer._replace(cells={}))
                self._failed += results["error"] is not None
                progress.update()
                yield answer

    def _answered(self, rows: Iterator[tuple[Key, Row]]) -> Iterator[tuple[Row, Results]]:
        """Each row with its results. No model is loaded for rows that cannot be read."""
        for key, row in rows:
            if row.error:
                yield row, failed(row.error)
            else:
                yield from self._worker()(itertools.chain([(key, row)], rows))

    def _rows_of(self, answer: Answer) -> list[dict[str, Any]]:
        cells = {self._names[name]: cell for name, cell in answer.cells.items()}
        return [cells | row for row in self._layout.rows_of(answer.results)]
