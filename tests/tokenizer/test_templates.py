"""Real chat templates: what each writes itself is the oracle for what is derived from it."""

import json

import pytest

from tests.cursor.walks import draw, uniformly
from tests.support import allowed_tokens, needs_shared
from tests.tokenizer.templates import (
    CALLS,
    QUESTION,
    TEMPLATES,
    TOOLS,
    ControlTokenizer,
    has_syntax,
    loaded,
    own_reply,
    request_for,
)
from tokenrail import RequestError
from tokenrail.chat.pieces import is_marker, pieces
from tokenrail.models.local.requests import ChatOptions, RequestBuilder
from tokenrail.reply.calls import calls_so_far
from tokenrail.reply.splitter import Splitter
from tokenrail.types.sampling import SamplingParams


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_templates_own_calls_walk_and_parse_back(path):
    if not has_syntax(path):
        pytest.skip("the template writes no calls that can be read")
    request = request_for(path, enable_thinking=True)
    reply = request.reply
    calls = CALLS[: 1 + reply.syntax.is_parallel]
    text, thought = own_reply(path, request, "", calls)
    # The last markers end the turn, and this tokenizer does not know them as stop tokens.
    fault = request.compiled.recognizer.first_fault(text)
    text = text[: fault[0]] if fault else text
    assert request.compiled.recognizer.first_fault(text) is None, fault
    parts = reply.split(text)
    assert [(call.name, call.arguments) for call in parts.calls] == calls
    assert (parts.content, parts.reasoning or "") == ("", thought)
    splitter = Splitter(reply)
    for character in text:
        splitter.feed(character)
    assert splitter.take() == (thought, "")
    whole = calls_so_far(reply, splitter.calls)
    assert [(name, json.loads(arguments)) for name, arguments in whole] == calls
    for end in range(len(splitter.calls)):
        for begun, final in zip(calls_so_far(reply, splitter.calls[:end]), whole, strict=False):
            assert begun[0] == final[0] and final[1].startswith(begun[1]), splitter.calls[:end]


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_random_call_can_be_sent_back(path):
    tokenizer = loaded(path)[0]
    try:
        request = request_for(path, choice="required")
    except RequestError as error:
        assert tokenizer.family.syntax is None and "never forced" in str(error)
        return
    for seed in range(2):
        budget = request.compiled.fewest_tokens() + 60
        text = draw(request.compiled.matcher(budget), tokenizer, uniformly, seed, budget, probes=1)
        assert request.reply.problem(text) is None
    call = request.reply.split(text).calls[0].to_openai() | {"id": "call_from_a_client"}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Platform 7"}
    answer = {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Hm."}
    rules = [{"role": "developer", "content": "Be polite."}]
    prompt = bytes(request_for(path, [*rules, *QUESTION, answer, result]).prompt).decode()
    assert all(text in prompt for text in ("Platform 7", "Be polite.", "find_train", "seats"))


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_templates_own_calls_walk_in_control_tokens(path):
    if not has_syntax(path):
        pytest.skip("the template writes no calls that can be read")
    plain = request_for(path, enable_thinking=True)
    text, _ = own_reply(path, plain, "", CALLS[:1])
    fault = plain.compiled.recognizer.first_fault(text)
    text = text[: fault[0]] if fault else text
    markers = {piece for piece in pieces(text) if is_marker(piece) and "find" not in piece}
    tokenizer = ControlTokenizer(path.read_text(), sorted(markers - {"<to>", "</to>"}))
    chat = ChatOptions(TOOLS, "auto", True, {"enable_thinking": True})
    requests = RequestBuilder(tokenizer, len(tokenizer), 100_000, "auto", True)
    request = requests.of_chat(QUESTION, None, SamplingParams(max_tokens=600), chat)
    matcher = request.compiled.matcher()
    for token in [*tokenizer.encode(text), 256]:
        assert token in allowed_tokens(matcher, tokenizer), tokenizer.decode([token])
        assert matcher.accept(token)


@needs_shared
def test_nine_in_ten_templates_that_write_calls_are_read():
    writing = [path for path in TEMPLATES if loaded(path)[0].family.shows_calls]
    assert len(writing) >= 39 and sum(map(has_syntax, writing)) >= 0.9 * len(writing)
