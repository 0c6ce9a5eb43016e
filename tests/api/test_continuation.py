"""`continue_final_message` under a constraint."""

import pydantic
import pytest

from tests.support import model_that_wishes
from tokenrail import LLM, Choice, Regex, RequestError


class Count(pydantic.BaseModel, extra="forbid"):
    n: int
    tags: set[str] = set()


def continued(begun, rest, constraint, tokenizer, **options):
    llm = LLM(model_that_wishes(begun + rest, tokenizer), tokenizer=tokenizer)
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": begun}]
    options |= {"chat_template_kwargs": {"continue_final_message": True}, "temperature": 0}
    pieces = list(llm.stream(messages, constraint=constraint, jump_forward=False, **options))
    assert "".join(piece.text for piece in pieces) == pieces[-1].output.text
    return pieces[-1].output


@pytest.mark.parametrize(
    ("begun", "rest", "constraint", "value"),
    [
        ('{"n":', " 42}", Count, Count(n=42)),
        ("{", '"n": 42}', Count, Count(n=42)),
        ('{"n": 4', "2}", Count, Count(n=42)),
        ('{"n":4', '2,"tags":[]}', Count, Count(n=42)),
        ('{ "n" :', " 42 }", Count, Count(n=42)),
        ('{"n": 1, "tags": ["é', '"]}', Count, Count(n=1, tags={"é"})),
        ('See [1].\n```json\n{"n":', " 42}", Count, Count(n=42)),
        ("Here it is:", '{"n": 42}', Count, Count(n=42)),
        ('{"n": 42}', "", Count, Count(n=42)),
        ("New", " York", Choice(["New York", "Oslo"]), "New York"),
        ("19", "89", Regex(r"\d{4}"), "1989"),
        ("In ", "1989", Regex(r"\d{4}"), "1989"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_output_goes_on_from_the_message(begun, rest, constraint, value, tokenizer):
    output = continued(begun, rest, constraint, tokenizer, max_tokens=40)
    assert (output.text, output.valid, output.value) == (rest, True, value)


def test_only_what_is_left_needs_room(tokenizer):
    output = continued('{"n": 1, "tags": ["a', ' b c d e f"]}', Count, tokenizer, max_tokens=3)
    assert output.valid and output.value.n == 1 and len(output.token_ids) <= 3


def test_json_that_the_schema_forbids_is_refused(tokenizer):
    with pytest.raises(RequestError, match="position 8: 'x' cannot come here"):
        continued('Sure: {"x": {"n":', "", Count, tokenizer)
