"""`evaluate`: extract from texts whose records are known, and score the result."""

import functools
import json
from decimal import Decimal
from typing import Any

from tokenrail.errors import RequestError
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.text_fields import record_shape
from tokenrail.models.base import Abilities
from tokenrail.tasks.driver import Call
from tokenrail.tasks.evaluation import Evaluation, Verdict
from tokenrail.tasks.examples import as_validated, checked_pairs
from tokenrail.tasks.extract import Extraction, extract_each
from tokenrail.tasks.findings import exact_number
from tokenrail.tasks.matching import Match, Matcher
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.results import Output
from tokenrail.types.tuning import digest_of_text


def evaluate(abilities: Abilities, cases: Any, record: Any, **options: Any) -> Call[Evaluation]:
    """`cases` are pairs of a text and its record. `options` are those of `Extraction`."""
    extraction = Extraction(record, **options)
    if not (pairs := checked_pairs(extraction.schema, cases, "Case")):
        raise RequestError("There are no cases. Give pairs of a text and its record.")
    outputs = yield from extract_each(abilities, extraction, [text for text, _ in pairs])
    seen = {digest_of_text(text) for text, _ in extraction.examples}
    seen.update(abilities.tuning.texts if abilities.tuning else ())
    also_examples = [
        at for at, each in enumerate(outputs) if digest_of_text(each.source or "") in seen
    ]
    return scored(extraction.schema, [record for _, record in pairs], outputs, also_examples)


def scored(
    schema: JsonSchema, expected: list[Any], outputs: list[Output[Any]], also_examples: list[int]
) -> Evaluation:
    """Score outputs against records that are JSON data. One that is not valid has no values."""
    root = root_of(schema)
    matcher, shape = Matcher(root), record_shape(root)
    verdicts = []
    for record, output in zip(expected, outputs, strict=True):
        matches = matcher.matches(record, found := _data_of(output))
        if output.valid and schema.is_of_type and _mistakes_in(matches):
            # The class may make one value of two spellings. The text's own have the pointers.
            validated = (as_validated(schema, each) for each in (record, found))
            matches = min(matches, matcher.matches(*validated), key=_mistakes_in)
        verdicts.append(Verdict(output, matches))
    return Evaluation(verdicts, list(shape.indices) if shape else [], also_examples)


def _mistakes_in(matches: list[Match]) -> int:
    return sum(not match.is_right for match in matches)


def _data_of(output: Output[Any]) -> Any:
    number = functools.partial(exact_number, otherwise=Decimal)
    return json.loads(output.text, parse_float=number) if output.valid else None
