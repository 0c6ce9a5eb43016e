"""A response's whole conversation: what is stored of it, and what the request adds."""

import bisect
import functools
import json
from collections.abc import Callable, Iterator

import pydantic

from tokenrail.engine.request import Request
from tokenrail.errors import PromptTooLong
from tokenrail.server.content import Data
from tokenrail.server.errors import TOO_LONG, Refusal
from tokenrail.server.responses.body import ResponsesBody
from tokenrail.server.responses.items import Item, Reasoning, Reference, messages_of
from tokenrail.server.responses.store import ResponseStore

ITEMS = pydantic.TypeAdapter(list[Item])
_ITEM: pydantic.TypeAdapter[Item] = pydantic.TypeAdapter(Item)
_NOT_STORED = "It has expired, or was made with store false. Send the whole conversation as input."


def whole_input(body: ResponsesBody, store: ResponseStore, most_bytes: int) -> list[Item]:
    """All the items that the model is to see. At most `most_bytes` of them may be stored ones."""
    items: list[Item] = []
    size = 0
    for each in _with_stored(body, store):
        if isinstance(each, bytes) and (size := size + len(each)) > most_bytes:
            raise Refusal(
                f"The stored part of the input has over {most_bytes} bytes. Shorten the input.",
                "input",
                code=TOO_LONG,
            )
        if not isinstance(each, bytes):
            items.append(each)
        elif each.startswith(b"["):
            items += ITEMS.validate_python(json.loads(each))
        else:
            items.append(_ITEM.validate_python(json.loads(each)))
    return items


def _with_stored(body: ResponsesBody, store: ResponseStore) -> Iterator[Item | bytes]:
    """Yield the request's items, and the JSON of any stored item or list of them."""
    if previous := body.previous_response_id:
        if not (stored := store.response(previous)):
            raise Refusal(
                f"previous_response_id {previous!r:.80} is not found. {_NOT_STORED}",
                "previous_response_id",
                code="previous_response_not_found",
            )
        yield stored.input
        yield from stored.items.values()
    for index, item in enumerate(body.input):
        if isinstance(item, Reference):
            if not (found := store.item(item.id)):
                raise Refusal(
                    f"The item_reference {item.id!r:.80} is not found. {_NOT_STORED}",
                    f"input.{index}.id",
                    404,
                )
            yield found
        elif isinstance(item, Reasoning) and not item.text:
            # Some clients send reasoning back with only its id.
            yield store.item(item.id or "") or item
        else:
            yield item


def messages_in(body: ResponsesBody, items: list[Item]) -> list[Data]:
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    messages += messages_of(items)
    if not messages:
        raise Refusal("input is missing or empty. Give it a text or some items.", "input")
    if body.reasoning and body.reasoning.context == "current_turn":
        for message in messages[: max(_questions_in(messages), default=0)]:
            message.pop("reasoning", None)
    return messages


def _questions_in(messages: list[Data]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def truncated(messages: list[Data], build: Callable[[list[Data]], Request], room: int) -> Request:
    """Build the request without the oldest turns, if it would leave less than `room` tokens.

    The instructions before the first turn stay, and so does the last turn.
    """
    starts = _questions_in(messages) or [0]

    @functools.lru_cache(maxsize=1)
    def from_turn(start: int) -> Request:
        return build(messages[: starts[0]] + messages[start:])

    def fits(start: int) -> bool:
        try:
            return from_turn(start).max_tokens >= room
        except PromptTooLong:
            return False

    dropped = 0 if fits(starts[0]) else bisect.bisect_left(starts[:-1], True, key=fits)
    return from_turn(starts[dropped])
