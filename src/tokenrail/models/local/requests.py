"""Turn what a caller asks for into the engine's requests, before the engine does any work."""

import dataclasses
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tokenrail.bitmask import allow, first_allowed
from tokenrail.chat.images import Illustrated, has_images
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.cursor.backends import grammar_backend_named
from tokenrail.cursor.compiler import compiler_for
from tokenrail.cursor.options import CursorOptions
from tokenrail.engine.request import Request
from tokenrail.errors import RequestError
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.models.local.calls import with_call_bias
from tokenrail.models.local.compiling import RequestCompiler
from tokenrail.models.local.vision import Vision
from tokenrail.models.tools import with_tools
from tokenrail.pacing import cached_property
from tokenrail.reply import Reply
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.types.constraints import as_constraint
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


class RequestBuilder(RequestCompiler):
    """Builds the engine's requests for prompts, conversations, labels and probes."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        width: int,
        context: int,
        grammar_backend: str,
        jump_forward: bool,
        vision: Vision | None = None,
    ) -> None:
        super().__init__(tokenizer, width, context, grammar_backend, jump_forward)
        self.vision = vision
        # Recent requests without their prompts, each with the objects whose ids are in its key.
        self._recent: dict[tuple, tuple[Request, tuple]] = {}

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
        vision = self._vision_for(options)
        template_options = vision.template_options(options.template_options)
        texts = chat.without_images()
        short = self.encode_chat(chat.messages, options.tools, template_options, None, chat)
        prompt, pictures = vision.expanded(short, chat.sources)
        continued = self.continued_text(texts, template_options, prompt)
        family = self._family(template_options)
        request = self.build(prompt, reply, params, texts, False, continued, family, source)
        return dataclasses.replace(request, images=vision.placed(prompt, pictures))

    def _vision_for(self, options: ChatOptions) -> Vision:
        """What reads a conversation's images. Raises RequestError if it cannot have any."""
        if not self.vision:
            raise RequestError("The model takes no images. Send only text.")
        if options.keep_last:
            raise RequestError("truncate_prompt_tokens could cut through an image. Leave it out.")
        self.vision.require_sight()
        return self.vision

    def count_chat(self, messages: Any, options: ChatOptions) -> int:
        """The length of a conversation's prompt, also where that is past the context."""
        tools, template_options = options.tools, options.template_options
        if not has_images(messages):
            most = options.keep_last or sys.maxsize
            return len(self.encode_chat(messages, tools, template_options, most))
        vision, chat = self._vision_for(options), Illustrated(messages)
        template_options = vision.template_options(template_options)
        short = self.encode_chat(chat.messages, tools, template_options, sys.maxsize, chat)
        return len(vision.expanded(short, chat.sources)[0])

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


def _reply(constraint: Any) -> Reply:
    return Reply(None if constraint is None else as_constraint(constraint))
