"""However a reply is cut into pieces, its stream has the parts of the whole."""

import dataclasses
import itertools
import json
import random
import weakref

import pytest

from tests.support import BYTES, needs_shared
from tests.tokenizer.templates import CALLS, TEMPLATES, has_syntax, loaded, own_reply, request_for
from tokenrail import Regex, TokenizerError, ToolCall, ToolSyntax
from tokenrail.engine.outputs import output_of
from tokenrail.engine.request import Request
from tokenrail.engine.sequence import Sequence
from tokenrail.engine.streaming import Streamer
from tokenrail.reply import Reply
from tokenrail.reply.splitter import Splitter
from tokenrail.types.reply_format import ReplyFormat
from tokenrail.types.sampling import SamplingParams

STOP_ID = 256
THINKS = ReplyFormat("<think>", "</think>", may_open=True, think_gap=3, call_gap=3)


def cut_at_random(whole, generator):
    count = generator.choice([1, len(whole) // 8, len(whole)])
    cuts = sorted(generator.choices(range(len(whole) + 1), k=count))
    return [whole[start:end] for start, end in itertools.pairwise([0, *cuts, len(whole)])]


def request_with_what_works(path):
    try:
        return request_for(
            path, choice="auto" if has_syntax(path) else "none", enable_thinking=True
        )
    except TokenizerError:
        # The template takes no ordinary conversation.
        return loaded(path)[1].of_prompt("Book it.", None, SamplingParams())


def replies(path, request):
    """Texts that the model may write, each with its content and its calls."""
    reply, form = request.reply, request.reply.format
    thought = "" if reply.is_thinking else form.think_open
    thought = f"{thought}Hm, é.{form.think_close}" if reply.may_think else ""
    answer = thought + form.before_answer + "Zürich, at 4."
    yield answer + "".join(form.after_answer), "Zürich, at 4.", []
    calls = CALLS[: 1 + reply.syntax.is_parallel]
    if reply.tools:
        yield own_reply(path, request, "", calls)[0], "", calls
    if reply.triggers:
        yield (
            answer + reply.syntax.render(ToolCall(*call) for call in calls),
            "Zürich, at 4.",
            calls,
        )


def jumble(reply, generator):
    """A text of the reply's markers and calls, whole or broken off, mostly in their own order."""
    form, call = reply.format, reply.syntax.render([ToolCall(*CALLS[0])])
    parts = [form.think_open, "Hm, é.", form.think_close, form.before_answer, "So: 4 < 5."]
    parts += ["".join(form.after_answer), call]
    text = ""
    for part in parts:
        stray = generator.choice(parts)
        stray = stray[: generator.randint(0, len(stray))]
        text += generator.choice(["", "", "", "\n", " \n\n", stray])
        text += part if generator.random() < 0.7 else ""
    return text


def parts_of(reply, pieces):
    splitter, taken = Splitter(reply), []
    for left, piece in zip(reversed(range(len(pieces))), pieces, strict=True):
        splitter.feed(piece, is_last=not left)
        taken.append(splitter.take())
    reasoning, content = map("".join, zip(*taken, strict=True))
    return reasoning, content, splitter.calls, splitter.answer_start, splitter.content_start


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_any_cutting_of_any_text_gives_the_parts_of_the_whole(path):
    free, generator = request_with_what_works(path).reply, random.Random(path.stem)
    for reply in (free, dataclasses.replace(free, constraint=Regex(" ?S.*"))):
        for _ in range(30):
            text = jumble(reply, generator)
            pieces = cut_at_random(text, generator)
            assert parts_of(reply, pieces) == parts_of(reply, [text]), pieces


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_the_stream_of_a_reply_adds_up_to_its_output(path):
    request, generator = request_with_what_works(path), random.Random(path.stem)
    for (text, content, calls), _ in itertools.product(replies(path, request), range(3)):
        sequence = Sequence(request, 0, list(request.prompt))
        streamer, pieces = Streamer(sequence, 0), []
        for data in cut_at_random(text.encode(), generator):
            for byte in data:
                sequence.append(byte, None, 0.0)
            pieces += filter(None, [streamer.next_piece()])
        sequence.append(STOP_ID, None, 0.0)
        pieces.append(streamer.last_piece(output := output_of(sequence)))
        assert "".join(piece.text for piece in pieces) == output.text == content
        assert "".join(piece.reasoning for piece in pieces) == (output.reasoning or "")
        streamed = {}
        for _, call_id, name, more in itertools.chain(*(piece.calls for piece in pieces)):
            streamed[call_id, name] = streamed.get((call_id, name), "") + more
        assert [(*key, json.loads(text)) for key, text in streamed.items()] == [
            (call.id, *expected) for call, expected in zip(output.tool_calls, calls, strict=True)
        ]


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("\n<think>\nHm.\n</think>\n\nSo. ", "Hm.", "So. "),
        ("<think>Hm. </thi", "Hm. </thi", ""),
        (" <thin", None, " <thin"),
        ("So <think>a</think>", None, "So <think>a</think>"),
    ],
)
def test_reasoning_stands_only_at_the_start(text, reasoning, content):
    assert Reply(format=THINKS).split(text)[:2] == (reasoning, content)


def test_the_starts_are_in_bytes_that_may_end_inside_a_character():
    reply = Reply(tools=(("find", None),), syntax=ToolSyntax(), format=THINKS)
    data = bytearray("> <think>é</think>\né\n<tool_call>é".encode()[:-1])
    answer = data.index(b"\n") + 1
    assert reply.starts_in(data, 2) == (answer, answer, data.index(b"<tool_call>"))
    assert reply.starts_in(data[:12], 2) == (None, None, None)


def test_a_finished_stream_lets_go_of_its_reply_at_once():
    stop_ids = frozenset(BYTES.stop_ids)
    request = Request([1], SamplingParams(), 9, BYTES.token_bytes, stop_ids, Reply(format=THINKS))
    sequence, reply = Sequence(request, 0, [1]), weakref.ref(request.reply)
    Streamer(sequence, 0).last_piece(output_of(sequence))
    del request, sequence
    assert reply() is None
