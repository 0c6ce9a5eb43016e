"""What to do with each row."""

import collections
import contextlib
import functools
import json
import re
import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tokenrail.api.one_call import as_asked
from tokenrail.api.service import Service
from tokenrail.batch.tables import Row
from tokenrail.chat.messages import is_chat
from tokenrail.engine.request import Request
from tokenrail.engine.submission import Submission
from tokenrail.errors import ConfigError, RequestError, TokenrailError, describe
from tokenrail.sampling.draws import seed_for
from tokenrail.types.constraints import KINDS, Choice, Constraint, JsonSchema
from tokenrail.types.results import Piece
from tokenrail.types.sampling import SamplingParams

RESULT_COLUMNS = ("text", "value", "valid", "error", "finish_reason")
_PLACEHOLDER = re.compile(r"\{\{\s*(\w[\w .-]*?)\s*\}\}|\{(\w[\w .-]*)\}")
# Rows that wait for a place in the batch, and rows that wait for a slower one before them.
_BACKLOG, _MOST_UNWRITTEN = 64, 4096
MOST_MODEL_FAILURES = 16


def model_failure(rows: int, error: BaseException) -> ConfigError:
    """It is not these rows' fault, and a later run must find them undone."""
    return ConfigError(
        f"The model failed on {rows} rows in a row, with {describe(error)}. Run the same command "
        "again once that is mended."
    )


def as_text(cell: Any) -> str:
    is_data = isinstance(cell, dict | list)
    return json.dumps(cell, ensure_ascii=False, default=str) if is_data else str(cell)


class _Started:
    """A row on its way through the engine."""

    def __init__(self, row: Row, places: threading.Semaphore) -> None:
        self._row, self._places = row, places
        self._ended = threading.Event()
        self._result: dict[str, Any] = dict.fromkeys(RESULT_COLUMNS)
        self._submission: Submission | None = None
        self._is_json = False

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def submit(self, service: Service, request: Request) -> None:
        self._is_json = isinstance(request.reply.constraint, JsonSchema)
        self._submission = service.engine.submit([request], self._hear)

    def _hear(self, piece: Piece) -> None:
        self._end({name: getattr(piece.output, name) for name in RESULT_COLUMNS})

    def refuse(self, error: Exception) -> None:
        reason = str(error) if isinstance(error, TokenrailError) else describe(error)
        self._end({"valid": False, "error": reason})

    def _end(self, result: dict[str, Any]) -> None:
        self._result |= result
        self._ended.set()
        self._places.release()

    def wait(self) -> tuple[Row, dict[str, Any], BaseException | None]:
        """The row, its results, and what the model raised for it."""
        self._ended.wait()
        result = self._result
        if not result["error"]:
            # Plain data, even where the constraint gives an instance or a member.
            result["value"] = json.loads(result["text"]) if self._is_json else result["text"]
        return self._row, result, self._submission.model_error if self._submission else None

    def cancel(self) -> None:
        if self._submission:
            self._submission.cancel()


@dataclass(frozen=True)
class Task:
    prompt_column: str = "prompt"
    # A text in which {name} stands for the row's cell of that name.
    template: str | None = None
    constraint: Constraint | None = None
    constraint_column: str | None = None
    raw: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """Those that the input must have."""
        named = (
            [a or b for a, b in _PLACEHOLDER.findall(self.template)]
            if self.template
            else [self.prompt_column]
        )
        return list(dict.fromkeys([*named, *filter(None, [self.constraint_column])]))

    @property
    def result_columns(self) -> list[str]:
        return list(RESULT_COLUMNS)

    def stamp(self) -> dict[str, Any]:
        """All that decides the results."""
        names = ("prompt_column", "template", "constraint_column", "raw")
        own = {name: getattr(self, name) for name in names}
        return {
            "constraint": self.constraint and self.constraint.identity(),
            **own,
            **self.sampling,
        }

    def run(
        self, service: Service, rows: Iterable[tuple[Any, Row]]
    ) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Each row with its results, in order. A row comes with a key that its seed depends on."""
        failed: list[tuple[Row, dict[str, Any]]] = []
        with contextlib.closing(self._in_order(service, rows)) as ended:
            for row, result, model_error in ended:
                failed.append((row, result))
                if model_error is None:
                    yield from failed
                    failed = []
                elif len(failed) == MOST_MODEL_FAILURES:
                    raise model_failure(len(failed), model_error) from model_error
        yield from failed

    def _in_order(
        self, service: Service, rows: Iterable[tuple[Any, Row]]
    ) -> Generator[tuple[Row, dict[str, Any], BaseException | None], None, None]:
        started: collections.deque[_Started] = collections.deque()
        # One is held by each row that is with the engine, so that a long file's memory stays flat.
        places = threading.Semaphore(service.engine.max_batch_size + _BACKLOG)
        try:
            for key, row in rows:
                places.acquire()
                started.append(_Started(row, places))
                try:
                    request = service.prepare(functools.partial(self._request, service, key, row))
                except Exception as error:
                    started[-1].refuse(error)
                else:
                    started[-1].submit(service, request)
                while started and (started[0].has_ended or len(started) > _MOST_UNWRITTEN):
                    yield started[0].wait()
                    started.popleft()
            while started:
                yield started[0].wait()
                started.popleft()
        finally:
            for each in started:
                each.cancel()

    def _request(self, service: Service, key: Any, row: Row) -> Request:
        if row.error:
            raise RequestError(row.error)
        seed = self.sampling.get("seed")
        options: dict[str, Any] = {"seed": None if seed is None else seed_for(seed, key)}
        params = SamplingParams(**self.sampling | options)
        prompt = as_asked(service.tokenizer, self._prompt(row.fields), self.raw)
        constraint = self._constraint(row.fields)
        if is_chat(prompt):
            return service.requests.of_chat(prompt, constraint, params)
        return service.requests.of_prompt(prompt, constraint, params)

    def _prompt(self, fields: dict[str, Any]) -> Any:
        def cell(name: str) -> Any:
            if fields.get(name) is None:
                raise RequestError(f"The row has no {name!r}.")
            return fields[name]

        names = [a or b for a, b in _PLACEHOLDER.findall(self.template or "")] or [
            self.prompt_column
        ]
        if not any(as_text(cell(name)).strip() for name in names):
            raise RequestError(f"The row's {names[0]!r} is empty.")
        if not self.template:
            return cell(self.prompt_column)
        return _PLACEHOLDER.sub(lambda match: as_text(cell(match[1] or match[2])), self.template)

    def _constraint(self, fields: dict[str, Any]) -> Constraint | None:
        given = fields.get(self.constraint_column or "") if self.constraint_column else None
        return self.constraint if given is None or given == "" else constraint_in(given)


def constraint_in(cell: Any) -> Constraint:
    """A JSON Schema, a list of choices, or an object with one key of `KINDS`."""
    if isinstance(cell, str):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError) as error:
            raise RequestError(
                f'The constraint is not JSON ({error}). Write a regex as {{"regex": "..."}}.'
            ) from None
    if isinstance(cell, list):
        return Choice(cell)
    if isinstance(cell, dict):
        # Parquet gives each row the keys of all the others, as nulls.
        present = [key for key, value in cell.items() if value is not None]
        if len(present) == 1 and present[0] in KINDS:
            return KINDS[present[0]](cell[present[0]])
    return JsonSchema(cell)
