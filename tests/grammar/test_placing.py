"""Which mention a quote's span is. Brackets in a text mark the expected spans, by their numbers."""

import random
import re

import pytest

from tokenrail import JsonSchema
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.verdict import spans_in

INNER = {"$ref": "#"}
ALL_QUOTES = JsonSchema({"x-quote": True, "items": INNER, "additionalProperties": INNER})


def strings_of(value, pointer=""):
    if isinstance(value, str):
        return [pointer]
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return [each for key, member in members for each in strings_of(member, f"{pointer}/{key}")]


def check(marked, value):
    text, expected, pointers = "", {}, strings_of(value)
    for plain, numbers, quote in re.findall(r"([^[]*)(?:\[([\d,]+):([^]]*)\])?", marked):
        text += plain + quote
        for number in filter(None, numbers.split(",")):
            expected[pointers[int(number)]] = (len(text) - len(quote), len(text))
    assert spans_in(ALL_QUOTES, value, Source.of(text)) == expected


def drugs(*pairs):
    return {"drugs": [{"name": name, "often": often} for name, often in pairs]}


@pytest.mark.parametrize(
    ("marked", "value"),
    [
        ("Walk daily.\n\n[0:Zorvex] 5 mg [1:daily]", drugs(("Zorvex", "daily"))),
        ("Abra 1 mg daily\n[0:Zorvex] 500 mg [1:daily]", drugs(("Zorvex", "daily"))),
        ("Abra 1 mg daily, [0:Zorvex] 500 mg [1:daily]", drugs(("Zorvex", "daily"))),
        ("Zorvex is new. Walk daily. Take [0:Zorvex] [1:daily]", drugs(("Zorvex", "daily"))),
        ("[2:B] 5 mg [3:daily]\n[0:A] 5 mg [1:daily]", drugs(("A", "daily"), ("B", "daily"))),
        ("[0:A] and [2:B] [1,3:daily]. Walk daily", drugs(("A", "daily"), ("B", "daily"))),
        (
            "Name: [0:A]\nDose: 5\nTake: [1:daily]\nName: [2:B]\nDose: 7\nTake: [3:daily]",
            drugs(("A", "daily"), ("B", "daily")),
        ),
        # Equal items go in the text's order, though the later mention is the tighter one.
        (
            "A is new.\n[0:A] 50 mg [1:daily]\n[2:B] [3:daily]\n[4:A] [5:daily]",
            drugs(("A", "daily"), ("B", "daily"), ("A", "daily")),
        ),
        ("[0,2:A] [1,3:daily]", drugs(("A", "daily"), ("A", "daily"))),
        ("[0:a] [1:b] [2:a] a", ["a", "b", "a"]),
        ("2 cakes\n[0:tea] [1:2]\n[2:jam] [3:2]", [["tea", "2"], ["jam", "2"]]),
        ("A rash? [0:Z] gave [1:rash], [2:rash]", [{"drug": "Z", "effects": ["rash", "rash"]}]),
        ("Oslo is cold.\n[0:Ada], [1:Oslo]", {"who": {"name": "Ada", "home": {"city": "Oslo"}}}),
        ("Oslo.\n[0:Ada], [1:Oslo]", [{"who": {"name": "Ada"}, "home": {"city": "Oslo"}}]),
        ("From [0:Oslo]\nTo [1:Oslo]", {"trip": {"from": "Oslo", "to": "Oslo"}}),
        ("[1:green tea] and [0:tea]", [{"name": "tea"}, {"name": "green tea"}]),
        # At the record's top, fields may come from anywhere.
        ("[1:daily] walks.\n[0:Zorvex] daily", {"name": "Zorvex", "often": "daily"}),
        ("[1:green tea], green [0:tea]", {"kind": "tea", "name": "green tea"}),
        ("New\nYork or [0:New York]", "New York"),
        ("[0:New\nYork] or [1:New York]", ["New York", "New York"]),
        ("A5 paper, [0:5] sheets", "5"),
        ("买[0:北京]的，北京", "北京"),
    ],
)
def test_a_span_is_the_mention_that_its_value_came_from(marked, value):
    check(marked, value)


@pytest.mark.parametrize("seed", range(10))
def test_each_row_of_a_table_keeps_its_own_cells(seed):
    chance = random.Random(seed)
    cells = [["tea", "green tea", "jam", "pie"], ["1", "2"], ["kg", "box"]]
    rows = [list(map(chance.choice, cells)) for _ in range(30)]
    lines = [
        "  ".join(f"[{3 * number + at}:{cell}]" for at, cell in enumerate(row))
        for number, row in enumerate(rows)
    ]
    items = [dict(zip("abc", row, strict=True)) for row in rows]
    check("\n".join(["1 box of 2 kg", *lines]), {"items": items})


def test_a_sibling_is_found_among_thousands_of_mentions():
    filler = "Walk daily.\n" * 3000
    check(f"{filler}[0:Zorvex] 5 mg [1:daily]\n{filler}", drugs(("Zorvex", "daily")))
