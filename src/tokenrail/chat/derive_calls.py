"""The syntax of tool calls, read from a chat template.

The template renders calls whose names, keys and values are known. Whatever stands between those is
the syntax. It counts only if it then reads back calls that it was not derived from.
"""

import dataclasses
import json
import re
from typing import Any

from tokenrail.chat.dummy_chats import ANSWER, FIRST, KEYS, SECOND, THOUGHT, DummyChats
from tokenrail.chat.notations import Notation
from tokenrail.chat.pieces import (
    PLACEHOLDER,
    common_end,
    common_start,
    is_marker,
    pieces,
    split_gap,
)
from tokenrail.chat.tags import TaggedArguments
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.types.reply_format import BLANKS, LONGEST_GAP, ReplyFormat
from tokenrail.types.tools import ToolCall

_TEXTS, _NUMBERS = ("Qxone", "Qxtwo"), (73191, 73192)
_AWKWARD = 'Qx"<\n&é'
_NESTED = {KEYS[1]: [True, _TEXTS[0], 1.5], KEYS[0]: {}}
_OF_TYPE = {"number": 73191.5, "boolean": True, "null": None, "array": [73191], "object": _NESTED}
_CHECK: tuple[dict[str, Any], ...] = (
    {KEYS[0]: "Two words, é", KEYS[1]: -7, KEYS[2]: _NESTED},
    {KEYS[1]: False},
)
_LONGEST_FRAME = 400


class _Unknown(Exception):
    """The template's calls do not look as this module expects."""


def derive_calls(dummies: DummyChats, layout: ReplyFormat) -> tuple[ToolSyntax, ReplyFormat] | None:
    """The syntax of calls, and `layout` with the gaps around them. None if it cannot be read."""
    try:
        return _Derivation(dummies, layout).result()
    except _Unknown:
        return None


def _split(text: str, *words: object) -> list[str]:
    """What stands before, between and after the words."""
    parts = []
    for word in map(str, words):
        before, found, text = text.partition(word)
        if not found:
            raise _Unknown
        parts.append(before)
    return [*parts, text]


class _Derivation:
    def __init__(self, dummies: DummyChats, layout: ReplyFormat) -> None:
        self._dummies, self._format = dummies, layout
        self._first = {KEYS[0]: _TEXTS[0]}

    def _calls(self, *arguments: dict, content: str = "") -> str:
        """A reply with one call for each of `arguments`, from where its reasoning ends."""
        dummies, close = self._dummies, self._format.think_close
        text = dummies.reply(content, "", *arguments) or dummies.reply(content, THOUGHT, *arguments)
        head, name, rest = (text or "").partition(FIRST)
        if not name:
            raise _Unknown
        return (head.rpartition(close)[2] if close else head) + name + rest

    def _general(self, text: str) -> str:
        """The text, with a placeholder for whatever changes from call to call."""
        for call_id in self._dummies.ids():
            text = text if FIRST in call_id or SECOND in call_id else text.replace(call_id, "{id}")
        parts = pieces(re.sub(f"{FIRST}|{SECOND}", "{name}", text))
        return "".join("{index}" if part in ("0", "1", "2") else part for part in parts)

    def result(self) -> tuple[ToolSyntax, ReplyFormat]:
        head, rest = _split(self._calls(self._first), FIRST)
        as_json = re.search(rf'\{{(\s*)"{KEYS[0]}":(\s*)"{_TEXTS[0]}"\s*\}}', rest)
        if as_json:
            written, after_name, tail = as_json[0], rest[: as_json.start()], rest[as_json.end() :]
            whitespace = "flexible" if as_json[1] else "spaced" if as_json[2] else "compact"
            syntax = ToolSyntax(whitespace=whitespace, is_sorted=self._is_sorted())
        elif f"'{KEYS[0]}'" in rest or "\\" in rest or self._dummies.arguments_as_text:
            raise _Unknown
        else:
            syntax, after_name, tail = self._tagged()
            written = rest[len(after_name) : len(rest) - len(tail)]
        syntax, reply_format = self._framed(syntax, head, after_name + written, tail)
        syntax = dataclasses.replace(syntax, after_name=self._general(after_name))
        syntax = self._with_empty_call(syntax)
        self._require_round_trip(syntax)
        return syntax, reply_format

    def _is_sorted(self) -> bool:
        text = self._calls(dict(zip(KEYS, _TEXTS, strict=False)))
        return text.find(KEYS[1]) < text.find(KEYS[0])

    def _framed(
        self, syntax: ToolSyntax, head: str, first: str, tail: str
    ) -> tuple[ToolSyntax, ReplyFormat]:
        """Add the texts that stand before, between and after the calls.

        `head` stands before the first name, `first` after it, and `tail` after the last call.
        """
        gap, head = split_gap(self._general(head))
        tail, ending = self._without_ending(self._general(tail))
        try:
            between = _split(self._calls(self._first, self._first), FIRST + first, SECOND)[1]
        except _Unknown:
            between = None
        before_name, after_call, separator = head, tail, ""
        if between is not None:
            after_call = common_start(between := self._general(between), tail)
            before_name = common_end(head, between.removeprefix(after_call))
            separator = between.removeprefix(after_call).removesuffix(before_name)
        # A long text is an instruction or another turn, and no marker.
        if not head or len(head + tail) > _LONGEST_FRAME:
            raise _Unknown
        trigger, is_at_start = self._trigger(head)
        syntax = dataclasses.replace(
            syntax,
            trigger=trigger,
            is_at_start=is_at_start,
            is_parallel=between is not None,
            before_calls=head.removesuffix(before_name),
            before_name=before_name,
            after_call=after_call,
            separator=separator,
            after_calls=tail.removeprefix(after_call),
        )
        gap = LONGEST_GAP if gap or self._has_gap_after_content(trigger) else 0
        return syntax, dataclasses.replace(self._format, call_gap=gap, after_calls=ending)

    def _has_gap_after_content(self, trigger: str) -> bool:
        text = self._dummies.reply(ANSWER, "", self._first) or ""
        return bool(re.search(f"{ANSWER}[{BLANKS}]+{re.escape(trigger)}", text))

    def _trigger(self, head: str) -> tuple[str, bool]:
        """The text that only calls begin with, and whether it counts only at a reply's start.

        That is so if it has no marker, as prose may then have it further on.
        """
        fixed = PLACEHOLDER.split(head)[0]
        taken = common_start(fixed, "".join(self._format.after_answer))
        parts = pieces(fixed.removeprefix(taken))
        if parts and is_marker(parts[0]):
            return taken + parts[0], False
        return fixed, not re.match(r"<\S|\[[A-Z]", fixed)

    def _without_ending(self, tail: str) -> tuple[str, tuple[str, ...]]:
        """What closes the calls, and what may follow them as it follows an answer."""
        dummies = self._dummies
        reply = dummies.reply(ANSWER) or dummies.reply(ANSWER, THOUGHT) or ""
        answer = reply.partition(ANSWER)[2]
        if (before_stop := dummies.before_stop(tail)) is not None:
            tail, answer = before_stop, dummies.before_stop(answer) or ""
        elif not common_end(tail.rstrip(), answer.rstrip()) and answer.strip():
            # A turn of calls has an end of its own, which is no stop token here.
            answer = "".join(filter(is_marker, pieces(tail.rstrip())[-1:]))
        shared = common_end(tail.rstrip(), answer.rstrip())
        kept = tail.rstrip().removesuffix(shared).rstrip()
        return kept, tuple(pieces(tail.removeprefix(kept)))

    def _around(self, first: Any, second: Any, *words: object) -> list[str]:
        """What follows the name, each key and each of `words`, in a call with those two values."""
        rest = _split(self._calls({KEYS[1]: first, KEYS[0]: second}), FIRST)[1]
        return _split(rest, KEYS[1], words[0], KEYS[0], words[1])

    def _tagged(self) -> tuple[ToolSyntax, str, str]:
        """The syntax of the arguments, and what stands before and after them."""
        start, before_string, between, _, end = self._around(*_TEXTS, *_TEXTS)
        _, before_json, between_numbers, _, _ = self._around(*_NUMBERS, *_NUMBERS)
        if KEYS[1] in between:
            raise _Unknown
        before_key = common_end(start, between, between_numbers)
        after_value = common_start(between.removesuffix(before_key), end)
        separator = between.removesuffix(before_key).removeprefix(after_value)
        after_json = between_numbers.removesuffix(separator + before_key)
        tags = TaggedArguments(
            before_key, before_string, before_json, after_value, separator, after_json
        )
        quote = before_string.removeprefix(before_json)
        tags, notation = self._with_other_values(tags, quote if quote == after_value else "")
        tags = self._with_awkward_strings(tags, notation)
        whitespace = "compact" if notation.is_compact else "spaced"
        syntax = ToolSyntax(arguments=tags, notation=notation, whitespace=whitespace)
        return syntax, start.removesuffix(before_key), end.removeprefix(after_value)

    def _written(self, value: Any, tags: TaggedArguments) -> str:
        """All between a key and the next, where the first has that value."""
        text = self._calls({KEYS[2]: value, f"{KEYS[2]}z": 1})
        return _split(text, KEYS[2], f"{tags.separator}{tags.before_key}{KEYS[2]}z")[1]

    def _with_other_values(
        self, tags: TaggedArguments, quote: str
    ) -> tuple[TaggedArguments, Notation]:
        """Find how values that are not strings are written."""
        texts = {
            name: self._written(value, tags).removesuffix(tags.after_other)
            for name, value in _OF_TYPE.items()
        }
        is_compact = ", " not in texts["object"]
        is_bare = f"{{{KEYS[0]}" in texts["object"] or f"{{{KEYS[1]}" in texts["object"]
        has_python = any(word in text for text in texts.values() for word in ("True", "None"))
        notation = Notation(has_python, quote if is_bare else "", is_compact)
        openings = {"integer": tags.before_json}
        for name, text in texts.items():
            starts = (
                at for at in range(len(text)) if _reads_as(notation, text, at, _OF_TYPE[name])
            )
            # A template may leave out a null. The model then writes it as any other value.
            openings[name] = (
                text[:at] if (at := next(starts, None)) is not None else tags.before_json
            )
        if len(set(openings.values())) > 1:
            tags = dataclasses.replace(tags, before_type=tuple(openings.items()))
        return tags, notation

    def _with_awkward_strings(self, tags: TaggedArguments, notation: Notation) -> TaggedArguments:
        """Find how a string with quotes and line breaks is written: bare, wrapped or escaped."""
        text = self._written(_AWKWARD, tags)
        if _AWKWARD in text:
            wrapper = tuple(text.split(_AWKWARD, 1))
            is_plain = wrapper == (tags.before_string, tags.after_value)
            return tags if is_plain else dataclasses.replace(tags, wrapped_string=wrapper)
        inner = text.removesuffix(tags.after_other)
        if _reads_as(
            dataclasses.replace(notation, has_python=True), inner, len(tags.before_json), _AWKWARD
        ):
            return dataclasses.replace(tags, has_bare_strings=False)
        raise _Unknown

    def _with_empty_call(self, syntax: ToolSyntax) -> ToolSyntax:
        """Add how a call with no arguments is written, if that is shorter than the usual parts."""
        try:
            rest = self._general(_split(self._calls({}), FIRST)[1])
        except _Unknown:
            return syntax
        usual = syntax.after_name + ("" if syntax.arguments else "{}")
        closer = syntax.after_call + syntax.after_calls
        if rest.startswith(usual + closer) or not closer or closer not in rest:
            return syntax
        return dataclasses.replace(syntax, without_arguments=rest[: rest.rindex(closer)])

    def _require_round_trip(self, syntax: ToolSyntax) -> None:
        """Give up unless the syntax reads back other calls that the template writes."""
        calls = _CHECK if syntax.is_parallel else _CHECK[:1]
        expected = [ToolCall(*each) for each in zip((FIRST, SECOND), calls, strict=False)]
        tests = {call.name: call.arguments.__eq__ for call in expected}
        if syntax.parse(split_gap(self._calls(*calls))[1], tests) != ("", expected):
            raise _Unknown


def _reads_as(notation: Notation, text: str, at: int, expected: Any) -> bool:
    try:
        value, end = notation.read(text, at)
    except ValueError:
        return False
    read, wanted = (json.dumps(each, sort_keys=True) for each in (value, expected))
    return end == len(text) and read == wanted
