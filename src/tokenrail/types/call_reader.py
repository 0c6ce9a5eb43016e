"""Read tool calls back from the text that a `ToolSyntax` describes."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenrail.types.tools import TaggedArguments, ToolSyntax

Test = Callable[[dict[str, Any]], bool]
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
    if not (match := _compiled(fixed, name).match(text, at)):
        raise ValueError(f"{fixed!r} is missing")
    return match.end()


def read_calls(
    syntax: "ToolSyntax", text: str, tools: Mapping[str, Test]
) -> Iterator[tuple[str, Any]]:
    """The name and arguments of each whole call. `text` begins with the trigger."""
    at, opening = 0, syntax.before_calls
    while found := _read_call(syntax, opening, text, at, tools):
        name, arguments, at = found
        yield name, arguments
        opening = syntax.separator


def _read_call(
    syntax: "ToolSyntax", opening: str, text: str, start: int, tools: Mapping[str, Test]
) -> tuple[str, Any, int] | None:
    for name in sorted(tools, key=len, reverse=True):
        head = opening + syntax.before_name + "{name}"
        with contextlib.suppress(ValueError):
            at = _past(head + syntax.after_name, name, text, start)
            if syntax.arguments:
                arguments, at = _read_tagged(syntax, syntax.arguments, text, at, tools[name])
            else:
                arguments, at = syntax.notation.read(text, at)
            return name, arguments, _past(syntax.after_call, name, text, at)
        if syntax.without_arguments is not None:
            with contextlib.suppress(ValueError):
                return (
                    name,
                    {},
                    _past(head + syntax.without_arguments + syntax.after_call, name, text, start),
                )
    return None


def _read_tagged(
    syntax: "ToolSyntax", tags: "TaggedArguments", text: str, at: int, is_valid: Test
) -> tuple[dict[str, Any], int]:
    openings = [opening for opening, _ in tags.strings] + [opening for _, opening in tags.others]
    key_pattern = re.compile(f"(.+?)(?={'|'.join(map(re.escape, openings))})")
    readings: dict[str, list[Any]] = {}
    while text.startswith(start := tags.separator * bool(readings) + tags.before_key, at):
        is_over = len(syntax.after_call) > len(start) and text.startswith(syntax.after_call, at)
        if is_over or not (key := key_pattern.match(text, at + len(start))):
            break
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
            value, own_end = syntax.notation.read(text, at + len(opening))
            own_end = _past(tags.after_other, "", text, own_end)
            if not (readings and isinstance(value, str)):
                return [value, *(readings if own_end == end else [])], own_end
    if not readings:
        raise ValueError("an argument has no value")
    return readings, end
