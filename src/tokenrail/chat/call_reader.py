"""Read tool calls back from the text that a `ToolSyntax` describes."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tokenrail.chat.tags import TaggedArguments
    from tokenrail.chat.tool_syntax import ToolSyntax

Test = Callable[[dict[str, Any]], bool]
# Whether a tool's parameter is always a string, or never. None if it may be either.
IsText = Callable[[str, str], bool | None]
# What a fixed text may hold besides itself, and the tool's name.
PLACEHOLDERS = {"{id}": r"[0-9A-Za-z_-]{1,40}", "{index}": "[0-9]{1,3}"}
_MOST_READINGS = 256


def pattern_of(text: str, name: str = "") -> str:
    """The regex for one of a syntax's fixed texts."""
    patterns = PLACEHOLDERS | {"{name}": re.escape(name)}
    parts = re.split(f"({'|'.join(map(re.escape, patterns))})", text)
    return "".join(patterns.get(part) or re.escape(part) for part in parts)


@functools.lru_cache(maxsize=1024)
def _compiled(text: str, name: str) -> re.Pattern[str]:
    return re.compile(pattern_of(text, name))


def _past(fixed: str, name: str, text: str, at: int) -> int:
    """Where a fixed text that stands at `at` ends. Raises ValueError if it is not there."""
    if not (match := _compiled(fixed, name).match(text, at)):
        raise ValueError(f"{fixed!r} is missing")
    return match.end()


class Call(NamedTuple):
    name: str
    arguments: Any
    # The arguments in JSON: as the model wrote them, if it did.
    written: str
    end: int


def read_calls(syntax: "ToolSyntax", text: str, tools: Mapping[str, Test]) -> Iterator[Call]:
    """The whole calls in a text that begins with the trigger."""
    at, opening = 0, syntax.before_calls
    while call := _read_call(syntax, opening, text, at, tools):
        yield call
        at, opening = call.end, syntax.separator


def _read_call(
    syntax: "ToolSyntax", opening: str, text: str, start: int, tools: Mapping[str, Test]
) -> Call | None:
    head = opening + syntax.before_name + "{name}"
    for name in sorted(tools, key=len, reverse=True):
        with contextlib.suppress(ValueError):
            first = _past(head + syntax.after_name, name, text, start)
            if syntax.arguments:
                arguments, at = _read_tagged(syntax, syntax.arguments, text, first, tools[name])
            else:
                arguments, at = syntax.notation.read(text, first)
            written = _as_json(arguments) if syntax.arguments else text[first:at]
            return Call(name, arguments, written, _past(syntax.after_call, name, text, at))
        if syntax.without_arguments is not None:
            with contextlib.suppress(ValueError):
                whole = head + syntax.without_arguments + syntax.after_call
                return Call(name, {}, "{}", _past(whole, name, text, start))
    return None


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def calls_so_far(
    syntax: "ToolSyntax", text: str, tools: Mapping[str, Test], is_text: IsText
) -> list[tuple[str, str]]:
    """Each call's name, and as much of its arguments in JSON as more text cannot change."""
    whole = list(read_calls(syntax, text, tools))
    known = [(call.name, call.written) for call in whole]
    start, opening = (whole[-1].end, syntax.separator) if whole else (0, syntax.before_calls)
    tags, head = syntax.arguments, f"{opening}{syntax.before_name}{{name}}{syntax.after_name}"
    for name in tools:
        with contextlib.suppress(ValueError):
            # One name may begin another, so what follows it must be there too.
            _past(head + (tags.before_key if tags else "{"), name, text, start)
            at = _past(head, name, text, start)
            if tags:
                begun = _tagged_so_far(syntax, tags, text, at, functools.partial(is_text, name))
                return [*known, (name, begun)]
            with contextlib.suppress(ValueError):
                text = text[: syntax.notation.read(text, at)[1]]
            return [*known, (name, text[at:])]
    return known


def _tagged_so_far(
    syntax: "ToolSyntax",
    tags: "TaggedArguments",
    text: str,
    at: int,
    is_text: Callable[[str], bool | None],
) -> str:
    """As much of some tagged arguments, in JSON, as more text cannot change."""
    members: dict[str, Any] = {}
    while (key := _next_key(syntax, tags, text, at, bool(members))) and is_text(key[1]) is not None:
        try:
            readings, at = _read_value(syntax, tags, text, key.end())
        except ValueError:
            opening, closer = tags.before_string, tags.after_value
            is_bare = is_text(key[1]) and tags.strings == [(opening, closer)]
            if not (is_bare and text.startswith(opening, key.end())):
                break
            held = max(map(len, syntax.string_stops(closer)))
            return _as_json({**members, key[1]: text[key.end() + len(opening) : -held]})[:-2]
        # Only what follows a number shows that it has ended.
        if not text.startswith((tags.separator + tags.before_key, syntax.after_call), at):
            break
        members[key[1]] = readings[-1 if is_text(key[1]) else 0]
    return _as_json(members)[:-1]


def _next_key(
    syntax: "ToolSyntax", tags: "TaggedArguments", text: str, at: int, is_later: bool
) -> re.Match[str] | None:
    start = tags.separator + tags.before_key if is_later else tags.before_key
    is_over = len(syntax.after_call) > len(start) and text.startswith(syntax.after_call, at)
    if is_over or not text.startswith(start, at):
        return None
    openings = [opening for opening, _ in tags.strings] + [opening for _, opening in tags.others]
    return re.compile(f"(.+?)(?={'|'.join(map(re.escape, openings))})").match(text, at + len(start))


def _read_tagged(
    syntax: "ToolSyntax", tags: "TaggedArguments", text: str, at: int, is_valid: Test
) -> tuple[dict[str, Any], int]:
    readings: dict[str, list[Any]] = {}
    while key := _next_key(syntax, tags, text, at, bool(readings)):
        readings[key[1]], at = _read_value(syntax, tags, text, key.end())
    combinations = itertools.islice(itertools.product(*readings.values()), _MOST_READINGS)
    candidates = [dict(zip(readings, values, strict=True)) for values in combinations]
    candidates.append({key: values[-1] for key, values in readings.items()})
    return next(filter(is_valid, candidates), candidates[0]), at


def _read_value(
    syntax: "ToolSyntax", tags: "TaggedArguments", text: str, at: int
) -> tuple[list[Any], int]:
    """What the value may mean, as `42` is a number or a string, and where it ends."""
    readings, end = [], at
    for opening, closer in tags.strings:
        stops = [text.find(stop, at + len(opening)) for stop in syntax.string_stops(closer)]
        if text.startswith(opening, at) and max(stops) >= 0:
            end = min(stop for stop in stops if stop >= 0)
            readings, end = [text[at + len(opening) : end]], end + len(closer)
            break
    for opening in {opening for _, opening in tags.others if text.startswith(opening, at)}:
        with contextlib.suppress(ValueError):
            value, value_end = syntax.notation.read(text, at + len(opening))
            value_end = _past(tags.after_other, "", text, value_end)
            if not (readings and isinstance(value, str)):
                return [value, *(readings if value_end == end else [])], value_end
    if not readings:
        raise ValueError("an argument has no value")
    return readings, end
