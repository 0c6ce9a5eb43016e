"""Extract from or classify the documents in one column, with a column for each field."""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from tokenrail.api.service import Service
from tokenrail.batch.tables import Row
from tokenrail.batch.task import MOST_MODEL_FAILURES, RESULT_COLUMNS, Task, as_text, model_failure
from tokenrail.errors import RequestError, TokenrailError, describe
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.text_fields import record_shape
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.sampling.draws import seed_for
from tokenrail.tasks.classify import Scoring, corrected
from tokenrail.tasks.extract import Extraction
from tokenrail.tasks.generate import Steps
from tokenrail.types.constraints import Choice, JsonSchema
from tokenrail.types.results import Output

Results = dict[str, Any]
_LEAST_ROWS_AT_ONCE = 32
_CONFIDENCE_PLACES = 4
# It lists the values that the budget cut or filled in.
_DOUBTS = "cut_or_filled"
_NO_CONTENT = "N/A"


@dataclass(frozen=True, kw_only=True)
class ColumnTask:
    column: str
    instructions: str | None = None
    examples: list[tuple[str, Any]] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        return [self.column]

    @property
    def result_columns(self) -> list[str]:
        raise NotImplementedError

    def stamp(self) -> dict[str, Any]:
        """All that decides the results."""
        return {"instructions": self.instructions, "examples": self.examples}

    def _steps(self, service: Service, texts: list[str], keys: list[Any]) -> Steps:
        """It returns each text's results."""
        raise NotImplementedError

    def run(
        self, service: Service, rows: Iterable[tuple[Any, Row]]
    ) -> Iterator[tuple[Row, Results]]:
        upcoming, size = iter(rows), max(service.engine.max_batch_size, _LEAST_ROWS_AT_ONCE)
        while chunk := list(itertools.islice(upcoming, size)):
            usable = [(key, row) for key, row in chunk if not self._problem(row)]
            answers = iter(self._answers(service, usable))
            for _, row in chunk:
                own = _failed(problem) if (problem := self._problem(row)) else next(answers)
                yield row, dict.fromkeys(self.result_columns) | own

    def _text(self, row: Row) -> str:
        cell = row.fields.get(self.column)
        return "" if cell is None else as_text(cell)

    def _problem(self, row: Row) -> str | None:
        return row.error or (
            None if self._text(row).strip() else f"The row's {self.column!r} is empty."
        )

    def _answers(self, service: Service, rows: list[tuple[Any, Row]]) -> list[Results]:
        texts, keys = [self._text(row) for _, row in rows], [key for key, _ in rows]
        try:
            return service.run(self._steps(service, texts, keys))
        except TokenrailError:
            raise
        except Exception as error:
            if len(rows) >= MOST_MODEL_FAILURES:
                raise model_failure(len(rows), error) from error
            return [_failed(f"the model's step failed: {describe(error)}")] * len(rows)


AnyTask = Task | ColumnTask


def _failed(reason: str) -> Results:
    return {"valid": False, "error": reason}


def _number(text: str) -> float | str:
    """As text if a float would lose some of its digits."""
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else text


@dataclass(frozen=True, kw_only=True)
class ExtractTask(ColumnTask):
    schema: JsonSchema
    sampling: dict[str, Any] = field(default_factory=dict)

    def extraction(self) -> Extraction:
        return Extraction(self.schema, self.examples, self.instructions, None, self.sampling)

    def field_columns(self) -> dict[str, str]:
        """By each field's name. One that has a result's name gets a prefix."""
        shape = record_shape(root_of(self.schema.for_generation()))
        names = shape.names if shape else []
        taken = {*RESULT_COLUMNS, _DOUBTS, *(f"{name}_confidence" for name in names)}
        return {name: f"field_{name}" if name in taken else name for name in names}

    @property
    def result_columns(self) -> list[str]:
        pairs = [(name, f"{name}_confidence") for name in self.field_columns().values()]
        return [*itertools.chain(*pairs), _DOUBTS, *RESULT_COLUMNS]

    def stamp(self) -> dict[str, Any]:
        schema = self.schema.identity()
        return {"extract": self.column, "constraint": schema, **super().stamp(), **self.sampling}

    def _steps(self, service: Service, texts: list[str], keys: list[Any]) -> Steps:
        seed = self.sampling.get("seed")
        seeds = None if seed is None else [seed_for(seed, key) for key in keys]
        outputs = yield from self.extraction().steps(service.requests, texts, seeds)
        return list(map(self._results, outputs))

    def _results(self, output: Output) -> Results:
        results = {name: getattr(output, name) for name in RESULT_COLUMNS}
        if not output.valid:
            return results
        results["value"] = record = json.loads(output.text, parse_float=_number)
        for name, column in self.field_columns().items():
            if report := output.fields.get(pointer_of([name])[1:]):
                results[column] = record[name]
                results[f"{column}_confidence"] = round(report.confidence, _CONFIDENCE_PLACES)
        doubts = [
            key[1:] or "(record)" for key, each in output.fields.items() if each.origin != "model"
        ]
        return results | {_DOUBTS: ", ".join(doubts) or None}


@dataclass(frozen=True, kw_only=True)
class ClassifyTask(ColumnTask):
    labels: Choice
    calibrate: bool = False

    @property
    def result_columns(self) -> list[str]:
        return ["label", "label_confidence", *RESULT_COLUMNS]

    def stamp(self) -> dict[str, Any]:
        own = {"classify": self.column, "choice": self.labels.values, "calibrate": self.calibrate}
        return own | super().stamp()

    def _scoring(self, service: Service, text: str) -> Scoring:
        # A small model answers better when the question follows the text.
        labels = ", ".join(self.labels.values)
        ask = f"Which label fits this text best: {labels}? Answer with the label alone."
        turns = []
        for document, label in [*self.examples, (text, "")]:
            turns += [f"Text: {document}\n\n{ask}", label]
        turns[0] = "\n\n".join(filter(None, [self.instructions, turns[0]]))
        prompt: Any = "\n".join(turns)
        if service.requests.has_chat:
            roles = itertools.cycle(["user", "assistant"])
            prompt = [{"role": next(roles), "content": turn} for turn in turns[:-1]]
        return Scoring(service.requests, prompt, self.labels, None)

    def _steps(self, service: Service, texts: list[str], keys: list[Any]) -> Steps:
        # What is wrong with this one is wrong for every row, and so it is raised.
        neutral = self._scoring(service, _NO_CONTENT)
        prior = neutral.shares(iter((yield neutral.requests))) if self.calibrate else None
        scorings: dict[int, Scoring] = {}
        answers: dict[int, Results] = {}
        for index, text in enumerate(texts):
            try:
                scorings[index] = self._scoring(service, text)
            except RequestError as error:
                answers[index] = _failed(str(error))
        results = iter((yield [each for scoring in scorings.values() for each in scoring.requests]))
        for index, scoring in scorings.items():
            try:
                shares = scoring.shares(results)
            except RequestError as error:
                answers[index] = _failed(str(error))
            else:
                answers[index] = _labelled(corrected(shares, prior) if prior else shares)
        return [answers[index] for index in range(len(texts))]


def _labelled(shares: dict[str, float]) -> Results:
    label = max(shares, key=shares.__getitem__)
    confidence = round(shares[label], _CONFIDENCE_PLACES)
    results = {"label": label, "label_confidence": confidence, "text": label, "value": label}
    return results | {"valid": True, "finish_reason": "stop"}
