"""The engine's request for a `Probe`: one string, which ends once more would change nothing."""

from tokenrail.engine.request import Request
from tokenrail.models.base import Answer
from tokenrail.models.local.requests import RequestBuilder
from tokenrail.models.probes import ProbedField
from tokenrail.types.query import Probe, Query
from tokenrail.types.results import Output, Result


def probe_request(
    builder: RequestBuilder, query: Query, goal: Probe, prompt: list[int], beginning: str
) -> Request | Answer:
    """Build the request, or give the answer if there is nothing that the model could write.

    `prompt` ends where the answer begins, and `beginning` comes after it.
    """
    field = ProbedField(query, goal)
    if field.recognizer is None:
        return Answer(Result(prompt, [Output("", [], "stop", logprobs=[])]))
    return builder.of_probe(prompt, beginning, field.recognizer, query.sampling, field.is_over)
