"""The markers that a model writes inside its own turn, as against those that frame a turn."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from tokenrail.chat.dummy_chats import ANSWER, USER, DummyChats, Render
from tokenrail.chat.family import Family

_VARYING = re.compile(r"\{(?:name|id|index)\}")


class ReplyMarkers(NamedTuple):
    """The texts that an assistant's message may hold as tokens, by what they lay out."""

    reasoning: list[str]
    calls: list[str]
    answer: list[str]


def fixed_texts(family: Family) -> list[str]:
    """All the texts with which the family lays out a reply."""
    return [*family.format.markers, *_call_texts(family)]


def reply_markers(
    family: Family, render: Render, markers: Collection[str], stops: Collection[str]
) -> ReplyMarkers:
    """Find out which of the tokenizer's `markers` belong inside a reply.

    Some families end their reasoning or begin a call with the markers that begin any turn. Such a
    marker counts only within the whole text that the family writes, and a stop token never does.
    """
    dummies, layout = DummyChats(render, stops), family.format
    turns = dummies.whole([USER, dummies.message(ANSWER), USER], True, tools=None) or ""

    def kept(texts: Iterable[str]) -> list[str]:
        parts = [part.strip() for text in texts for part in _VARYING.split(text)]
        whole = [part for part in parts if not any(stop in part for stop in stops)]
        inner = [name for name in markers if name not in turns and any(name in t for t in whole)]
        return [*filter(None, whole), *inner]

    # Where no marker opens an answer, what follows it only ends the turn.
    answer_end = ["".join(layout.after_answer)] if layout.before_answer else []
    return ReplyMarkers(
        kept([layout.think_open, layout.think_close]),
        kept(_call_texts(family)),
        kept([layout.before_answer, *answer_end]),
    )


def _call_texts(family: Family) -> list[str]:
    return _strings(dataclasses.astuple(family.syntax)) if family.syntax else []


def _strings(nested: Any) -> list[str]:
    if isinstance(nested, tuple):
        return [text for part in nested for text in _strings(part)]
    return [nested] if isinstance(nested, str) else []
