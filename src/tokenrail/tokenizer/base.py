"""The tokenizer interface, which plugins subclass."""

import copy
import dataclasses
import functools
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from tokenrail.chat import messages
from tokenrail.chat.family import (
    THINK_MARKERS,
    Family,
    declared_family,
    derive_family,
    with_response_template,
)
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.errors import RequestError, TokenizerError, TokenrailError
from tokenrail.tokenizer.marker_escaping import MarkerEscaper
from tokenrail.types.token_names import TokenNames

Message = Mapping[str, Any]
_ROLE_MARKER = re.compile(r"<[|｜].*[|｜]>")


class Tokenizer:
    """A subclass gives `encode` and `encode_plain`, and calls this constructor.

    `token_bytes[i]` is what token `i` adds to a text, or None for a control token. `added_tokens`
    are the tokens that `encode` finds whole in a text, control tokens among them.
    """

    # What opens and closes reasoning. By default <think> and </think>, if they are tokens.
    think_markers: tuple[str, str] | None = None
    # Unless a subclass sets it, the syntax is derived from the chat template.
    tool_syntax = ToolSyntax()
    # Jinja source, or templates by name.
    chat_template: str | Mapping[str, str] | None = None
    # One that a user gave, which wins even over code that writes the prompt.
    _given_template: str | None = None
    _response_template: Any = None

    def __init__(
        self,
        token_bytes: Sequence[bytes | None],
        stop_ids: Iterable[int],
        added_tokens: Mapping[str, int],
    ) -> None:
        self.token_bytes = token_bytes
        self.stop_ids = list(dict.fromkeys(stop_ids))
        self.added_tokens = dict(added_tokens)
        if self.think_markers is None and all(m in added_tokens for m in THINK_MARKERS):
            self.think_markers = THINK_MARKERS

    # For `render_chat`: messages with text for their content, and mappings for their arguments.
    normalised = staticmethod(messages.normalised)

    def __len__(self) -> int:
        return len(self.token_bytes)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        raise NotImplementedError

    def encode_plain(self, text: str) -> list[int]:
        """Like `encode`, but text that spells an added token stays text."""
        raise NotImplementedError

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        spell = self.bytes_of if skip_special_tokens else self.spelling_of
        return b"".join(map(spell, map(int, token_ids))).decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        """Empty for a control token, or for a logit column that has no token."""
        return (self.token_bytes[token] if 0 <= token < len(self) else None) or b""

    def spelling_of(self, token: int) -> bytes:
        """Like `bytes_of`, but a control token gives its name."""
        return self.bytes_of(token) or self._names.get(token, "").encode()

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {token: name for name, token in self.added_tokens.items()}

    @functools.cached_property
    def token_names(self) -> TokenNames:
        return TokenNames(self.token_bytes, self.added_tokens, self.stop_ids)

    @functools.cached_property
    def family(self) -> Family:
        """How the model writes reasoning and tool calls, and what its template shows."""
        return self.family_under(self._given_template)

    def family_under(self, template: str | None) -> Family:
        """The same, for another template than its own. A plugin's declaration still wins."""
        if self.tool_syntax is not Tokenizer.tool_syntax:
            return declared_family(self.tool_syntax, self.think_markers)
        own = str(self.chat_template) if self.chat_template else None
        options: dict[str, Any] = {"chat_template": template} if template else {}
        render = functools.partial(self.render_chat, **options)
        stops = [self.spelling_of(token).decode(errors="replace") for token in self.stop_ids]
        derived = derive_family(render, template or own, stops, self.think_markers)
        # A response template goes with the checkpoint's own chat template.
        spec = None if template else self._response_template
        return with_response_template(derived, spec) if isinstance(spec, Mapping) else derived

    @functools.cached_property
    def _declared(self) -> str:
        """The texts of the family's think and tool markers, in one string."""
        syntax = dataclasses.astuple(self.family.syntax) if self.family.syntax else ()
        return "\0".join([*self.family.format.markers, *_strings(syntax)])

    @functools.cached_property
    def reply_bytes(self) -> Sequence[bytes | None]:
        """`token_bytes`, with the bytes of those control tokens that are think or tool markers."""
        hidden = {
            token: name.encode()
            for name, token in self.added_tokens.items()
            if self.token_bytes[token] is None and name in self._declared
        }
        if not hidden:
            return self.token_bytes
        return [hidden.get(token, spelled) for token, spelled in enumerate(self.token_bytes)]

    def for_model(self, stop_ids: Iterable[int], width: int = sys.maxsize) -> Self:
        """This tokenizer, or a copy that also has `stop_ids`, and no text past `width` logits."""
        merged = [
            token for token in dict.fromkeys([*self.stop_ids, *stop_ids]) if 0 <= token < width
        ]
        surplus = self.token_bytes[width:]
        if merged == self.stop_ids and not any(surplus):
            return self
        twin = copy.copy(self)
        twin.stop_ids, twin.token_bytes = (
            merged,
            [*self.token_bytes[:width], *[None] * len(surplus)],
        )
        return twin._without_caches()

    def with_chat_template(self, template: str) -> Self:
        twin = copy.copy(self)
        twin.chat_template = twin._given_template = template
        return twin._without_caches()

    def _without_caches(self) -> Self:
        for name in ("family", "_declared", "reply_bytes", "_escaper", "token_names"):
            vars(self).pop(name, None)
        return self

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_template) or type(self).render_chat is not Tokenizer.render_chat

    def render_chat(self, conversation: list[Message], **options: Any) -> str:
        """The prompt as text. Override it for a format that has no Jinja template.

        `options` has `tools`, `add_generation_prompt`, `continue_final_message`, and whatever else
        the caller of `apply_chat_template` gave.
        """
        return self._render_template(conversation, **options)

    def _render_template(self, conversation: list[Message], **options: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        template = options.pop("chat_template", None) or self.chat_template
        if isinstance(template, Mapping):
            template = template.get("tool_use" if options["tools"] else "", template.get("default"))
        if not template:
            raise ValueError("it has no chat template")
        return render_jinja_template([conversation], chat_template=template, **options)[0][0]

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Any] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        return_tensors: str | None = None,
        **options: Any,
    ) -> Any:
        """As in transformers, but user and tool text that spells a marker is encoded as text."""
        if add_generation_prompt and continue_final_message:
            raise RequestError("Set only one of add_generation_prompt and continue_final_message.")
        if self._given_template and not options.get("chat_template"):
            options["chat_template"] = self._given_template
        options |= {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        convert = self._encode_chat if tokenize else self._render
        is_batch = messages.is_batch(conversation)
        chats = [messages.checked(chat) for chat in (conversation if is_batch else [conversation])]
        results: list[Any] = [convert(chat, options) for chat in chats]
        if not tokenize or not (return_dict or return_tensors):
            return results if is_batch else results[0]
        from transformers import BatchEncoding

        columns = {"input_ids": results, "attention_mask": [[1] * len(ids) for ids in results]}
        if not is_batch and not return_tensors:
            columns = {name: rows[0] for name, rows in columns.items()}
        encoding = BatchEncoding(columns, tensor_type=return_tensors)
        return encoding if return_dict else encoding["input_ids"]

    def _render(self, conversation: list[Message], options: dict[str, Any]) -> str:
        try:
            return self.render_chat(conversation, **options)
        except TokenrailError:
            raise
        except Exception as error:
            raise TokenizerError(
                f"The chat template of {self} failed: {type(error).__name__}: {error}. "
                "Correct the messages or the template, or give a raw prompt."
            ) from error

    def _encode_chat(self, conversation: list[Message], options: dict[str, Any]) -> list[int]:
        escaper = self._escaper
        return escaper.encode(self._render(escaper.escape(conversation), options))

    @functools.cached_property
    def _escaper(self) -> MarkerEscaper:
        known = f"{self.chat_template}{self._declared}"
        markers = {
            name: token
            for name, token in self.added_tokens.items()
            if self.token_bytes[token] is None
            or _ROLE_MARKER.fullmatch(name)
            or (name in known and not name.isspace() and not name.isalnum())
        }
        return MarkerEscaper(markers, self.encode, self.encode_plain)

    def __repr__(self) -> str:
        return type(self).__name__


def _strings(nested: Any) -> list[str]:
    if isinstance(nested, tuple):
        return [text for part in nested for text in _strings(part)]
    return [nested] if isinstance(nested, str) else []
