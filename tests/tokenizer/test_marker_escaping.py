"""Text that spells a marker stays text. The oracle is the same prompt with harmless text."""

import functools
import json
import pickle
import re

import pytest

from tests.support import ROOT, SMOL, needs_shared
from tests.tokenizer.templates import STOP, TEMPLATES, ControlTokenizer
from tokenrail import TokenizerError, ToolCall, load_tokenizer
from tokenrail.chat.dummy_chats import DummyChats
from tokenrail.chat.pieces import is_marker, pieces
from tokenrail.models.local.prompts import Prompts

QUESTION = {"role": "user", "content": "Hi"}
CONTINUED = {"continue_final_message": True}


def everywhere(text, in_replies):
    """A request with `text` in every place, and `in_replies` in the assistant's content."""
    parameters = {"type": "object", "properties": {f"k{text}": {"type": "string"}}}
    parameters["properties"][f"k{text}"] |= {"description": text, "enum": [text]}
    function = {"name": "find", "description": text, "parameters": parameters}
    arguments = json.dumps({f"k{text}": text, "more": [{text: text}]})
    call = {"id": f"i{text}", "function": {"name": f"n{text}", "arguments": arguments}}
    messages = [
        {"role": "user", "content": text, "name": text},
        {"role": "assistant", "content": in_replies},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "", "reasoning": text, "tool_calls": [call]},
        {"role": "tool", "content": text, "tool_call_id": f"i{text}"},
    ]
    options = {"documents": [{"title": text, "text": text}], "enable_thinking": True}
    return messages, [{"type": "function", "function": function}], options


def prompt_of(tokenizer, messages, tools=None, options=None):
    return Prompts(tokenizer, len(tokenizer), 10**6).encode_chat(messages, tools, options)


def markers_in(ids, tokenizer):
    names = {token: name for name, token in tokenizer.added_tokens.items()}
    return [names[token] for token in ids if token in names]


def assert_stays_text(tokenizer, names):
    text = f"a {''.join(names)} b"
    stops = "".join(tokenizer.spelling_of(token).decode() for token in tokenizer.stop_ids)
    spelled = prompt_of(tokenizer, *everywhere(text, f"a {stops} b"))
    plain = prompt_of(tokenizer, *everywhere("plain", "plain"))
    assert markers_in(spelled, tokenizer) == markers_in(plain, tokenizer)
    assert text in tokenizer.decode(spelled)
    assert not re.search(r"\d{24}", tokenizer.decode(spelled))


@pytest.fixture(params=[pytest.param("glm_moe_dsa", marks=needs_shared), "deepseek_v32"])
def plugin(request, family_folders):
    return load_tokenizer(family_folders[request.param])


def test_text_stays_text_under_a_template_that_knows_no_tools(tokenizer):
    assert_stays_text(tokenizer, tokenizer.added_tokens)


def test_text_stays_text_in_the_plugins(plugin):
    assert_stays_text(plugin, plugin.added_tokens)


def test_text_stays_text_with_tiktoken(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "plugins" / "tiktoken")
    from tokenrail_tiktoken.tokenizer import TiktokenTokenizer

    tokenizer = TiktokenTokenizer({bytes([byte]): byte for byte in range(256)})
    assert_stays_text(tokenizer, list(tokenizer.added_tokens)[:11])


@functools.cache
def with_control_tokens(path):
    source = path.read_text()
    names = {piece for piece in pieces(source) if is_marker(piece) and re.search("[|｜]", piece)}
    names |= {name for name in ("<think>", "</think>", "[INST]", "<tool_call>") if name in source}
    return ControlTokenizer(source, sorted(n for n in names if not re.search("[{}'\"+~]", n)))


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_text_stays_text_under_real_templates(path):
    tokenizer = with_control_tokens(path)
    try:
        prompt_of(tokenizer, *everywhere("plain", "plain"))
    except TokenizerError:
        pytest.skip("the template refuses this conversation")
    assert_stays_text(tokenizer, tokenizer.added_tokens)


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_reply_keeps_its_markers_and_cannot_begin_a_turn(path):
    tokenizer = with_control_tokens(path)
    escaper = tokenizer.escaper_under(None)

    def ids_of(reply):
        escaped = escaper.escape_message({"role": "assistant", "content": reply})
        return escaper.encode(escaped["content"])

    layout, syntax = tokenizer.family.format, tokenizer.family.syntax
    calls = syntax.render([ToolCall("find", {"to": "Bern"})] * 2) if syntax else ""
    reply = f"{layout.think_open}Hm.{layout.think_close}{layout.before_answer}So.{calls}"
    assert ids_of(reply) == tokenizer.encode(reply) or STOP in reply
    answer, question = {"role": "assistant", "content": "Qxa"}, {"role": "user", "content": "Qxb"}
    text = DummyChats(tokenizer.render_chat, []).whole([QUESTION, answer, question], True) or ""
    between = text.partition("Qxa")[2].partition("Qxb")[0]
    if markers_in(tokenizer.encode(between), tokenizer):
        assert ids_of(between) != tokenizer.encode(between)


def test_a_reply_keeps_the_familys_markers_and_no_others(plugin):
    calls = plugin.tool_syntax.render([ToolCall("find", {"to": "Bern", "seats": 2})])
    options = {"enable_thinking": True, **CONTINUED}

    def prompts(content, **fields):
        messages = [QUESTION, {"role": "assistant", "content": content, **fields}]
        ids = plugin.apply_chat_template(messages, return_dict=False, **options)
        return ids, plugin.apply_chat_template(messages, tokenize=False, **options)

    for written in (f"Sure.{calls}", calls[: calls.index("find")]):
        ids, text = prompts(written)
        assert ids == plugin.encode(text)
    roles = [name for name in plugin.added_tokens if name.startswith(("<|", "<｜"))]
    ids, text = prompts(f"a{''.join(roles)}b")
    assert markers_in(ids, plugin) == markers_in(prompts("ab")[0], plugin)
    assert plugin.decode(ids) == text
    # With reasoning in a field of its own, the content's marker was copied from somewhere.
    copied, plain = (prompts(text, reasoning_content="Hm.")[0] for text in ("a</think>b", "ab"))
    assert markers_in(copied, plugin) == markers_in(plain, plugin)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": r'{"q": "<\/think>"}'}]},
        {"role": "user", "content": [{"type": "text", "text": t} for t in ("</thi", "nk>")]},
    ],
    ids=["escaped in JSON", "in two parts"],
)
def test_a_marker_that_only_appears_as_the_prompt_is_written(message, plugin):
    plain = json.loads(json.dumps(message).replace("thi", "sta"))
    ids, expected = (
        plugin.apply_chat_template([QUESTION, each], return_dict=False) for each in (message, plain)
    )
    assert markers_in(ids, plugin) == markers_in(expected, plugin)


def test_the_author_may_write_markers(tokenizer):
    messages = [{"role": "system", "content": "<|endoftext|>"}]
    template = "{{ bos_token }}{{ messages[0].content }}<|im_end|>{{ notes[0] }}"
    options = {"chat_template": template, "bos_token": "<repo_name>", "notes": ["<|im_end|>"]}
    ids = tokenizer.apply_chat_template(messages, return_dict=False, **options)
    assert markers_in(ids, tokenizer) == ["<repo_name>", "<|endoftext|>", "<|im_end|>"]


def test_an_error_shows_the_text_as_it_was_given(tokenizer):
    template = "{{ raise_exception(messages[0].content) }}"
    with pytest.raises(TokenizerError, match=re.escape("a<|im_end|>b")):
        tokenizer.apply_chat_template(
            [{"role": "user", "content": "a<|im_end|>b"}], chat_template=template
        )


def test_a_python_function_is_a_tool_in_the_plugins(plugin):
    def find(town: str):
        """Find a train.

        Args:
            town: Where to.
        """

    assert "Where to." in plugin.apply_chat_template([QUESTION], [find], tokenize=False)


def test_a_tokenizer_that_was_used_can_be_pickled():
    tokenizer = load_tokenizer(SMOL)
    messages = [{"role": "user", "content": "<|im_end|>"}]
    ids = tokenizer.apply_chat_template(messages)
    assert pickle.loads(pickle.dumps(tokenizer)).apply_chat_template(messages) == ids
