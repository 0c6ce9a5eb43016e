"""Keep text from turning into control tokens, wherever in a conversation it stands.

A marker is swapped for a placeholder before the template runs. The stretch of the prompt that holds
a placeholder is then encoded as plain text.

Two things are left as they are: the content of a system message, which the program's author wrote,
and the markers with which the model lays out its own replies.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tokenrail.chat.messages import reasoning_of
from tokenrail.chat.placeholders import has_hidden, hide, map_strings, reveal
from tokenrail.chat.reply_markers import ReplyMarkers
from tokenrail.types.messages import Message

_AUTHORS_ROLES = ("system", "developer")
_MODELS_ROLES = ("assistant", "model")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures the longest of `texts` that stands in a place."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")


class MarkerEscaper:
    """Escapes and encodes the prompts of one tokenizer. `markers` has each marker's id."""

    def __init__(
        self,
        markers: Mapping[str, int],
        reply_markers: ReplyMarkers,
        encode: Callable[[str], list[int]],
        encode_plain: Callable[[str], list[int]],
    ) -> None:
        self._encode, self._encode_plain = encode, encode_plain
        self._reply_markers = reply_markers
        self._names = {token: name for name, token in markers.items()}
        self._marker = _any_of(markers)
        self._starts = {name[:end] for name in markers for end in range(1, len(name))}
        self._longest = max(map(len, markers), default=0)

    def escape(self, value: Any) -> Any:
        """`value`, with the markers hidden in all its strings."""
        return map_strings(self._escape_text, value)

    def escape_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The template's variables, such as `tools` and `documents`, with their markers hidden."""
        # The template itself and the likes of `eos_token` are there to write markers.
        kept = {name for name in options if name == "chat_template" or name.endswith("_token")}
        return {
            name: value if name in kept else self.escape(value) for name, value in options.items()
        }

    def escape_message(self, message: Message) -> Message:
        escaped = self.escape({key: value for key, value in message.items() if key != "content"})
        if isinstance(calls := escaped.get("tool_calls"), list | tuple):
            escaped["tool_calls"] = [self._escape_json_arguments(call) for call in calls]
        if call := escaped.get("function_call"):
            escaped["function_call"] = self._escape_json_arguments(call)
        if "content" in message:
            escaped["content"] = self._escape_content(message)
        return escaped

    def _escape_content(self, message: Message) -> Any:
        content, role = message["content"], message["role"]
        if role in _AUTHORS_ROLES:
            return content
        kept: list[str] = []
        if role in _MODELS_ROLES:
            # Where reasoning or calls have a field of their own, their markers are mere text here.
            kept += self._reply_markers.answer
            kept += () if reasoning_of(message) else self._reply_markers.reasoning
            has_calls = message.get("tool_calls") or message.get("function_call")
            kept += () if has_calls else self._reply_markers.calls
        escape = functools.partial(self._escape_around, _any_of(kept))
        escaped = map_strings(escape if kept else self._escape_text, content)
        if isinstance(escaped, list | tuple):
            return [self._escape_part(part) for part in escaped]
        return escaped

    def _escape_text(self, text: str) -> str:
        return self._marker.sub(lambda match: hide(match[0]), text)

    def _escape_around(self, kept: re.Pattern[str], text: str) -> str:
        """Hide each marker that does not lie wholly in a match of `kept`."""
        if not self._marker.search(text):
            return text
        kept_places = {at for match in kept.finditer(text) for at in range(*match.span())}

        def escaped(marker: re.Match[str]) -> str:
            return marker[0] if kept_places.issuperset(range(*marker.span())) else hide(marker[0])

        return self._marker.sub(escaped, text)

    def _escape_part(self, part: Any) -> Any:
        if not isinstance(part, Mapping):
            return map_strings(self._hide_unfinished, part)
        return {
            key: value if key == "type" else self._escape_part(value) for key, value in part.items()
        }

    def _hide_unfinished(self, text: str) -> str:
        """Hide the start of a marker at the end of a part, which the next part could complete."""
        for start in range(max(len(text) - self._longest, 0), len(text)):
            if text[start:] in self._starts:
                return text[:start] + hide(text[start:])
        return text

    def _escape_json_arguments(self, call: Any) -> Any:
        """Hide the markers that show only once JSON text is parsed, as in "<\\/think>"."""
        if not isinstance(call, Mapping):
            return call
        if "function" in call:
            call = {**call, "function": self._escape_json_arguments(call["function"])}
        if not isinstance(text := call.get("arguments"), str) or "\\" not in text:
            return call
        try:
            arguments = json.loads(text)
        except ValueError:
            return call
        if (escaped := self.escape(arguments)) is arguments:
            return call
        return {**call, "arguments": json.dumps(escaped, ensure_ascii=False)}

    def encode(self, prompt: str) -> list[int]:
        """The ids of a prompt that was rendered from escaped messages."""
        if not has_hidden(prompt):
            return self._encode(prompt)
        ids: list[int] = []
        trusted = ""
        for piece in self._marker.split(prompt):
            if has_hidden(piece):
                ids += self._encode(trusted) + self._encode_as_text(piece)
                trusted = ""
            else:
                trusted += piece
        return ids + self._encode(trusted)

    def _encode_as_text(self, piece: str) -> list[int]:
        ids: list[int] = []
        text = reveal(piece)
        for token in self._encode_plain(text):
            # A unigram vocabulary can hold a marker as an ordinary piece.
            name = self._names.get(token, "")
            if len(name) > 1 and name in text:
                ids += [each for character in name for each in self._encode_plain(character)]
            else:
                ids.append(token)
        return ids
