"""The markup of calls never becomes content: it is read as a call, or masked."""

import re

import pytest
from tokenrail_deepseek_v32.tokenizer import DeepSeekTokenizer

from tests.support import needs_shared
from tests.tokenizer.templates import (
    CALLS,
    QUESTION,
    TEMPLATES,
    TOOLS,
    ControlTokenizer,
    has_syntax,
    loaded,
)
from tokenrail import JsonSchema, ToolCall
from tokenrail.chat.pieces import is_marker, pieces
from tokenrail.models.local.requests import ChatOptions, RequestBuilder
from tokenrail.reply import Reply, recognizer_of_reply
from tokenrail.types.sampling import SamplingParams
from tokenrail.types.token_names import TokenNames

CALL = ToolCall(*CALLS[1])
DSML = DeepSeekTokenizer.tool_syntax


def deepseek_reply(**fields):
    schema = JsonSchema(TOOLS[1]["function"]["parameters"])
    names = TokenNames([b"x"] * 3, {"｜DSML｜": 0, "\n\n": 1, "name": 2}, [])
    return Reply(tools=(("find", schema),), syntax=DSML, **fields).for_generation(names)


def test_a_call_without_its_opening_wrapper_is_read():
    reply, bare = deepseek_reply(), DSML.render([CALL, CALL]).replace(DSML.before_calls, "")
    assert recognizer_of_reply(reply).first_fault("So." + bare) is None
    assert reply.split("So." + bare)[1:3] == ("So.", [CALL, CALL])
    assert recognizer_of_reply(deepseek_reply(least_calls=1)).first_fault(bare)


def test_content_may_have_the_words_of_calls_but_not_their_tokens():
    reply = deepseek_reply()
    prose = 'Your name?\n\n<invoke name="find"> is XML, as is </parameter>.'
    assert recognizer_of_reply(reply).first_fault(prose) is None
    assert reply.split(prose).content == prose
    for stray in ("</｜DSML｜invoke>", '<｜DSML｜parameter name="to"', "<｜DSML｜"):
        assert recognizer_of_reply(reply).first_fault("So. " + stray)
        assert "DSML" not in reply.split("So. " + stray).content


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_no_rest_of_a_familys_call_becomes_content(path):
    if not has_syntax(path):
        pytest.skip("the template writes no calls that can be read")
    family = loaded(path)[0].family
    call = family.syntax.render([CALL])
    markers = {piece for piece in pieces(call) if is_marker(piece) and "find" not in piece}
    tokenizer = ControlTokenizer(path.read_text(), sorted(markers))
    requests = RequestBuilder(tokenizer, len(tokenizer), 100_000, "auto", True)
    request = requests.of_chat(QUESTION, None, SamplingParams(max_tokens=600), ChatOptions(TOOLS))
    reply, recognizer = request.reply, request.compiled.recognizer
    start = (reply.format.think_close if reply.is_thinking else "") + reply.format.before_answer
    own = [marker for marker in markers if not any(marker in t for t in family.format.markers)]
    for tag in re.finditer(r"[<[]", call):
        text = start + call[tag.start() :]
        fault = recognizer.first_fault(text)
        # What the masks let through, as an output that is cut off there would have it.
        content = reply.split(text[: fault[0]] if fault else text).content
        assert not any(marker in content for marker in own), text
