import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import BYTES, GRAMMAR_BACKENDS, sample_text, walks
from tokenrail import Choice, ConstraintError, Regex, compile_constraint
from tokenrail.grammar.regex import derivatives, python

ALPHABET = "abA1 \né"
TEXTS = [
    "".join(letters) for size in range(4) for letters in itertools.product(ALPHABET, repeat=size)
]
TEXTS += ["".join(letters) for size in (4, 5) for letters in itertools.product("ab", repeat=size)]
ATOMS = [
    "a",
    "b",
    "ab",
    "é",
    ".",
    "[ab]",
    "[^a]",
    r"\d",
    r"\w",
    r"\W",
    r"\s",
    r"\n",
    "^",
    "$",
    r"\b",
    r"\B",
    r"\A",
    r"\Z",
    "(?<=a)",
    "(?<![ab])",
    "",
]
WRAPPERS = [
    "(?:{})*",
    "(?:{})+",
    "(?:{})?",
    "(?:{}){{2}}",
    "(?:{}){{1,3}}?",
    "(?:{}){{2,}}",
    "(?={})",
    "(?!{})",
    "(?i:{})",
    "(?s:{})",
    "(?m:{})",
    "(?a:{})",
    "(?>{})",
]


def patterns(atoms=ATOMS):
    return st.recursive(
        st.sampled_from(atoms),
        lambda inner: (
            st.builds(str.format, st.sampled_from(WRAPPERS), inner)
            | st.builds(str.format, st.sampled_from(["{}{}", "{}{}", "(?:{}|{})"]), inner, inner)
        ),
        max_leaves=8,
    )


def is_atomic(pattern):
    """Only such a pattern may be refused although it has a match."""
    return bool(re.search(r"\(\?>|[*+?}]\+", pattern))


@settings(max_examples=400)
@given(patterns())
def test_a_term_matches_what_re_matches(pattern):
    try:
        term = python.parse(pattern)
    except ConstraintError as error:
        assert "atomic" in str(error) and is_atomic(pattern)
        return
    expected = re.compile(pattern)
    assert [t for t in TEXTS if derivatives.matches(term, t)] == [
        t for t in TEXTS if expected.fullmatch(t)
    ]


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
@settings(max_examples=40)
@given(pattern=patterns())
def test_every_sampled_text_matches(pattern, backend):
    try:
        compiled = compile_constraint(Regex(pattern), BYTES, grammar_backend=backend)
    except ConstraintError as error:
        assert "atomic" in str(error) or not any(re.fullmatch(pattern, text) for text in TEXTS)
        return
    random = np.random.default_rng(0)
    for text in filter(None, (sample_text(compiled, BYTES, random, 30) for _ in range(5))):
        assert re.fullmatch(pattern, text)
    for text in [text for text in TEXTS if re.fullmatch(pattern, text)][:10]:
        assert walks(Regex(pattern), text, BYTES, backend)


@pytest.mark.parametrize(
    ("pattern", "accepted", "rejected"),
    [
        (r"\d+", "42", "٤٢"),
        (r"\D", "x", "٤"),
        (r"(?!\d)\w", "x", "٤"),
        (r"(?i)k", "\u212a", "c"),
        (r"(?x) a \  b  # note", "a b", "ab"),
        (r"a++b|a*+a", "aab", "aa"),
        (r"\N{SNOWMAN}[\U0001F600-\U0001F64F]{,2}", "☃🙂", "☃🚀"),
        (r"a$\n", "a\n", "a"),
        (r"(?=.*[A-Z])(?=.*\d)(?=.*[!?]).{8,64}", "passw0rD!", "password1!"),
        (re.compile("yes", re.IGNORECASE), "YES", "no"),
    ],
)
def test_syntax(pattern, accepted, rejected, tokenizer):
    assert walks(Regex(pattern), accepted, tokenizer)
    assert not walks(Regex(pattern), rejected, tokenizer)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(a)[\1]\1", "backreference at position 7"),
        (r"x(?<=ab)c", "lookbehind .* at position 1"),
        (r"(a)?(?(1)b|c)", "conditional group at position 4"),
        ("ab(", "position 2"),
        ("(?!a)a", "No text can satisfy"),
        ("a{2000000}", "limit on repetition"),
        ("(?:a{9000}){9000}", "limit on bytes of the shortest output"),
        ("(" * 3000 + "a" + ")" * 3000, "limit on nesting"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_the_cause(pattern, message):
    with pytest.raises(ConstraintError, match=message):
        compile_constraint(Regex(pattern), BYTES)


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
def test_choices_may_share_prefixes_and_hold_any_character(backend, tokenizer):
    choice = Choice(["", "a", "ab", "a\0", "🙂", "/\\"])
    assert all(walks(choice, text, tokenizer, backend) for text in choice.values)
    assert not any(walks(choice, text, tokenizer, backend) for text in ["b", "abc", "/"])
