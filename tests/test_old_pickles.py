"""`data/8840e1c.pickle` was written by that release. Never edit it."""

import pickle

from tests.support import ROOT
from tokenrail import (
    BackendType,
    Choice,
    FieldReport,
    Grammar,
    JsonSchema,
    Quote,
    Regex,
    TaggedArguments,
    ToolCall,
    ToolSyntax,
)
from tokenrail.types.results import Logprob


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


def test_results_of_an_earlier_release_get_the_later_fields():
    entry = Logprob.__new__(Logprob)
    entry.__setstate__([7, -1.0, -0.5, (), (), True])
    assert pickle.loads(pickle.dumps(entry)) == Logprob(7, -1.0, -0.5, forced=True)
    report = FieldReport.__new__(FieldReport)
    report.__setstate__([0.5, (0, 1), "cut"])
    assert pickle.loads(pickle.dumps(report)) == FieldReport(0.5, (0, 1), "cut")
