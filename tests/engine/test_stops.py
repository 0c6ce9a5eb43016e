import pytest

from tests.support import model_that_wishes
from tokenrail import LLM

WISH = "Bern.\n<|im_start|>user\nAnd of Peru?"
ASK = [{"role": "user", "content": "Go."}]


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_start|>", "Bern.\n"),
        ("\n<|im_start|>user", "Bern."),
        ("rn.\n<|im_start|>us", "Be"),
        ("<|im_start|>assistant", "Bern.\nuser\nAnd of Peru?"),
        ("?<|im_end|>", "Bern.\nuser\nAnd of Peru"),
        # A part of a control token's name is not that token, and the token hides no text.
        ("start", "Bern.\nuser\nAnd of Peru?"),
        ("\nuser", "Bern."),
    ],
)
def test_a_stop_string_may_spell_a_control_token(stop, text, tokenizer):
    llm = LLM(model_that_wishes(WISH, tokenizer), tokenizer=tokenizer)
    pieces = list(llm.stream(ASK, stop=[stop, "never"], temperature=0, max_tokens=40))
    assert "".join(piece.text for piece in pieces) == pieces[-1].output.text == text
    assert pieces[-1].output.finish_reason == "stop"
