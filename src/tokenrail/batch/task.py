"""What to do with each row: the part that all kinds of batch share, and answering a prompt."""

import abc
import collections
import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tokenrail.api.service import Service
from tokenrail.batch.layouts import RESULT_TYPES, Layout, Results
from tokenrail.batch.tables import Row
from tokenrail.chat.images import require_few
from tokenrail.documents.pictures import pictures_of
from tokenrail.errors import ConfigError, RequestError, Unsupported, reason_of
from tokenrail.models.base import Abilities
from tokenrail.tasks.driver import Task
from tokenrail.tasks.generate import as_asked, query_for
from tokenrail.types.constraints import KINDS, Choice, Constraint, JsonSchema
from tokenrail.types.document import Document
from tokenrail.types.sampling import derived_seed

_PLACEHOLDER = re.compile(r"\{\{\s*(\w[\w .-]*?)\s*\}\}|\{(\w[\w .-]*)\}")
_MOST_MODEL_FAILURES = 16


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def failed(reason: str) -> Results:
    return dict.fromkeys(RESULT_TYPES) | {"valid": False, "error": reason}


def as_text(cell: Any) -> str:
    if isinstance(cell, Document):
        return cell.text
    if isinstance(cell, bytes):
        # Impala, and Spark's `binaryFile`, store a text so.
        try:
            return cell.decode()
        except UnicodeError:
            raise RequestError("The row has binary data in place of a text.") from None
    is_data = isinstance(cell, dict | list)
    return json.dumps(cell, ensure_ascii=False, default=str) if is_data else str(cell)


def is_blank(cell: Any) -> bool:
    return not (as_text(cell).strip() or (isinstance(cell, Document) and cell.pictured))


def seed_of_row(sampling: dict[str, Any], key: Any) -> int | None:
    """A row's own seed, if the batch has one."""
    seed = sampling.get("seed")
    return seed if seed in (None, -1) else derived_seed(seed, key)


class BatchTask(abc.ABC):
    """One kind of batch."""

    @property
    @abc.abstractmethod
    def columns(self) -> list[str]:
        """The columns that the input must have."""

    def layout(self, has_pages: bool) -> Layout:
        """How the output shows the results."""
        return Layout()

    def source_in(self, fields: dict[str, Any]) -> str | None:
        """The text that a review shows for a row."""
        return None

    @abc.abstractmethod
    def stamp(self) -> dict[str, Any]:
        """All that decides the results, for the state file."""

    @abc.abstractmethod
    def of_row(self, abilities: Abilities, key: Any, fields: dict[str, Any]) -> Task[Results]:
        """The task that gives one row's results. Whatever it raises becomes that row's error."""

    def set_up(self, abilities: Abilities) -> list[Task[None]]:
        """The tasks to run before the first row. They only save work, so they may fail."""
        return []

    def run(
        self, service: Service, rows: Iterable[tuple[Any, Row]]
    ) -> Iterator[tuple[Row, Results]]:
        """Give each row with its results, in order. A row has a key, which its seed depends on."""
        list(service.outcomes(self.set_up(service.model.abilities)))
        started: collections.deque[Row] = collections.deque()

        def tasks() -> Iterator[Task[Results]]:
            for key, row in rows:
                started.append(row)
                yield self._unless_broken(service.model.abilities, key, row)

        # If the model has broken down, it is not these rows' fault, and a later run must do them.
        held: list[tuple[Row, Results]] = []
        with contextlib.closing(service.outcomes(tasks())) as outcomes:
            for results, error, failure in outcomes:
                results = failed(reason_of(error)) if error else results or {}
                held.append((started.popleft(), dict.fromkeys(RESULT_TYPES) | results))
                if failure is None:
                    yield from held
                    held = []
                elif isinstance(failure, ConfigError | Unsupported):
                    raise failure
                elif len(held) == _MOST_MODEL_FAILURES:
                    raise ConfigError(
                        f"The model failed on {len(held)} rows in a row, with "
                        f"{reason_of(failure).rstrip('.')}. Run the same command again once that "
                        "is mended."
                    ) from failure
        yield from held

    def _unless_broken(self, abilities: Abilities, key: Any, row: Row) -> Task[Results]:
        if row.error:
            raise RequestError(row.error)
        return (yield from self.of_row(abilities, key, row.fields))


@dataclass(frozen=True)
class PromptTask(BatchTask):
    """Answer a prompt that stands in a column, or that a template makes of several."""

    prompt_column: str = "prompt"
    # A text in which {name} stands for the row's cell of that name.
    template: str | None = None
    constraint: Constraint | None = None
    constraint_column: str | None = None
    raw: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self._prompt_columns, *filter(None, [self.constraint_column])]))

    @property
    def _prompt_columns(self) -> list[str]:
        if not self.template:
            return [self.prompt_column]
        return [double or single for double, single in _PLACEHOLDER.findall(self.template)]

    def stamp(self) -> dict[str, Any]:
        names = ("prompt_column", "template", "constraint_column", "raw")
        return {
            "constraint": self.constraint and self.constraint.identity(),
            **{name: getattr(self, name) for name in names},
            **self.sampling,
        }

    def of_row(self, abilities: Abilities, key: Any, fields: dict[str, Any]) -> Task[Results]:
        prompt = _with_pictures(self._prompt(fields), fields)
        prompt = as_asked(abilities, prompt, self.raw)
        constraint = self._constraint(fields)
        sampling = self.sampling | {"seed": seed_of_row(self.sampling, key)}
        (result,) = yield [query_for(prompt, constraint, sampling)]
        output = result.outputs[0]
        results = {name: getattr(output, name) for name in RESULT_TYPES}
        if not output.error:
            # Plain data, even where the constraint gives an instance or a member.
            is_json = isinstance(constraint, JsonSchema)
            results["value"] = json.loads(output.text) if is_json else output.text
        return results

    def _prompt(self, fields: dict[str, Any]) -> Any:
        def cell(name: str) -> Any:
            if is_missing(fields.get(name)):
                raise RequestError(f"The row has no {name!r}.")
            return fields[name]

        names = self._prompt_columns or [self.prompt_column]
        if all(is_blank(cell(name)) for name in names):
            raise RequestError(f"The row's {names[0]!r} is empty.")
        if not self.template:
            prompt = cell(self.prompt_column)
            return as_text(prompt) if isinstance(prompt, Document | bytes) else prompt
        return _PLACEHOLDER.sub(lambda match: as_text(cell(match[1] or match[2])), self.template)

    def _constraint(self, fields: dict[str, Any]) -> Constraint | None:
        given = fields.get(self.constraint_column) if self.constraint_column else None
        return self.constraint if is_missing(given) or given == "" else constraint_in(given)


def _with_pictures(prompt: Any, fields: dict[str, Any]) -> Any:
    """Show the model a document's image or its scanned pages, before the prompt."""
    for cell in fields.values():
        if isinstance(cell, Document) and cell.pictured:
            require_few(len(cell.scans))
            sources = pictures_of(cell.pictured, cell.scans) if cell.scans else [cell.pictured]
            images = [{"type": "image", "image": source} for source in sources]
            return [{"role": "user", "content": [*images, prompt.strip()]}]
    return prompt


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
