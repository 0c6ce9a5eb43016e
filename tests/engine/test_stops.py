import queue

import pytest

from tests.support import SMOL, model_that_wishes
from tokenrail import LLM
from tokenrail.models.local.requests import RequestBuilder
from tokenrail.types.sampling import SamplingParams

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
    assert not any(piece.stop_string for piece in pieces[:-1])
    assert pieces[-1].stop_string == (None if text.endswith("Peru?") else stop)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_last_piece_names_the_stop_string_that_ended_the_answer(is_streamed, tokenizer):
    template = "{{ messages[0].content }}assistant\n{{ '' }}{# </think> #}"
    model = model_that_wishes("<think>Bern, Lima.</think>It is Lima, not Bern.", tokenizer)
    llm = LLM(model, tokenizer=SMOL, chat_template=template)
    params = SamplingParams(stop=["Bern", "ma", "Lima"], temperature=0, max_tokens=40)
    requests = RequestBuilder(llm.tokenizer, len(tokenizer), 100, "auto", True)
    pieces = queue.SimpleQueue()
    llm._engine.submit([requests.of_chat(ASK, None, params)], pieces.put, is_streamed, None)
    while not (last := pieces.get(timeout=60)).output:
        pass
    assert (last.output.reasoning, last.output.text) == ("Bern, Lima.", "It is ")
    assert last.stop_string == "Lima"
