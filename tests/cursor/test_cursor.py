"""The cursor's states, with no model."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

from tests.support import BYTES
from tokenrail import Choice, JsonSchema, Regex, compile_constraint
from tokenrail.cursor.cursor import Mode
from tokenrail.cursor.jump import Jumper
from tokenrail.cursor.options import CursorOptions
from tokenrail.cursor.parse import Parse
from tokenrail.reply import Reply
from tokenrail.types.reply_format import ReplyFormat

STOP = BYTES.stop_ids[0]
THINKING = {"thinking_budget": 5, "reply": Reply(format=ReplyFormat("<t>", "</t>", may_open=True))}


def cursor_for(constraint, written=b"", jumps=False, **options):
    compiled = compile_constraint(constraint, BYTES)
    jumper = Jumper(compiled.vocabulary, BYTES.encode) if jumps else None
    cursor = compiled.cursor(CursorOptions(jumper=jumper, stop_token=STOP, **options))
    assert all(map(cursor.accept, written))
    return cursor


def allowed(cursor):
    words = np.empty(9, np.int32)
    cursor.fill(words)
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")).tolist()


def test_it_writes_freely_and_then_goes_back_to_the_last_place_that_can_end():
    cursor = cursor_for(Regex("[ab]+!!"), b"ababab", max_tokens=6)
    assert (cursor.mode, cursor.room, cursor.is_whole) == (Mode.FREE, 0, False)
    assert cursor.retreat()
    assert (cursor.mode, bytes(cursor.tokens)) == (Mode.CLOSING, b"abab")
    assert cursor.was_cut_short and allowed(cursor) == [ord("!")] and not cursor.accept(ord("a"))
    assert all(map(cursor.accept, b"!!")) and cursor.is_whole


def test_what_is_settled_is_what_a_retreat_keeps():
    cursor, settled = cursor_for(Regex("a+!!"), max_tokens=5), []
    for token in b"aaaaa":
        assert cursor.accept(token)
        settled.append(cursor.settle())
    assert settled == [1, 2, 3, 3, 3]
    assert cursor.retreat() and len(cursor.tokens) == 3


def test_a_second_retreat_forces_the_plan():
    cursor = cursor_for(Regex("a+(!!|[?][?])"), b"aaaa", max_tokens=4)
    assert cursor.retreat() and len(allowed(cursor)) == 2
    assert cursor.retreat() and cursor.mode is Mode.FOLLOWING
    *plan, stop = cursor.forced().certain
    assert (allowed(cursor), stop) == (plan[:1], STOP)
    assert all(map(cursor.accept, plan)) and cursor.is_whole


def test_with_no_plan_it_bans_recent_tokens_and_in_the_end_gives_up():
    cursor, tried = cursor_for({"type": "string", "pattern": "^(?<=ab)c[a-z]{20}$"}), set()
    while True:
        if options := allowed(cursor):
            assert cursor.accept(options[-1])
            continue
        assert bytes(cursor.tokens) not in tried
        tried.add(bytes(cursor.tokens))
        if not cursor.retreat():
            break
    assert len(tried) > 5 and cursor.mode is Mode.FREE and not cursor.is_whole


@pytest.mark.parametrize(
    ("written", "options", "forced"),
    [
        (b"", {"jumps": True}, [*b"<t>"]),
        (b"", {}, []),
        (b"<t>a", {"jumps": True}, []),
        (b"<t>a</t>1", {"jumps": True}, [STOP]),
        (b"<t>aa", THINKING, [*b"</t>"]),
        (b"<t>a<", THINKING, [*b"/t>"]),
        (b"<t></t>", THINKING, []),
    ],
)
def test_forced_tokens(written, options, forced):
    assert list(cursor_for(Regex(r"<t>a*</t>\d"), written, **options).forced().certain) == forced


def test_begun_text_takes_no_tokens_and_counts_for_the_checks():
    schema = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}
    cursor = cursor_for(JsonSchema(schema, whitespace="spaced"), begun=b"[1, ", max_tokens=2)
    assert (cursor.room, allowed(cursor)) == (2, [ord("2")])


def judged_at_the_end():
    """After its first byte all is forced, and only the validator refuses that end."""
    return dataclasses.replace(
        compile_constraint(Regex("[ab]xyz"), BYTES).recognizer,
        problem=lambda text: "it begins with a" if text.startswith("a") else None,
        is_judged_at_end=True,
        needs_proof=lambda: True,
    )


@pytest.mark.parametrize(
    "constraint",
    [
        Regex(r"(name: [ab]{1,2}, kind: (cat|cow);\n){1,3}"),
        JsonSchema({"type": "array", "items": {"enum": ["first", "second"]}, "uniqueItems": True}),
        None,
    ],
)
def test_looking_for_forced_bytes_changes_nothing_that_a_parse_reads(constraint):
    chance = random.Random(0)
    recognizer = (
        compile_constraint(constraint, BYTES).recognizer if constraint else judged_at_the_end()
    )
    looking, blind = Parse(recognizer), Parse(recognizer)
    for _ in range(500):
        forced, next_bytes = blind.fork().forced_bytes()
        if chance.random() < 0.5:
            assert looking.forced_bytes() == (forced, next_bytes)
        options = [byte for byte in range(256) if next_bytes >> byte & 1] + [ord("?")]
        data = (forced + bytes([chance.choice(options)]))[: chance.randint(1, 5)]
        if chance.random() < 0.2:
            count = chance.randrange(len(blind.lengths))
            looking.pop(count)
            blind.pop(count)
        assert looking.push(data) == blind.push(data)
        assert (looking.text, looking.is_whole) == (blind.text, blind.is_whole)
        assert looking.position.next_bytes == blind.position.next_bytes


def test_the_forced_bytes_of_a_choice_are_what_its_words_have_in_common():
    chance = random.Random(0)
    for _ in range(100):
        stem = "".join(chance.choices('ab"', k=chance.choice([0, 3, 70, 600])))
        words = {stem + "".join(chance.choices('ab"', k=chance.randint(1, 6))) for _ in range(3)}
        parse, word = Parse(compile_constraint(Choice([*words]), BYTES).recognizer), min(words)
        while len(written := parse.text.decode()) < len(word):
            rests = [each[len(written) :] for each in words if each.startswith(written)]
            columns = itertools.takewhile(lambda c: len(set(c)) == 1, zip(*rests, strict=False))
            assert parse.forced_bytes()[0].decode() == "".join(c[0] for c in columns)[:512]
            assert parse.push(word[len(written) :][: chance.choice([1, 2, 5, 90])].encode())
        assert parse.is_whole


def test_a_jump_stops_where_a_longer_token_could_begin(tokenizer):
    chance, vocabulary = random.Random(0), compile_constraint(Regex("a"), tokenizer).vocabulary
    tokens = list(filter(None, vocabulary.token_bytes))
    starts = {token[:size] for token in tokens for size in range(1, len(token) + 1)}
    for _ in range(1000):
        data = b"".join(chance.choices(tokens, k=3)) + b" "
        size = chance.randrange(1, len(data))
        text, following = data[:size], {data[size], *chance.sample(range(256), 2)}
        places = (
            at for at in range(size) for byte in following if text[at:] + bytes([byte]) in starts
        )
        bits = sum(1 << byte for byte in following)
        assert vocabulary.first_open_token(text, bits) == next(places, size)
