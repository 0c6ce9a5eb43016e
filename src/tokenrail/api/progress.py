"""The progress bar of a call."""

from typing import Any

from tokenrail.errors import RequestError
from tokenrail.tasks.driver import Watcher

_DELAY_SECONDS = 2


class ProgressBar(Watcher):
    """Shows how many of a call's items are done.

    With `is_shown` None, it shows only on a terminal, and only once a call has taken a while.
    """

    def __init__(self, is_shown: bool | None) -> None:
        if not isinstance(is_shown, bool | None):
            raise RequestError(f"progress is {is_shown!r:.60}. Give True, False or None.")
        self._bar: Any = None
        if is_shown is not False:
            from tqdm import tqdm

            options: dict[str, Any] = {"delay": _DELAY_SECONDS, "disable": None, "leave": False}
            self._bar = tqdm(unit="output", **{} if is_shown else options)

    def progressed(self, done: int, total: int) -> None:
        if self._bar is not None:
            self._bar.total = total
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
