"""On SIGTERM the requests under way finish, but a client that does nothing is dropped."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

import uvicorn

_STALL_SECONDS = 5
_POLL_SECONDS = 0.2


def exit_cleanly_after_draining() -> None:
    """Ignore the signal that uvicorn raises again once it has drained, as that looks like a crash.

    Windows asks a process to stop with SIGBREAK.
    """
    for name in ("SIGTERM", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)


class DrainingServer(uvicorn.Server):
    """A server that finishes the requests under way when it is told to stop."""

    def __init__(self, config: uvicorn.Config, has_work: Callable[[], bool]) -> None:
        super().__init__(config)
        self._has_work = has_work

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        watcher = asyncio.ensure_future(self._drop_stalled_clients())
        try:
            await super().shutdown(sockets)
        finally:
            watcher.cancel()

    async def _drop_stalled_clients(self) -> None:
        # For each connection: the bytes that it had not read, and when it last was not at fault.
        seen: dict[Any, tuple[int, float]] = {}
        while True:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                unread = connection.transport.get_write_buffer_size()
                earlier, since = seen.get(connection, (0, now))
                is_blameless = unread < earlier or (not unread and self._has_work())
                seen[connection] = unread, now if is_blameless else since
                if not is_blameless and now - since > _STALL_SECONDS:
                    connection.transport.abort()
            await asyncio.sleep(_POLL_SECONDS)
