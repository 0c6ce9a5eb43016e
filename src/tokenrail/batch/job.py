"""Run a task over a file, so that a killed run goes on where it stopped."""

import contextlib
import hashlib
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from tqdm import tqdm

from tokenrail.batch.readers import Reading, read_rows
from tokenrail.batch.tables import Row
from tokenrail.batch.task import RESULT_COLUMNS, BatchTask
from tokenrail.batch.writers import Writer, writer_for
from tokenrail.errors import ConfigError
from tokenrail.types.backend import BackendType

Worker = Callable[[Iterable[tuple[int, Row]]], Iterator[tuple[Row, dict[str, Any]]]]

_FORMAT = 1
# These do not change what the results are. A server's address, which may hold a key, is not kept.
_UNRECORDED = ("max_batch_size", "speculative", "progress", "base_url", "api_key")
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


def _backend_of(settings: dict[str, Any]) -> str:
    """The back end to record in the state file.

    Each turns a seed into other tokens, and the default depends on the machine.
    """
    if settings.get("base_url"):
        return "served"
    from tokenrail.kernels.backends import default_backend

    return BackendType(settings.get("backend") or default_backend()).value


def _stamp(
    source: Path, task: BatchTask, settings: dict[str, Any], reading: Reading
) -> dict[str, Any]:
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    engine = {name: value for name, value in settings.items() if name not in _UNRECORDED}
    engine["backend"] = _backend_of(settings)
    stamp = {"format": _FORMAT, "input": digest, **reading._asdict(), **task.stamp(), **engine}
    return json.loads(json.dumps({k: v for k, v in stamp.items() if v is not None}, default=str))


def _claim(writer: Writer, state: Path, stamp: dict[str, Any]) -> None:
    """Make sure that the output is new, or is this very job's."""
    existing = [path for path in (writer.path, writer.journal) if path.exists()]
    if not existing:
        state.write_text(json.dumps(stamp, indent=2))
        return
    try:
        earlier = dict(json.loads(state.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise ConfigError(
            f"{existing[0]} exists, and is not the output of a batch. Remove it, or choose another "
            "name."
        ) from None
    # These keys are optional in format 1.
    earlier = {"backend": stamp["backend"], "keeps_empty_cell": False} | earlier
    if changed := sorted(
        name for name in earlier.keys() | stamp.keys() if earlier.get(name) != stamp.get(name)
    ):
        raise ConfigError(
            f"{writer.path} was begun with another {', '.join(changed)}, so it cannot be resumed. "
            f"Run it as {state} records, or choose another output."
        )
    _require_own_rows(writer, state)


def _require_own_rows(writer: Writer, state: Path) -> None:
    """Refuse an output that no batch wrote, as the state file may have outlived its own."""
    if writer.journal.exists() and writer.journal.stat().st_size:
        with writer.journal.open("rb") as file:
            first = file.readline()
        is_torn = not first.endswith(b"\n") and (
            first.startswith(b'{"') or writer.columns[0].encode().startswith(first[:1])
        )
        if b"finish_reason" not in first and not is_torn:
            raise ConfigError(
                f"{writer.journal} is not the output that {state} describes. Remove it, or choose "
                "another name."
            )


@contextlib.contextmanager
def _locked(target: Path) -> Iterator[None]:
    path = target.with_name(target.name + ".lock")
    try:
        if not target.parent.is_dir():
            raise ConfigError(f"The folder {target.parent} does not exist. Make it first.")
        with filelock.FileLock(path, timeout=0):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()
    except filelock.Timeout:
        raise ConfigError(
            f"Another batch is writing {target}. Wait for it, or choose another output."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"Cannot write {target}: {error}. Run the same command again once that is mended."
        ) from None


def run_job(
    source: Path,
    target: Path,
    task: BatchTask,
    settings: dict[str, Any],
    start_worker: Callable[[], Worker],
    reading: Reading,
) -> Summary:
    state = target.with_name(target.name + ".tokenrail")
    # A batch goes on reading its input as it began. `_claim` reports a state that is unreadable.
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

    with _locked(target):
        _claim(writer, state, _stamp(source, task, settings, reading))
        # The model loads first, so that a wrong name leaves no output behind.
        worker = None if writer.journal.exists() or target.exists() else start_worker()
        done = writer.resume()
        writer.write(records(worker or (start_worker() if done < total else None), done))
    return Summary(total, done, failed)
