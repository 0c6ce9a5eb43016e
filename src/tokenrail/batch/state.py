"""The state file, which says whose an output is and how it was begun."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from tokenrail.batch.credentials import without_credentials
from tokenrail.batch.readers import Reading
from tokenrail.batch.writers import Writer
from tokenrail.errors import ConfigError
from tokenrail.types.backend import BackendType

_FORMAT = 1
# These do not change what the results are. A server's address, which may hold a key, is not kept.
_UNRECORDED = ("max_batch_size", "speculative", "progress", "base_url", "api_key")
# These may hold a credential, such as the hub's token, beside what does change the results.
_WITH_CREDENTIALS = ("model", "tokenizer", "model_kwargs")
# The ways of reading that a state file lacks if it is older than they are.
_LATER_READING = ("keeps_empty_cell", "keeps_unsaved_formulas", "keeps_rows_in_quotes")


def state_of(target: Path) -> Path:
    return target.with_name(target.name + ".tokenrail")


def as_begun(reading: Reading, target: Path) -> Reading:
    """How the batch began to read its input, which is how it must go on."""
    # `claim` reports a state that is unreadable.
    with contextlib.suppress(OSError, ValueError, TypeError):
        if target.exists() or target.with_name(target.name + ".partial").exists():
            earlier = dict(json.loads(state_of(target).read_bytes()))
            flags: Any = {name: earlier.get(name) is True for name in _LATER_READING}
            return reading._replace(**flags)
    return reading


def _backend_of(settings: dict[str, Any]) -> str:
    """The back end to record in the state file.

    Each turns a seed into other tokens, and the default depends on the machine.
    """
    if settings.get("base_url"):
        return "served"
    from tokenrail.kernels.backends import default_backend

    return BackendType(settings.get("backend") or default_backend()).value


def stamp_of(job: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """All that decides a batch's results: its input and task, and the engine's settings."""
    engine = {name: value for name, value in settings.items() if name not in _UNRECORDED}
    stamp = {"format": _FORMAT, **job, **engine, "backend": _backend_of(settings)}
    given = {name: value for name, value in stamp.items() if value is not None}
    return _storable(json.loads(json.dumps(given, default=str)))


def _storable(stamp: dict[str, Any]) -> dict[str, Any]:
    """The stamp with no credentials, so that it is the same with another token or with none."""
    kept = {
        name: without_credentials(value) if name in _WITH_CREDENTIALS else value
        for name, value in stamp.items()
    }
    if not kept.get("model_kwargs"):
        kept.pop("model_kwargs", None)
    return kept


def claim(writer: Writer, stamp: dict[str, Any]) -> bool:
    """Make sure that the output is new, or is this very job's. Return whether it is new."""
    state = state_of(writer.path)
    existing = [path for path in (writer.path, writer.journal) if path.exists()]
    if not existing:
        state.write_text(json.dumps(stamp, indent=2))
        return True
    try:
        stored = dict(json.loads(state.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise ConfigError(
            f"{existing[0]} exists, and is not the output of a batch. Remove it, or choose another "
            "name."
        ) from None
    recorded = _storable(stored)
    # These keys are optional in format 1.
    earlier = {name: stamp.get(name) for name in ("backend", *_LATER_READING)} | recorded
    if changed := sorted(
        name for name in earlier.keys() | stamp.keys() if earlier.get(name) != stamp.get(name)
    ):
        raise ConfigError(
            f"{writer.path} was begun with another {', '.join(changed)}, so it cannot be resumed. "
            f"Run it as {state} records, or choose another output."
        )
    _require_own_rows(writer, state)
    if recorded != stored:
        # Earlier releases stored credentials. A kill must not leave half a file.
        unfinished = state.with_name(state.name + ".new")
        unfinished.write_text(json.dumps(recorded, indent=2))
        unfinished.replace(state)
    return False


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
