"""Labels on a served model, which cannot score them."""

import math
from typing import Literal

import pytest

from tests.models.mock_server import completion, error

ANSWER = '{"value": "top up"}'
LABELS = Literal["fee", "top_up"]


def test_the_label_is_written_and_has_the_confidence_of_its_logprobs(served):
    tokens = [('{"value": "', 0.0), ("top", math.log(0.8)), (' up"}', 0.0)]
    server, llm = served([completion(ANSWER, tokens)])
    first, _ = llm.extract(["Add money", "More"], LABELS)
    assert (first.value, first.fields[""].probabilities) == ("top_up", None)
    assert first.fields[""].confidence == pytest.approx(0.8) and len(server.bodies) == 2


@pytest.mark.parametrize("refuses", [True, False])
def test_without_logprobs_it_has_no_confidence(served, refuses):
    def script(body):
        if refuses and body.get("logprobs"):
            return error(400, "logprobs is not supported", param="logprobs")
        return completion(ANSWER)

    (output,) = served(script)[1].extract("Add money", LABELS)
    assert (output.value, output.fields[""].confidence) == ("top_up", None)


def test_an_answer_that_is_no_label_fails_alone(served):
    _, llm = served(lambda body: completion("Who knows" if "Hm" in str(body) else ANSWER))
    bad, good = llm.extract(["Hm", "Add money"], LABELS)
    assert (bad.valid, bad.value, good.value) == (False, None, "top_up")
