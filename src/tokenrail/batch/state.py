"""The state file, which says whose an output is and how it was begun."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from tokenrail.batch.readers import Reading
from tokenrail.batch.task import BatchTask
from tokenrail.batch.writers import Writer
from tokenrail.errors import ConfigError
from tokenrail.types.backend import BackendType

_FORMAT = 1
# These do not change what the results are. A server's address, which may hold a key, is not kept.
_UNRECORDED = ("max_batch_size", "speculative", "progress", "base_url", "api_key")


def _backend_of(settings: dict[str, Any]) -> str:
    """The back end to record in the state file.

    Each turns a seed into other tokens, and the default depends on the machine.
    """
    if settings.get("base_url"):
        return "served"
    from tokenrail.kernels.backends import default_backend

    return BackendType(settings.get("backend") or default_backend()).value


def stamp_of(
    source: Path, task: BatchTask, settings: dict[str, Any], reading: Reading
) -> dict[str, Any]:
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    engine = {name: value for name, value in settings.items() if name not in _UNRECORDED}
    engine["backend"] = _backend_of(settings)
    stamp = {"format": _FORMAT, "input": digest, **reading._asdict(), **task.stamp(), **engine}
    return json.loads(json.dumps({k: v for k, v in stamp.items() if v is not None}, default=str))


def claim(writer: Writer, state: Path, stamp: dict[str, Any]) -> None:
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
def locked(target: Path) -> Iterator[None]:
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
