"""Compile a reply for a tokenised prompt, and check that it fits its budget."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from tokenrail.chat.family import Family
from tokenrail.chat.messages import is_chat, last_user_text
from tokenrail.chat.pieces import is_marker, pieces
from tokenrail.cursor.backends import grammar_backend_named
from tokenrail.cursor.compiler import CompiledConstraint, compiler_for
from tokenrail.cursor.jump import Jumper
from tokenrail.cursor.options import HEALING_SURCHARGE, CursorOptions
from tokenrail.cursor.parse import Parse
from tokenrail.engine.request import Request
from tokenrail.engine.stops import StopStrings
from tokenrail.errors import RequestError
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.grammar.quotes import Source
from tokenrail.models.continuation import begun_output
from tokenrail.models.local.prompts import Prompts
from tokenrail.pacing import checkpoint
from tokenrail.reply import Reply, recognizer_of_reply
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.sampling import DEFAULT_MAX_TOKENS, THINKING_MAX_TOKENS, SamplingParams


class RequestCompiler(Prompts):
    """Makes a request of a tokenised prompt and the reply that it asks for."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        width: int,
        context: int,
        grammar_backend: str,
        jump_forward: bool,
    ) -> None:
        super().__init__(tokenizer, width, context)
        self._backend, self._jump_forward = grammar_backend_named(grammar_backend), jump_forward
        self._jumper = functools.cache(self._make_jumper)

    def _make_jumper(self, has_markers: bool) -> Jumper:
        tokenizer = self._tokenizer
        encode = tokenizer.encode if has_markers else tokenizer.encode_plain
        return Jumper(compiler_for(tokenizer, has_markers).vocabulary, encode)

    def _last_markers(self, prompt: list[int], family: Family) -> tuple[bool, ...]:
        """Whether `prompt` ends with each of: the start of reasoning, its end, and the answer's."""
        form, tail = family.format, self._tail(prompt).decode(errors="replace").rstrip()
        return tuple(map(tail.endswith, (form.think_open, form.think_close, form.before_answer)))

    def _framed(
        self,
        reply: Reply,
        prompt: list[int],
        family: Family,
        begins_turn: bool,
        is_thinking: bool = False,
    ) -> Reply:
        """`reply`, with the markers that can still come after `prompt`."""
        form, (opens, closes, begins_answer) = family.format, self._last_markers(prompt, family)
        markers = filter(is_marker, pieces(form.think_close + form.before_answer))
        if reply.constraint and not reply.tools and any(map(reply.constraint.mentions, markers)):
            # The constraint lays out the reasoning itself.
            return reply
        if form.think_open and (opens or is_thinking):
            form = dataclasses.replace(form, may_open=False)
            return dataclasses.replace(reply, format=form, is_thinking=True)
        if not begins_turn:
            return reply
        may_open = form.may_open and not closes
        before_answer = "" if begins_answer else form.before_answer
        form = dataclasses.replace(form, may_open=may_open, before_answer=before_answer)
        return dataclasses.replace(reply, format=form)

    def _require_known_tokens(self, params: SamplingParams) -> None:
        if max(params.logit_bias, default=0) >= self._width:
            raise RequestError(
                f"logit_bias names token {max(params.logit_bias)}. Use ids below {self._width}."
            )

    def build(
        self,
        prompt: list[int],
        reply: Reply,
        params: SamplingParams,
        given: Any,
        may_heal: bool = False,
        continued: str = "",
        family: Family | None = None,
        source: str | None = None,
    ) -> Request:
        """Compile `reply` for a tokenised prompt, and check that its shortest output fits.

        `given` is the prompt as the caller gave it: a text, token ids or messages.
        """
        checkpoint()
        tokenizer, room = self._tokenizer, self.room_after(prompt)
        self._require_known_tokens(params)
        reply = reply.for_generation(tokenizer.token_names)
        if reply.needs_source:
            source = self._source_in(given, prompt) if source is None else source
            reply = reply.quoting(Source.of(source))
        begins_turn, begun = is_chat(given) and not continued, ""
        is_thinking = begins_turn and self.ends_in_reasoning(given, prompt)
        reply = self._framed(reply, prompt, family or tokenizer.family, begins_turn, is_thinking)
        default_tokens = THINKING_MAX_TOKENS if reply.may_think else DEFAULT_MAX_TOKENS
        if continued and reply.constraint and not reply.is_thinking:
            constraint, begun = begun_output(reply.constraint, continued, reply.source)
            reply = dataclasses.replace(reply, constraint=constraint)
        request = Request(
            prompt,
            params,
            min(params.max_tokens or default_tokens, room),
            tokenizer.reply_bytes if reply.has_markers else tokenizer.token_bytes,
            frozenset(tokenizer.stop_ids),
            reply,
            StopStrings(params.stop, tokenizer.token_names.control if params.stop else None),
        )
        has_thinking_budget = reply.may_think and params.thinking_budget is not None
        if not (reply.constraint or reply.tools or has_thinking_budget):
            return request
        compiled, cursor_options = self._compile(reply, ""), self._cursor_options(request, begun)
        needed = 0
        if cursor_options.must_finish:
            needed = 0 if begun else compiled.plainly_needs(request.max_tokens)
            needed = needed or compiled.fewest_tokens(cursor_options.begun)
        if needed > request.max_tokens:
            is_full = request.max_tokens == room
            fix = "Shorten the prompt or raise max_seq_len" if is_full else "Raise max_tokens"
            raise RequestError(
                f"The shortest output found for the constraint needs {needed} tokens, and "
                f"max_tokens and the context leave {request.max_tokens}. {fix}, or use "
                "on_length='truncate'."
            )
        request = dataclasses.replace(request, compiled=compiled, cursor_options=cursor_options)
        if names := compiled.recognizer.token_names:
            return dataclasses.replace(request, token_bytes=names.spellings)
        # Logprobs must be those of the tokens that are reported.
        may_heal &= params.logprobs is None and needed + HEALING_SURCHARGE < request.max_tokens
        return self._healed(request) if may_heal else request

    def _source_in(self, given: Any, prompt: list[int]) -> str:
        """The text that quotes come from."""
        if isinstance(given, str):
            return given
        return last_user_text(given) if is_chat(given) else self._tokenizer.decode(prompt)

    def _cursor_options(self, request: Request, begun: str) -> CursorOptions:
        params, reply = request.params, request.reply
        jumps = self._jump_forward if params.jump_forward is None else params.jump_forward
        bias = params.logit_bias
        return CursorOptions(
            request.max_tokens,
            must_finish=params.on_length == "finish",
            begun=begun.encode(),
            jumper=self._jumper(reply.has_markers) if jumps else None,
            previous=request.bytes_of(request.prompt[-1]),
            stop_token=min(request.stop_ids, key=lambda t: (-bias.get(t, 0), t), default=None),
            thinking_budget=params.thinking_budget if reply.may_think else None,
            reply=reply,
            is_json=isinstance(reply.constraint, JsonSchema),
            compact=None if begun else _compact(reply, ""),
        )

    def _healed(self, request: Request) -> Request:
        """The request with its prompt's last token taken off, if that should be written again."""
        text = self._text_to_heal(request)
        if not text:
            return request
        *prompt, last = request.prompt
        previous = request.bytes_of(prompt[-1])
        cursor_options = dataclasses.replace(
            request.cursor_options,
            healed_size=len(text),
            previous=previous,
            compact=_compact(request.reply, text),
        )
        return dataclasses.replace(
            request,
            prompt=prompt,
            healed=(last,),
            compiled=self._compile(request.reply, text),
            cursor_options=cursor_options,
        )

    def _compile(self, reply: Reply, prefix: str) -> CompiledConstraint:
        recognizer = recognizer_of_reply(reply, prefix)
        return compiler_for(self._tokenizer, reply.has_markers).compile(recognizer, *self._backend)

    def _text_to_heal(self, request: Request) -> str:
        """The prompt's last token, if the tokenizer would join it to what the constraint writes."""
        tokenizer, prompt = self._tokenizer, request.prompt
        compiled, jumper = request.compiled, request.cursor_options.jumper
        last = tokenizer.bytes_of(prompt[-1])
        is_text = last.isascii() and prompt[-1] not in tokenizer.added_tokens.values()
        if not (compiled and jumper and len(prompt) > 1 and is_text):
            return ""
        forced, next_bytes = Parse(compiled.recognizer).forced_bytes()
        if forced:
            joined = jumper.tokens_after(tokenizer.bytes_of(prompt[-2]), last + forced)
            is_joined = bool(joined) and len(tokenizer.bytes_of(joined[0])) > len(last)
        else:
            following = (bytes([byte]) for byte in range(256) if next_bytes >> byte & 1)
            is_joined = last == b" " and any(
                compiled.vocabulary.begins_token(last + byte) for byte in following
            )
        return last.decode() if is_joined else ""


def _compact(reply: Reply, prefix: str) -> Callable[[], Recognizer] | None:
    """What compiles the reply without whitespace, if its layout is left open."""
    schema = reply.constraint
    if not isinstance(schema, JsonSchema) or schema.whitespace != "default" or reply.tools:
        return None
    return functools.partial(_compile_compact, reply, schema, prefix)


def _compile_compact(reply: Reply, schema: JsonSchema, prefix: str) -> Recognizer:
    compact = dataclasses.replace(reply, constraint=schema.replace(whitespace="compact"))
    return recognizer_of_reply(compact, prefix)
