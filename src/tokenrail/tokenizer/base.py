"""The tokenizer interface, which plugins subclass."""

import contextlib
import copy
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from tokenrail.chat import messages, placeholders, results
from tokenrail.chat.dummy_chats import Render
from tokenrail.chat.family import (
    THINK_MARKERS,
    Family,
    declared_family,
    derive_family,
    with_response_template,
)
from tokenrail.chat.reply_markers import fixed_texts, reply_markers
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.errors import RequestError, TokenizerError, TokenrailError
from tokenrail.tokenizer.marker_escaping import MarkerEscaper
from tokenrail.types.messages import Message, Tool
from tokenrail.types.token_names import TokenNames

_CACHES = ("family", "reply_bytes", "token_names", "_families", "_escapers")
# Requests may bring chat templates of their own.
_MOST_TEMPLATES = 8
_ROLE_MARKER = re.compile(r"<[|｜].*[|｜]>")


class Tokenizer:
    """Turns text and conversations into ids, and ids into bytes.

    A subclass gives `encode` and `encode_plain`, and calls this constructor. `token_bytes[i]` is
    what token `i` adds to a text, or None for a control token. `added_tokens` are the tokens that
    `encode` finds whole in a text, control tokens among them.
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
    # The tokens that begin every chat, even if its template does not write them.
    _chat_start: Sequence[int] = ()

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
    # The same, with each result right after its call.
    paired = staticmethod(results.paired)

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
        """What a token adds to a text: nothing for a control token, or for an unused id."""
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
        """The family that another chat template would give. A plugin's declaration still wins."""
        return self._families(template)

    @functools.cached_property
    def _families(self) -> Callable[[str | None], Family]:
        return functools.lru_cache(_MOST_TEMPLATES)(self._find_family)

    def _find_family(self, template: str | None) -> Family:
        if self.tool_syntax is not Tokenizer.tool_syntax:
            return declared_family(self.tool_syntax, self.think_markers)
        source = template or (str(self.chat_template) if self.chat_template else None)
        render = self._renderer_under(template)
        derived = derive_family(render, source, self._stop_names(), self.think_markers)
        # A response template goes with the checkpoint's own chat template.
        spec = None if template else self._response_template
        return with_response_template(derived, spec) if isinstance(spec, Mapping) else derived

    def _renderer_under(self, template: str | None) -> Render:
        if template:
            return functools.partial(self.render_chat, chat_template=template)
        return self.render_chat

    def _stop_names(self) -> list[str]:
        names = (self.spelling_of(token).decode(errors="replace") for token in self.stop_ids)
        return list(filter(None, names))

    @functools.cached_property
    def reply_bytes(self) -> Sequence[bytes | None]:
        """`token_bytes`, with the bytes of those control tokens that are think or tool markers."""
        written = "\0".join(fixed_texts(self.family))
        hidden = {
            token: name.encode()
            for name, token in self.added_tokens.items()
            if self.token_bytes[token] is None and name in written
        }
        if not hidden:
            return self.token_bytes
        return [hidden.get(token, spelled) for token, spelled in enumerate(self.token_bytes)]

    def for_model(self, stop_ids: Iterable[int], width: int = sys.maxsize) -> Self:
        """This tokenizer, or a copy that also stops at `stop_ids`.

        `width` is the model's `vocab_size`. A token past it has no text in the copy.
        """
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
        return twin

    def with_chat_template(self, template: str) -> Self:
        twin = copy.copy(self)
        twin.chat_template = twin._given_template = template
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """What a copy or a pickle takes: all but what can be worked out again."""
        return {name: value for name, value in vars(self).items() if name not in _CACHES}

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
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        tools: Sequence[Tool] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        return_tensors: str | None = None,
        **options: Any,
    ) -> Any:
        """The prompt for a conversation, as in transformers. Text that spells a marker stays text.

        Only a system message's content may hold any marker, and an assistant's those of a reply.
        Tools' results are put in the order of their calls.
        """
        if add_generation_prompt and continue_final_message:
            raise RequestError("Set only one of add_generation_prompt and continue_final_message.")
        if self._given_template and not options.get("chat_template"):
            options["chat_template"] = self._given_template
        if isinstance(tools, list | tuple):
            tools = list(map(messages.described, tools))
        options |= {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        convert = self._encode_chat if tokenize else self._chat_text
        is_batch = messages.is_batch(conversation)
        chats = [messages.checked(chat) for chat in (conversation if is_batch else [conversation])]
        ordered = functools.partial(
            results.in_call_order, is_whole=add_generation_prompt, keeps_lone=True
        )
        prompts: list[Any] = [convert(ordered(chat), options) for chat in chats]
        if not tokenize or not (return_dict or return_tensors):
            return prompts if is_batch else prompts[0]
        from transformers import BatchEncoding

        columns = {"input_ids": prompts, "attention_mask": [[1] * len(ids) for ids in prompts]}
        if not is_batch and not return_tensors:
            columns = {name: rows[0] for name, rows in columns.items()}
        encoding = BatchEncoding(columns, tensor_type=return_tensors)
        return encoding if return_dict else encoding["input_ids"]

    @contextlib.contextmanager
    def _template_errors(self) -> Iterator[None]:
        """Report a template's failure as a TokenizerError, with no placeholder in its message."""
        try:
            yield
        except TokenrailError as error:
            error.args = tuple(placeholders.map_strings(placeholders.reveal, error.args))
            raise
        except Exception as error:
            cause = placeholders.reveal(f"{type(error).__name__}: {error}")
            raise TokenizerError(
                f"The chat template of {self} failed: {cause}. "
                "Correct the messages or the template, or give a raw prompt."
            ) from error

    def _chat_text(self, conversation: list[Message], options: dict[str, Any]) -> str:
        with self._template_errors():
            return placeholders.reveal(self.render_chat(conversation, **options))

    def _encode_chat(self, conversation: list[Message], options: dict[str, Any]) -> list[int]:
        with self._template_errors():
            escaper = self.escaper_under(options.get("chat_template"))
            escaped = list(map(escaper.escape_message, conversation))
            prompt = self.render_chat(escaped, **escaper.escape_options(options))
        ids, start = escaper.encode(prompt), list(self._chat_start)
        return ids if ids[: len(start)] == start else start + ids

    def escaper_under(self, template: object) -> MarkerEscaper:
        """What keeps text from turning into markers, under `template` or else the usual one."""
        is_given = isinstance(template, str) and template
        return self._escapers(str(template) if is_given else self._given_template)

    @functools.cached_property
    def _escapers(self) -> Callable[[str | None], MarkerEscaper]:
        return functools.lru_cache(_MOST_TEMPLATES)(self._new_escaper)

    def _new_escaper(self, template: str | None) -> MarkerEscaper:
        family = self.family_under(template)
        known = "\0".join([str(self.chat_template), template or "", *fixed_texts(family)])
        markers = {
            name: token
            for name, token in self.added_tokens.items()
            if self.token_bytes[token] is None
            or token in self.stop_ids
            or _ROLE_MARKER.fullmatch(name)
            or (name in known and not name.isspace() and not name.isalnum())
        }
        kept = reply_markers(family, self._renderer_under(template), markers, self._stop_names())
        return MarkerEscaper(markers, kept, self.encode, self.encode_plain)

    def __repr__(self) -> str:
        return type(self).__name__
