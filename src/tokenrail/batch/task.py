"""What to do with each row."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tokenrail.api.llm import LLM
from tokenrail.api.one_call import as_asked
from tokenrail.batch.readers import Row
from tokenrail.engine.request import Request
from tokenrail.errors import RequestError, TokenrailError
from tokenrail.sampling.draws import seed_for
from tokenrail.tokenizer.messages import is_chat
from tokenrail.types.constraints import Choice, Constraint, Grammar, JsonSchema, Regex
from tokenrail.types.sampling import SamplingParams

RESULT_COLUMNS = ("text", "value", "valid", "error", "finish_reason")
_PLACEHOLDER = re.compile(r"\{\{\s*(\w[\w .-]*?)\s*\}\}|\{(\w[\w .-]*)\}")
_KINDS = {"json": JsonSchema, "regex": Regex, "choice": Choice, "grammar": Grammar}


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

    def run(
        self, llm: LLM, rows: Iterable[tuple[Any, Row]]
    ) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Each row with its results, in order. A row comes with a key that its seed depends on."""
        waiting: dict[int, Row] = {}
        finished: dict[int, dict[str, Any]] = {}
        places: dict[int, tuple[int, Request]] = {}

        def requests() -> Iterator[Request]:
            number = 0
            for place, (key, row) in enumerate(rows):
                waiting[place] = row
                try:
                    request = self._request(llm, key, row)
                except TokenrailError as error:
                    finished[place] = dict.fromkeys(RESULT_COLUMNS) | {
                        "valid": False,
                        "error": str(error),
                    }
                else:
                    places[number], number = (place, request), number + 1
                    yield request

        def in_order() -> Iterator[tuple[Row, dict[str, Any]]]:
            while waiting and (place := next(iter(waiting))) in finished:
                yield waiting.pop(place), finished.pop(place)

        for number, _, output in llm._outputs(requests()):
            result = {name: getattr(output, name) for name in RESULT_COLUMNS}
            place, request = places.pop(number)
            if not output.error:
                # Plain data, even where the constraint gives an instance or a member.
                is_json = isinstance(request.reply.constraint, JsonSchema)
                result["value"] = json.loads(output.text) if is_json else output.text
            finished[place] = result
            yield from in_order()
        yield from in_order()

    def _request(self, llm: LLM, key: Any, row: Row) -> Request:
        if row.error:
            raise RequestError(row.error)
        seed = self.sampling.get("seed")
        options: dict[str, Any] = {"seed": None if seed is None else seed_for(seed, key)}
        params = SamplingParams(**self.sampling | options)
        prompt = as_asked(llm, self._prompt(row.fields), self.raw)
        build = llm._requests.of_chat if is_chat(prompt) else llm._requests.of_prompt
        return build(prompt, self._constraint(row.fields), params)

    def _prompt(self, fields: dict[str, Any]) -> Any:
        def cell(name: str) -> Any:
            if fields.get(name) is None:
                raise RequestError(f"The row has no {name!r}.")
            return fields[name]

        def text(match: re.Match[str]) -> str:
            value = cell(match[1] or match[2])
            return (
                json.dumps(value, ensure_ascii=False, default=str)
                if isinstance(value, dict | list)
                else str(value)
            )

        return _PLACEHOLDER.sub(text, self.template) if self.template else cell(self.prompt_column)

    def _constraint(self, fields: dict[str, Any]) -> Constraint | None:
        given = fields.get(self.constraint_column or "") if self.constraint_column else None
        return self.constraint if given is None or given == "" else constraint_in(given)


def constraint_in(cell: Any) -> Constraint:
    """A JSON Schema, a list of choices, or one of {"json", "regex", "choice", "grammar": ...}."""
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
        if len(present) == 1 and present[0] in _KINDS:
            return _KINDS[present[0]](cell[present[0]])
    return JsonSchema(cell)
