"""Real chat templates: what each writes itself is the oracle for what is derived from it."""

import functools
import json
import re

import pytest

from tests.cursor.walks import draw, uniformly
from tests.support import SHARED, allowed_tokens, needs_shared
from tokenrail import RequestError, Tokenizer
from tokenrail.chat.pieces import is_marker, pieces
from tokenrail.models.local.requests import ChatOptions, RequestBuilder
from tokenrail.reply.calls import calls_so_far
from tokenrail.reply.splitter import Splitter
from tokenrail.types.sampling import SamplingParams

TEMPLATES = sorted((SHARED / "data" / "templates").glob("*.jinja"))
QUESTION = [{"role": "user", "content": "Book it."}]
STOP = "<|stop|>"
TEXT = {"type": "string", "description": "A text."}
TRIP = {"to": TEXT, "seats": {"type": "integer", "description": "A number."}}
TRIP["when"] = {
    "type": "object",
    "description": "An object.",
    "additionalProperties": False,
    "properties": {"late": {"type": "boolean"}, "days": {"type": "array", "items": TEXT}},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {"type": "object", "properties": properties, "required": ["to"]},
        },
    }
    for name, properties in [("find_train", TRIP), ("find", {"to": TEXT})]
]
CALLS = [
    (
        "find_train",
        {"to": 'Zürich "HB" 42', "seats": 2, "when": {"late": True, "days": ["it's", "b"]}},
    ),
    ("find", {"to": "42"}),
]


class TemplateTokenizer(Tokenizer):
    def __init__(self, template):
        super().__init__([bytes([byte]) for byte in range(256)] + [None], [256], {STOP: 256})
        self.chat_template = template

    def encode(self, text, add_special_tokens=False):
        return list(text.encode())

    encode_plain = encode

    def render_chat(self, conversation, **options):
        return self._render_template(conversation, bos_token="<s>", eos_token=STOP, **options)


@functools.cache
def loaded(path):
    tokenizer = TemplateTokenizer(path.read_text())
    return tokenizer, RequestBuilder(tokenizer, 257, 100_000, "auto", True)


def request_for(path, messages=QUESTION, choice="auto", **options):
    chat = ChatOptions(TOOLS, choice, True, options)
    return loaded(path)[1].of_chat(messages, None, SamplingParams(max_tokens=600), chat)


def has_syntax(path):
    family = loaded(path)[0].family
    return family.syntax is not None and family.shows_calls


def own_reply(path, request, content, calls):
    """The template's rendering of a reply, from where the prompt ends."""
    requests = loaded(path)[1]
    thought = "Let me see." if request.reply.may_think else ""
    made = [{"id": f"call_{n}", "function": {"name": n, "arguments": a}} for n, a in calls]
    message = {"role": "assistant", "content": content, "tool_calls": made, "reasoning": thought}
    options = {"add_generation_prompt": False, "enable_thinking": True}
    whole = bytes(requests.encode_chat([*QUESTION, message], TOOLS, options)).decode()
    prompt, whole = (t.rpartition("Book it.")[2] for t in (bytes(request.prompt).decode(), whole))
    own = request.reply.format
    if not whole.startswith(prompt):
        # The prompt opens or closes reasoning in a way that the history does not repeat.
        starts = [
            whole.find(text) for text in (thought, content, request.reply.syntax.trigger) if text
        ]
        whole = whole[min(start for start in starts if start >= 0) :]
        prompt = "" if thought in whole or not request.reply.is_thinking else None
        whole = whole if prompt == "" else own.think_close + whole
    return whole.removeprefix(prompt or "").partition(STOP)[0], thought if thought in whole else ""


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_templates_own_calls_walk_and_parse_back(path):
    if not has_syntax(path):
        pytest.skip("the template writes no calls that can be read")
    request = request_for(path, enable_thinking=True)
    reply = request.reply
    calls = CALLS[: 1 + reply.syntax.is_parallel]
    text, thought = own_reply(path, request, "", calls)
    # The last markers end the turn, and this tokenizer does not know them as stop tokens.
    fault = request.compiled.recognizer.first_fault(text)
    text = text[: fault[0]] if fault else text
    assert request.compiled.recognizer.first_fault(text) is None, fault
    parts = reply.split(text)
    assert [(call.name, call.arguments) for call in parts.calls] == calls
    assert (parts.content, parts.reasoning or "") == ("", thought)
    splitter = Splitter(reply)
    for character in text:
        splitter.feed(character)
    assert splitter.take() == (thought, "")
    whole = calls_so_far(reply, splitter.calls)
    assert [(name, json.loads(arguments)) for name, arguments in whole] == calls
    for end in range(len(splitter.calls)):
        for begun, final in zip(calls_so_far(reply, splitter.calls[:end]), whole, strict=False):
            assert begun[0] == final[0] and final[1].startswith(begun[1]), splitter.calls[:end]


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_random_call_can_be_sent_back(path):
    tokenizer = loaded(path)[0]
    try:
        request = request_for(path, choice="required")
    except RequestError as error:
        assert tokenizer.family.syntax is None and "never forced" in str(error)
        return
    for seed in range(2):
        budget = request.compiled.fewest_tokens() + 60
        text = draw(request.compiled.matcher(budget), tokenizer, uniformly, seed, budget, probes=1)
        assert request.reply.problem(text) is None
    call = request.reply.split(text).calls[0].to_openai() | {"id": "call_from_a_client"}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Platform 7"}
    answer = {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Hm."}
    rules = [{"role": "developer", "content": "Be polite."}]
    prompt = bytes(request_for(path, [*rules, *QUESTION, answer, result]).prompt).decode()
    assert all(text in prompt for text in ("Platform 7", "Be polite.", "find_train", "seats"))


class ControlTokenizer(TemplateTokenizer):
    """Each marker of the template's replies is a control token, as in most real vocabularies."""

    def __init__(self, template, markers):
        added = {name: 256 + at for at, name in enumerate([STOP, *markers])}
        token_bytes = [bytes([byte]) for byte in range(256)] + [None] * len(added)
        Tokenizer.__init__(self, token_bytes, [256], added)
        self.chat_template = template

    def encode(self, text, add_special_tokens=False):
        parts = re.split(f"({'|'.join(map(re.escape, self.added_tokens))})", text)
        return [
            t
            for p in parts
            for t in ([self.added_tokens[p]] if p in self.added_tokens else p.encode())
        ]


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_templates_own_calls_walk_in_control_tokens(path):
    if not has_syntax(path):
        pytest.skip("the template writes no calls that can be read")
    plain = request_for(path, enable_thinking=True)
    text, _ = own_reply(path, plain, "", CALLS[:1])
    fault = plain.compiled.recognizer.first_fault(text)
    text = text[: fault[0]] if fault else text
    markers = {piece for piece in pieces(text) if is_marker(piece) and "find" not in piece}
    tokenizer = ControlTokenizer(path.read_text(), sorted(markers - {"<to>", "</to>"}))
    chat = ChatOptions(TOOLS, "auto", True, {"enable_thinking": True})
    requests = RequestBuilder(tokenizer, len(tokenizer), 100_000, "auto", True)
    request = requests.of_chat(QUESTION, None, SamplingParams(max_tokens=600), chat)
    matcher = request.compiled.matcher()
    for token in [*tokenizer.encode(text), 256]:
        assert token in allowed_tokens(matcher, tokenizer), tokenizer.decode([token])
        assert matcher.accept(token)


@needs_shared
def test_nine_in_ten_templates_that_write_calls_are_read():
    writing = [path for path in TEMPLATES if loaded(path)[0].family.shows_calls]
    assert len(writing) >= 39 and sum(map(has_syntax, writing)) >= 0.9 * len(writing)
