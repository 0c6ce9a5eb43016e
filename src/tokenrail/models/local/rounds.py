"""Take queries through the engine: most in one round of requests, and some in several."""

import itertools
import threading
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from tokenrail.engine.request import Request
from tokenrail.engine.submission import Listener, Submission
from tokenrail.errors import reason_of
from tokenrail.models.base import Answer, OnPiece
from tokenrail.types.results import Output, Piece, Result

# It yields requests, is sent their outputs, and returns the query's one output. After its first
# `yield` it runs on the engine's threads, so it must be quick.
Rounds = Generator[list[Request], list[Output[Any]], Output[Any]]
Submit = Callable[[list[Request], Listener, bool], Submission]


class RoundsQuery(NamedTuple):
    """A query that may need several rounds, with the requests of its first."""

    prompt: list[int]
    requests: list[Request]
    rounds: Rounds


class Round:
    """Some requests with the engine. `on_answer` hears of each when all its samples have ended."""

    def __init__(
        self,
        submit: Submit,
        requests: list[Request],
        on_answer: Callable[[int, Answer], object],
        on_piece: OnPiece | None = None,
    ) -> None:
        self._requests, self._on_answer, self._on_piece = requests, on_answer, on_piece
        counts = [request.params.n for request in requests]
        self._firsts = [0, *itertools.accumulate(counts)]
        self._owners = [index for index, count in enumerate(counts) for _ in range(count)]
        self._unfinished = counts
        self._outputs: dict[int, Output[Any]] = {}
        self._submission: Submission | None = None
        # A sample may end before `submit` has returned.
        self._lock = threading.RLock()
        with self._lock:
            self._submission = submit(requests, self._hear, on_piece is not None)

    def _hear(self, piece: Piece) -> None:
        if self._on_piece:
            self._on_piece(piece)
        if piece.output is None:
            return
        index = self._owners[piece.index]
        with self._lock:
            self._outputs[piece.index] = piece.output
            self._unfinished[index] -= 1
            if self._unfinished[index]:
                return
            outputs = [self._outputs.pop(at) for at in range(*self._firsts[index : index + 2])]
            failure = self._submission.model_error if self._submission else None
        has_failed = all(output.finish_reason == "error" for output in outputs)
        result = Result(self._requests[index].given_prompt, outputs)
        self._on_answer(index, Answer(result, failure=failure if has_failed else None))


class Chain:
    """A query of several rounds. Each is submitted when the one before has ended."""

    def __init__(
        self, submit: Submit, query: RoundsQuery, on_answer: Callable[[Answer], object]
    ) -> None:
        self._submit, self._query, self._on_answer = submit, query, on_answer
        self._lock = threading.Lock()
        self._start(query.requests)

    def _start(self, requests: list[Request]) -> None:
        self._answers: dict[int, Answer] = {}
        self._asked = len(requests)
        Round(self._submit, requests, self._hear)

    def _hear(self, index: int, answer: Answer) -> None:
        with self._lock:
            self._answers[index] = answer
            if len(self._answers) < self._asked:
                return
        answers = [self._answers[index] for index in range(self._asked)]
        for each in answers:
            if error := each.result.outputs[0].error:
                return self._end(Output("", [], "error", error=error), each.failure)
        try:
            self._start(self._query.rounds.send([each.result.outputs[0] for each in answers]))
        except StopIteration as end:
            self._end(end.value, None)
        except Exception as error:
            self._end(Output("", [], "error", error=reason_of(error).rstrip(".")), None)

    def _end(self, output: Output[Any], failure: BaseException | None) -> None:
        self._on_answer(Answer(Result(self._query.prompt, [output]), failure=failure))
