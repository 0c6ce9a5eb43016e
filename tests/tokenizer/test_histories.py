"""A history means what OpenAI's API says, whatever the template makes of positions and roles."""

import copy
import functools
import random
import re
import sys

import pytest

from tests.support import needs_shared
from tests.tokenizer.templates import TEMPLATES, TemplateTokenizer, loaded
from tests.tokenizer.test_conversations import template
from tests.vision import data_url
from tokenrail import Regex, RequestError, load_tokenizer
from tokenrail.chat.family import Family
from tokenrail.chat.history import fitted
from tokenrail.chat.images import Illustrated, has_images
from tokenrail.chat.results import NO_RESULT, paired
from tokenrail.models.local.prompts import Prompts
from tokenrail.models.local.requests import ChatOptions, RequestBuilder
from tokenrail.models.remote.bodies import _messages
from tokenrail.types.sampling import SamplingParams

NAMES = ("look", "fetch", "count")
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "A text."}}}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "A.", "parameters": PARAMETERS}}
    for n in NAMES
]
TAKES_TURNS = template(
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Turns.') }}{% endif %}"
)
IMAGE = {"type": "image_url", "image_url": {"url": data_url(b"pixels")}}


def says(role, content):
    return {"role": role, "content": content}


def calling(*ids, name=None):
    """The assistant's calls. Each has its id as its name, unless that is given."""
    calls = [
        {"id": each, "function": {"name": name or each, "arguments": {"x": "y"}}} for each in ids
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(identifier, content, **fields):
    return {"role": "tool", "tool_call_id": identifier, "content": content, **fields}


GO = says("user", "Go.")


def random_history(seed):
    """A history as it may arrive, the same in good order, and the texts that must be shown."""
    chance, texts = random.Random(seed), []

    def text(kind):
        texts.append(f"{kind}{len(texts)}q")
        return texts[-1]

    given = [says("system", text("rule")), says("user", text("ask"))]
    given += [says("user", text("ask")) for _ in range(seed % 2)]
    tidy = list(given)
    for _ in range(3):
        # Each turn numbers its calls anew.
        ids = [f"call_{number}" for number in range(chance.randint(1, 3))]
        turn, results = calling(*ids), []
        for call in turn["tool_calls"]:
            argument = text("arg")
            call["function"] = {"name": chance.choice(NAMES), "arguments": {"x": argument}}
            texts.append(found := argument.replace("arg", "res"))
            forms = [found, found, [{"type": "text", "text": found}], {"text": "a", "b": found}]
            results.append(result(call["id"], chance.choice([*forms, [{"b": found}]])))
        arrived = list(results)
        if len(ids) > 1 and chance.random() < 0.5:
            texts.pop(-1 - 2 * (len(ids) - 1 - (lost := chance.randrange(len(ids)))))
            results[lost] = result(ids[lost], NO_RESULT)
            del arrived[lost]
        chance.shuffle(arrived)
        role = chance.choice(["system", "developer", "user", "tool", None])
        notes = [says(role, text("note"))] if role else []
        notes = [result("call_gone", notes[0]["content"])] if role == "tool" else notes
        place = chance.randrange(len(arrived))
        ending = [says("assistant", text("say")) for _ in range(chance.randrange(3))]
        ending += [says("user", text("ask"))] if ending else []
        given += [turn, *arrived[:place], *notes, *arrived[place:], *ending]
        tidy += [turn, *results, *notes, *ending]
    return given, tidy, texts


def assert_histories_hold(render, seeds):
    for seed in seeds:
        given, tidy, texts = random_history(seed)
        before = copy.deepcopy(given)
        prompt = render(given)
        assert prompt == render(tidy) and given == before
        assert [text for text in texts if text not in prompt] == []
        # Read by position, as a model does: each result answers the oldest open call.
        waiting = []
        for kind, number in re.findall(rf"(arg|res|{NO_RESULT})(\d*)q?", prompt):
            if kind == "arg" and number:
                waiting.append(number)
            elif number or kind == NO_RESULT:
                assert waiting.pop(0) == number or kind == NO_RESULT
        assert waiting == []


def prompt_under(tokenizer, messages, tools=None, **options):
    ids = Prompts(tokenizer, len(tokenizer), 10**7).encode_chat(messages, tools, options)
    return tokenizer.decode(ids)


def options_for(path):
    """What a template cannot do without."""
    if "tts" in path.stem:
        pytest.skip("the template takes lyrics, and no conversation")
    return {"functions": "[]", "datetime": "now"} if "firefunction" in path.stem else {}


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_any_history_holds_under_real_templates(path):
    first, options = 8 * TEMPLATES.index(path), options_for(path)
    render = functools.partial(prompt_under, loaded(path)[0], tools=TOOLS, **options)
    assert_histories_hold(render, range(first, first + 8))


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_text_beside_calls_is_shown_under_real_templates(path):
    for reasoning in ("", "Hm."):
        turn = calling("look") | {"content": "One moment.", "reasoning": reasoning}
        messages = [GO, turn, result("look", "Found")]
        prompt = prompt_under(loaded(path)[0], messages, TOOLS, **options_for(path))
        assert "Found" in prompt.partition("One moment.")[2]


@pytest.fixture(
    scope="module", params=[pytest.param("glm_moe_dsa", marks=needs_shared), "deepseek_v32"]
)
def plugin(request, family_folders):
    return load_tokenizer(family_folders[request.param])


@pytest.fixture(scope="module")
def deepseek(family_folders):
    return load_tokenizer(family_folders["deepseek_v32"])


@pytest.mark.parametrize("thinks", [False, True])
def test_any_history_holds_in_the_plugins(plugin, thinks):
    options = {"tools": TOOLS, "enable_thinking": thinks}
    assert_histories_hold(functools.partial(prompt_under, plugin, **options), range(15))
    options |= {"tokenize": False, "add_generation_prompt": True}
    assert_histories_hold(functools.partial(plugin.apply_chat_template, **options), range(15))


def outline(messages, **options):
    """Each message's calls, or else its content. Each result must have the id of its call."""
    messages, ids = paired(messages, **options), []
    for at, message in enumerate(messages):
        for offset, call in enumerate(message.get("tool_calls", ()), 1):
            ids.append(call["id"])
            following = messages[at + offset : at + offset + 1]
            assert all(m["tool_call_id"] == ids[-1] for m in following if m["role"] == "tool")
    assert all(ids) and len(set(ids)) == len(ids)
    return [
        "".join(call["function"]["name"] for call in each.get("tool_calls", ())) or each["content"]
        for each in messages
    ]


def told(identifier, content):
    return f"A result of a tool (call {identifier}):\n<tool_response>\n{content}\n</tool_response>"


def without_ids(turn):
    return turn | {"tool_calls": [{"function": each["function"]} for each in turn["tool_calls"]]}


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([calling("a", "b"), says("tool", "A"), says("tool", "B")], ["ab", "A", "B"]),
        ([calling("a", "b"), says("tool", "B"), result("a", "A")], ["ab", "A", "B"]),
        ([calling("a", "b"), result(None, "B", name="b")], ["ab", NO_RESULT, "B"]),
        ([without_ids(calling("a", "b")), result("1", "A"), result("2", "B")], ["ab", "A", "B"]),
        ([calling("a", "a"), result("a", "1"), result("a", "2")], ["aa", "1", "2"]),
        ([calling("a"), GO, calling("a", name="b"), result("a", "B")], ["a", "Go.", "b", "B"]),
        ([calling("a"), calling("b"), result("b", "B"), result("a", "A")], ["a", "A", "b", "B"]),
        ([calling("a"), calling("b"), result("b", "B")], ["a", NO_RESULT, "b", "B"]),
        (
            [calling("a"), GO, calling("b"), result("a", "A"), calling("c"), result("c", "C")],
            ["a", "A", "Go.", "b", NO_RESULT, "c", "C"],
        ),
        ([calling("a"), result("x", "X")], ["a", told("x", "X")]),
        ([calling("a"), result("a", "1"), result("a", "2")], ["a", "1", told("a", "2")]),
        ([result("x", "X"), GO], [told("x", "X"), "Go."]),
        ([calling("a"), GO, calling("b")], ["a", "Go.", "b"]),
    ],
)
def test_a_result_finds_its_call_and_no_other(messages, expected):
    assert outline(messages) == expected


def test_what_the_assistant_says_before_its_results_stays_before_them():
    turn, found = paired([calling("a"), says("assistant", "One moment."), result("a", "A")])
    assert (turn["content"], len(turn["tool_calls"]), found["content"]) == ("One moment.", 1, "A")


def test_the_last_results_may_be_yet_to_come():
    messages = [calling("a", "b", "c"), result("b", "B")]
    assert outline(messages, is_whole=False) == ["abc", NO_RESULT, "B"]
    assert outline(messages) == ["abc", NO_RESULT, "B", NO_RESULT]


def test_a_result_stays_one_where_the_call_is_in_the_text():
    messages = [GO, says("assistant", "<tool_call>a</tool_call>"), says("tool", "A")]
    assert fitted(messages, [], Family(None), str)[-1]["role"] == "tool"
    assert fitted(messages, [], Family(None, shows_lone_results=False), str)[-1]["role"] == "user"


def test_any_tokenizer_puts_results_in_order(tokenizer):
    turn, first, second = calling("a", "b") | {"content": ""}, result("a", "A"), result("b", "B")
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False)
    expected = tokenizer._wrapped.apply_chat_template([GO, turn, first, second], tokenize=False)
    assert render([GO, turn, second, first]) == render([GO, turn, first, second]) == expected


def test_a_served_model_gets_results_right_after_their_calls():
    sent = _messages([calling("a", "b"), result("b", [IMAGE]), GO, result("a", "A")])
    assert [each.get("tool_call_id") for each in sent] == [None, "a", "b", None, None]
    assert sent[3]["content"][1] == IMAGE


def test_turns_are_joined_only_where_roles_must_alternate():
    messages = [says("user", "a"), says("user", "b"), *[says("assistant", c) for c in "cd"], GO]
    strict, lenient = (
        prompt_under(TemplateTokenizer(t), messages) for t in (TAKES_TURNS, template())
    )
    assert "user\na\n\nb<" in strict and "assistant\nc\n\nd<" in strict
    assert lenient.count("<|im_end|>") == 5


def test_old_functions_and_refusals_are_kept(plugin):
    function = {"name": "look", "arguments": '{"x": "y"}'}
    old = [
        {"role": "assistant", "content": None, "function_call": function},
        {"role": "function", "name": "look", "content": "Found"},
        {"role": "assistant", "content": None, "refusal": "No."},
        GO,
        says("assistant", [{"type": "refusal", "refusal": "Never."}]),
    ]
    new = [calling("look"), result("look", "Found"), says("assistant", "No."), GO]
    new.append(says("assistant", "Never."))
    for render in (
        functools.partial(plugin.apply_chat_template, tokenize=False),
        functools.partial(prompt_under, plugin),
        functools.partial(prompt_under, TemplateTokenizer(TAKES_TURNS)),
    ):
        assert render([GO, *old, GO]) == render([GO, *new, GO])


def test_an_old_call_cannot_spell_a_marker(plugin):
    def count(text):
        function = {"name": "look", "arguments": f'{{"x": "{text}"}}'}
        ids = plugin.apply_chat_template([GO, {"role": "assistant", "function_call": function}])
        return ids["input_ids"].count(plugin.added_tokens["</think>"])

    assert count("<\\/think>") == count("plain")


@pytest.mark.parametrize(
    "part",
    [
        IMAGE,
        {"type": "input_image", "image_url": IMAGE["image_url"]["url"], "detail": "auto"},
        {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": "cGl4ZWxz"},
        },
        {"type": "image", "mimeType": "image/png", "data": "cGl4ZWxz"},
    ],
)
def test_an_image_in_a_result_follows_the_results(part):
    shot = result("a", [{"type": "text", "text": "Saved."}, part])
    chat = Illustrated([GO, calling("a", "b"), shot, result("b", "B")])
    assert chat.sources == [IMAGE["image_url"]["url"]]
    assert [each["role"] for each in chat.messages[2:]] == ["tool", "tool", "user"]
    assert chat.messages[2]["content"] == "Saved.\n[Image 1, shown below]"
    assert chat.without_images()[-1]["role"] == "tool"


@pytest.mark.parametrize(
    "data",
    [
        [{"type": "image", "id": 7}],
        [{"type": "image", "path": "cat.png"}],
        [{"type": "image", "url": "https://example.com/cat.png", "title": "A cat"}],
        [{"text": "A cat", "page": 3}],
        IMAGE,
    ],
)
def test_data_stays_data(data):
    messages = [GO, calling("a"), result("a", data)]
    assert not has_images(messages) and paired(messages)[-1]["content"] == data


def test_a_model_that_does_not_see_refuses_an_image_in_a_result(plugin):
    builder = RequestBuilder(plugin, len(plugin), 1000, "auto", True)
    chat = functools.partial(builder.of_chat, constraint=None, params=SamplingParams())
    for identifier in ("a", "unknown"):
        messages = [GO, calling("a"), result(identifier, [IMAGE])]
        for refuse in (chat, plugin.apply_chat_template):
            with pytest.raises(RequestError, match="takes no images"):
                refuse(messages)


def test_a_result_that_is_no_json_is_refused():
    with pytest.raises(RequestError, match="result is not JSON.*Give it as text"):
        prompt_under(TemplateTokenizer(template()), [GO, calling("a"), result("a", {"a": {1}})])


def test_deepseek_opens_an_answer_unless_it_is_told_not_to(deepseek):
    render = functools.partial(deepseek.apply_chat_template, [GO], tokenize=False)
    assert render(add_generation_prompt=False).endswith("Go.")
    assert render() == render(add_generation_prompt=True)
    assert render().endswith("Go.<｜Assistant｜></think>")


def test_deepseek_drops_a_developers_message_only_when_asked(deepseek):
    messages = [says("developer", "Be brief."), GO]
    render = functools.partial(
        deepseek.apply_chat_template, messages, tokenize=False, thinking=True
    )
    assert "Be brief." in render() and "Be brief." not in render(drop_thinking=True)


def test_deepseek_goes_on_with_reasoning_that_is_continued(deepseek):
    builder = RequestBuilder(deepseek, len(deepseek), 1000, "auto", True)
    options = ChatOptions(template_options={"thinking": True, "continue_final_message": True})
    for content, ending in [("", "<think>Let me"), ("4", "Let me</think>4")]:
        messages = [GO, {"role": "assistant", "reasoning": "Let me", "content": content}]
        request = builder.of_chat(messages, Regex(r"\d+"), SamplingParams(), options)
        assert deepseek.decode(request.prompt).endswith(ending)
        assert request.reply.is_thinking == (not content)


def long_histories(size):
    ids = [str(number) for number in range(size)]
    yield [says("system", "Be brief.")] * size
    yield [GO] * size
    yield [GO, calling(*ids), *(result(each, "A") for each in reversed(ids))]
    yield [GO, calling(*ids), *[says("tool", "A")] * size]
    yield [GO, *[calling("a"), GO, result("a", "A")] * (size // 3)]


def lines_run(function):
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize(
    "family",
    [
        Family(None),
        Family(None, shows_parallel_calls=False, shows_user_after_results=False),
        Family(None, shows_calls=False, shows_results=False, alternating_roles=("user",)),
    ],
)
def test_the_work_to_fit_a_history_grows_with_its_length(family):
    for histories in zip(long_histories(60), long_histories(600), strict=True):
        fits = (functools.partial(fitted, each, [], family, lambda x: x) for each in histories)
        short, long = map(lines_run, fits)
        assert long <= 10.5 * short


def test_20_000_messages_become_one_turn():
    prompt = prompt_under(TemplateTokenizer(TAKES_TURNS), [GO] * 20_000)
    assert prompt.count("Go.") == 20_000 and prompt.count("<|im_end|>") == 1
