"""A family's tagged arguments are written, checked and read as those of a structural tag are."""

import pickle

import pytest
from tokenrail_glm_moe_dsa.tokenizer import GlmTokenizer

from tokenrail import JsonSchema, TaggedArguments, ToolCall, ToolSyntax
from tokenrail.chat.notations import Notation
from tokenrail.reply import Reply, recognizer_of_reply

GLM = GlmTokenizer.tool_syntax
PYTHON = ToolSyntax(
    *("<call>", "<call>", "(", ")</call>"),
    arguments=TaggedArguments("", "=", "=", "", ", ", has_bare_strings=False),
    notation=Notation(has_python=True),
)


def reply_for(syntax, **properties):
    schema = JsonSchema({"type": "object", "properties": properties}, whitespace="spaced")
    return Reply(tools=(("find", schema),), syntax=syntax, least_calls=1)


def test_each_of_many_arguments_gets_the_type_of_its_schema():
    numbers = {f"n{at}": at for at in range(12)}
    reply = reply_for(GLM, zip={"type": "string"}, **{key: {"type": "integer"} for key in numbers})
    call = ToolCall("find", {"zip": "8001", **numbers})
    assert reply.split(GLM.render([call])).calls == [call]


def test_a_later_argument_may_decide_whether_an_earlier_one_is_a_string():
    kinds = [
        {"properties": {"id": {"type": name}, "kind": {"const": name}}, "required": ["kind"]}
        for name in ("integer", "string")
    ]
    reply = Reply(tools=(("find", JsonSchema({"type": "object", "anyOf": kinds})),), syntax=GLM)
    for arguments in ({"id": 7, "kind": "integer"}, {"id": "7", "kind": "string"}):
        call = ToolCall("find", arguments)
        assert reply.split(GLM.render([call])).calls == [call]


@pytest.mark.parametrize("syntax", [GLM, PYTHON], ids=["glm", "python"])
def test_a_run_time_check_refuses_an_argument_before_the_next_begins(syntax):
    reply = reply_for(syntax, code={"type": "string", "pattern": r"^(\w)\1$"}, to={"const": "Bern"})
    recognizer = recognizer_of_reply(reply)
    right, wrong = (
        syntax.render([ToolCall("find", {"code": code, "to": "Bern"})]) for code in ("aa", "ab")
    )
    assert recognizer.first_fault(right) is None
    assert recognizer.first_fault(wrong)[0] < wrong.index("Bern")


def test_a_pickle_finds_tagged_arguments_beside_the_tool_syntax():
    assert pickle.loads(b"ctokenrail.chat.tool_syntax\nTaggedArguments\n.") is TaggedArguments
