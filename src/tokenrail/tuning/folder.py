"""The folder that `tune` writes. Until a run ends, its files stay in a subfolder."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch

from tokenrail.checkpoint.tuning_file import TUNING_FILE
from tokenrail.errors import ConfigError

_UNFINISHED = "tokenrail-unfinished"


class TunedFolder:
    """`identity` tells one run's model, record and examples from any other's."""

    def __init__(self, path: Path, identity: str) -> None:
        self.path, self._work = path, path / _UNFINISHED
        # The new adapter is scored from here, while an earlier one stays whole.
        self.staging = self._work / "adapter"
        self._state = self._work / f"{identity}.pt"

    def require_usable(self) -> None:
        """Refuse a path whose files `tune` did not write."""
        path = self.path
        is_own = (path / TUNING_FILE).is_file() or self._work.is_dir()
        if path.exists() and not is_own and (not path.is_dir() or any(path.iterdir())):
            raise ConfigError(f"{path} exists, and is not a tuned folder. Choose another output.")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self._work.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self._work / "lock", timeout=0).acquire()
        except filelock.Timeout:
            raise ConfigError(
                f"Another run is writing {self.path}. Wait for it, or choose another output."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"Cannot write {self.path}: {error.strerror}. Check the path."
            ) from None
        with lock:
            yield
            # The tuning file comes last, as it speaks for the others.
            for file in sorted(self.staging.iterdir(), key=lambda file: file.name == TUNING_FILE):
                file.replace(self.path / file.name)
        shutil.rmtree(self._work)

    def has_another_run(self) -> bool:
        return any(each != self._state for each in self._work.glob("*.pt"))

    def saved_state(self) -> dict[str, Any] | None:
        return torch.load(self._state, "cpu", weights_only=True) if self._state.exists() else None

    def save_state(self, state: dict[str, Any]) -> None:
        unfinished = self._state.with_suffix(".new")
        torch.save(state, unfinished)
        unfinished.replace(self._state)
