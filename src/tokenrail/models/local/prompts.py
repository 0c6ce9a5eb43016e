"""Turn texts and conversations into token ids that fit the model."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

from tokenrail.chat.family import Family
from tokenrail.chat.history import fitted
from tokenrail.chat.images import Illustrated
from tokenrail.chat.messages import reasoning_of, text_of
from tokenrail.engine.request import Turn
from tokenrail.errors import PromptTooLong, RequestError
from tokenrail.models.tools import as_function, functions_of
from tokenrail.pacing import checkpoint
from tokenrail.tokenizer.base import Tokenizer

# A prompt ends with the think marker if its last few tokens do.
_TAIL_TOKENS = 64
_CHUNK_CHARACTERS = 65_536
_NOT_TEMPLATE_OPTIONS = (
    "tokenize",
    "return_dict",
    "return_tensors",
    "tools",
    "conversation",
    "self",
)


class Prompts:
    """Tokenises prompts for one model, and refuses those that do not fit its context."""

    def __init__(self, tokenizer: Tokenizer, width: int, context: int) -> None:
        self._tokenizer, self._width, self.context = tokenizer, width, context
        self._spelling_of = functools.cache(tokenizer.spelling_of)

    def encode(
        self, prompt: Any, add_special_tokens: bool = True, keep_last: int | None = None
    ) -> list[int]:
        """The ids of a text or a list of ids. With `keep_last`, only that many from the end."""
        if isinstance(prompt, str) and _characters_in(prompt) and not keep_last:
            self._require_room_for(prompt)
        return self._encode(prompt, add_special_tokens)[-(keep_last or 0) :]

    def encode_plain(self, text: str) -> list[int]:
        """As `encode`, but a part of the text that spells a control token stays text."""
        if _characters_in(text):
            self._require_room_for(text)
        bare, framed = self._tokenizer.encode("a"), self._tokenizer.encode("a", True)
        start = framed.index(bare[0])
        return framed[:start] + self._tokenizer.encode_plain(text) + framed[start + len(bare) :]

    def _encode(self, prompt: Any, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            ids = self._tokenizer.encode(prompt, add_special_tokens) if prompt else []
            # A text that spells its own first token must not get a second one.
            is_doubled = len(ids) > 1 and ids[0] == ids[1] and not self._tokenizer.bytes_of(ids[0])
            return self._tokenizer.encode(prompt) if is_doubled else ids
        try:
            return list(map(operator.index, prompt))
        except TypeError:
            raise RequestError(
                f"A prompt must be a text or a list of token ids, not {prompt!r:.60}. For "
                "messages, use chat."
            ) from None

    def encode_chat(
        self,
        messages: Any,
        tools: Any = None,
        template_options: Any = None,
        keep_last: int | None = None,
        illustrated: Illustrated | None = None,
    ) -> list[int]:
        """The ids of a conversation. If it is that of `illustrated`, each image has one token."""
        options = template_options or {}
        if not isinstance(options, Mapping) or any(
            name in options for name in _NOT_TEMPLATE_OPTIONS
        ):
            raise RequestError(
                "chat_template_kwargs must be a mapping without "
                f"{', '.join(_NOT_TEMPLATE_OPTIONS)}."
            )
        size = _characters_in([messages, tools, options])
        family = self._family(options)
        escaper = self._tokenizer.escaper_under(options.get("chat_template"))
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        is_whole = bool(options["add_generation_prompt"])
        messages = fitted(messages, functions_of(tools), family, escaper.escape, is_whole)
        if illustrated:
            messages = illustrated.with_parts(messages, lambda _: [{"type": "image"}])
        tools = list(map(as_function, tools or ())) if family.shows_tools else None
        apply = functools.partial(self._tokenizer.apply_chat_template, messages, tools or None)
        if size > _CHUNK_CHARACTERS and not keep_last:
            self._require_room_for(apply(tokenize=False, **options))
        return apply(return_dict=False, **options)[-(keep_last or 0) :]

    def _require_room_for(self, text: str) -> None:
        """Refuse a text that is far too long without tokenising all of it."""
        count = 0
        for start in range(0, len(text) - _CHUNK_CHARACTERS, _CHUNK_CHARACTERS):
            checkpoint()
            count += len(self._tokenizer.encode(text[start : start + _CHUNK_CHARACTERS]))
            # The cuts add a few tokens, which the margin more than covers.
            if count > 2 * self.context:
                raise PromptTooLong(f"over {self.context}", self.context)

    def _family(self, template_options: Any) -> Family:
        is_mapping = isinstance(template_options, Mapping)
        template = template_options.get("chat_template") if is_mapping else None
        if isinstance(template, str) and template:
            return self._tokenizer.family_under(template)
        return self._tokenizer.family

    def continued_text(self, messages: Any, template_options: Any, prompt: list[int]) -> str:
        """The last message as it stands in `prompt`, if the model is to go on with it."""
        if not (template_options or {}).get("continue_final_message"):
            return ""
        text = text_of(messages[-1].get("content"))
        # Some templates trim a message.
        return text if self._tail(prompt)[-1:].isspace() else text.rstrip()

    def ends_in_reasoning(self, messages: Any, prompt: list[int]) -> bool:
        """Whether `prompt` stops within the last message's reasoning, which is to go on."""
        last = messages[-1]
        if last["role"] != "assistant" or last.get("content") or last.get("tool_calls"):
            return False
        reasoning, tail = text_of(reasoning_of(last)).encode().strip(), self._tail(prompt).strip()
        return bool(reasoning and tail) and tail.endswith(reasoning[-len(tail) :])

    def turn_of(self, messages: Any, tools: Any, options: Any, prompt: list[int]) -> Turn | None:
        """A chat's place in its conversation. None for a lone question, which seldom goes on."""
        is_first = all(message["role"] != "assistant" for message in messages)
        if is_first and not tools:
            return None
        # The markers with which a prompt opens or skips reasoning may not stand in a history.
        family, length = self._family(options), len(prompt)
        layout, opening = family.format, family.opening.encode()
        tail = self._tail(prompt, _TAIL_TOKENS + len(opening))
        kept = tail.removesuffix(opening)
        for marker in (layout.before_answer, layout.think_close, layout.think_open):
            if (text := marker.strip().encode()) and kept.rstrip().endswith(text):
                kept = kept.rstrip().removesuffix(text)
        surplus = len(tail) - len(kept)
        while surplus > 0:
            length -= 1
            surplus -= len(self._spelling_of(prompt[length]))
        return Turn(length, messages[-1]["role"] == "user", is_first)

    def _tail(self, prompt: list[int], count: int = _TAIL_TOKENS) -> bytes:
        return b"".join(map(self._spelling_of, prompt[-count:]))

    @property
    def has_chat(self) -> bool:
        return self._tokenizer.has_chat_template

    def room_after(self, prompt: list[int], least: int = 1) -> int:
        """The tokens that the context has left. A prompt that cannot be used is refused."""
        if not prompt:
            raise RequestError("The prompt is empty. Give it at least one token.")
        if len(prompt) + least > self.context:
            raise PromptTooLong(len(prompt), self.context)
        if not 0 <= min(prompt) <= max(prompt) < self._width:
            raise RequestError(
                "The prompt has a token id that the model lacks. Use ids from 0 to "
                f"{self._width - 1}."
            )
        return self.context - len(prompt)


def _characters_in(value: Any) -> int:
    """Count the characters of all strings in `value`. A lone surrogate is refused."""
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_characters_in, value.values() if isinstance(value, Mapping) else value))
    if not isinstance(value, str):
        return 0
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RequestError(
            "The prompt holds a lone surrogate, which is not text. Remove it."
        ) from None
    return len(value)
