"""The notations other than JSON in which a structural tag's schema may be written."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenrail.chat.notations import Notation

JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")
_TYPE_OF = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_PLACEHOLDERS = re.compile(r"(\{key\}|\{type\}|\{gap\})")
_PATTERNS = {"{key}": "(?P<key>(?!/).+?)", "{type}": r"(?P<type>\w+)", "{gap}": r"\s*"}
_BARE_KEY = re.compile(r"([{,]\s*)([^\s:,{}\[\]]+)(?=\s*:)")


def parts_of(template: str) -> list[str]:
    """Split `template` into its placeholders and the texts between them."""
    return list(filter(None, _PLACEHOLDERS.split(template)))


@dataclass
class Element:
    """A value as it was read: its own text, or the elements inside it."""

    key: str | None
    type_name: str | None
    text: str = ""
    inner: list["Element"] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Tags:
    """A style in which each member stands between two tags.

    A string is bare, and any other value is JSON.
    """

    opener: str
    closer: str
    # What `{type}` is for each JSON type.
    types: Mapping[str, str] = field(default_factory=dict)
    # If given, containers are tags too, and this opens an array's item.
    item_opener: str = ""
    # What no string may hold, if it is not the closer.
    stop: str = ""
    # Whether blanks may stand around a value that is not any string, and around an item.
    pads_values: bool = True
    pads_items: bool = False
    escape_key: Callable[[str], str] = str

    def write(self, value: Any, is_top: bool = True) -> str:
        if isinstance(value, dict) and (is_top or self.item_opener):
            return "".join(self._tagged(self.opener, *member) for member in value.items())
        if isinstance(value, list) and self.item_opener:
            return "".join(self._tagged(self.item_opener, "item", item) for item in value)
        compact = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return value if isinstance(value, str) else compact

    def _tagged(self, opener: str, key: str, value: Any) -> str:
        type_name = self.types.get(_TYPE_OF.get(type(value), "number"), "")
        filled = {"{key}": self.escape_key(key), "{type}": type_name, "{gap}": ""}
        before, after = (
            "".join(filled.get(p, p) for p in parts_of(t)) for t in (opener, self.closer)
        )
        return before + self.write(value, False) + after

    def elements(self, text: str) -> list[Element]:
        """The members in `text`, which the parser has read."""
        openers = [_pattern(each) for each in (self.item_opener, self.opener) if each]
        closer, open_elements, at = _pattern(self.closer), [Element(None, None)], 0
        while True:
            parent = open_elements[-1]
            has_tags = parent is open_elements[0] or (
                self.item_opener and parent.type_name != "raw"
            )
            begun = next(_matches(openers, text, at), None) if has_tags else None
            if begun:
                found = begun.groupdict()
                open_elements.append(Element(found.get("key"), found.get("type")))
                parent.inner.append(open_elements[-1])
                at = begun.end()
            elif parent is open_elements[0] or not (ended := closer.search(text, at)):
                return open_elements[0].inner
            else:
                parent.text = text[at : ended.start("tag")]
                open_elements.pop()
                at = ended.end()


def _pattern(template: str) -> re.Pattern[str]:
    pattern = "".join(_PATTERNS.get(part) or re.escape(part) for part in parts_of(template))
    return re.compile(rf"\s*+(?P<tag>{pattern})", re.DOTALL)


def _matches(patterns: list[re.Pattern[str]], text: str, at: int) -> Iterator[re.Match[str]]:
    return filter(None, (pattern.match(text, at) for pattern in patterns))


@dataclass(frozen=True)
class BareKeys:
    """A style like JSON, but with unquoted keys, and strings unescaped between two of `quote`."""

    quote: str

    def write(self, value: Any, is_top: bool = True) -> str:
        return Notation(quote=self.quote, is_compact=True).write(value)

    def as_json(self, text: str) -> str:
        return "".join(
            json.dumps(part) if at % 2 else _BARE_KEY.sub(r'\1"\2"', part)
            for at, part in enumerate(text.split(self.quote))
        )


def _as_attribute(key: str) -> str:
    for character, name in {"&": "amp", "<": "lt", ">": "gt", '"': "quot"}.items():
        key = key.replace(character, f"&{name};")
    return key


def _deepseek(tag: str) -> Tags:
    types = {name: str(name == "string").lower() for name in JSON_TYPES}
    return Tags(f'<{tag} name="{{key}}" string="{{type}}">', f"</{tag}>", types)


Style = Tags | BareKeys
_MINIMAX = "]<]minimax[>["
STYLES: dict[str, Style] = {
    "qwen_xml": Tags("<parameter={key}>", "</parameter>"),
    "minimax_xml": Tags('<parameter name="{key}">', "</parameter>"),
    "minimax_m3_xml": Tags(
        _MINIMAX + "<{key}>",
        _MINIMAX + "</{key}>",
        item_opener=_MINIMAX + "<item>",
        stop=_MINIMAX,
        pads_values=False,
        pads_items=True,
    ),
    "deepseek_xml": _deepseek("｜DSML｜parameter"),
    "deepseek_v4_1_xml": _deepseek("｜DSML｜ parameter"),
    "glm_xml": Tags("<arg_key>{key}</arg_key>{gap}<arg_value>", "</arg_value>"),
    "cohere_xml": Tags(
        '<cofl:value name="{key}" type="{type}">',
        "</cofl:value>",
        dict.fromkeys(JSON_TYPES, "json") | {"string": "raw", "array": "list", "object": "dict"},
        item_opener='<cofl:value type="{type}">',
        escape_key=_as_attribute,
    ),
    "kimi_k3_xml": Tags(
        '<|open|>argument key="{key}" type="{type}"<|sep|>',
        "<|close|>argument<|sep|>",
        {name: name for name in JSON_TYPES},
    ),
    "gemma": BareKeys('<|"|>'),
}
