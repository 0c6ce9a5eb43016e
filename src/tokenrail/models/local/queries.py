"""Turn a query into what the engine takes."""

import contextlib
import functools
import hashlib

from tokenrail.chat.messages import checked, text_of
from tokenrail.engine.request import Request
from tokenrail.errors import MustReason, RequestError
from tokenrail.models.base import Answer
from tokenrail.models.local.labels import label_trie, score_labels
from tokenrail.models.local.marking import mark
from tokenrail.models.local.probes import probe_request
from tokenrail.models.local.requests import ChatOptions, RequestBuilder
from tokenrail.models.local.rounds import RoundsQuery
from tokenrail.models.local.trained import trained_answer
from tokenrail.models.marking import MarkedCopy
from tokenrail.reply import Reply
from tokenrail.types.query import Probe, Query, Scoring

# A query as requests for the engine, or its answer if it needs no pass of the model.
Compiled = Request | RoundsQuery | Answer
_MOST_TRIES = 64


class QueryCompiler:
    """Turns queries into the engine's requests."""

    def __init__(self, builder: RequestBuilder) -> None:
        self._builder = builder
        # A digest of the last prompt of a goal, and its tokens: a text's probes all have the same.
        self._recent: tuple[bytes, list[int]] = (b"", [])
        # The texts of a call have the same labels.
        self._label_trie = functools.lru_cache(_MOST_TRIES)(functools.partial(label_trie, builder))

    def compile(self, query: Query) -> Compiled:
        """Tokenise the prompt and compile the constraint. Bad input raises."""
        if query.least_room:
            self._require_room(query)
        if isinstance(query.goal, Scoring):
            return self._scoring(query, query.goal)
        if query.goal:
            beginning = f" {query.beginning}" if self._is_plain_text(query) else query.beginning
            prompt = self._up_to_answer(query)
            if isinstance(query.goal, Probe):
                return probe_request(self._builder, query, query.goal, prompt, beginning)
            rounds = mark(self._builder, MarkedCopy(query, query.goal), prompt, beginning)
            return RoundsQuery(prompt, next(rounds), rounds)
        if query.beginning:
            raise RequestError("A query with a beginning needs a goal. Continue a message instead.")
        request = self._whole_answer(query)
        return trained_answer(request) if query.is_trained else request

    def _require_room(self, query: Query) -> None:
        # A model that must reason has no place where its answer begins.
        with contextlib.suppress(MustReason):
            self._builder.room_after(self._up_to_answer(query), query.least_room)

    def _is_plain_text(self, query: Query) -> bool:
        """Whether it is a task's conversation, for a model that has no chat template."""
        return query.is_chat and query.is_from_task and not self._builder.has_chat

    def _whole_answer(self, query: Query) -> Request:
        builder, constraint, params = self._builder, query.constraint, query.sampling
        if self._is_plain_text(query):
            text = f"{_plain_text(query)} "
            prompt, reply = builder.encode_plain(text), Reply(constraint)
            return builder.build(prompt, reply, params, text, may_heal=True, source=query.source)
        if not query.is_chat:
            return builder.of_prompt(query.prompt, constraint, params, query.source)
        options = ChatOptions(
            query.tools, query.tool_choice, query.parallel_tool_calls, query.chat_template_kwargs
        )
        # A task's earlier turns are only examples.
        build = builder.of_last_turn if query.is_from_task else builder.of_chat
        return build(query.prompt, constraint, params, options, query.source)

    def _scoring(self, query: Query, goal: Scoring) -> RoundsQuery:
        builder, text = self._builder, query.prompt
        if not (goal.is_whole_answer or query.is_from_task):
            options = query.chat_template_kwargs
            prompt = (
                builder.encode_chat(text, None, options) if query.is_chat else builder.encode(text)
            )
            gaps = [""]
        elif query.is_chat and not self._is_plain_text(query):
            prompt, gaps = self._up_to_answer(query), [""]
        elif isinstance(text, str) and text.endswith(" ") and text[:-1]:
            # A tokenizer joins that space to the label.
            prompt, gaps = builder.encode(text[:-1]), [" "]
        else:
            prompt, gaps = self._up_to_answer(query), ["", " "]
        builder.room_after(prompt)
        # A recurrent model can go on only from where this ends, and must read at least a token.
        shared_length = len(prompt) if query.beginning else len(prompt) - 1
        if query.beginning:
            prompt, gaps = prompt + builder.tokens_after(prompt, gaps[-1] + query.beginning), [""]
        trie = self._label_trie(
            goal.labels, goal.is_whole_answer, prompt[-1], tuple(gaps), not query.beginning
        )
        rounds = score_labels(builder, goal, prompt, shared_length, trie)
        return RoundsQuery(prompt, next(rounds), rounds)

    def _up_to_answer(self, query: Query) -> list[int]:
        """The prompt's tokens, and those that the model writes before an answer."""
        parts = (query.prompt, query.is_from_task, query.chat_template_kwargs)
        digest, recent = hashlib.blake2b(ascii(parts).encode()).digest(), self._recent
        if not query.is_from_task or recent[0] != digest:
            recent = self._recent = digest, self._encode_up_to_answer(query)
        return recent[1]

    def _encode_up_to_answer(self, query: Query) -> list[int]:
        builder = self._builder
        if self._is_plain_text(query):
            prompt = builder.encode_plain(_plain_text(query))
        elif query.is_chat:
            prompt = builder.encode_chat(query.prompt, None, query.chat_template_kwargs)
            if builder.opens_reasoning(prompt):
                raise MustReason(
                    "The chat template has the model reason first, so no label can be scored. "
                    "Turn that off in chat_template_kwargs, or use chat with a Choice."
                )
            prompt = builder.up_to_answer(prompt)
        else:
            prompt = builder.encode(query.prompt)
        builder.room_after(prompt)
        return prompt


def _plain_text(query: Query) -> str:
    return "\n".join(text_of(message.get("content")) for message in checked(query.prompt))
