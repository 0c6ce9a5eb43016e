"""Keep users' text from turning into control tokens.

A marker in a user or tool message is swapped for a placeholder before the template runs. The
stretch of the prompt that holds a placeholder is then encoded as plain text.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

_UNTRUSTED_ROLES = ("user", "tool", "function", "ipython", "observation")


class MarkerEscaper:
    def __init__(
        self,
        markers: Mapping[str, int],
        encode: Callable[[str], list[int]],
        encode_plain: Callable[[str], list[int]],
    ) -> None:
        self._encode, self._encode_plain = encode, encode_plain
        self._names = {token: name for name, token in markers.items()}
        longest_first = sorted(markers, key=len, reverse=True)
        self._marker = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")
        self._starts = {name[:end] for name in markers for end in range(1, len(name))}
        self._longest = max(map(len, markers), default=0)
        # Digits survive any template's escaping and change of case.
        self._nonce = f"{secrets.randbelow(10**24):024d}"
        self._placeholder = re.compile(rf"{self._nonce}(\d{{7}})")

    def escape(self, conversation: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        return [
            {
                key: value if key == "role" else self._escape(value, False)
                for key, value in message.items()
            }
            if message["role"] in _UNTRUSTED_ROLES
            else message
            for message in conversation
        ]

    def _escape(self, value: Any, is_part: bool) -> Any:
        if isinstance(value, Mapping):
            return {
                self._escape(k, False): self._escape(v, is_part and k != "type")
                for k, v in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._escape(item, True) for item in value]
        if not isinstance(value, str):
            return value
        text = self._marker.sub(lambda match: self._hide(match[0]), value)
        # The next part could complete a marker that this one begins.
        for start in range(max(len(text) - self._longest, 0), len(text)) if is_part else ():
            if text[start:] in self._starts:
                return text[:start] + self._hide(text[start:])
        return text

    def _hide(self, text: str) -> str:
        return "".join(f"{self._nonce}{ord(character):07d}" for character in text)

    def encode(self, prompt: str) -> list[int]:
        if self._nonce not in prompt:
            return self._encode(prompt)
        ids: list[int] = []
        trusted = ""
        for piece in self._marker.split(prompt):
            if self._nonce not in piece:
                trusted += piece
                continue
            ids += self._encode(trusted)
            trusted = ""
            for token in self._encode_plain(self._placeholder.sub(lambda m: chr(int(m[1])), piece)):
                # A unigram vocabulary can hold a marker as an ordinary piece.
                spelled = self._names.get(token)
                is_marker = (
                    spelled is not None and len(spelled) > 1 and self._hide(spelled) in piece
                )
                ids += (
                    [t for c in spelled or "" for t in self._encode_plain(c)]
                    if is_marker
                    else [token]
                )
        return ids + self._encode(trusted)
