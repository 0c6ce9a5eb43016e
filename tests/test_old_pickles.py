"""`data/8840e1c.pickle` was written by that release. Never edit it."""

import pickle

from tests.support import ROOT
from tokenrail import (
    BackendType,
    Choice,
    Grammar,
    JsonSchema,
    Quote,
    Regex,
    TaggedArguments,
    ToolCall,
    ToolSyntax,
)


def test_a_released_pickle_of_the_public_classes_loads():
    *loaded, family = pickle.loads((ROOT / "tests" / "data" / "8840e1c.pickle").read_bytes())
    assert loaded == [
        ToolSyntax(arguments=TaggedArguments("a", "b", "c", "d")),
        ToolCall("f", {"x": 1}),
        JsonSchema({"type": "integer"}),
        Regex("a+"),
        Choice(["a"]),
        Grammar('root ::= "a"'),
        BackendType.CPU,
        Quote("q"),
    ]
    # A tokenizer's pickle holds its family.
    assert family.syntax == ToolSyntax() and not family.shows_tools
