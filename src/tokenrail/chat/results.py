"""Put each tool's result right after its call, as most templates pair the two by position."""

import hashlib
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from tokenrail.chat.call_ids import ID_FORMS, call_id
from tokenrail.chat.images import has_images
from tokenrail.chat.messages import is_result, joined, normalised, result_text
from tokenrail.errors import RequestError
from tokenrail.pacing import checkpoint
from tokenrail.types.messages import Message, NormalisedMessage

NO_RESULT = "This call has no result."


@dataclass(eq=False)
class _Call:
    id: str
    name: str
    result: Message | None = None


@dataclass
class _Round:
    """Adjacent messages of the assistant's, each with its calls."""

    turns: list[tuple[Message, list[_Call]]] = field(default_factory=list)
    # The messages up to the next round, without the results that have found their calls.
    rest: list[Message] = field(default_factory=list)

    @property
    def calls(self) -> list[_Call]:
        return [call for _, calls in self.turns for call in calls]


def paired(
    conversation: object,
    *,
    is_whole: bool = True,
    keeps_lone: bool = False,
    id_form: str = ID_FORMS[0],
) -> list[NormalisedMessage]:
    """Normalised messages `in_call_order`, in which each call has an id of its own in `id_form`."""
    if has_images(conversation):
        raise RequestError(
            "This prompt takes no images. Send only text, or chat with a vision-language model."
        )
    ordered = in_call_order(normalised(conversation), is_whole=is_whole, keeps_lone=keeps_lone)
    messages = cast(list[NormalisedMessage], ordered)
    _give_ids(messages, id_form)
    return messages


def in_call_order(
    messages: Sequence[Message], *, is_whole: bool, keeps_lone: bool
) -> list[Message]:
    """The messages, with the results of each turn's calls right after it, in the calls' order.

    Whatever stood between follows the results. Where only some calls have one, the others get
    `NO_RESULT`; but unless the conversation `is_whole`, its last results may be yet to come.

    A result that belongs to no call is told by the user. With `keeps_lone` it stays a result
    where it cannot be taken for another call's, as the calls may be in the assistant's text.
    """
    rounds, ids = _rounds(messages)
    ordered: list[Message] = []
    for this in rounds:
        checkpoint()
        _pair_without_ids(this)
        is_last, has_calls = this is rounds[-1], bool(this.calls)
        # With nothing after it, the next round's results would follow these calls too.
        if any(call.result for call in this.calls) or (has_calls and not (this.rest or is_last)):
            ordered += _with_results(this, is_whole or bool(this.rest) or not is_last)
        else:
            ordered += [message for message, _ in this.turns]
        for message in this.rest:
            given = _id_of(message)
            may_stay = keeps_lone and not (given and (has_calls or given in ids))
            ordered.append(_as_note(message) if is_result(message) and not may_stay else message)
    return ordered


def no_result(identifier: str) -> NormalisedMessage:
    return {"role": "tool", "tool_call_id": identifier, "content": NO_RESULT}


def tagged(content: object) -> str:
    """A result as the user's text."""
    return f"<tool_response>\n{result_text(content)}\n</tool_response>"


def _id_of(result: Message) -> str:
    return str(result.get("tool_call_id") or "")


def _calls_of(message: Message) -> list[_Call]:
    """A message's calls. It need not be normalised, and a template may have a form of its own."""
    given, calls = message.get("tool_calls"), []
    for each in given if isinstance(given, list | tuple) else ():
        call: Any = each if isinstance(each, Mapping) else {}
        function = call["function"] if isinstance(call.get("function"), Mapping) else call
        calls.append(_Call(str(call.get("id") or ""), str(function.get("name"))))
    return calls


def _rounds(messages: Sequence[Message]) -> tuple[list[_Round], set[str]]:
    """Split a conversation, and give the calls the results that have their ids. Return all ids."""
    rounds = [_Round()]
    # Some clients number the calls of each turn anew, so an id means its latest round.
    waiting: dict[str, deque[_Call]] = {}
    for is_assistant, run in itertools.groupby(messages, lambda each: each["role"] == "assistant"):
        if is_assistant:
            rounds.append(_Round([(message, _calls_of(message)) for message in run]))
            calls = [call for call in rounds[-1].calls if call.id]
            waiting |= {call.id: deque() for call in calls}
            for call in calls:
                waiting[call.id].append(call)
            continue
        for message in run:
            if is_result(message) and (queue := waiting.get(_id_of(message))):
                queue.popleft().result = message
            else:
                rounds[-1].rest.append(message)
    return rounds, set(waiting)


def _pair_without_ids(this: _Round) -> None:
    """Pair by name, and then by position, where the result or the call has no id."""
    names = {call.name for call in this.calls}
    # The calls that a result may take, by whether it has an id and by its name, if that is known.
    queues: dict[tuple[bool, str | None], deque[_Call]] = defaultdict(deque)
    for call in this.calls:
        for key in itertools.product({False, not call.id}, (call.name, None)):
            queues[key].append(call)
    results = {at: each for at, each in enumerate(this.rest) if is_result(each)}
    named = {at: name for at, each in results.items() if (name := str(each.get("name"))) in names}
    taken = set()
    for at in [*named, *(at for at in results if at not in named)]:
        queue = queues[bool(_id_of(results[at])), named.get(at)]
        while queue and queue[0].result:
            queue.popleft()
        if queue:
            queue.popleft().result = results[at]
            taken.add(at)
    this.rest = [message for at, message in enumerate(this.rest) if at not in taken]


def _with_results(this: _Round, is_whole: bool) -> Iterator[Message]:
    """A round's messages, each followed by a result for each of its calls."""
    last = max(at for at, (_, calls) in enumerate(this.turns) if calls)
    # What the assistant said after its last call, it said before it saw the results.
    closing = joined([message for message, _ in this.turns[last:]]), this.turns[last][1]
    unanswered = set(itertools.takewhile(lambda call: not call.result, reversed(this.calls)))
    for message, calls in [*this.turns[:last], closing]:
        yield message
        for call in calls:
            if is_whole or call not in unanswered:
                yield call.result or no_result(call.id)


def _as_note(result: Message) -> Message:
    name, given = result.get("name") or "a tool", _id_of(result)
    label = f"A result of {name} (call {given}):\n" if given else f"A result of {name}:\n"
    if has_images([result]):
        return {"role": "user", "content": [{"type": "text", "text": label}, *result["content"]]}
    return {"role": "user", "content": label + tagged(result.get("content"))}


def _give_ids(messages: list[NormalisedMessage], form: str) -> None:
    """Give each call an id that no other has, and each result the id of the call at its position.

    An id depends only on the messages before it, so a later turn keeps the prompt's prefix.
    """
    used: set[str] = set()

    def unused(given: str, name: str) -> str:
        is_new = bool(given) and given not in used
        if not is_new or (form != ID_FORMS[0] and not (len(given) == 9 and given.isalnum())):
            seed = given if is_new else f"{given} {len(used)}"
            digits = hashlib.sha256(seed.encode(errors="replace")).hexdigest()[:24]
            made = call_id(form, name, len(used), digits)
            given = unused("", name) if made in used and is_new else made
        used.add(given)
        return given

    waiting: deque[str] = deque()
    for message in messages:
        if message["role"] == "tool":
            own = _id_of(message), message.get("name") or "tool"
            message["tool_call_id"] = waiting.popleft() if waiting else unused(*own)
            continue
        for call in (calls := message.get("tool_calls", [])):
            call["id"] = unused(str(call["id"]), call["function"]["name"])
        waiting = deque(call["id"] for call in calls)
