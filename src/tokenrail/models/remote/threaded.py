"""The base of a model that answers each query in one blocking call."""

import abc
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any, ClassVar, Self

from tokenrail.config import EngineConfig
from tokenrail.errors import (
    ConfigError,
    ConstraintError,
    RequestError,
    TokenizerError,
    TokenrailError,
    Unsupported,
    reason_of,
)
from tokenrail.models.base import Abilities, Answer, Model, OnAnswer, OnPiece, Session
from tokenrail.models.remote.judge import Question
from tokenrail.models.remote.workers import Cancellable, Workers
from tokenrail.pacing import Cancelled
from tokenrail.types.query import Query
from tokenrail.types.results import Output, Piece, Result

logger = logging.getLogger("tokenrail")

_DEFAULT_CONCURRENCY = 32
# The settings that hold for any such model.
_COMMON_SETTINGS = frozenset(["model", "max_batch_size", "progress"])


class ThreadedModel(Model[Question]):
    """Runs `answer` on up to `max_batch_size` threads."""

    # The further arguments of `LLM` that it honours. Others are refused.
    settings: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def from_config(cls, config: EngineConfig) -> Self:
        refuse_other_settings(config, cls.settings, cls.__name__)
        return cls(config)

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.abilities = Abilities(config.max_batch_size or _DEFAULT_CONCURRENCY)
        self._workers = Workers(self.abilities.concurrency)

    @abc.abstractmethod
    def answer(self, question: Question, on_piece: OnPiece | None) -> Result[Any]:
        """Wait for a question's result. With `on_piece`, it is streamed there first."""

    def split(self, question: Question) -> list[Question]:
        """The parts of a question that are answered apart. Their outputs are joined in order."""
        return [question]

    def prepare(self, query: Query) -> Question:
        return Question.of(query)

    def open_session(self) -> "ThreadedSession":
        job = Cancellable()
        return ThreadedSession(self, job, functools.partial(self._workers.add, job))


def refuse_other_settings(config: EngineConfig, honoured: frozenset[str], what: str) -> None:
    """Raise `ConfigError` for a setting that is not at its default, and is not `honoured`."""
    for name, field in EngineConfig.model_fields.items():
        default = field.get_default(call_default_factory=True)
        if name not in honoured | _COMMON_SETTINGS and getattr(config, name) != default:
            raise ConfigError(f"{name} is of no use to {what}. Remove it.")


class ThreadedSession(Session[Question]):
    def __init__(
        self, model: ThreadedModel, job: Cancellable, start: Callable[[Callable[[], None]], None]
    ) -> None:
        self._model, self._job, self._start = model, job, start

    def submit(
        self, item: int, queries: list[Question], on_answer: OnAnswer, on_piece: OnPiece | None
    ) -> None:
        first_output = 0
        for index, question in enumerate(queries):
            parts = self._model.split(question)
            joined = _Joined(len(parts), functools.partial(on_answer, index))
            for place, part in enumerate(parts):
                stream = on_piece and _Stream(on_piece, first_output)
                self._start(functools.partial(self._run, part, stream, joined, place))
                first_output += part.query.sampling.n

    def close(self) -> None:
        self._job.cancel()

    def _run(self, part: Question, stream: "_Stream | None", joined: "_Joined", at: int) -> None:
        try:
            answer = Answer(self._model.answer(part, stream.send if stream else None))
        except Cancelled:
            raise
        except BaseException as error:
            # A plugin's code may raise anything, and its caller must still hear of it.
            answer = _spoilt(part, error)
        if self._job.is_cancelled:
            return
        try:
            if stream and not answer.refusal:
                stream.finish(answer.result.outputs)
            joined.add(at, answer)
        except RuntimeError:
            logger.debug("An answer came after its event loop had closed.")


def _spoilt(question: Question, error: BaseException) -> Answer:
    """The answer to a question that raised `error`."""
    reason, valid = reason_of(error).rstrip("."), False if question.is_judged else None
    count = question.query.sampling.n
    result: Result[Any] = Result(
        [], [Output("", [], "error", valid=valid, error=reason) for _ in range(count)]
    )
    is_refusal = isinstance(error, RequestError | ConstraintError | TokenizerError)
    if is_refusal and isinstance(error, TokenrailError) and not isinstance(error, Unsupported):
        return Answer(result, refusal=error)
    return Answer(result, failure=error)


class _Stream:
    """Passes on one part's pieces, and sees to it that each of its outputs has a last one."""

    def __init__(self, on_piece: OnPiece, first_output: int) -> None:
        self._on_piece, self._first_output = on_piece, first_output
        self._ended: set[int] = set()

    def send(self, piece: Piece) -> None:
        if piece.output:
            self._ended.add(piece.index)
        self._on_piece(dataclasses.replace(piece, index=self._first_output + piece.index))

    def finish(self, outputs: list[Output[Any]]) -> None:
        for index, output in enumerate(outputs):
            if index not in self._ended:
                self.send(Piece("", "", [], None, index, output))


class _Joined:
    """Collects the answers to a question's parts, and reports them as one."""

    def __init__(self, count: int, on_answer: Callable[[Answer], object]) -> None:
        self._count, self._on_answer, self._lock = count, on_answer, threading.Lock()
        self._answers: dict[int, Answer] = {}

    def add(self, place: int, answer: Answer) -> None:
        with self._lock:
            self._answers[place] = answer
            if len(self._answers) < self._count:
                return
        answers = [self._answers[at] for at in range(self._count)]
        outputs = [output for each in answers for output in each.result.outputs]
        first = answers[0]
        self._on_answer(
            Answer(
                Result(first.result.prompt_token_ids, outputs),
                first.refusal if all(each.refusal for each in answers) else None,
                first.failure if all(each.failure for each in answers) else None,
            )
        )
