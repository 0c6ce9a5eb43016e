"""Check and compile what a caller asks for, before the engine does any work."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tokenrail.bitmask import allow, first_allowed
from tokenrail.chat.family import Family
from tokenrail.chat.images import Illustrated, has_images
from tokenrail.chat.messages import is_chat, last_user_text
from tokenrail.chat.pieces import is_marker, pieces
from tokenrail.chat.tool_syntax import ToolSyntax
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
from tokenrail.models.local.calls import with_call_bias
from tokenrail.models.local.prompts import Prompts
from tokenrail.models.local.vision import Vision
from tokenrail.models.tools import with_tools
from tokenrail.pacing import cached_property, checkpoint
from tokenrail.reply import Reply, recognizer_of_reply
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.types.constraints import JsonSchema, as_constraint
from tokenrail.types.results import Logprob
from tokenrail.types.sampling import DEFAULT_MAX_TOKENS, THINKING_MAX_TOKENS, SamplingParams

_ENDS_A_LABEL = re.compile(rb' *[\n\r]|[.,;!?"*)}\]]+(?:\s|$)|' + "。|，".encode())


class ChatOptions(NamedTuple):
    """What a chat takes besides its messages: tools, and the template's arguments."""

    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    template_options: Any = None
    # Cut the prompt down to this many of its last tokens.
    keep_last: int | None = None


_NO_OPTIONS = ChatOptions()
_MOST_RECENT = 64


class RequestBuilder(Prompts):
    """Builds the engine's requests: it tokenises prompts and compiles constraints."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        width: int,
        context: int,
        grammar_backend: str,
        jump_forward: bool,
        vision: Vision | None = None,
    ) -> None:
        super().__init__(tokenizer, width, context)
        self.vision = vision
        self._backend, self._jump_forward = grammar_backend_named(grammar_backend), jump_forward
        self._jumper = functools.cache(self._make_jumper)
        # Recent requests without their prompts, each with the objects whose ids are in its key.
        self._recent: dict[tuple, tuple[Request, tuple]] = {}

    def _make_jumper(self, has_markers: bool) -> Jumper:
        tokenizer = self._tokenizer
        encode = tokenizer.encode if has_markers else tokenizer.encode_plain
        return Jumper(compiler_for(tokenizer, has_markers).vocabulary, encode)

    def of_prompt(
        self, prompt: Any, constraint: Any, params: SamplingParams, source: str | None = None
    ) -> Request:
        """The request to continue a text or token ids. Its quotes come from `source`, if given."""
        ids, may_heal = self.encode(prompt), isinstance(prompt, str)
        return self.build(ids, _reply(constraint), params, prompt, may_heal, source=source)

    def of_chat(
        self,
        messages: Any,
        constraint: Any,
        params: SamplingParams,
        options: ChatOptions = _NO_OPTIONS,
        source: str | None = None,
    ) -> Request:
        """The request to answer a conversation. Its quotes come from `source`, if given."""
        request = self.of_last_turn(messages, constraint, params, options, source)
        turn = self.turn_of(messages, options.tools, options.template_options, request.prompt)
        # A prompt that is cut has another start at each turn.
        is_cut = len(request.prompt) == options.keep_last
        return dataclasses.replace(request, turn=turn) if turn and not is_cut else request

    def of_last_turn(
        self,
        messages: Any,
        constraint: Any,
        params: SamplingParams,
        options: ChatOptions,
        source: str | None,
    ) -> Request:
        """As `of_chat`, for a conversation that will not go on."""
        tools, tool_choice, is_parallel, template_options, keep_last = options
        family = self._family(template_options)
        reply = with_tools(_reply(constraint), tools, tool_choice, is_parallel, family)
        if has_images(messages):
            return self._with_images(Illustrated(messages), reply, params, options, source)
        prompt = self.encode_chat(messages, tools, template_options, keep_last)
        continued = self.continued_text(messages, template_options, prompt)
        if tools or continued or reply.needs_source or self.ends_in_reasoning(messages, prompt):
            request = self.build(
                prompt, reply, params, messages, continued=continued, family=family, source=source
            )
            is_untrained = not family.shows_tools and reply.syntax == ToolSyntax()
            return with_call_bias(request, messages, tools) if is_untrained else request
        # The requests of one call mostly differ in their prompts alone, and share all the rest.
        room = min(self.room_after(prompt), params.max_tokens or THINKING_MAX_TOKENS)
        shared = reply.constraint, params, family
        key = (*map(id, shared), room, prompt[-1], self._last_markers(prompt, family))
        if known := self._recent.get(key):
            return known[0].with_prompt(prompt)
        request = self.build(prompt, reply, params, messages, family=family)
        if len(self._recent) >= _MOST_RECENT:
            self._recent = {}
        self._recent[key] = request.with_prompt([]), shared
        return request

    def _with_images(
        self,
        chat: Illustrated,
        reply: Reply,
        params: SamplingParams,
        options: ChatOptions,
        source: str | None,
    ) -> Request:
        """The request to answer a conversation that has images. The tower runs last of all."""
        if not self.vision:
            raise RequestError("The model takes no images. Send only text.")
        if options.keep_last:
            raise RequestError("truncate_prompt_tokens could cut through an image. Leave it out.")
        self.vision.require_sight()
        template_options = self.vision.template_options(options.template_options)
        texts = chat.without_images()
        short = self.encode_chat(chat.messages, options.tools, template_options, None, chat)
        prompt, pictures = self.vision.expanded(short, chat.sources)
        continued = self.continued_text(texts, template_options, prompt)
        family = self._family(template_options)
        request = self.build(prompt, reply, params, texts, False, continued, family, source)
        return dataclasses.replace(request, images=self.vision.placed(prompt, pictures))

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

    def opens_reasoning(self, prompt: list[int]) -> bool:
        return self._framed(Reply(), prompt, self._tokenizer.family, False).is_thinking

    def up_to_answer(self, prompt: list[int]) -> list[int]:
        """A chat's prompt, and what the model writes first if it is to answer at once."""
        markers = self._framed(Reply(), prompt, self._tokenizer.family, True).format
        return prompt + (
            self._tokenizer.encode(markers.before_answer) if markers.before_answer else []
        )

    def tokens_after(self, prompt: list[int], text: str) -> list[int]:
        """Encode a text that follows `prompt`. Alone, some tokenizers put a space before it."""
        previous = self._tokenizer.bytes_of(prompt[-1]) if prompt else b""
        tokens = self._jumper(False).tokens_after(previous, text.encode())
        return list(tokens) or self._tokenizer.encode_plain(text)

    def encode_label(self, label: str) -> list[int]:
        """The tokens that a label has as a text of its own."""
        return self._tokenizer.encode_plain(label)

    def of_labels(
        self,
        prompt: list[int],
        shared_length: int,
        scored: tuple[int, ...],
        followers: tuple[int, ...] | None,
    ) -> Request:
        """The request to score some tokens after `prompt`.

        With `followers`, there is one more entry. Its mask has the tokens that end a label, and
        its `top` has the followers.
        """
        end_mask = None if followers is None else self._label_ends
        if end_mask is not None:
            scored = (*scored, first_allowed(end_mask))
        params = SamplingParams(logprobs=0, temperature=0, seed=0)
        return Request(
            prompt,
            params,
            len(scored),
            (),
            frozenset(),
            Reply(),
            scored_tokens=scored,
            last_mask=end_mask,
            watched_tokens=followers or (),
            shared_length=shared_length,
        )

    @cached_property
    def _label_ends(self) -> np.ndarray:
        vocabulary = compiler_for(self._tokenizer).vocabulary
        words = np.zeros(vocabulary.words, np.int32)
        vocabulary.allow_stop(words)
        for token, data in enumerate(vocabulary.token_bytes):
            if _ENDS_A_LABEL.match(data):
                allow(words, token)
        return words

    def of_prompt_logprobs(self, prompt: list[int], count: int) -> Request:
        """The request to score each token of `prompt` after the first."""
        params, rest = SamplingParams(logprobs=count, temperature=0, seed=0), tuple(prompt[1:])
        return Request(prompt[:1], params, len(rest), (), frozenset(), Reply(), scored_tokens=rest)

    def of_probe(
        self,
        shared: list[int],
        start: str,
        recognizer: Recognizer,
        params: SamplingParams,
        is_over: Callable[[bytearray, list[Logprob]], bool],
    ) -> Request:
        """The request to continue `shared` and `start`, with logprobs and no verdict."""
        prompt, tokenizer = shared + self.tokens_after(shared, start), self._tokenizer
        max_tokens = min(params.max_tokens or DEFAULT_MAX_TOKENS, self.room_after(prompt))
        self._require_known_tokens(params)
        previous = tokenizer.bytes_of(prompt[-1])
        return Request(
            prompt,
            params.model_copy(update={"logprobs": 0, "stop": (), "min_tokens": 0}),
            max_tokens,
            tokenizer.token_bytes,
            frozenset(tokenizer.stop_ids),
            Reply(),
            compiled=compiler_for(tokenizer).compile_once(recognizer, *grammar_backend_named(None)),
            cursor_options=CursorOptions(
                max_tokens, False, jumper=self._jumper(False), previous=previous
            ),
            is_over=is_over,
            shared_length=len(shared),
        )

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


def _reply(constraint: Any) -> Reply:
    return Reply(None if constraint is None else as_constraint(constraint))
