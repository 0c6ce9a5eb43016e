"""Reasoning, tools and histories under templates that say little or nothing of them."""

import pytest
import transformers

import tokenrail
from tests.support import SMOL, model_that_wishes
from tokenrail import LLM, ConfigError, RequestError, TokenizerError
from tokenrail.testing import check_tokenizer

QUESTION = [{"role": "user", "content": "Go."}]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": SCHEMA}}]
REASONING = (
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
)


def template(inside="", start="", roles="m.role"):
    return (
        f"{start}{{% for m in messages if {roles} %}}<|im_start|>{{{{ m.role }}}}\n{inside}"
        "{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def wishing(text, chat_template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    options = {"backend": "pytorch", "jump_forward": False, "chat_template": chat_template}
    return LLM(model_that_wishes(text, tokenizer), tokenizer=tokenizer, **options)


def answer(llm, messages=QUESTION, **options):
    options = {"temperature": 0, "max_tokens": 60, **options}
    output = llm.chat(messages, **options)[0].outputs[0]
    pieces = list(llm.stream(messages, **options))
    assert "".join(piece.text for piece in pieces) == output.text
    assert "".join(piece.reasoning for piece in pieces) == (output.reasoning or "")
    return output


def prompt_of(llm, messages, **options):
    return llm.tokenizer.decode(llm.chat(messages, max_tokens=40, **options)[0].prompt_token_ids)


def test_reasoning_that_the_model_opens_itself():
    llm = wishing('<think>\nIs it 3 km or 42?\n</think>\n\n{"n": 42}', template(REASONING))
    output = answer(llm, constraint=SCHEMA)
    assert (output.reasoning, output.value) == ("Is it 3 km or 42?", {"n": 42})
    assert output.fields["/n"].confidence > 0.9
    stopped = answer(llm, stop=[" km", " 42"])
    assert (stopped.reasoning, stopped.text) == ("Is it 3 km or 42?", '{"n":')
    brief = answer(llm, constraint=SCHEMA, thinking_budget=4)
    assert brief.valid and brief.reasoning == "Is it"
    direct = answer(wishing('{"n": 1}', template(REASONING)), constraint=SCHEMA, thinking_budget=0)
    assert (direct.reasoning, direct.value) == (None, {"n": 1})


def test_calls_that_are_bare_json_beside_an_answer_that_is_json():
    calls = (
        '{% for c in m.tool_calls or [] %}{"name": "{{ c.function.name }}", "parameters": '
        "{{ c.function.arguments | tojson }}}{% endfor %}"
    )
    llm = wishing('{"name": "count", "parameters": {"n": 7}}', template(calls))
    output = answer(llm, tools=TOOLS)
    assert (output.text, output.tool_calls) == ("", [tokenrail.ToolCall("count", {"n": 7})])
    assert answer(llm, tools=TOOLS, tool_choice="required", constraint=SCHEMA).tool_calls
    prose = 'Write {"name": "Lea"} there.'
    assert answer(wishing(prose, template(calls)), tools=TOOLS).text == prose


def test_an_unknown_syntax_is_refused_and_never_replaced():
    llm = wishing("Hello", template(start="{{ tools | tojson }}"))
    with pytest.raises(RequestError, match="never forced.*chat_template"):
        llm.chat(QUESTION, tools=TOOLS)
    assert answer(llm, tools=TOOLS, tool_choice="none").text == "Hello"


def test_nothing_of_a_history_is_dropped():
    call = {"id": "c1", "function": {"name": "count", "arguments": '{"n": "cut of'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Not JSON <|im_end|>"},
        {"role": "assistant", "content": "Sorry.", "tool_calls": []},
        {"role": "system", "content": "Speak Romansh."},
        {"role": "user", "content": "Again."},
    ]
    llm = wishing("Hello", template(roles="m.role in ['user', 'assistant']"))
    result = llm.chat(messages, tools=TOOLS, max_tokens=1)[0]
    prompt = llm.tokenizer.decode(result.prompt_token_ids)
    texts = [
        "Be brief.",
        '"required": ["n"]',
        "Go.",
        "cut of",
        "Not JSON",
        "Sorry.",
        "Romansh",
        "Again.",
    ]
    assert sorted(texts, key=prompt.index) == texts
    assert result.prompt_token_ids.count(2) == 5 == prompt.count("<|im_end|>") - 1


def test_ids_and_arguments_take_the_form_that_the_template_asks_for():
    calls = (
        "{% for c in m.tool_calls or [] %}{% if c.id | length != 9 %}{{ raise_exception('id') }}"
        "{% endif %}[CALL]{{ c.function.name }}[ID]{{ c.id }}{{ '[ARGS]' + c.function.arguments }}"
        "{% endfor %}"
    )
    llm = wishing('[CALL]count[ID]abc123XYZ[ARGS]{"n": 7}', template(calls))
    (call,) = answer(llm, tools=TOOLS).tool_calls
    assert len(call.id) == 9 and call.arguments == {"n": 7}
    foreign = call.to_openai() | {"id": "call_of_another_server"}
    turns = [*QUESTION, {"role": "assistant", "tool_calls": [call.to_openai(), foreign]}]
    assert prompt_of(llm, turns, tools=TOOLS).count('[ARGS]{"n": 7}') == 2


def test_a_template_can_be_given_as_text_or_a_file(tiny_folder, tmp_path, cli):
    (path := tmp_path / "own.jinja").write_text(template(REASONING, start="Own"))
    assert prompt_of(LLM(tiny_folder, chat_template=path), QUESTION).startswith("Own")
    shown = cli("plugins", "--model", tiny_folder, "--chat-template", path).output
    assert "Reasoning: '<think>' ... '</think>'" in shown and "<tool_call>" in shown
    for wrong, message in [("{% for %}", "malformed at line 1"), ("none.jinja", "Cannot read")]:
        with pytest.raises(ConfigError, match=message):
            LLM(tiny_folder, chat_template=wrong)


def test_the_contract_calls_a_plugin_as_the_engine_does():
    class Bytes(tokenrail.Tokenizer):
        def encode(self, text):
            return list(text.encode())

        encode_plain = encode

    tokenizer = Bytes([bytes([byte]) for byte in range(256)] + [None], [256], {"<eos>": 256})
    with pytest.raises(TokenizerError, match=r"encode\(text, add_special_tokens\) raises"):
        check_tokenizer(tokenizer)


def test_min_tokens(tiny):
    def lengths(**options):
        outputs = tiny.generate("x", logit_bias={2: 100}, max_tokens=9, n=2, **options)[0].outputs
        return {len(output.token_ids) for output in outputs}

    assert (lengths(), lengths(min_tokens=4)) == ({1}, {5})
    assert lengths(min_tokens=4, constraint=tokenrail.Regex(r"\d+")) == {5}
    assert lengths(min_tokens=4, constraint=tokenrail.Regex(r"\d\d?")) == {3}
