"""Read a reply's calls under its tools' schemas, whole or as far as they have come."""

import json
from typing import TYPE_CHECKING, Any

from tokenrail.chat.call_reader import Call, begun_call, read_calls
from tokenrail.chat.tags import Tags
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.containers import Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.structural.reading import value_of

if TYPE_CHECKING:
    from tokenrail.reply.description import Reply


def whole_calls(reply: "Reply", text: str) -> list[Call]:
    """Read the calls in a text that begins with the trigger. Their `written` is JSON."""
    calls, schemas = [], dict(reply.tools)
    for call in read_calls(reply.syntax, text, schemas):
        if reply.syntax.arguments:
            arguments = value_of([call.arguments], [root_of(schemas[call.name], reply.source)])
            call = call._replace(arguments=arguments, written=_as_json(arguments))
        calls.append(call)
    return calls


def calls_so_far(reply: "Reply", text: str) -> list[tuple[str, str]]:
    """Each call's name, and as much of its arguments in JSON as more text cannot change."""
    whole, schemas = whole_calls(reply, text), dict(reply.tools)
    known = [(call.name, call.written) for call in whole]
    if not (begun := begun_call(reply.syntax, text, whole[-1].end if whole else 0, schemas)):
        return known
    name, at = begun
    if tags := reply.syntax.tags:
        root = root_of(schemas[name], reply.source)
        return [*known, (name, _tagged_so_far(tags, root, text, at))]
    try:
        end = reply.syntax.notation.read(text, at)[1]
    except ValueError:
        end = len(text)
    return [*known, (name, text[at:end])]


def _tagged_so_far(tags: Tags, root: Node, text: str, at: int) -> str:
    members: dict[str, Any] = {}
    shapes = [shape for shape in root.live_shapes if isinstance(shape, Object)]
    while found := tags.read_key(text, at, bool(members), tags.end):
        key, at = found
        nodes = [node for shape in shapes for node in shape.member_nodes(key)]
        is_text = any(node.of_type("string").example() for node in nodes)
        if is_text == any(node.without_strings().example() for node in nodes):
            # A later argument may decide whether this one is a string.
            break
        try:
            readings, at = tags.read_value(text, at, key)
        except ValueError:
            opening, closer = tags.before_string, tags.after_value
            if is_text and tags.strings == [(opening, closer)] and text.startswith(opening, at):
                held = max(map(len, tags.string_stops(closer)))
                return _as_json({**members, key: text[at + len(opening) : -held]})[:-2]
            break
        # Only what follows a number shows that it has ended.
        if not text.startswith((tags.separator + tags.before_key, tags.end), at):
            break
        members[key] = value_of(readings, nodes)
    return _as_json(members)[:-1]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
