"""Extract from or classify the documents in one column, with a column for each field."""

import abc
import contextlib
import dataclasses
import functools
import json
from dataclasses import dataclass, field
from typing import Any

import pydantic_core

from tokenrail.batch.layouts import (
    RESULT_TYPES,
    FlaggingLayout,
    Layout,
    RecordLayout,
    Results,
    rounded,
)
from tokenrail.batch.task import BatchTask, as_text, is_blank, is_missing, seed_of_row
from tokenrail.errors import RequestError
from tokenrail.grammar.schema.options import Option
from tokenrail.models.base import Abilities
from tokenrail.pacing import cached_property
from tokenrail.tasks.decide import Decider, Decision
from tokenrail.tasks.driver import Task
from tokenrail.tasks.extract import Extraction
from tokenrail.tasks.findings import exact_number
from tokenrail.tasks.inputs import without_thinking
from tokenrail.tasks.many_examples import FEW_EXAMPLES
from tokenrail.tasks.questions import which_label
from tokenrail.tasks.transcribe import transcribed
from tokenrail.types.constraints import Choice, JsonSchema
from tokenrail.types.document import Document
from tokenrail.types.results import FieldReport, Output


@dataclass(frozen=True, kw_only=True)
class ColumnTask(BatchTask):
    """A batch in which tokenrail writes the prompt, around the text of one column."""

    column: str
    instructions: str | None = None
    examples: list[tuple[str, Any]] = field(default_factory=list)
    # A value with less is marked for review.
    min_confidence: float | None = None

    @property
    def columns(self) -> list[str]:
        return [self.column]

    def stamp(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("instructions", "examples", "min_confidence")
        }

    def layout(self, has_pages: bool) -> Layout:
        own, least = self._own_layout(has_pages), self.min_confidence
        return own if least is None else FlaggingLayout(own, least)

    @abc.abstractmethod
    def _own_layout(self, has_pages: bool) -> Layout: ...

    @property
    @abc.abstractmethod
    def review_schema(self) -> JsonSchema:
        """What a person may correct a value to."""

    def source_in(self, fields: dict[str, Any]) -> str | None:
        with contextlib.suppress(RequestError):
            return self._document(fields).text
        return None

    def _document(self, fields: dict[str, Any]) -> Document:
        cell = fields.get(self.column)
        if is_missing(cell) or is_blank(cell):
            raise RequestError(f"The row's {self.column!r} is empty.")
        return cell if isinstance(cell, Document) else Document(as_text(cell))

    def of_row(self, abilities: Abilities, key: Any, fields: dict[str, Any]) -> Task[Results]:
        given = self._document(fields)
        document = yield from transcribed(abilities, given, without_thinking(None))
        results = yield from self._of_document(abilities, key, document)
        return results if document is given else results | {"transcript": document}

    @abc.abstractmethod
    def _of_document(self, abilities: Abilities, key: Any, document: Document) -> Task[Results]: ...

    def __getstate__(self) -> dict[str, Any]:
        # Ray pickles a task, and what it has compiled cannot travel.
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def _as_data(report: FieldReport) -> dict[str, Any]:
    """A report as JSON can hold it. An option may be the member of an Enum."""
    shares = report.probabilities or {}
    options = {pydantic_core.to_jsonable_python(option): shares[option] for option in shares}
    return dataclasses.asdict(dataclasses.replace(report, probabilities=options or None))


def output_of(results: Results, source: str | None) -> Output[Any]:
    """The output that a row's results were made of, without its tokens."""
    reports = {key: FieldReport(**each) for key, each in results.get("fields", {}).items()}
    given: Any = {name: results.get(name) for name in RESULT_TYPES}
    return Output(
        **given | {"text": given["text"] or ""}, token_ids=[], fields=reports, source=source
    )


@dataclass(frozen=True, kw_only=True)
class ExtractTask(ColumnTask):
    schema: JsonSchema
    sampling: dict[str, Any] = field(default_factory=dict)
    # The list that has a row for each of its items.
    each: str | None = None

    @cached_property
    def extraction(self) -> Extraction:
        return Extraction(self.schema, self.examples, self.instructions, sampling=self.sampling)

    @property
    def review_schema(self) -> JsonSchema:
        return self.schema

    def _own_layout(self, has_pages: bool) -> Layout:
        return RecordLayout(self.schema, self.each, has_pages)

    def stamp(self) -> dict[str, Any]:
        own = {"extract": self.column, "constraint": self.schema.identity(), "each": self.each}
        return {**own, **super().stamp(), **self.sampling}

    def set_up(self, abilities: Abilities) -> list[Task[None]]:
        return [self.extraction.readers.measure_priors(abilities)]

    def _of_document(self, abilities: Abilities, key: Any, document: Document) -> Task[Results]:
        seed = seed_of_row(self.sampling, key)
        output = yield from self.extraction.task(abilities, document, seed)
        results = {name: getattr(output, name) for name in RESULT_TYPES}
        if output.valid:
            number = functools.partial(exact_number, otherwise=str)
            results["value"] = json.loads(output.text, parse_float=number)
            results["fields"] = {key: _as_data(each) for key, each in output.fields.items()}
        return results


@dataclass(frozen=True, kw_only=True)
class ClassifyTask(ColumnTask):
    labels: Choice
    # The flag as it was given. The prior is corrected unless it is False.
    calibrate: bool | None = None

    @cached_property
    def _decider(self) -> Decider:
        options = [Option(label) for label in self.labels.values]
        question = which_label(options, self.instructions or "", self.examples)
        return Decider([question], is_corrected=self.calibrate is not False)

    @property
    def review_schema(self) -> JsonSchema:
        return JsonSchema({"enum": list(self.labels.values)})

    def _own_layout(self, has_pages: bool) -> Layout:
        return Layout({"label": str, "label_confidence": float})

    def stamp(self) -> dict[str, Any]:
        # Earlier releases recorded false where neither flag was given, and their batches resume.
        flags = {"calibrate": bool(self.calibrate), "no_calibrate": self.calibrate is False or None}
        return {"classify": self.column, "choice": self.labels.values, **flags, **super().stamp()}

    def set_up(self, abilities: Abilities) -> list[Task[None]]:
        return [] if self._has_learnt(abilities) else [self._decider.measure_priors(abilities)]

    def _has_learnt(self, abilities: Abilities) -> bool:
        """Whether the model is tuned or the examples are many, which takes `extract`'s own way."""
        # Only a prompt that all texts share has a prior to correct, or to leave.
        has_many = len(self.examples) > FEW_EXAMPLES and self.calibrate is None
        return abilities.tuning is not None or has_many

    @cached_property
    def _extraction(self) -> Extraction:
        return Extraction(self.review_schema, self.examples, self.instructions)

    def _decide(self, abilities: Abilities, text: str) -> Task[Decision]:
        if not self._has_learnt(abilities):
            return (yield from self._decider.decide(abilities, text))[0]
        output = yield from self._extraction.task(abilities, text)
        if not output.valid:
            raise RequestError(output.error)
        report = output.fields[""]
        return Decision(output.value, report.confidence, report.probabilities)

    def _of_document(self, abilities: Abilities, key: Any, document: Document) -> Task[Results]:
        label, confidence, probabilities = yield from self._decide(abilities, document.text)
        report = _as_data(FieldReport(confidence, probabilities=probabilities))
        results = {"label": label, "label_confidence": rounded(confidence), "fields": {"": report}}
        return results | {"text": label, "value": label, "valid": True, "finish_reason": "stop"}
