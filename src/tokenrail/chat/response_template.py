"""A checkpoint's `response_template`, which tells transformers how to read a reply.

It says nothing of whitespace. So a syntax that was derived from the chat template stays if the
response template reads its calls back. Otherwise one is written from the template's patterns.
"""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from tokenrail.chat.dummy_chats import FIRST, KEYS, SECOND
from tokenrail.chat.messages import REASONING_FIELDS
from tokenrail.chat.notations import Notation
from tokenrail.chat.pieces import is_marker, pieces
from tokenrail.chat.tags import TaggedArguments
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.types.tools import ToolCall

Spec = Mapping[str, Any]
_CALLS = [ToolCall(FIRST, {KEYS[0]: "Two words", KEYS[1]: "é"}), ToolCall(SECOND, {KEYS[2]: "b"})]
_PLACEHOLDERS = ("name", "id", "index", "key", "value")


def think_markers_of(spec: Spec) -> tuple[str, str] | None:
    for name in REASONING_FIELDS:
        if field := _field(spec, name):
            opener, closer = (_text_of(field, end).strip() for end in ("open", "close"))
            return (opener, closer) if opener and closer else None
    return None


def syntax_of(spec: Spec, derived: ToolSyntax | None) -> ToolSyntax | None:
    """The syntax that the response template reads back: `derived`, if that is one."""
    field = _field(spec, "tool_calls")
    if not field or (derived and _reads_back(spec, derived, _CALLS[:1])):
        return derived
    for syntax in _candidates(field):
        if syntax.trigger and _reads_back(spec, syntax, _CALLS[:1]):
            return dataclasses.replace(syntax, is_parallel=_reads_back(spec, syntax, _CALLS))
    return derived


def _field(spec: Spec, name: str) -> Spec | None:
    fields = spec.get("fields")
    field = fields.get(name) if isinstance(fields, Mapping) else None
    return field if isinstance(field, Mapping) else None


def _reads_back(spec: Spec, syntax: ToolSyntax, calls: list[ToolCall]) -> bool:
    try:
        from transformers.utils.chat_parsing import parse_response

        read = parse_response(syntax.render(calls), dict(spec), prefix="")["tool_calls"]
        return list(map(ToolCall.from_openai, read if isinstance(read, list) else [read])) == calls
    except Exception:
        # Whether it is malformed, or too new for this transformers, it says nothing.
        return False


def _text_of(field: Spec, end: str) -> str:
    given = field.get(end) or _sample(field.get(f"{end}_pattern"))
    return str(given[0] if isinstance(given, list) else given)


def _sample(pattern: Any) -> str:
    """A short match, with a placeholder for each group that has a known name."""
    try:
        tree = _parser.parse(pattern)
    except (re.error, TypeError):
        return ""
    names = {number: name for name, number in tree.state.groupdict.items()}

    def write(items: Any) -> Iterator[str]:
        for operator, value in items:
            match str(operator):
                case "LITERAL":
                    yield chr(value)
                case "IN":
                    yield from write(value[:1])
                case "CATEGORY":
                    yield " " if "SPACE" in str(value) else "0"
                case "SUBPATTERN" if names.get(value[0]) in _PLACEHOLDERS:
                    yield f"{{{names[value[0]]}}}"
                case "SUBPATTERN":
                    yield from write(value[3])
                case "BRANCH":
                    yield from write(value[1][0])
                case "MAX_REPEAT" | "MIN_REPEAT":
                    yield "".join(write(value[2])) * value[0]

    return "".join(write(tree))


def _candidates(field: Spec) -> Iterator[ToolSyntax]:
    """The syntaxes that a response template's field of calls may describe."""
    opener, closer = _text_of(field, "open"), _text_of(field, "close")
    before, has_name, after = opener.partition("{name}")
    single = ToolSyntax(_trigger(before), before, after, closer, separator="")
    listed = dataclasses.replace(
        single, before_calls=f"{opener}[", after_calls=f"]{closer}", separator=", "
    )
    options = field.get("content_args") or {}
    if field.get("content") == "python-call-list":
        tags = TaggedArguments("", "=", "=", "", ", ", has_bare_strings=False)
        yield dataclasses.replace(
            listed,
            before_name="",
            after_name="(",
            after_call=")",
            arguments=tags,
            notation=Notation(has_python=True),
        )
    elif field.get("content") == "xml-inline":
        parts = re.split(r"\{key\}|\{value\}", _sample(options.get("tag_pattern")))
        if len(parts) == 3:
            tags = TaggedArguments(parts[0], parts[1], parts[1], parts[2])
            yield dataclasses.replace(single, arguments=tags)
    elif has_name and options.get("string_delims"):
        quote = options["string_delims"][0][0]
        yield dataclasses.replace(
            single,
            after_name=after + "{",
            after_call="}" + closer,
            arguments=TaggedArguments("", ":" + quote, ":", quote, ",", after_json=""),
            notation=Notation(quote=quote, is_compact=True),
        )
    elif has_name:
        yield single
    else:
        name, arguments = _keys_of(field.get("transform"))
        start, middle = f'{{{json.dumps(name)}: "', f'", {json.dumps(arguments)}: '
        yield dataclasses.replace(
            single, before_name=opener + start, after_name=middle, after_call="}" + closer
        )
        yield dataclasses.replace(listed, before_name=start, after_name=middle, after_call="}")


def _trigger(head: str) -> str:
    """The start of a call's text, up to its first marker."""
    parts = pieces(head)
    return "".join(parts[: next((at for at, p in enumerate(parts, 1) if is_marker(p)), len(parts))])


def _keys_of(transform: Any) -> tuple[str, str]:
    """The keys under which a call's JSON object has its name and its arguments."""
    function = transform.get("function") if isinstance(transform, Mapping) else None
    keys = function if isinstance(function, Mapping) else {}
    name, arguments = (
        str(keys.get(key, key)).strip("{}").removeprefix("content.")
        for key in ("name", "arguments")
    )
    return name, arguments
