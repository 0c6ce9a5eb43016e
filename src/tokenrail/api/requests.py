"""Check and compile what a caller asks for, before the engine does any work."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any

from tokenrail.api.tools import with_tools
from tokenrail.cursor.compiler import compiler_for
from tokenrail.cursor.jump import Jumper
from tokenrail.engine.guide import Guide
from tokenrail.engine.request import Rails, Request
from tokenrail.errors import RequestError
from tokenrail.grammar.reply import Reply, recognizer_of_reply
from tokenrail.registry.constraints import grammar_backend_named
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.tokenizer.messages import normalised
from tokenrail.types.constraints import as_constraint
from tokenrail.types.sampling import DEFAULT_MAX_TOKENS, SamplingParams

# A prompt ends with the think marker if its last few tokens do.
_TAIL_TOKENS = 16
# A healed token may be reported as several, which must still fit the budget.
_HEALING_ROOM = 6
_NOT_TEMPLATE_OPTIONS = (
    "tokenize",
    "return_dict",
    "return_tensors",
    "tools",
    "conversation",
    "self",
)


class Requests:
    def __init__(
        self,
        tokenizer: Tokenizer,
        width: int,
        context: int,
        grammar_backend: str,
        jump_forward: bool,
    ) -> None:
        self._tokenizer, self._width, self._context = tokenizer, width, context
        self._backend, self._jump_forward = grammar_backend_named(grammar_backend), jump_forward
        self._jumper = functools.cache(self._make_jumper)
        self._needed_tokens = functools.lru_cache(maxsize=128)(_needed_tokens)

    def _make_jumper(self, has_markers: bool) -> Jumper:
        tokenizer = self._tokenizer
        encode = tokenizer.encode if has_markers else tokenizer.encode_plain
        return Jumper(compiler_for(tokenizer, has_markers).vocabulary, encode)

    def encode(self, prompt: Any, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, str):
            _require_encodable(prompt)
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
        self, messages: Any, tools: Any = None, template_options: Any = None
    ) -> list[int]:
        options = template_options or {}
        if not isinstance(options, Mapping) or any(
            name in options for name in _NOT_TEMPLATE_OPTIONS
        ):
            raise RequestError(
                "chat_template_kwargs must be a mapping without "
                f"{', '.join(_NOT_TEMPLATE_OPTIONS)}."
            )
        _require_encodable([messages, tools, options])
        messages = normalised(messages)
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        return self._tokenizer.apply_chat_template(
            messages, tools or None, return_dict=False, **options
        )

    def of_prompt(self, prompt: Any, constraint: Any, params: SamplingParams) -> Request:
        return self.build(
            self.encode(prompt), _reply(constraint), params, may_heal=isinstance(prompt, str)
        )

    def of_chat(
        self,
        messages: Any,
        constraint: Any,
        params: SamplingParams,
        tools: Any = None,
        tool_choice: Any = None,
        chat_template_kwargs: Any = None,
        parallel_tool_calls: bool = True,
    ) -> Request:
        reply = with_tools(
            _reply(constraint), tools, tool_choice, parallel_tool_calls, self._tokenizer.tool_syntax
        )
        return self.build(self.encode_chat(messages, tools, chat_template_kwargs), reply, params)

    def of_label(self, prompt: list[int], label: list[int]) -> Request:
        self._room_after(prompt + label[:-1])
        params = SamplingParams(logprobs=0, temperature=0, seed=0)
        return Request(prompt, params, len(label), (), frozenset(), Reply(), script=tuple(label))

    def build(
        self, prompt: list[int], reply: Reply, params: SamplingParams, may_heal: bool = False
    ) -> Request:
        tokenizer, room = self._tokenizer, self._room_after(prompt)
        max_tokens = min(params.max_tokens or DEFAULT_MAX_TOKENS, room)
        if max(params.logit_bias, default=0) >= self._width:
            raise RequestError(
                f"logit_bias names token {max(params.logit_bias)}. Use ids below {self._width}."
            )
        if markers := tokenizer.think_markers:
            tail = b"".join(map(tokenizer.spelling_of, prompt[-_TAIL_TOKENS:]))
            if tail.rstrip().endswith(markers[0].encode()):
                reply = dataclasses.replace(reply, think_close=markers[1])
        rails = None
        healed: tuple[int, ...] = ()
        if (
            reply.constraint
            or reply.tools
            or (reply.think_close and params.thinking_budget is not None)
        ):
            jumps = self._jump_forward if params.jump_forward is None else params.jump_forward
            rails = self._rails(reply, "", jumps)
            needed = self._needed_tokens(rails) if params.on_length == "finish" else 0
            if needed > max_tokens:
                fix = (
                    "Raise max_tokens"
                    if max_tokens < room
                    else "Shorten the prompt or raise max_seq_len"
                )
                raise RequestError(
                    f"The shortest output found for the constraint needs {needed} tokens, and "
                    "max_tokens "
                    f"and the context leave {max_tokens}. {fix}, or use on_length='truncate'."
                )
            # Logprobs must be those of the tokens that are reported.
            may_heal &= params.logprobs is None and needed + _HEALING_ROOM <= max_tokens
            if may_heal and (text := self._text_to_heal(prompt, rails)):
                prompt, healed, rails = prompt[:-1], (prompt[-1],), self._rails(reply, text, jumps)
        token_bytes = tokenizer.reply_bytes if reply.has_markers else tokenizer.token_bytes
        return Request(
            prompt,
            params,
            max_tokens,
            token_bytes,
            frozenset(tokenizer.stop_ids),
            reply,
            rails,
            healed,
        )

    def _room_after(self, prompt: list[int]) -> int:
        if not prompt:
            raise RequestError("The prompt is empty. Give it at least one token.")
        if len(prompt) >= self._context:
            raise RequestError(
                f"The prompt has {len(prompt)} tokens, and the context (max_seq_len) holds "
                f"{self._context} "
                "with the output. Shorten the prompt."
            )
        if not 0 <= min(prompt) <= max(prompt) < self._width:
            raise RequestError(
                "The prompt has a token id that the model lacks. Use ids from 0 to "
                f"{self._width - 1}."
            )
        return self._context - len(prompt)

    def _rails(self, reply: Reply, prefix: str, jumps: bool) -> Rails:
        compiler, recognizer = (
            compiler_for(self._tokenizer, reply.has_markers),
            recognizer_of_reply(reply, prefix),
        )
        jumper = self._jumper(reply.has_markers) if jumps else None
        return Rails(
            recognizer, compiler.compile(recognizer, *self._backend), compiler.vocabulary, jumper
        )

    def _text_to_heal(self, prompt: list[int], rails: Rails) -> str:
        """The prompt's last token, if the tokenizer would join it to what the constraint writes."""
        last = self._tokenizer.bytes_of(prompt[-1])
        if (
            rails.jumper is None
            or len(prompt) < 2
            or not last.isascii()
            or prompt[-1] in self._tokenizer.added_tokens.values()
        ):
            return ""
        forced, next_bytes = rails.compiled.matcher().forced_bytes()
        if forced:
            joined = rails.jumper.tokens_after(self._tokenizer.bytes_of(prompt[-2]), last + forced)
            is_joined = bool(joined) and len(self._tokenizer.bytes_of(joined[0])) > len(last)
        else:
            following = (bytes([byte]) for byte in range(256) if next_bytes >> byte & 1)
            is_joined = last == b" " and any(
                rails.vocabulary.begins_token(last + b) for b in following
            )
        return last.decode() if is_joined else ""


def _needed_tokens(rails: Rails) -> int:
    """0 if no output was found ahead of time, which leaves the model to find one."""
    return len(Guide(rails).plan() or ())


def _reply(constraint: Any) -> Reply:
    return Reply(None if constraint is None else as_constraint(constraint))


def _require_encodable(value: Any) -> None:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise RequestError(
                "The prompt holds a lone surrogate, which is not text. Remove it."
            ) from None
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            _require_encodable(part)
