"""The markers that a model writes inside its own turn, as against those that frame a turn."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from tokenrail.chat.dummy_chats import ANSWER, USER, DummyChats, Render
from tokenrail.chat.family import Family
from tokenrail.chat.pieces import PLACEHOLDER
from tokenrail.chat.tool_syntax import ToolSyntax

_MARKUP = re.compile(r"[^\w\s]\S{2,}")


class ReplyMarkers(NamedTuple):
    """The texts that an assistant's message may hold as tokens, by what they lay out."""

    reasoning: list[str]
    calls: list[str]
    answer: list[str]


def fixed_texts(family: Family) -> list[str]:
    """All the texts with which the family lays out a reply."""
    return [*family.format.markers, *_call_texts(family.syntax)]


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
        parts = [part.strip() for text in texts for part in PLACEHOLDER.split(text)]
        whole = [part for part in parts if not any(stop in part for stop in stops)]
        inner = [name for name in markers if name not in turns and any(name in t for t in whole)]
        return [*filter(None, whole), *inner]

    # Where no marker opens an answer, what follows it only ends the turn.
    answer_end = ["".join(layout.after_answer)] if layout.before_answer else []
    return ReplyMarkers(
        kept([layout.think_open, layout.think_close]),
        kept(_call_texts(family.syntax)),
        kept([layout.before_answer, *answer_end]),
    )


def call_markup(syntax: ToolSyntax, added_tokens: Iterable[str]) -> tuple[str, ...]:
    """Find the added tokens with which calls are laid out. Words and blanks are not markup."""
    written = "\0".join(_call_texts(syntax))
    return tuple(name for name in added_tokens if name in written and _MARKUP.fullmatch(name))


def _call_texts(syntax: ToolSyntax | None) -> list[str]:
    return _strings(dataclasses.astuple(syntax)) if syntax else []


def _strings(nested: Any) -> list[str]:
    if isinstance(nested, tuple):
        return [text for part in nested for text in _strings(part)]
    return [nested] if isinstance(nested, str) else []
