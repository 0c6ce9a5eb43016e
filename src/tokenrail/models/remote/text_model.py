"""A model that only writes text. tokenrail judges each answer, and asks again for a bad one."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenrail.errors import RequestError, Unsupported
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.models.base import OnPiece
from tokenrail.models.remote import wording
from tokenrail.models.remote.confidence import field_reports, token_logprobs
from tokenrail.models.remote.judge import Question
from tokenrail.models.remote.labels import LabelChoice
from tokenrail.models.remote.threaded import ThreadedModel
from tokenrail.models.remote.written import UNKNOWN_ID, Call, Token, Written, usable_logprob
from tokenrail.pacing import checkpoint
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.query import Marking, Probe, Query, Scoring
from tokenrail.types.results import CallPiece, Output, Piece, Result
from tokenrail.types.sampling import SamplingParams
from tokenrail.types.tools import ToolCall

# It hears more of the text and of the reasoning, as a model writes them.
OnText = Callable[[str, str], None]

# A raw prompt cannot be told what was wrong, so it is drawn again at least this freely.
_RETRY_TEMPERATURE = 0.7
# Every server takes a seed below this.
_SEEDS = 2**31 - 1
# A prime, so that the samples and attempts of nearby seeds get seeds of their own.
_SEED_STEP = 1_000_003
# What is done here for any model.
_OWN_OPTIONS = frozenset(["n", "on_length"])
# With these values, an option asks nothing of a model.
_ASKING_NOTHING = (("top_k", -1), ("jump_forward", False), ("logprobs", 0))


class TextModel(ThreadedModel):
    """The base of a plugin's model. A subclass defines `write`, which threads call at once.

    `config` has the arguments of `LLM`, and `config.model` is the name after the kind's prefix.
    """

    # The sampling options that it honours. Others are refused.
    sampling_options: frozenset[str] = frozenset(["temperature", "max_tokens", "seed"])
    # How often one answer is asked for, at most.
    attempts: int = 3

    def write(self, query: Query) -> str | Sequence[tuple[str, float]] | Sequence[ToolCall]:
        """One answer: a text, its tokens with the logprob of each, or some tool calls.

        It need not obey `query.constraint`. Raise `RequestError` for a query that is at fault.
        """
        raise NotImplementedError(f"{type(self).__name__} must define write(query).")

    def _write(self, question: Question, attempt: int, on_text: OnText | None) -> Written:
        """One attempt, counted from 0. What it gives to `on_text` cannot be taken back."""
        return _as_written(self.write(question.query))

    def prepare(self, query: Query) -> Question:
        question = super().prepare(query)
        constraint = question.rules.constraint
        if constraint and recognizer_of(constraint).has_tokens:
            raise RequestError(
                "The constraint names tokens, and only this model's text can be judged. Quote the "
                "tokens' texts."
            )
        if constraint and is_continued(query):
            raise RequestError(
                "continue_final_message cannot be combined with a constraint on this model. "
                "Remove one of them."
            )
        return question

    def split(self, question: Question) -> list[Question]:
        """One question for each sample, so that each is judged and asked for again on its own."""
        params = question.query.sampling
        changes = [{"n": 1, "seed": _seed(params, index)} for index in range(params.n)]
        return [question.changed(sampling=params.model_copy(update=each)) for each in changes]

    def answer(self, question: Question, on_piece: OnPiece | None) -> Result[Any]:
        self._refuse_other_options(question.query.sampling)
        stream, goal = _TextStream(on_piece), question.query.goal
        if isinstance(goal, Probe):
            output = self._probe(question, goal)
        elif isinstance(goal, Marking):
            output = self._mark(question, goal)
        elif isinstance(goal, Scoring):
            choice = LabelChoice(question.query, goal)
            output = choice.scores(*self._write_until_valid(choice.question, stream))
        else:
            output, _ = self._write_until_valid(question, stream)
        stream.finish(output)
        return Result([], [output])

    def _write_until_valid(
        self, question: Question, stream: "_TextStream"
    ) -> tuple[Output[Any], Written]:
        """The first valid answer, or else the last: as judged, and as it was written."""
        written = self._write(question, 0, stream.send if stream.is_wanted else None)
        output = _output_of(question, written, stream)
        for attempt in range(1, self.attempts):
            if output.valid is not False or stream.has_begun or _is_as_asked(question, output):
                break
            checkpoint()
            try:
                written = self._write(_asked_again(question, output, attempt), attempt, None)
            except RequestError:
                # The longer conversation may not fit, and the first reason says more.
                break
            output = _output_of(question, written, stream)
        return output, written

    def _probe(self, question: Question, goal: Probe) -> Output[Any]:
        raise Unsupported(f"The model {self.config.model!r} cannot be probed. Give no goal.")

    def _mark(self, question: Question, goal: Marking) -> Output[Any]:
        raise Unsupported(f"The model {self.config.model!r} cannot mark a text. Give no goal.")

    def _refuse_other_options(self, params: SamplingParams) -> None:
        honoured = self.sampling_options | _OWN_OPTIONS
        for name, value in params.model_dump(exclude_defaults=True).items():
            if name not in honoured and (name, value) not in _ASKING_NOTHING:
                raise Unsupported(
                    f"The model {self.config.model!r} cannot honour {name}. Remove it."
                )


def is_continued(query: Query) -> bool:
    """Whether the model is to go on with the last message."""
    options = query.chat_template_kwargs
    return isinstance(options, Mapping) and bool(options.get("continue_final_message"))


def _seed(params: SamplingParams, steps: int) -> int | None:
    return None if params.seed in (None, -1) else (params.seed + steps * _SEED_STEP) % _SEEDS


def _is_as_asked(question: Question, output: Output[Any]) -> bool:
    """Whether the output was cut off, and the caller asked for that."""
    return output.finish_reason == "length" and question.query.sampling.on_length == "truncate"


def _asked_again(question: Question, output: Output[Any], attempt: int) -> Question:
    """The question, changed so that even a greedy model answers otherwise."""
    query = question.query
    changes: dict[str, Any] = {"seed": _seed(query.sampling, -attempt)}
    if attempt > 1 or not query.is_chat:
        changes["temperature"] = max(query.sampling.temperature, _RETRY_TEMPERATURE)
    prompt = query.prompt
    if query.is_chat:
        prompt = [*prompt, *wording.correction(output, question.rules.constraint)]
    return question.changed(prompt=prompt, sampling=query.sampling.model_copy(update=changes))


def _as_written(answer: Any) -> Written:
    """What `TextModel.write` returned."""
    if isinstance(answer, str):
        return Written(answer)
    parts: list[Any] = list(answer) if isinstance(answer, list | tuple) else [None]
    if all(isinstance(part, ToolCall) for part in parts):
        calls = (Call(call.name, json.dumps(call.arguments), call.id) for call in parts)
        return Written("", calls=tuple(calls))
    try:
        tokens = (Token(text.encode(), usable_logprob(logprob)) for text, logprob in parts)
        return Written("".join(text for text, _ in parts), tokens=tuple(tokens))
    except (AttributeError, TypeError, ValueError):
        raise TypeError(
            f"write returned {answer!r:.80}. Return a text, a list of pairs of a token and its "
            "logprob, or a list of ToolCall."
        ) from None


def _output_of(question: Question, written: Written, stream: "_TextStream") -> Output[Any]:
    """Judge an answer as it stands, and else without whatever frames it."""
    output = _judged(question, written)
    unframed = written.unframed()
    is_json = isinstance(question.rules.constraint, JsonSchema)
    if unframed != written and not stream.has_begun and (output.valid is False or is_json):
        trimmed = _judged(question, unframed)
        # A fence would hide what is wrong with the JSON inside it.
        return trimmed if trimmed.valid or is_json else output
    return output


def _judged(question: Question, written: Written) -> Output[Any]:
    tokens, calls = written.tokens_of_text(), list(written.calls)
    output: Output[Any] = Output(
        written.text,
        [token.id for token in written.tokens if token.id != UNKNOWN_ID],
        "tool_calls" if calls and written.finish_reason == "stop" else written.finish_reason,
        error=written.error,
        reasoning=written.reasoning,
        tool_calls=list(filter(None, map(_tool_call, calls))),
    )
    question.judge(output, calls)
    if question.query.sampling.logprobs is not None:
        output.logprobs = token_logprobs(question, written, bool(output.valid and not calls))
    if output.valid is False and output.finish_reason == "length":
        output.error = "the output was cut off; raise max_tokens"
    schema = question.rules.constraint
    if output.valid and isinstance(schema, JsonSchema) and not calls:
        output.fields = field_reports(schema, question.source, output.text, tokens)
    return output


def _tool_call(call: Call) -> ToolCall | None:
    """None if its arguments are no JSON object."""
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return None
    identifier = call.id or f"call_{secrets.token_hex(12)}"
    return ToolCall(call.name, arguments, identifier) if isinstance(arguments, dict) else None


class _TextStream:
    """One output's pieces. The last one has whatever the model did not stream."""

    def __init__(self, on_piece: OnPiece | None) -> None:
        self._on_piece, self.is_wanted = on_piece, on_piece is not None
        self._text_sent = self._reasoning_sent = 0

    @property
    def has_begun(self) -> bool:
        return bool(self._text_sent or self._reasoning_sent)

    def send(self, text: str, reasoning: str) -> None:
        if self._on_piece and (text or reasoning):
            self._text_sent += len(text)
            self._reasoning_sent += len(reasoning)
            self._on_piece(Piece(text, reasoning, [], None, 0))

    def finish(self, output: Output[Any]) -> None:
        if self._on_piece:
            text = output.text[self._text_sent :]
            reasoning = (output.reasoning or "")[self._reasoning_sent :]
            calls = [
                CallPiece(number, call.id, call.name, call.to_openai()["function"]["arguments"])
                for number, call in enumerate(output.tool_calls)
            ]
            self._on_piece(
                Piece(text, reasoning, output.token_ids, output.logprobs, 0, output, calls)
            )
