"""Read tool calls back from the text that a `ToolSyntax` describes."""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tokenrail.chat.tool_syntax import ToolSyntax

# What a fixed text may hold besides itself, and the tool's name.
PLACEHOLDERS = {"{id}": r"[0-9A-Za-z_-]{1,40}", "{index}": "[0-9]{1,3}"}
_TAG = re.compile(r"<[^\s/]|\[[A-Z]")


def pattern_of(text: str, name: str = "") -> str:
    """The regex for one of a syntax's fixed texts."""
    patterns = PLACEHOLDERS | {"{name}": re.escape(name)}
    parts = re.split(f"({'|'.join(map(re.escape, patterns))})", text)
    return "".join(patterns.get(part) or re.escape(part) for part in parts)


def unwrapped_head(syntax: "ToolSyntax") -> str:
    """What stands before the first name if a model leaves out the tag that wraps its calls.

    It is "" unless a call has a tag of its own, by which it can still be told from content.
    """
    head = syntax.before_name
    head = (head if syntax.before_calls else head.removeprefix(syntax.trigger)).lstrip()
    return head if _TAG.match(head) and not syntax.is_at_start else ""


@functools.lru_cache(maxsize=1024)
def _compiled(text: str, name: str) -> re.Pattern[str]:
    return re.compile(pattern_of(text, name))


def _past(fixed: str, name: str, text: str, at: int) -> int:
    """Where a fixed text that stands at `at` ends. Raises ValueError if it is not there."""
    if not (match := _compiled(fixed, name).match(text, at)):
        raise ValueError(f"{fixed!r} is missing")
    return match.end()


class Call(NamedTuple):
    """A whole call in a text."""

    name: str
    # A `Container`, if they are tagged.
    arguments: Any
    # Their text.
    written: str
    end: int


def read_calls(syntax: "ToolSyntax", text: str, names: Collection[str]) -> Iterator[Call]:
    """Read the whole calls in a text that begins with the trigger."""
    at = 0
    while call := _read_call(syntax, text, at, names):
        yield call
        at = call.end


def _read_call(syntax: "ToolSyntax", text: str, start: int, names: Collection[str]) -> Call | None:
    for name, at in _names_at(syntax, text, start, names):
        with contextlib.suppress(ValueError):
            first = _past(syntax.after_name, name, text, at)
            arguments, end = (syntax.tags or syntax.notation).read(text, first)
            return Call(name, arguments, text[first:end], _past(syntax.after_call, name, text, end))
        if syntax.without_arguments is not None:
            with contextlib.suppress(ValueError):
                end = _past(syntax.without_arguments + syntax.after_call, name, text, at)
                return Call(name, {}, "{}", end)
    return None


def begun_call(
    syntax: "ToolSyntax", text: str, start: int, names: Collection[str]
) -> tuple[str, int] | None:
    """Find the name of the call at `start` and where its arguments begin, once both are certain."""
    opening = syntax.arguments.before_key if syntax.arguments else "{"
    for name, at in _names_at(syntax, text, start, names):
        with contextlib.suppress(ValueError):
            # One name may begin another, so what follows it must be there too.
            if text.startswith(opening, first := _past(syntax.after_name, name, text, at)):
                return name, first
    return None


def _names_at(
    syntax: "ToolSyntax", text: str, start: int, names: Collection[str]
) -> Iterator[tuple[str, int]]:
    """Each name that the call at `start` may have, the longest first, and where it ends."""
    head = (syntax.separator if start else syntax.before_calls) + syntax.before_name
    unwrapped = "" if start else unwrapped_head(syntax)
    heads = [head, unwrapped] if unwrapped else [head]
    for head, name in itertools.product(heads, sorted(names, key=len, reverse=True)):
        if found := _compiled(head + "{name}", name).match(text, start):
            yield name, found.end()
