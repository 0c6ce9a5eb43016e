"""Extract from or classify the documents in one column, with a column for each field."""

import itertools
import json
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from tokenrail.batch.task import RESULT_COLUMNS, BatchTask, Results, as_text, seed_of_row
from tokenrail.errors import RequestError
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.options import Option
from tokenrail.grammar.schema.text_fields import record_shape
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.models.base import Abilities
from tokenrail.pacing import cached_property
from tokenrail.tasks.decide import Decider
from tokenrail.tasks.driver import Task
from tokenrail.tasks.extract import Extraction
from tokenrail.tasks.questions import which_label
from tokenrail.types.constraints import Choice, JsonSchema

_CONFIDENCE_PLACES = 4
# It lists the values that the budget cut or filled in.
_DOUBTS = "cut_or_filled"


@dataclass(frozen=True, kw_only=True)
class ColumnTask(BatchTask):
    """A batch in which tokenrail writes the prompt, around the text of one column."""

    column: str
    instructions: str | None = None
    examples: list[tuple[str, Any]] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        return [self.column]

    def stamp(self) -> dict[str, Any]:
        return {"instructions": self.instructions, "examples": self.examples}

    def _text(self, fields: dict[str, Any]) -> str:
        cell = fields.get(self.column)
        if cell is None or not as_text(cell).strip():
            raise RequestError(f"The row's {self.column!r} is empty.")
        return as_text(cell)

    def __getstate__(self) -> dict[str, Any]:
        # Ray pickles a task, and what it has compiled cannot travel.
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def _number(text: str) -> float | str:
    """Read a JSON number. It stays text if a float would lose some of its digits."""
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else text


def _rounded(confidence: float | None) -> float | None:
    return None if confidence is None else round(confidence, _CONFIDENCE_PLACES)


@dataclass(frozen=True, kw_only=True)
class ExtractTask(ColumnTask):
    schema: JsonSchema
    sampling: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def extraction(self) -> Extraction:
        return Extraction(self.schema, self.examples, self.instructions, sampling=self.sampling)

    @cached_property
    def _field_columns(self) -> dict[str, str]:
        """Each field's column. A field that has a result's name gets a prefix."""
        shape = record_shape(root_of(self.schema.for_generation()))
        names = shape.names if shape else []
        taken = {*RESULT_COLUMNS, _DOUBTS, *(f"{name}_confidence" for name in names)}
        return {name: f"field_{name}" if name in taken else name for name in names}

    @property
    def result_columns(self) -> list[str]:
        pairs = [(name, f"{name}_confidence") for name in self._field_columns.values()]
        return [*itertools.chain(*pairs), _DOUBTS, *RESULT_COLUMNS]

    def stamp(self) -> dict[str, Any]:
        schema = self.schema.identity()
        return {"extract": self.column, "constraint": schema, **super().stamp(), **self.sampling}

    def set_up(self, abilities: Abilities) -> list[Task[None]]:
        return [self.extraction.measure_priors(abilities)]

    def of_row(self, abilities: Abilities, key: Any, fields: dict[str, Any]) -> Task[Results]:
        text, seed = self._text(fields), seed_of_row(self.sampling, key)
        output = yield from self.extraction.task(abilities, text, seed)
        results = {name: getattr(output, name) for name in RESULT_COLUMNS}
        if not output.valid:
            return results
        results["value"] = record = json.loads(output.text, parse_float=_number)
        for name, column in self._field_columns.items():
            if report := output.fields.get(pointer_of([name])[1:]):
                results[column] = record[name]
                results[f"{column}_confidence"] = _rounded(report.confidence)
        doubts = [
            key[1:] or "(record)" for key, each in output.fields.items() if each.origin != "model"
        ]
        return results | {_DOUBTS: ", ".join(doubts) or None}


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
    def result_columns(self) -> list[str]:
        return ["label", "label_confidence", *RESULT_COLUMNS]

    def stamp(self) -> dict[str, Any]:
        # Earlier releases recorded false where neither flag was given, and their batches resume.
        flags = {"calibrate": bool(self.calibrate), "no_calibrate": self.calibrate is False or None}
        return {"classify": self.column, "choice": self.labels.values, **flags, **super().stamp()}

    def set_up(self, abilities: Abilities) -> list[Task[None]]:
        return [self._decider.measure_priors(abilities)]

    def of_row(self, abilities: Abilities, key: Any, fields: dict[str, Any]) -> Task[Results]:
        ((label, confidence, _),) = yield from self._decider.decide(abilities, self._text(fields))
        results = {"label": label, "label_confidence": _rounded(confidence)}
        return results | {"text": label, "value": label, "valid": True, "finish_reason": "stop"}
