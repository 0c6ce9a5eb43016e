"""`extract`: read a record from each text or file, whole if that serves, and else in parts."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenrail.documents.images import is_pillow_image
from tokenrail.documents.pictures import document_of
from tokenrail.errors import ConstraintError, PromptTooLong, RequestError, TokenrailError, reason_of
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import recognizer_of, root_of
from tokenrail.models.base import Abilities
from tokenrail.tasks.driver import Call, Task
from tokenrail.tasks.example_quotes import warn_of_misquotes
from tokenrail.tasks.examples import checked_examples, schema_of_record
from tokenrail.tasks.findings import Place
from tokenrail.tasks.inputs import listed, without_thinking
from tokenrail.tasks.merge import merged
from tokenrail.tasks.parts import (
    SHORTEST_SPLIT,
    Part,
    is_stated,
    part_size,
    read_in_parts,
    spans_of_parts,
)
from tokenrail.tasks.readers import Readers
from tokenrail.tasks.record import loosened, output_of_text, top_fields
from tokenrail.tasks.run_off import run_offs
from tokenrail.tasks.splitting import size_of
from tokenrail.tasks.transcribe import transcribed
from tokenrail.tasks.tuned import TunedReader
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.document import Document
from tokenrail.types.messages import Message
from tokenrail.types.query import Query
from tokenrail.types.results import Output, Span
from tokenrail.types.sampling import DEFAULT_MAX_TOKENS, SamplingParams

# A text is still read whole if it is only so much longer than a part.
_SLACK = 1.5
# A token is taken to have fewer bytes than this on average, so a longer text is not even tried.
_MOST_BYTES_PER_TOKEN = 16


def extract(
    abilities: Abilities, texts: Any, record: Any, **options: Any
) -> Call[list[Output[Any]]]:
    """One output for each text. `options` are those of `Extraction`."""
    extraction = Extraction(record, **options)
    return (yield from extract_each(abilities, extraction, _texts(texts)))


def extract_each(
    abilities: Abilities, extraction: "Extraction", texts: list[Any]
) -> Call[list[Output[Any]]]:
    """One output for each text or path."""
    if extraction.readers.has_priors(abilities) and len(texts) > 1:
        are_texts = all(isinstance(text, str) for text in texts)
        yield [extraction.readers.measure_priors(abilities, map(len, texts) if are_texts else ())]
    outcomes = yield [extraction.task(abilities, text) for text in texts]
    return [_failed(each.error) if each.error else each.unwrap() for each in outcomes]


def _texts(given: Any) -> list[Any]:
    texts = listed(given, "texts")
    # A column of a table has None or NaN where a cell is empty, which is that row's fault alone.
    if hasattr(given, "dtype") or hasattr(given, "type"):
        texts = ["" if _is_missing(text) else text for text in texts]
    for number, text in enumerate(texts, 1):
        if not (isinstance(text, str | os.PathLike | Document) or is_pillow_image(text)):
            raise RequestError(
                f"Text {number} is a {type(text).__name__}. Give strings, or a Path for a file."
            )
    return [Path(text) if isinstance(text, os.PathLike) else text for text in texts]


def _is_missing(cell: Any) -> bool:
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return cell is None or is_nan or type(cell).__name__ == "NAType"


def _failed(error: Exception) -> Output[Any]:
    reason = reason_of(error).rstrip(".")
    if isinstance(error, PromptTooLong):
        reason = (
            f"the prompt is too long: with the fields, the examples and the shortest part of the "
            f"text it has {error.count} tokens, and the context (max_seq_len) holds "
            f"{error.context} with the output; give fewer or shorter examples, or use a model "
            "with a longer context"
        )
    return Output("", [], "error", valid=False, error=reason)


class Extraction:
    """What is the same for all the texts of one call. Bad input raises when it is made."""

    def __init__(
        self,
        record: Any,
        examples: Any = None,
        instructions: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        given = {name: value for name, value in (sampling or {}).items() if value is not None}
        self._params = SamplingParams(**{"temperature": 0, **given})
        if self._params.n > 1:
            raise RequestError("extract gives one output for each text. Leave n out.")
        self.schema = schema_of_record(record)
        self.examples = checked_examples(self.schema, examples)
        warn_of_misquotes(self.schema, self.examples)
        self._template_options = chat_template_kwargs
        if not self._params.thinking_budget:
            self._template_options = without_thinking(chat_template_kwargs)
        self.readers = Readers(
            self.schema, self.examples, instructions, self._params, self._template_options
        )
        fields = top_fields(self.schema)
        stated = {field.name for field in fields if is_stated(field)}
        self._is_stated = len(stated) == len(fields) > 0
        # The class's own validators judge only the merged record.
        self._part_schema = loosened(self.schema, stated).replace(keeps_data=True)

    def task(
        self, abilities: Abilities, given: str | Path | Document, seed: int | None = None
    ) -> Task[Output[Any]]:
        """Extract from one text. `seed` takes the place of the call's own."""
        try:
            document = document_of(given, abilities.sees)
            document = yield from transcribed(abilities, document, self._template_options)
        except TokenrailError as error:
            return _failed(error)
        params = self._params if seed is None else self._params.model_copy(update={"seed": seed})
        try:
            output = yield from self._of_text(abilities, document.text, params)
        except TokenrailError as error:
            output = _failed(error)
        output.source = document.text
        for pointer, report in output.fields.items():
            span = report.span or next(iter(report.spans), None)
            if span and (page := document.page_at(span[0])):
                output.fields[pointer] = dataclasses.replace(report, page=page)
        return output

    def _of_text(
        self, abilities: Abilities, text: str, params: SamplingParams
    ) -> Task[Output[Any]]:
        if not text.strip():
            raise RequestError("the text is empty")
        known: dict[Any, Any] = {}

        def read(span: Span, schema: JsonSchema = self._part_schema) -> Task[Output[Any]]:
            part = text[slice(*span)]
            reader = self.readers.for_text(abilities, part)
            query = self._query(abilities, reader.messages_about(part), part, schema, params)
            return reader.read(Place(abilities, query, text, known))

        def ask(name: str, passages: str) -> Task[Any]:
            reader = self.readers.for_text(abilities, passages)
            if isinstance(reader, TunedReader):
                # It has learnt to write whole records, and its confidences are calibrated.
                return None
            messages = reader.messages_about(passages)
            query = self._query(abilities, messages, passages, self._part_schema, params)
            return (yield from reader.find_alone(Place(abilities, query, text, known), name))

        if self._is_read_whole(abilities, text):
            try:
                return (yield from read((0, len(text)), self.schema))
            except PromptTooLong:
                if size_of(text) <= SHORTEST_SPLIT:
                    raise
        parts = yield from read_in_parts(read, text, part_size(abilities))
        source, winners = Source.of(text), (yield from run_offs(ask, text, parts))
        record, reports = merged(parts, root_of(self.schema), source, winners)
        # Each quote was checked against its own part, so no source is needed.
        judge = recognizer_of(self.schema)
        if problem := judge.problem(record):
            # This raises if a required quote has no text anywhere.
            recognizer_of(self.schema, source)
            # No part gave something that is required, so the first must, if it can.
            end = parts[1].start if len(parts) > 1 else len(text)
            with contextlib.suppress(ConstraintError):
                first = yield from read((0, end), self.schema.replace(keeps_data=True))
                parts = [Part(0, first), *parts] if first.valid else parts
                record, reports = merged(parts, root_of(self.schema), source, winners)
                problem = judge.problem(record)
        if problem:
            error = f"the parts of the text give no valid record together: {problem}"
            return Output(record, [], "stop", valid=False, error=error)
        return output_of_text(self.schema, record, reports)

    def _is_read_whole(self, abilities: Abilities, text: str) -> bool:
        size = size_of(text)
        may_fit = size < _MOST_BYTES_PER_TOKEN * (abilities.context or math.inf)
        return size <= part_size(abilities) * _SLACK or (may_fit and not self._is_stated)

    def queries_about(
        self, abilities: Abilities, reader: TunedReader, text: str, size: int | None
    ) -> list[Query]:
        """A tuned model's first query about the text, or about each of its parts.

        `size` is the parts' bytes, for a text that has proved too long.
        """
        if size is None and self._is_read_whole(abilities, text):
            parts, schema = [text], self.schema
        else:
            spans = spans_of_parts(text, size or part_size(abilities))
            parts, schema = [text[slice(*span)] for span in spans], self._part_schema
        return [
            self._query(abilities, reader.messages_about(part), part, schema, self._params)
            for part in parts
        ]

    def _query(
        self,
        abilities: Abilities,
        messages: list[Message],
        text: str,
        schema: JsonSchema,
        params: SamplingParams,
    ) -> Query:
        room = min(params.max_tokens or DEFAULT_MAX_TOKENS, (abilities.context or 0) // 4)
        return Query(
            messages,
            is_chat=True,
            constraint=schema,
            sampling=params,
            chat_template_kwargs=self._template_options,
            source=text,
            is_from_task=True,
            least_room=room if size_of(text) > SHORTEST_SPLIT else 0,
        )
