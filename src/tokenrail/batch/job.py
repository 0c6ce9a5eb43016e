"""Run a task over a file, so that a killed run goes on where it stopped."""

import contextlib
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from tokenrail.batch.readers import Reading, read_rows
from tokenrail.batch.state import claim, locked, stamp_of
from tokenrail.batch.tables import Row
from tokenrail.batch.task import RESULT_COLUMNS, BatchTask
from tokenrail.batch.writers import writer_for
from tokenrail.errors import ConfigError

Worker = Callable[[Iterable[tuple[int, Row]]], Iterator[tuple[Row, dict[str, Any]]]]

_LOG_SECONDS = 30


class Summary(NamedTuple):
    """How many rows a batch has, how many an earlier run did, and how many failed."""

    rows: int
    resumed: int
    # Of the rows that this run did.
    failed: int


def output_names(columns: Iterable[str], results: Iterable[str] = RESULT_COLUMNS) -> dict[str, str]:
    """Each input column's name in the output. One that has a result's name gets a prefix."""
    names, results = {name: name for name in columns}, list(results)
    for name in results:
        while name in names and (
            names[name] in results or list(names.values()).count(names[name]) > 1
        ):
            names[name] = "input_" + names[name]
    return names


def run_job(
    source: Path,
    target: Path,
    task: BatchTask,
    settings: dict[str, Any],
    start_worker: Callable[[], Worker],
    reading: Reading,
) -> Summary:
    state = target.with_name(target.name + ".tokenrail")
    # A batch goes on reading its input as it began. `claim` reports a state that is unreadable.
    with contextlib.suppress(OSError, ValueError, TypeError):
        earlier = dict(json.loads(state.read_bytes()))
        reading = reading._replace(keeps_empty_cell=earlier.get("keeps_empty_cell") is True)
    total = 0
    columns: dict[str, None] = {}
    for row in read_rows(source, task.columns, reading=reading):
        total += 1
        columns |= dict.fromkeys(row.fields)
    if missing := [name for name in task.columns if total and name not in columns]:
        raise ConfigError(
            f"{source} has no column {missing[0]!r}. It has: {', '.join(columns)}. Use one."
        )
    names = output_names(columns, task.result_columns)
    writer = writer_for(target, [*names.values(), *task.result_columns], source)
    failed = 0

    def records(worker: Worker | None, done: int) -> Iterator[dict[str, Any]]:
        nonlocal failed
        rows = itertools.islice(
            enumerate(read_rows(source, task.columns, reading=reading)), done, None
        )
        interval = 0.2 if sys.stderr.isatty() else _LOG_SECONDS
        for row, result in tqdm(
            worker(rows) if worker else (),
            initial=done,
            total=total,
            unit="row",
            mininterval=interval,
            disable=settings.get("progress") is False,
        ):
            failed += result["error"] is not None
            yield {names[name]: value for name, value in row.fields.items()} | result

    with locked(target):
        claim(writer, state, stamp_of(source, task, settings, reading))
        # The model loads first, so that a wrong name leaves no output behind.
        worker = None if writer.journal.exists() or target.exists() else start_worker()
        done = writer.resume()
        writer.write(records(worker or (start_worker() if done < total else None), done))
    return Summary(total, done, failed)
