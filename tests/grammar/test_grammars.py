import ast
import contextlib
import csv
import io
import itertools
import json
import sqlite3

import lark
import numpy as np
import pytest
import xgrammar
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import BYTES, ROOT, sample_text, walks
from tokenrail import ConstraintError, Grammar, JsonSchema, Regex, compile_constraint


def parse_sql(text):
    parsed = pytest.raises(sqlite3.OperationalError, match="no such table")
    with contextlib.closing(sqlite3.connect(":memory:")) as database, parsed:
        database.execute(text)


PARSERS = {
    "json": json.loads,
    "jsonl": lambda text: list(map(json.loads, text.removesuffix("\n").split("\n"))),
    "csv": lambda text: list(csv.reader(io.StringIO(text, newline=""), strict=True)),
    "arithmetic": lambda text: ast.parse(text, mode="eval"),
    "sql": parse_sql,
    "python_literal": ast.literal_eval,
}


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "grammars").iterdir()))
def test_samples_of_a_builtin_grammar_parse(name, tiny):
    outputs = tiny.generate("x", constraint=Grammar.builtin(name), n=30, max_tokens=24, seed=0)[
        0
    ].outputs
    assert all(output.valid for output in outputs)
    compiled, random = compile_constraint(Grammar.builtin(name), BYTES), np.random.default_rng(0)
    texts = list(filter(None, (sample_text(compiled, BYTES, random, 200) for _ in range(60))))
    assert len(set(texts)) > 10
    for text in texts + [output.text for output in outputs]:
        PARSERS[name](text)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM users",
        "SELECT DISTINCT u.name, COUNT(*) AS n FROM users AS u JOIN orders ON u.id = "
        "orders.user_id "
        "WHERE age >= 18 AND (city IN ('Lyon', 'O''Hare') OR note IS NULL) GROUP BY u.name ORDER "
        "BY n DESC LIMIT 5;",
    ],
)
def test_the_sql_grammar_takes_ordinary_queries(query):
    assert walks(Grammar.builtin("sql"), query)
    assert not walks(Grammar.builtin("sql"), query.replace("users", "order"))


BODIES = st.recursive(
    st.sampled_from(['"a"', '"b"', '"ab"', "[ab]", "x", "y", "root"]),
    lambda inner: (
        st.builds(str.format, st.sampled_from(["({})*", "({})+", "({})?", "({}){{2,3}}"]), inner)
        | st.builds(str.format, st.sampled_from(["{} {}", "({} | {})"]), inner, inner)
    ),
    max_leaves=5,
)
TEXTS = ["".join(letters) for size in range(6) for letters in itertools.product("ab", repeat=size)]


@settings(max_examples=150)
@given(BODIES, BODIES, BODIES)
def test_gbnf_agrees_with_xgrammar(root, x, y):
    source = f'root ::= {root}\nx ::= {x} | "a"\ny ::= {y} | ""'
    compiled = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([])).compile_grammar(source)

    def is_derived(text):
        matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
        return matcher.accept_string(text) and matcher.is_terminated()

    try:
        found = [text for text in TEXTS if walks(Grammar(source), text)]
    except ConstraintError:
        found = []
    assert found == list(filter(is_derived, TEXTS))


LARK = r"""
?start: item ("," item)~0..2 [";"]   // a list
item: NAME "=" value -> pair
    | "nil"i
value: NUMBER | STRING | "(" start ")" | /<.*?>/
NAME.2: ("a".."c" | "_")+
%import common.SIGNED_NUMBER -> NUMBER
%import common (WS_INLINE, DIGIT)
%import common.ESCAPED_STRING -> STRING
%ignore WS_INLINE
"""


@pytest.mark.parametrize(
    "text",
    [
        "NIL",
        " a = -1.5e3 , b_=(nil;) ",
        'c="x\\"y";',
        "a=<b>",
        "a=<b>c>",
        "d=1",
        "nil,nil,nil,nil",
        "a b=1",
        'a="x"y"',
        "",
    ],
)
def test_lark_agrees_with_lark(text):
    try:
        is_derived = bool(lark.Lark(LARK, lexer="dynamic_complete").parse(text))
    except lark.LarkError:
        is_derived = False
    assert walks(Grammar(LARK), text) == is_derived


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('root ::= "a" other', "line 1, column 14: 'other' is not defined"),
        ('root ::= a\na ::= ("b"', r"line 2, column 7: '\(' is not closed"),
        ('a ::= "b"', "start rule 'root'"),
        ('root ::= "a" root', "No text can satisfy"),
        ("root ::= <think>", "which the tokenizer lacks"),
        ("root ::= [z-a]", "backwards"),
        ("start: A\n%import secrets.A", "only these of common"),
        ("start: list{A}", "'list' is not defined"),
    ],
)
def test_refusals_name_the_place(source, message):
    with pytest.raises(ConstraintError, match=message):
        compile_constraint(Grammar(source), BYTES)


def test_a_tail_call_keeps_the_state_small():
    matcher = compile_constraint(
        Grammar('root ::= item more | item\nmore ::= root\nitem ::= "(" item? ")"'), BYTES
    ).matcher()
    assert all(map(matcher.accept, b"()" * 3000 + b"("))
    assert max(map(len, matcher._cursor._parse.position.threads.values())) < 4


SEEDS = {
    "gbnf": (Grammar, Grammar.builtin("json").text),
    "lark": (Grammar, LARK),
    "regex": (Regex, r"(?i)^(?=.*\d)[a-f\W]{2,5}?(?P<n>x|\b\x41)*+$"),
    "ecma": (
        lambda text: JsonSchema({"pattern": text}),
        r"^(?<n>[^\d\u{1F600}-]|\cA\p{L}){1,3}\ud83d\ude42$",
    ),
}


@pytest.mark.parametrize("kind", SEEDS)
def test_a_fuzzed_source_compiles_or_is_refused(kind):
    make, seed = SEEDS[kind]
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(600):
        text = seed
        for _ in range(random.integers(1, 4)):
            at, source = random.integers(len(text), size=2)
            text = (
                text[:at]
                + text[source : source + random.integers(3)]
                + text[at + random.integers(3) :]
            )
        try:
            sample_text(compile_constraint(make(text), BYTES), BYTES, random, 8)
            outcomes.add("compiles")
        except ConstraintError:
            outcomes.add("refused")
    assert outcomes == {"compiles", "refused"}
