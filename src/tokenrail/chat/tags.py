"""Write and read arguments that stand one by one between tags."""

import contextlib
import html
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tokenrail.chat.notations import JSON, Notation, past_blanks
from tokenrail.pacing import checkpoint

# An array's item has this key, where a closing tag needs one.
ITEM = "item"
_SHORTEST_CLOSER = 3
_TYPES = {int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_TYPES |= {type(None): "null"}

# Around the members of an object, after a key, around a value, and around the items of an array.
Gap = Literal["members", "key", "value", "items"]


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments written one by one: strings as they are, and other values as JSON."""

    before_key: str
    before_string: str
    before_json: str
    after_value: str
    separator: str = ""
    # If it is not `after_value`.
    after_json: str | None = None
    # Where the text before a value names its type: that text for each JSON type but strings.
    before_type: tuple[tuple[str, str], ...] = ()
    # A second pair of texts around a string, such as CDATA's.
    wrapped_string: tuple[str, ...] = ()
    # If not, a string is written as any other value is.
    has_bare_strings: bool = True

    @property
    def after_other(self) -> str:
        return self.after_value if self.after_json is None else self.after_json

    @property
    def strings(self) -> list[tuple[str, ...]]:
        """Each pair of texts around a bare string, the longer first."""
        pairs = [self.wrapped_string, (self.before_string, self.after_value)]
        return list(filter(None, pairs)) if self.has_bare_strings else []

    @property
    def others(self) -> tuple[tuple[str, str], ...]:
        """Each type, or "" for all, and the text before a value of it."""
        return self.before_type or (("", self.before_json),)


class Container(NamedTuple):
    """An object or an array, as it was read from tags."""

    # The JSON types that it may have.
    types: list[str]
    # Each key, with all that its value may mean: `42` is a number or a string.
    members: list[tuple[str, list[Any]]]


@dataclass(frozen=True)
class Tags(TaggedArguments):
    """The whole syntax of tagged arguments, in a family's calls or in a structural tag.

    In a text that follows a value, {key} is its key again.
    """

    notation: Notation = JSON
    # What follows the last argument.
    end: str = ""
    after_key: str = ""
    # Whether a key is escaped as an attribute of XML is.
    escapes_keys: bool = False
    # If given, arrays and objects are tags too, and an item has this in place of a key's texts.
    before_item: str = ""
    # What no string may hold, if that is more than its closer.
    stop: str = ""
    # Where blanks may stand.
    gaps: tuple[Gap, ...] = ()

    def nests(self, json_type: str) -> bool:
        """Whether the values of a type are written as tags inside tags."""
        return bool(self.before_item) and json_type in ("array", "object")

    def string_stops(self, closer: str) -> list[str]:
        """What ends a bare string. A mere quote does so only before what follows a value."""
        if len(closer) >= _SHORTEST_CLOSER:
            return [closer]
        return [closer + self.separator + self.before_key, closer + self.end]

    def escaped(self, key: str) -> str:
        return html.escape(key, quote=False).replace('"', "&quot;") if self.escapes_keys else key

    def write(self, container: dict[str, Any] | list[Any]) -> str:
        if isinstance(container, list):
            written = [self.before_item + self._write_value(ITEM, item) for item in container]
        else:
            written = [
                self.before_key + self.escaped(key) + self.after_key + self._write_value(key, value)
                for key, value in container.items()
            ]
        return self.separator.join(written)

    def _write_value(self, key: str, value: Any) -> str:
        if isinstance(value, str) and self.has_bare_strings:
            return self.before_string + value + self.after_value.replace("{key}", key)
        json_type = _TYPES.get(type(value), "")
        opening = dict(self.before_type).get(json_type, self.before_json)
        text = self.write(value) if self.nests(json_type) else self.notation.write(value)
        return opening + text + self.after_other.replace("{key}", key)

    def read(self, text: str, at: int) -> tuple[Container, int]:
        """Read the arguments at `at`, and find their end. Raises ValueError at a broken one."""
        return self._read_container(["object"], text, at, self.end)

    def _read_container(
        self, types: list[str], text: str, at: int, end: str
    ) -> tuple[Container, int]:
        members: list[tuple[str, list[Any]]] = []
        while found := self.read_key(text, at, bool(members), end):
            key, at = found
            readings, at = self.read_value(text, at, key)
            members.append((key, readings))
        return Container(types, members), at

    def read_key(self, text: str, at: int, is_later: bool, end: str) -> tuple[str, int] | None:
        """Read the next key, and find its end. There is none if the text `end` comes first."""
        at, separator = self._past_gap(text, at), self.separator if is_later else ""
        if len(end) > len(separator + self.before_key) and text.startswith(end, at):
            return None
        item = re.escape(self.before_item) or "(?!)"
        key = f"{re.escape(self.before_key)}(.+?){re.escape(self.after_key)}"
        gap = r"\s*" if "key" in self.gaps else ""
        openings = [each for each, _ in self.strings] + [each for _, each in self.others]
        opening = "|".join(map(re.escape, openings))
        pattern = re.compile(f"{re.escape(separator)}(?:{item}|{key}){gap}(?={opening})", re.DOTALL)
        if not (found := pattern.match(text, at)):
            return None
        name = found[1] or ITEM
        return html.unescape(name) if self.escapes_keys else name, found.end()

    def read_value(self, text: str, at: int, key: str) -> tuple[list[Any], int]:
        """Read all that the value after a key may mean, and find the end of its closer."""
        strings, end = self._read_string(text, at, key)
        checkpoint(1 + (end - at) // 256)
        closer = self.after_other.replace("{key}", key)
        for opening in dict.fromkeys(each for _, each in self.others if text.startswith(each, at)):
            with contextlib.suppress(ValueError):
                value, value_end = self._read_other(text, at + len(opening), opening, closer)
                # A bare string may be in quotes, which are then a part of it.
                if not (strings and isinstance(value, str)):
                    return [value, *(strings if value_end == end else [])], value_end
        if not strings:
            raise ValueError("an argument has no value")
        return strings, end

    def _read_string(self, text: str, at: int, key: str) -> tuple[list[str], int]:
        for opening, template in self.strings:
            start, closer = at + len(opening), template.replace("{key}", key)
            stops = [text.find(stop, start) for stop in self.string_stops(closer)]
            if text.startswith(opening, at) and max(stops) >= 0:
                string = text[start : min(stop for stop in stops if stop >= 0)]
                unpadded = [string.strip()] if "value" in self.gaps else []
                return [*unpadded, string], start + len(string) + len(closer)
        return [], at

    def _read_other(self, text: str, at: int, opening: str, closer: str) -> tuple[Any, int]:
        """Read a value that is no bare string, and its closer."""
        if types := [name for name, each in self.others if each == opening and self.nests(name)]:
            container, end = self._read_container(types, text, at, closer)
            if text.startswith(closer, end := self._past_gap(text, end)):
                return container, end + len(closer)
        value, end = self.notation.read(text, self._past_gap(text, at))
        if not text.startswith(closer, end := self._past_gap(text, end)):
            raise ValueError(f"{closer!r} is missing")
        return value, end + len(closer)

    def _past_gap(self, text: str, at: int) -> int:
        return past_blanks(text, at) if self.gaps else at
