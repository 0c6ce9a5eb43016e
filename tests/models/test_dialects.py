"""What each kind of server is sent, and how tokenrail steps down."""

import datetime
import json
import math
import random
from typing import Literal

import jsonschema
import pydantic
import pytest
import xgrammar

import tokenrail
from tests.grammar.test_spellings import made_up
from tests.models.mock_server import completion, error
from tokenrail.errors import PromptTooLong
from tokenrail.grammar.backends.quoting import MOST_WORDS, gbnf_with_quotes
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import recognizer_of

ASK = [{"role": "user", "content": "Fly to New York today"}]
GOOD = '{"city": "New York"}'


class Trip(pydantic.BaseModel):
    city: tokenrail.Quote | None = None
    airline: tokenrail.Quote | None = None


class Part(pydantic.BaseModel):
    kind: Literal["a", "b"] = pydantic.Field("a", description="Its kind")
    day: datetime.date | None = None
    code: str = pydantic.Field(pattern="^[A-Z]+$", max_length=4)
    parts: list["Part"] = []


def format_of(body):
    given = body.get("response_format", {"type": "none"})
    return "strict" if given.get("json_schema", {}).get("strict") else given["type"]


def derives(gbnf, text):
    """By xgrammar, which vLLM uses."""
    return xgrammar.testing._is_grammar_accept_string(xgrammar.Grammar.from_ebnf(gbnf), text)


def test_a_class_is_sent_in_openais_strict_subset(served):
    record = {"kind": "b", "day": None, "code": "X", "parts": []}
    server, llm = served([json.dumps(record)])
    assert llm.chat(ASK, constraint=Part, max_tokens=50)[0].outputs[0].valid
    (body,) = server.bodies
    schema = body["response_format"]["json_schema"]["schema"]
    assert format_of(body) == "strict" and body["max_completion_tokens"] == 50
    assert schema["required"] == list(record) and schema["additionalProperties"] is False
    assert not any(word in json.dumps(schema) for word in ('"default"', "x-", "maxLength"))
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid(record | {"parts": [record]}) and not is_valid(record | {"code": "x"})


@pytest.mark.parametrize(
    "schema",
    [
        dict[str, int],
        {"type": "object", "properties": {"optional": {"type": "string"}}},
        {"type": "object", "properties": {"anything": {}}, "required": ["anything"]},
    ],
)
def test_strict_mode_never_changes_what_a_schema_means(served, schema):
    server, llm = served(["{}"])
    llm.chat(ASK, constraint=schema)
    assert format_of(server.bodies[0]) == "json_schema"


def test_a_recursive_list_is_wrapped_whole(served):
    server, llm = served(['{"value": [[], [[]]]}'])
    (output,) = llm.chat(ASK, constraint={"type": "array", "items": {"$ref": "#"}})[0].outputs
    schema = server.bodies[0]["response_format"]["json_schema"]["schema"]
    jsonschema.validate({"value": [[], [[]]]}, schema)
    assert output.text == "[[], [[]]]"


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize("taken", ["json_schema", "json_object", "none"])
def test_it_steps_down_once_and_remembers(served, taken, is_named, caplog):
    def script(body):
        unknown = body.keys() & {"logprobs", "max_completion_tokens", "chat_template_kwargs"}
        if unknown or format_of(body) != taken:
            culprit = min(unknown, default="response_format")
            return error(400, f"Unsupported parameter: '{culprit}'" if is_named else "No")
        return GOOD

    server, llm = served(script)
    assert llm.extract("To New York", Trip, max_tokens=30)[0].value.city == "New York"
    server.bodies.clear()
    assert llm.extract("In New York", Trip, max_tokens=30)[0].valid
    (body,) = server.bodies
    assert ("JSON Schema" in body["messages"][0]["content"]) == (taken != "json_schema")
    assert body["max_tokens"] == 30 and "logprobs" in caplog.text


def test_one_bad_request_lowers_nothing_for_the_next(served):
    server, llm = served(lambda body: error(400, "No") if "Bad" in str(body) else GOOD)
    assert "rejected the request: No" in llm.extract("Bad text", Trip)[0].error
    llm.extract("To New York", Trip)
    assert format_of(server.bodies[-1]) == "strict" and server.bodies[-1]["logprobs"]


def test_only_what_tokenrail_added_is_given_up(served):
    rejection = error(400, "Only the default is supported", param="temperature")
    _, llm = served(lambda body: rejection if "temperature" in body else GOOD)
    assert llm.extract("To New York", Trip)[0].valid
    with pytest.raises(tokenrail.RequestError, match="cannot honour temperature"):
        llm.chat(ASK, temperature=0.2)


@pytest.mark.parametrize(
    ("owner", "option"),
    [
        ("someone", {"top_k": 5}),
        ("someone", {"logprobs": 3}),
        ("someone", {"chat_template_kwargs": {"style": "short"}}),
        ("llamacpp", {"min_tokens": 2}),
        ("vllm", {"thinking_budget": 9}),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(served, owner, option):
    server, llm = served([GOOD], owner)
    with pytest.raises(tokenrail.RequestError, match=f"cannot honour .*{next(iter(option))}"):
        llm.chat(ASK, **option)
    assert not server.bodies


@pytest.mark.parametrize(
    "setting",
    [{"dtype": "float16"}, {"max_seq_len": 99}, {"tokenizer": "gpt2"}, {"model_kwargs": {"a": 1}}],
)
def test_a_setting_that_would_be_ignored_is_refused(served, setting):
    with pytest.raises(tokenrail.ConfigError, match=next(iter(setting))):
        served([GOOD], **setting)


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
def test_an_engine_gets_our_defaults_in_place_of_its_own(served, owner):
    server, llm = served(["Hi"], owner)
    llm.chat(ASK, min_p=0.1, stop="\n", logit_bias={5: -math.inf})
    wanted = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0.1, "stop": ["\n"]}
    assert server.bodies[0].items() >= (wanted | {"logit_bias": {"5": -100}}).items()


def test_the_budget_shrinks_to_the_context_and_a_long_prompt_is_named(served):
    too_long = error(400, "This model's maximum context length is 64 tokens. However, ...")
    _, llm = served(
        lambda body: too_long if "max_tokens" in body or "Long" in str(body) else "Hi", "vllm"
    )
    assert llm.chat(ASK, max_tokens=60)[0].outputs[0].text == "Hi"
    with pytest.raises(PromptTooLong, match="holds 64"):
        llm.chat([{"role": "user", "content": "Long"}])


def test_vllm_gets_its_own_fields_and_then_a_grammar(served):
    server, llm = served(["x", "42", "a"], "vllm")
    llm.chat(ASK, constraint=tokenrail.Regex(r"(?!1)[0-9]{2}"))
    llm.chat(ASK, constraint=tokenrail.Choice(["a", "b"]))
    regex, grammar, choice = (body["structured_outputs"] for body in server.bodies)
    assert (regex, choice) == ({"regex": "(?!1)[0-9]{2}"}, {"choice": ["a", "b"]})
    assert derives(grammar["grammar"], "42") and not derives(grammar["grammar"], "12")


@pytest.mark.parametrize("field", [tokenrail.Quote, pydantic.constr(max_length=6)])
def test_a_quotes_grammar_has_just_the_spans_of_its_source(field):
    text = 'Say "hi"\tto Zoë,\\ 北京 and  Zoë\'s dog.\n'
    source, longest = Source.of(text), len(text) if field is tokenrail.Quote else 6
    schema = pydantic.TypeAdapter(field).json_schema() | {"x-quote": True}
    gbnf = gbnf_with_quotes(recognizer_of(tokenrail.JsonSchema(schema), source).symbol)
    # With the plugin, vLLM reads it with tokenrail's own parser.
    ours = recognizer_of(tokenrail.Grammar(gbnf))
    chance = random.Random(0)
    cuts = [text[slice(*sorted(chance.sample(range(len(text)), 2)))] for _ in range(60)]
    for quote in [*cuts, "Zoë", "京", "Zo", "", "dog and"]:
        is_quote = source.has(quote) and len(quote) <= longest
        written = json.dumps(quote, ensure_ascii=False)
        assert derives(gbnf, written) == (ours.first_fault(written) is None) == is_quote, quote


@pytest.mark.parametrize("rules", [{}, {"maxLength": 7}], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_a_quotes_grammar_has_every_spelling(seed, rules):
    text, spans = made_up(seed)
    schema = tokenrail.JsonSchema({"type": "string", "x-quote": True} | rules)
    gbnf = gbnf_with_quotes(recognizer_of(schema, Source.of(text)).symbol)
    grammar = xgrammar.Grammar.from_ebnf(gbnf)
    misses = {each.replace(gone, "", 1) for each in spans for gone in " -\n"}
    for quote in random.Random(seed).sample(sorted({*spans, *misses}), 25):
        is_quote = quote in spans and len(quote) <= rules.get("maxLength", len(text))
        written = json.dumps(quote, ensure_ascii=False)
        assert xgrammar.testing._is_grammar_accept_string(grammar, written) == is_quote, quote


def test_a_quote_from_a_long_text_is_left_to_the_judge(served):
    server, llm = served(['"nowhere"'], "llamacpp", model_kwargs={"attempts": 1})
    (output,) = llm.extract("word " * (MOST_WORDS + 1), tokenrail.Quote)
    assert derives(server.bodies[0]["grammar"], '"nowhere"') and output.valid is False


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
def test_an_engine_is_probed_for_each_field(served, owner):
    def script(body):
        begun = body["messages"][-1]["content"]
        chance = math.log(0.9 if begun == '{"city":' else 0.01)
        if "structured_outputs" not in body and owner == "vllm":
            top = [(" null", math.log(1 - math.exp(chance))), (' "', chance)]
            return completion(" null", [(*top[0], *top)], "length")
        # vLLM reports what the grammar's mask has left.
        tokens = [
            (' "', 0 if owner == "vllm" else chance),
            ("New", 0),
            (" York", 0),
            ('"}', 0),
            ("<|end|>", -1),
        ]
        return completion((begun if owner == "llamacpp" else "") + ' "New York"}', tokens)

    server, llm = served(script, owner)
    (output,) = llm.extract("Fly to New York today", Trip)
    assert output.value == Trip(city="New York") and output.fields["/city"].span == (7, 15)
    assert [each.confidence for each in output.fields.values()] == pytest.approx([0.9, 0.99])
    # The probes have settled every field, so the record itself needs no request.
    continued = [body["continue_final_message"] for body in server.bodies]
    assert continued == [True] * (3 if owner == "vllm" else 2)


@pytest.mark.parametrize("has_logprobs", [True, False])
@pytest.mark.parametrize("owner", ["llamacpp", "vllm"])
def test_an_engine_marks_a_lists_items(served, owner, has_logprobs):
    marked = "fly to [New York](cities) in [May](other)"
    pieces = ["fly to", " [", "New York", "](", "cities", ") in", " [", "May", "](", "other", ")"]
    marking = completion(marked, [(p, -0.01) for p in pieces] if has_logprobs else None)
    server, llm = served([marking, '{"cities": ["New York"]}'], owner)
    record = pydantic.create_model("R", cities=(list[tokenrail.Quote], ...))
    examples = [("to Oslo", {"cities": ["Oslo"]})]
    (output,) = llm.extract("fly to New York in May", record, examples=examples)
    assert output.value.cities == ["New York"] and output.fields["/cities/0"].span == (7, 15)
    assert (output.fields["/cities/0"].confidence is not None) == has_logprobs
    # With logprobs, its first item is also probed, which takes vLLM two requests.
    body, *written = server.bodies
    assert len(written) == has_logprobs * (2 if owner == "vllm" else 1)
    grammar = body.get("grammar") or body["structured_outputs"]["grammar"]
    assert derives(grammar, marked) and not derives(grammar, "fly to [New York](cities) in May")


def test_an_engine_that_cannot_be_probed_writes_the_whole_record(served):
    server, llm = served(['{"city": "New York", "airline": null}'], "llamacpp")
    assert llm.extract("Fly to New York today", Trip)[0].value == Trip(city="New York")
    grammar = server.bodies[-1]["grammar"]
    assert derives(grammar, '{"city": "York today", "airline": null}')
    assert not derives(grammar, '{"city": "Paris", "airline": null}')


def test_a_quote_that_the_plugin_ended_for_its_budget_is_probed_again(served):
    words = [f" w{number}" for number in range(20)]

    def script(body):
        if body["max_tokens"] == 1:
            return completion(' "', [(' "', 0, (' "', 0))], "length")
        kept = words[1 : body["max_tokens"] - 2]
        tokens = [
            (' "', 0),
            ("w0", 0),
            *((word, 0) for word in kept),
            ('"', -9 * (kept != words[1:])),
        ]
        return completion("".join(text for text, _ in tokens), tokens)

    _, llm = served(script, "vllm")
    record = pydantic.create_model("R", line=(tokenrail.Quote | None, None))
    assert llm.extract("".join(words), record)[0].value.line == "".join(words).strip()


def test_config_files_the_command_line_and_one_call_take_a_server(mock, cli, tmp_path):
    server = mock(['{"value": 7}'])
    settings = {"model": "m", "base_url": server.url, "api_key": "the-key"}
    (config := tmp_path / "config.json").write_text(json.dumps(settings))
    assert tokenrail.generate(tokenrail.LLM.from_config(config), "3 + 4?", int) == 7
    assert tokenrail.generate("m", "3 + 4?", int, base_url=server.url, api_key="the-key") == 7
    done = cli("generate", "3 + 4?", "--config", config, "--schema", '{"type": "integer"}')
    assert (done.exit_code, done.stdout) == (0, "7\n")
    assert {headers["Authorization"] for headers in server.headers} == {"Bearer the-key"}
