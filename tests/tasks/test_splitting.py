import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrail.tasks.splitting import segments, size_of, split

PIECES = [
    "word",
    "Name",
    " ",
    " ",
    "\n",
    "\n\n",
    ". ",
    ", ",
    "北京",
    "。",
    "é",
    "👩‍👩‍👧",
    "Mr. ",
    "\r\n",
]


def pieces_of(text, size, overlap=0):
    return [text[start:end] for start, end in split(text, size, overlap)]


@given(st.lists(st.sampled_from(PIECES), max_size=200).map("".join), st.integers(40, 200))
def test_the_parts_cover_the_text_and_move_on(text, size):
    spans = list(split(text, size, size // 5))
    assert (spans[0][0], spans[-1][1]) == (0, len(text))
    for (start, end), (next_start, next_end) in itertools.pairwise(spans):
        assert start < next_start <= end <= next_end
    assert all(size_of(text[slice(*span)]) <= 2 * size for span in spans)
    assert "".join(pieces_of(text, size)) == text


@pytest.mark.parametrize(
    "expected",
    [
        ["One thing. Then another.\n\n", "A third. And a fourth."],
        ["A line that is\nwrapped ends. ", "Then\nanother one goes on"],
        ["Tea 2 at 3.50\nCake 1 at 4.00\n", "Soup 1 at 6.00"],
        ["She wrote a note to Mr. J. Smith, ", "who never answered"],
        ["他去了北京。她留在上海。", "我们都在等。"],
    ],
)
def test_a_cut_is_at_the_strongest_boundary(expected):
    assert pieces_of("".join(expected), 40) == expected


def test_a_part_repeats_only_whole_sentences():
    text = "This is the first sentence. No. Two. And then this is the last one."
    assert pieces_of(text.replace("No.", "Then").replace("Two", "more"), 45, 15) == [
        "This is the first sentence. Then more. ",
        "Then more. And then this is the last one.",
    ]


def test_segments_are_lines_and_sentences():
    text = "Tea 3.50\nIt was good. Dr. Li paid."
    assert [text[slice(*span)] for span in segments(text)] == [
        "Tea 3.50\n",
        "It was good. ",
        "Dr. Li paid.",
    ]
