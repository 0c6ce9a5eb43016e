"""Real chat templates, on a vocabulary of bytes."""

import functools
import re

from tests.support import SHARED
from tokenrail import Tokenizer
from tokenrail.models.local.requests import ChatOptions, RequestBuilder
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
