"""/v1/decisions, through the official client."""

import openai
import pytest

from tests.support import SMOL

TOPICS = [{"value": "weather forecast"}, {"value": "table booking"}]
TOPIC = {"type": "choice", "instructions": "What is it about?", "choices": TOPICS}
CLAIM = {"type": "predicate", "instructions": "It is polite."}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


@pytest.fixture
def decide(tiny_server, tiny_folder):
    with openai.OpenAI(base_url=f"{tiny_server.url}/v1", api_key="none", max_retries=0) as client:
        given = {"model": tiny_folder, "input": "Hello", "questions": [CLAIM]}
        yield lambda **fields: client.decisions.create(**given | fields)


def test_a_small_model_chooses_rightly(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        rain, table = (
            client.decisions.create(model=SMOL, input=text, questions=[TOPIC]).answers[0]
            for text in ["Will it rain today?", "Book a table for two"]
        )
    assert (rain.choice, table.choice) == ("weather forecast", "table booking")


def test_each_kind_of_question_is_answered_in_order(decide, tiny_server, tiny):
    values, labels = [True, "true", "no"], ["low", "middle", "high"]
    questions = [
        CLAIM | {"name": "polite"},
        TOPIC | {"choices": [{"value": value, "description": "So"} for value in values]},
        {"type": "score", "instructions": "How urgent?", "levels": [{"label": x} for x in labels]},
    ]
    done = tiny_server.metric("tokenrail_outputs_total")
    decision = decide(questions=questions, prompt_cache_key="a", safety_identifier="b")
    openai.types.Decision.model_validate(decision.to_dict(), strict=True)
    claim, choice, score = decision.answers
    (output,) = tiny.extract("Hello", bool, instructions=CLAIM["instructions"])
    assert claim.probability == pytest.approx(output.fields[""].probabilities[True], abs=1e-4)
    assert (claim.name, choice.name) == ("polite", None)
    assert [each.value for each in choice.probabilities] == values
    best = max(choice.probabilities, key=lambda each: each.probability)
    assert (choice.choice, choice.confidence) == (best.value, best.probability)
    assert [(each.value, each.label) for each in score.probabilities] == list(enumerate(labels))
    _, middle, high = shares = [each.probability for each in score.probabilities]
    assert (sum(shares), score.score) == pytest.approx((1, middle + 2 * high))
    assert decision.usage.total_tokens == decision.usage.input_tokens > 30
    assert tiny_server.metric("tokenrail_outputs_total") > done


def test_a_conversation_is_read_as_its_transcript(decide):
    parts = [{"type": "input_text", "text": "Hi"}, {"type": "input_json", "data": {"a": ["é"]}}]
    said = [{"type": "output_text", "text": "Well"}, {"type": "refusal", "refusal": "No"}]
    items = [
        {"role": "developer", "content": "Be kind"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": said, "phase": "commentary"},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}", "namespace": "n"},
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "x"},
        {"type": "function_call_output", "call_id": "1", "output": parts[:1]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "y"},
    ]
    transcript = (
        'developer: Be kind|user: Hi|{"a": ["é"]}|assistant: Well|No|assistant calls n.f: {}|'
        "assistant calls g: x|n.f returns: Hi|g returns: y"
    )
    in_parts = CLAIM | {"instructions": [{"type": "input_text", "text": CLAIM["instructions"]}]}
    (found,) = decide(input=items, questions=[in_parts]).answers
    (expected,) = decide(input=transcript.replace("|", "\n\n")).answers
    assert found.probability == pytest.approx(expected.probability, abs=1e-5)
    assert decide(input=[{"role": "user", "content": "Hello"}]).usage == decide().usage


def test_a_question_that_cannot_be_asked_is_refused_alone(decide):
    long = CLAIM | {"name": "long", "instructions": "word " * 400}
    refusal, answer = decide(questions=[long, CLAIM]).answers
    assert (refusal.type, refusal.name, answer.type) == ("refusal", "long", "predicate")
    assert "max_seq_len" in refusal.error


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "other"}, 404, "not served here"),
        ({"input": " "}, 400, "input is empty"),
        ({"input": "word " * 400}, 400, "max_seq_len"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, 400, "content.0 .*input_image"),
        ({"input": [{"role": "user", "content": [5]}]}, 400, "input.0.content must"),
        ({"input": [{"role": "tool", "content": "x"}]}, 400, "input.0.role"),
        ({"input": [{"type": "reasoning"}]}, 400, "input.0 is of type 'reasoning'"),
        ({"input": [{"type": "function_call_output", "call_id": "1"}]}, 400, "no earlier call"),
        ({"questions": [CLAIM | {"instructions": [IMAGE]}]}, 400, "instructions.0 .*input_image"),
        ({"questions": [CLAIM | {"instructions": ""}]}, 400, "instructions is empty"),
        ({"questions": [TOPIC | {"choices": TOPICS * 2}]}, 400, "choices has the same one twice"),
        ({"questions": [TOPIC | {"choices": TOPICS[:1]}]}, 400, "at least 2"),
        ({"questions": []}, 400, "at least 1"),
        ({"questions": [CLAIM] * 101}, 429, "--max-queue"),
        ({"extra_body": {"temperature": 1}}, 400, "temperature"),
    ],
)
def test_bad_input_is_refused_by_name(decide, fields, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        decide(**fields)
    assert caught.value.status_code == status
