"""A quote may leave out its source's layout, and its span still covers the source's characters."""

import itertools
import json
import random

import jsonschema
import pytest

from tests.cursor.walks import AWKWARD, draw, uniformly
from tests.grammar.test_quotes import QUOTE, compiled, every_value
from tests.support import BYTES
from tokenrail import ConstraintError, JsonSchema, pacing
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.quotes.source import MOST_MENTIONS
from tokenrail.grammar.recognizer import root_of

WORDS = ["a", "ab", "é", "B", "1", '"']
# What may stand between two words, and its other spellings wherever it stands.
GAPS = {" ": [], "\n": [" "], "\r\n": [" "], "  ": [" "], "\t": [" "], "\xa0": [" "], " \n ": [" "]}


def made_up(seed, count=5):
    """A text and the oracle: each allowed spelling with its spans, as the text was put together."""
    chance = random.Random(seed)
    words = chance.choices(WORDS, k=count)
    # Each piece has its spellings, and says whether a quote may start and end with it.
    pieces = [[[words[0]], True, True]]
    for before, word in itertools.pairwise(words):
        gap, kind = chance.choice(list(GAPS)), chance.choice(["gap", "gap", "hyphen", "soft"])
        are_letters, is_break = (before + word).isalpha(), "\n" in gap
        if kind == "soft" and are_letters:
            pieces[-1][2] = False
            pieces.append([["\xad", ""], False, False])
            pieces.append([[word], False, True])
            continue
        spellings = [gap, *GAPS[gap]]
        if kind == "hyphen":
            pieces.append([["-"], True, True])
            spellings += [""] * (is_break and (before + word).isalnum())
            # A backspace stands for "without the hyphen before".
            spellings += ["\b"] * (is_break and are_letters)
        pieces += [[spellings, False, False], [[word], True, True]]
    places = [0, *itertools.accumulate(len(piece[0][0]) for piece in pieces)]
    spans = {}
    for first, stop in itertools.combinations(range(len(pieces) + 1), 2):
        if pieces[first][1] and pieces[stop - 1][2]:
            for parts in itertools.product(*(piece[0] for piece in pieces[first:stop])):
                if parts[:2] != ("-", "\b"):
                    quote = "".join(parts).replace("-\b", "")
                    spans.setdefault(quote, set()).add((places[first], places[stop]))
    return "".join(piece[0][0] for piece in pieces), spans


@pytest.mark.parametrize("seed", range(30))
def test_masks_and_spans_have_exactly_the_allowed_spellings(seed):
    text, spans = made_up(seed, 4)
    source = Source(text)
    assert every_value(QUOTE, text) == sorted(spans) == sorted(set(source.quotes()))
    for quote in spans:
        assert list(source.spans(quote)) == sorted(spans[quote])
        assert all(span in spans[source.spelling(span)] for span in spans[quote])
        for at, other in itertools.product(range(len(quote) + 1), ["", " ", "-", "\n"]):
            for near_miss in (quote[:at] + other + quote[at + gone :] for gone in (0, 1)):
                assert source.has(near_miss) == (near_miss in spans), near_miss


def every_string(lexeme, begun=b'"'):
    """Follow a lexeme's moves. Each state must lead somewhere, and know its shortest way."""
    if not lexeme.moves:
        return [json.loads(begun)]
    found = [each for byte, to in lexeme.moves for each in every_string(to, begun + byte)]
    ((ending, _),) = lexeme.endings()
    assert len(json.loads(begun + ending)) == min(map(len, found))
    assert json.loads(begun + ending) in found
    return found


@pytest.mark.parametrize("seed", range(150))
def test_lengths_and_patterns_hold_for_the_spelling_that_is_written(seed):
    text, spans = made_up(seed)
    chance = random.Random(seed)
    low, pattern = chance.randrange(10), chance.choice(["^[^\n]*$", "\n", "[abé]{3}", "- ?[^ ]"])
    rules = {"minLength": low, "maxLength": low + chance.randrange(3), "pattern": pattern}
    rules = dict(chance.sample(sorted(rules.items()), chance.randint(1, 3)))
    expected = sorted(filter(jsonschema.Draft202012Validator(rules).is_valid, spans))
    if not expected:
        with pytest.raises(ConstraintError):
            compiled(QUOTE | rules, text)
        return
    (shape,) = root_of(JsonSchema(QUOTE | rules), Source.of(text)).live_shapes
    assert sorted(every_string(shape.lexeme)) == expected
    if seed % 5 == 0:
        assert every_value(QUOTE | rules, text) == expected


def test_a_tight_budget_ends_with_the_shortest_spelling():
    text, rules = "go to Har-\n   bour  \r\n Lane now", {"pattern": r"^H[^x]*e$"}
    for seed in range(5):
        matcher = compiled(QUOTE | rules, text).matcher(max_tokens=len('"Harbour Lane"') + 1)
        assert json.loads(draw(matcher, BYTES, uniformly, seed, 15)).startswith("Har")
    matcher = compiled(QUOTE | rules, text).matcher(max_tokens=len('"Harbour Lane"'))
    assert draw(matcher, BYTES, uniformly, 0, 14) == '"Harbour Lane"'


@pytest.mark.parametrize("seed", range(10))
def test_random_draws_end_in_time_with_distinct_spellings(seed):
    text, spans = made_up(seed, 6)
    schema = {
        "type": "array",
        "items": QUOTE | {"minLength": 3},
        "minItems": 2,
        "uniqueItems": True,
    }
    matcher = compiled(schema, text, AWKWARD).matcher(max_tokens=30)
    quotes = json.loads(draw(matcher, AWKWARD, uniformly, seed, 30))
    assert len(set(quotes)) == len(quotes) >= 2 and set(quotes) <= spans.keys()


@pytest.mark.parametrize(
    ("text", "plain", "others", "refused"),
    [
        ("San \r\n\tFrancisco", "San Francisco", [], ["SanFrancisco", "San  Francisco"]),
        ("12\u202f500\xa0€", "12 500 €", ["12\u202f500 €"], ["12500 €"]),
        ("agree-\n  ment", "agreement", ["agree-ment", "agree- ment"], ["agree ment"]),
        ("AGREE\u2010\fMENT", "AGREEMENT", ["AGREE\u2010MENT"], []),
        ("Ver\xadtrags\xad\nende", "Vertragsende", ["Ver\xadtragsende"], ["Ver", "ende"]),
        ("Jean-\nPaul", "Jean-Paul", ["JeanPaul"], []),
        ("third-\nparty or Third-Party", "third-party or Third-Party", [], ["ThirdParty"]),
        ("2020-\n2021", "2020-2021", ["2020- 2021"], ["20202021"]),
        ("tea -\ncake", "tea - cake", [], ["tea cake", "tea -cake"]),
        ("pre- and post", "pre- and post", [], ["preand post", "pre-and post"]),
        ("北京\n大学，\n上海", "北京大学，上海", ["北京 大学， 上海"], []),
        ("서울\n대학교", "서울 대학교", ["서울대학교"], []),
    ],
)
def test_the_plain_spelling_and_the_others(text, plain, others, refused):
    source, whole = Source(text), (0, len(text))
    assert source.spelling(whole) == plain
    for quote in [text, plain, *others]:
        assert list(source.spans(quote)) == [whole]
        assert source.lexeme(None).after(json.dumps(quote, ensure_ascii=False)[1:].encode())
    assert not any(map(source.has, [*refused, "\ud800", "-\ud800", ""]))


@pytest.mark.parametrize(
    ("text", "units"),
    [
        ("RM12.50 5mg m² a_b", ["RM", "12", ".", "50", "5", "mg", "m", "²", "a", "_", "b"]),
        ("McDonald's co\xadop", ["McDonald", "'", "s", "co\xadop"]),
        ("زرت ولندن", ["زرت", "و", "ل", "ندن"]),
        ("وبالقاهرة للرياض", ["و", "ب", "ال", "قاهرة", "ل", "ل", "رياض"]),
        ("وَمِصْر في بـGoogle", ["وَ", "مِصْر", "في", "بـ", "Google"]),
        ("גר בחיפה של", ["גר", "ב", "חיפה", "של"]),
        ("וכשבירושלים מהעיר", ["ו", "כ", "ש", "ב", "ירושלים", "מ", "ה", "עיר"]),
    ],
)
def test_units_end_where_a_reader_sees_a_boundary(text, units):
    source = Source(text)
    assert [text[start:end] for start, end in source.units()] == units
    assert all(map(source.has, units))


def test_mentions_have_any_spelling_and_a_bound():
    source = Source("New York, New\nYork, New  York, New Yorker")
    assert source.mentions((10, 18)) == ((0, 8), (10, 18), (20, 29))
    source = Source("a " * 1000)
    for start in (0, 1000, 1998):
        mentions = source.mentions((start, start + 1))
        assert len(mentions) == MOST_MENTIONS and (start, start + 1) in mentions


def test_a_string_may_be_a_quote_until_it_leaves_every_spelling():
    source = Source("to Har-\nbour\r\nLane now")
    assert all(map(source.may_hold, [b"", b"Har-\\nb", b"Harbour L", b"Har-bour\\r"]))
    assert not any(map(source.may_hold, [b"Harbour  ", b"HarbourL", b"Lane to"]))


@pytest.mark.parametrize("rules", [{}, {"pattern": "^[^\n]*end$"}, {"minLength": 40}], ids=str)
def test_work_is_linear_in_a_wrapped_source(rules):
    def work(lines):
        began, text = pacing.current_meter().work, "some wrap-\nped  text\r\n" * lines + "end"
        (shape,) = root_of(JsonSchema(QUOTE | rules), source := Source.of(text)).live_shapes
        assert shape.lexeme.after(b"wrapped text some").endings()
        assert len(list(source.spans("wrapped text"))) == lines
        return pacing.current_meter().work - began

    work(5)
    assert work(600) < 4.5 * work(150)
