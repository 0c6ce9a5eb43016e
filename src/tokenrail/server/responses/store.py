"""Stored responses, for `previous_response_id` and references to items."""

import asyncio
import json
from typing import NamedTuple

from tokenrail.server.content import Data

# What an entry takes besides its JSON: its timer, its ids and their places in the tables.
_ENTRY_BYTES = 1024


class Stored(NamedTuple):
    """One response, as JSON texts."""

    # All the items before its output, with those of the responses that it continues.
    input: bytes
    response: bytes
    items: dict[str, bytes]
    expiry: asyncio.TimerHandle

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + sum(map(len, (self.input, self.response, *self.items.values())))


class ResponseStore:
    """Keeps responses in memory, each for `seconds` at most. The oldest make room for new ones.

    Any thread may read it, and the event loop's alone changes it.
    """

    def __init__(self, most_bytes: int, seconds: float) -> None:
        self._most_bytes, self._seconds, self._bytes = most_bytes, seconds, 0
        self._responses: dict[str, Stored] = {}
        self._items: dict[str, bytes] = {}

    def response(self, response_id: str) -> Stored | None:
        return self._responses.get(response_id)

    def item(self, item_id: str) -> bytes | None:
        return self._items.get(item_id)

    def add(self, given: bytes, response: Data) -> bool:
        """Store a response with its input. Return False if it is larger than the whole store."""
        key = response["id"]
        items = {item["id"]: json.dumps(item).encode() for item in response["output"]}
        expiry = asyncio.get_running_loop().call_later(self._seconds, self.remove, key)
        stored = Stored(given, json.dumps(response).encode(), items, expiry)
        if stored.size > self._most_bytes:
            expiry.cancel()
            return False
        while self._bytes + stored.size > self._most_bytes:
            self.remove(next(iter(self._responses)))
        self._responses[key] = stored
        self._items |= items
        self._bytes += stored.size
        return True

    def remove(self, response_id: str) -> None:
        stored = self._responses.pop(response_id)
        stored.expiry.cancel()
        self._bytes -= stored.size
        for item_id in stored.items:
            del self._items[item_id]
