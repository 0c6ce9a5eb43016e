"""A dataset in TensorRT-LLM's JSON Lines form, with an optional constraint on each line."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

from tokenrail.batch.readers import read_rows
from tokenrail.batch.task import constraint_in
from tokenrail.engine.request import Request
from tokenrail.errors import ConfigError, TokenrailError
from tokenrail.models.local.requests import RequestBuilder
from tokenrail.types.sampling import SamplingParams

_KIND_FIELDS = {
    "schema": "json",
    "json_schema": "json",
    "regex": "regex",
    "choice": "choice",
    "grammar": "grammar",
}
_PROMPT_FIELDS = ("input_ids", "logits", "prompt", "messages")
_OTHER_FIELDS = ("task_id", "output_tokens", "constraint", "expected")


def read_lines(path: Path, count: int) -> list[dict[str, Any]]:
    """The first `count` requests, or all for 0."""
    rows = list(itertools.islice(read_rows(path, [], "jsonl"), count or None))
    for number, (fields, error) in enumerate(rows, 1):
        unknown = sorted(fields.keys() - {*_KIND_FIELDS, *_PROMPT_FIELDS, *_OTHER_FIELDS})
        if error or unknown or all(fields.get(name) is None for name in _PROMPT_FIELDS):
            problem = error or (
                f"{unknown[0]!r} is not a field." if unknown else "It has no prompt or input_ids."
            )
            raise ConfigError(
                f"Request {number} of {path}: {problem} docs/cli.md describes the form."
            )
    if not rows:
        raise ConfigError(f"{path} has no requests. Write one JSON object on each line.")
    return [row.fields for row in rows]


def build_requests(lines: list[dict[str, Any]], requests: RequestBuilder) -> list[Request]:
    built = []
    for number, fields in enumerate(lines, 1):
        try:
            built.append(_request(fields, requests))
        except TokenrailError as error:
            raise ConfigError(f"Request {number} of the dataset: {error}") from None
    return built


def _request(fields: dict[str, Any], requests: RequestBuilder) -> Request:
    named = [
        {kind: fields[name]} for name, kind in _KIND_FIELDS.items() if fields.get(name) is not None
    ]
    given = named[0] if named else fields.get("constraint")
    constraint = None if given is None else constraint_in(given)
    params = SamplingParams(temperature=0, max_tokens=fields.get("output_tokens"))
    name = next(name for name in _PROMPT_FIELDS if fields.get(name) is not None)
    request = (requests.of_chat if name == "messages" else requests.of_prompt)(
        fields[name], constraint, params
    )
    # As in TensorRT-LLM, a free request writes exactly `output_tokens`.
    is_fixed = constraint is None and "output_tokens" in fields
    return dataclasses.replace(request, stop_ids=frozenset()) if is_fixed else request
