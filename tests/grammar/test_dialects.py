"""Each engine's notation, with that engine as the oracle."""

import contextlib
import functools
import itertools
import re
import sqlite3
from pathlib import Path

import lark
import llguidance
import numpy as np
import pytest
import regex
import xgrammar
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cursor.walks import draw, uniformly
from tests.grammar.test_structural_tags import (
    MARKED,
    MODELS,
    PARAMETERS,
    PLAIN,
    TOOLS,
    peer_compiler,
    peer_mask,
    sampled,
    words_of,
)
from tests.support import BYTES, SMOL, allowed_tokens, walks
from tokenrail import ConstraintError, Grammar, Regex, compile_constraint, load_tokenizer


def texts_of(letters, longest):
    return [
        "".join(own)
        for size in range(longest + 1)
        for own in itertools.product(letters, repeat=size)
    ]


def accepted(source, texts):
    compiled = compile_constraint(Grammar(source), BYTES)
    return [text for text in texts if all(map(compiled.matcher().accept, [*text.encode(), 256]))]


def parsed_by_lark(source, texts, lexer):
    parser = lark.Lark(source, lexer=lexer, ambiguity="forest")

    def parses(text):
        with contextlib.suppress(lark.LarkError):
            return parser.parse(text) is not None
        return False

    return list(filter(parses, texts))


@pytest.mark.parametrize(
    ("source", "letters"),
    [
        ('start: NOTE "a"?\nNOTE: "<" /.*?/ ">>"', "<>a"),
        ('start: NOTE\nNOTE: OPEN BODY ">"\nOPEN: "<"\nBODY: /.+?/', "<>a"),
        ('start: /<.*?>a*/ "<"?', "<>a"),
        (
            'start: TEXT+\nTEXT: "\'" _STRING_ESC_INNER "\'"\n%import common._STRING_ESC_INNER',
            "'\\a",
        ),
        ('start: /a\\b/ rest\nrest: /[ab]+/ | "(" start ")"\n%ignore " "', "ab ()"),
        ('start: item+\nitem: /\\ba/ | "b" | " " | "(" start ")"', "ab ()"),
        ('start: /a(?!bb)/ start? | "b" start? | "(" start ")"', "ab()"),
        ('start: /(?<!a)b/ start? | /a(?=[b(])/ start | "(" start ")"', "ab()"),
        ('start: (/a$/ | "b" | "(" start ")")~1..3', "ab()"),
        ('start: both{"a", b}\nboth{x, y}: x list{y, ","}\nlist{x, s}: x (s x)*\nb: "b"', "ab,"),
        ('start: "a" | "(" start ")"\n%ignore /#.*/\n%ignore "\\n"', "a(#\n)"),
        ('start: nest{"a"}\nnest{x}: x | "(" nest{x} ")"', "a()"),
        ('start: x A\nx: "a"\nA: "a"\n%extend x: "b"\n%override A: "c"', "abc"),
    ],
)
def test_lark_means_what_lark_means(source, letters):
    texts = texts_of(letters, 5 if len(letters) > 3 else 6)
    expected = parsed_by_lark(source, texts, "dynamic")
    assert expected
    assert accepted(source, texts) == expected
    compiled = compile_constraint(Grammar(source), BYTES)
    for seed in range(3):
        assert draw(compiled.matcher(9), BYTES, uniformly, seed, 9, probes=2) is not None


ATOMS = [
    '"a"',
    '"b"',
    '"ab"',
    "/a\\b/",
    "/\\bb/",
    "/a(?!b)/",
    "/(?<!a)b/",
    "/b(?=a)/",
    '" "',
    "x",
    "start",
]
BODIES = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.builds(str.format, st.sampled_from(["({})*", "({})+", "[{}]", "({})~2"]), inner)
        | st.builds(str.format, st.sampled_from(["{} {}", "({} | {})"]), inner, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=60)
@given(BODIES, BODIES, st.booleans())
def test_a_random_grammar_agrees_with_lark(start, x, ignores):
    source = f'start: {start}\nx: {x} | "a"' + '\n%ignore " "' * ignores
    texts = texts_of("ab ", 4)
    try:
        expected = parsed_by_lark(source, texts[1:], "dynamic")
    except (lark.GrammarError, RuntimeError):
        # Lark gives up on a few grammars.
        return
    try:
        found = accepted(source, texts[1:])
    except ConstraintError as error:
        assert "No text can satisfy" in str(error)
        found = []
    # Lark needs a terminal in a text that has anything to ignore.
    assert [text for text in found if text.strip()] == [text for text in expected if text.strip()]


def test_a_comment_before_json_runs_to_the_end_of_its_line():
    source = 'start: "a" %json {}\n%ignore /#.*/\n%ignore "\\n"'
    assert accepted(source, ["a#c\n1", "a#1", "a1"]) == ["a#c\n1", "a1"]


def test_larks_own_grammar_takes_itself():
    source = (Path(lark.__file__).parent / "grammars" / "lark.lark").read_text()
    assert accepted(source, [source, "start: (\n"]) == [source]


@functools.cache
def llguidance_tokenizer():
    class Own:
        eos_token_id, bos_token_id, special_token_ids = 256, None, list(range(256, len(MARKED)))
        tokens = [*MARKED.token_bytes[:256], b"<stop>", *map(str.encode, MARKED.added_tokens)]  # noqa: RUF012

        def __call__(self, text):
            return list(text if isinstance(text, bytes) else text.encode())

    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(Own()))


@pytest.mark.parametrize(
    ("source", "texts"),
    [
        ('start: "D" body\nbody: %json {"type": "integer", "maximum": 5}', ["D4", "D6", "D"]),
        (
            'start: %json {"type": "array", "x-guidance": {"whitespace_flexible": false}}',
            ["[1,2]", "[1, 2]"],
        ),
        ('start: head "!"\nhead[lazy]: /.*/ "ab"', ["xab!", "abab!", "!"]),
        ('start: my-head "!"\nmy-head[capture="x", suffix="ab"]: /.*/', ["xab!", "abab!", "!"]),
        ("start: A\nA: /[ab]+/ & ~/.*bb.*/ | /c{2,}/", ["abab", "abba", "cc", "c"]),
        ('start: A{2,3} "c"{,1}\nA: "a"', ["a", "aa", "aaac", "aaaa"]),
        (
            "start: <think> /(.|\\n)*/ </think> /[0-9]/",
            ["<think>a</think>1", "<think><think></think>1"],
        ),
        ("start: <[257-258]> <[^97,98]> <[*]>", ["<think>ca", "</think>aa", "acc"]),
        (
            'start: A\nA: %regex {"substring_words": "foo bar. baz"}',
            ["bar.", "foo bar", "oo", "bar baz"],
        ),
        ('start: "a" "b"\n%ignore /[ ]+/', ["a  b", " ab", "ab"]),
        (
            '%llguidance {"ignore_once": true}\nstart: "a" "b"\n%ignore /[ ]{1,2}/',
            ["a  b", "a   b"],
        ),
        ("start: /\\p{Greek}[[:upper:]](?<n>\\x{41})/", ["λBA", "λbA", "lBA"]),
        ('start: "a" %lark {\nstart: "b" "c"\n%ignore " "\n}', ["ab c", "abc", "ac"]),
        ('start: /<[ab>]*?>/ "\\ud83e\\udd89"', ["<a>🦉", "<a>b>🦉", "<a"]),
    ],
)
def test_llguidances_lark_means_what_llguidance_means(source, texts):
    source = "%llguidance {}\n" + source

    def is_taken(text):
        matcher = llguidance.LLMatcher(llguidance_tokenizer(), source, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(MARKED.encode(text)) and matcher.is_accepting()

    expected = list(filter(is_taken, texts))
    assert 0 < len(expected) < len(texts)
    assert [text for text in texts if walks(Grammar(source), text, MARKED)] == expected


PRINTED = {
    "schema": lambda: xgrammar.Grammar.from_json_schema(PARAMETERS),
    "pattern": lambda: xgrammar.Grammar.from_json_schema(
        {"type": "string", "pattern": "^[a-c]\\d.$"}
    ),
    "formats": lambda: xgrammar.Grammar.from_json_schema(
        {
            "prefixItems": [
                {"type": "string", "format": name} for name in ("date", "email", "ipv4")
            ],
            "type": "array",
        }
    ),
    "json": xgrammar.Grammar.builtin_json_grammar,
    "regex": lambda: xgrammar.Grammar.from_regex(r"(a|é){2,}[^\d]\t?\x07?"),
    "lookahead": lambda: xgrammar.Grammar.from_ebnf('root ::= a.b "c"\na.b ::= "a"+ (="c")'),
    "macros": lambda: xgrammar.Grammar.from_ebnf(
        'root ::= Substring("ab", "c") Regex("x.", flags="i") lazy Token(97, 98) ExcludeToken(97)\n'
        "lazy[lazy, capture] ::= [a-c]+"
    ),
    "lark": lambda: xgrammar.Grammar.from_lark('start: a "!"\na[suffix="ab"]: /[a-c]*/'),
}


@pytest.mark.parametrize("name", [*PRINTED, *MODELS[::3]])
def test_what_xgrammar_prints_means_the_same(name):
    spec = name in MODELS and xgrammar.get_model_structural_tag(name, TOOLS, "required", False)
    grammar = xgrammar.Grammar.from_structural_tag(spec) if spec else PRINTED[name]()
    own = compile_constraint(Grammar(str(grammar)), BYTES)
    peer, random = peer_compiler().compile_grammar(grammar), np.random.default_rng(0)
    words = words_of(spec.model_dump() if spec else {}, BYTES.encode)
    mask_of, texts = functools.partial(allowed_tokens, tokenizer=BYTES), 0
    for _ in range(12):
        first, second = own.matcher(), xgrammar.GrammarMatcher(peer)
        if tokens := sampled(first, mask_of, first.accept, words, random, PLAIN):
            assert all(map(second.accept_token, tokens)), BYTES.decode(tokens)
        first, second = own.matcher(), xgrammar.GrammarMatcher(peer)
        if theirs := sampled(second, peer_mask, second.accept_token, words, random, PLAIN):
            assert all(map(first.accept, theirs)), BYTES.decode(theirs)
        texts += bool(tokens and theirs)
    assert texts


def test_a_token_reference_takes_that_token_and_no_other_spelling():
    tokenizer = load_tokenizer(SMOL)
    [yes], start = tokenizer.encode("yes"), tokenizer.added_tokens["<|im_start|>"]
    source = f'root ::= <[{yes}]> " " [a-z]+ <|im_start|> (!<[{yes}]>)* "."'
    compiled = compile_constraint(Grammar(source), tokenizer)
    assert list(allowed_tokens(compiled.matcher(), tokenizer)) == [yes]
    matcher = compiled.matcher()
    assert all(map(matcher.accept, [yes, *tokenizer.encode(" "), yes, start, start]))
    assert yes not in allowed_tokens(matcher, tokenizer)
    assert all(map(matcher.accept, [*tokenizer.encode(" no."), tokenizer.stop_ids[0]]))


@pytest.mark.parametrize(
    "pattern", [r"[^\p{Han}]+", r"\pL\P{Lu}+", r"(?<w>[\p{Lu}\d])\p{Ll}*", r"(?i)\p{Script=Greek}+"]
)
def test_a_regex_has_properties_and_named_groups(pattern):
    for text in ["Zürich", "東京", "1a", "λΛ", "aB"]:
        assert walks(Regex(pattern), text) == bool(regex.fullmatch(pattern, text)), text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("start: a\na[max_tokens=5]: /.*/", "max_tokens is not supported"),
        ("start: a\na[temperature=0.5]: /.*/", "temperature is not supported"),
        ("start: a::0x0", "parametric"),
        ("start: @other", "cannot refer to another"),
        ("start: A\n%declare A", "declared terminal"),
        ('start: a{"b"}\na{x}: x | a{("(" x)}', "uses of templates"),
        ("start: /(a*)*?b/", "lazy terminal"),
        ("start: /a\\b/ %json {}", "sees past its terminal"),
        ("start: /\\p{Nothing}/", "not a Unicode property"),
        ('root ::= Regex("a", more=true)', "does not take such a more"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(source, message):
    with pytest.raises(ConstraintError, match=re.escape(message)):
        compile_constraint(Grammar(source), BYTES)


TABLES = {"users": ["id", "Name", "order"], "line items": ["id", "user_id", 'a"b\\']}


def test_sql_names_only_the_given_tables_and_columns():
    grammar = Grammar.builtin("sql", tables=TABLES)
    join = 'SELECT users.Name FROM users JOIN "line items" ON users.id = "line items".user_id'
    good = ['SELECT Name, "order" FROM users WHERE users.id > 3', join]
    bad = ["SELECT user_id FROM users", "SELECT order FROM users", "SELECT * FROM orders"]
    assert accepted(grammar.text, good + bad) == good
    compiled = compile_constraint(grammar, BYTES)
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute('CREATE TABLE users (id, Name, "order")')
        database.execute('CREATE TABLE "line items" (id, user_id, "a""b\\")')
        for seed in range(30):
            query = draw(compiled.matcher(60), BYTES, uniformly, seed, 60, probes=1)
            try:
                database.execute(query)
            except sqlite3.OperationalError as error:
                assert " JOIN " in query or "aggregate" in str(error), query
