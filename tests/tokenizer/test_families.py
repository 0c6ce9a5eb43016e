import copy
import json
import re

import jsonschema
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenrail_deepseek_v32.tokenizer import DeepSeekTokenizer
from tokenrail_glm_moe_dsa.tokenizer import GlmTokenizer

from benchmarks.data import SHARED
from tests.support import EXTRACTION, needs_shared
from tests.tokenizer.families import GLM_FACTS, GLM_STOPS
from tokenrail import (
    LLM,
    Regex,
    RequestError,
    ToolCall,
    ToolSyntax,
    compile_constraint,
    load_tokenizer,
)

DEEPSEEK_FACTS = SHARED / "facts" / "deepseek_v32"
FAMILIES = [pytest.param("glm_moe_dsa", marks=needs_shared), "deepseek_v32"]
QUESTION = [{"role": "user", "content": "Two seats to Zürich"}]
PARAMETERS = {
    "find_train": {
        "type": "object",
        "properties": {
            "via": {"type": "array", "items": {"enum": ["Bern", "Basel"]}, "maxItems": 2},
            "to": {"type": "string", "maxLength": 12},
            "seats": {
                "type": ["integer", "string"],
                "minimum": 1,
                "maximum": 9,
                "pattern": "^[0-9]{2}$",
            },
        },
        "required": ["to", "seats"],
    },
    "find": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in PARAMETERS.items()
]
CONVERSATION = [
    {"role": "system", "content": "You book trains."},
    *QUESTION,
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Look it up.",
        "tool_calls": [
            {
                "type": "function",
                "function": {"name": "find_train", "arguments": {"to": "Zürich", "seats": 2}},
            }
        ],
    },
    {"role": "tool", "content": '{"train": "IC 5"}'},
    {"role": "assistant", "content": "<think>Found.</think>Take the IC 5."},
    {"role": "user", "content": [{"type": "text", "text": "Thanks"}]},
]


@pytest.fixture(scope="module")
def llms(family_folders, tmp_path_factory, tiny):
    loaded = {"default": tiny}
    for alias, folder in family_folders.items():
        config = tmp_path_factory.mktemp(alias) / "llm.yaml"
        config.write_text(f"model: {folder}\ncustom_tokenizer: {alias}\n")
        loaded[alias] = LLM.from_config(config)
    return loaded


@pytest.mark.parametrize("alias", FAMILIES)
@pytest.mark.parametrize("thinks", [False, True])
def test_guided_outputs_from_a_config(alias, thinks, llms):
    schema = EXTRACTION[2]["schema"]
    options = {"chat_template_kwargs": {"enable_thinking": thinks}, "thinking_budget": 5, "seed": 1}
    results = llms[alias].chat(
        [QUESTION] * 2, constraint=[schema, Regex(r"\d{3}")], max_tokens=50, **options
    )
    record, number = (result.outputs[0] for result in results)
    jsonschema.validate(json.loads(record.text), schema)
    assert re.fullmatch(r"\d{3}", number.text)
    assert record.valid and number.valid
    assert bool(number.reasoning) == thinks
    assert not thinks or number.token_ids.index(llms[alias].tokenizer.added_tokens["</think>"]) in (
        5,
        6,
    )


def test_reasoning_closes_in_time_and_streams_apart(llms):
    options = {
        "constraint": Regex("yes|no"),
        "chat_template_kwargs": {"thinking": True},
        "max_tokens": 12,
        "seed": 0,
    }
    output = llms["deepseek_v32"].chat(QUESTION, **options)[0].outputs[0]
    assert (output.valid, output.finish_reason) == (True, "length")
    pieces = list(llms["deepseek_v32"].stream(QUESTION, **options))
    assert "".join(piece.reasoning for piece in pieces) == output.reasoning
    assert "".join(piece.text for piece in pieces) == output.text


@pytest.mark.parametrize("name", GLM_STOPS)
def test_each_stop_id_ends_only_a_finished_output(name, llms):
    llm = llms["glm_moe_dsa"]
    stop = llm.tokenizer.added_tokens[name]
    output = llm.generate("x", constraint=Regex("[a-z]{3,}"), logit_bias={stop: 100}, seed=0)[
        0
    ].outputs[0]
    assert (output.token_ids[-1], output.finish_reason, output.valid) == (stop, "stop", True)
    forced = llm.generate("x", constraint=Regex("a"), logit_bias={stop: 1})[0].outputs[0]
    assert forced.token_ids[-1] == stop
    assert not compile_constraint(Regex("a"), llm.tokenizer).matcher().accept(stop)


def test_a_plugin_is_chosen_by_model_type_or_by_path(family_folders):
    assert isinstance(load_tokenizer(family_folders["glm_moe_dsa"]), GlmTokenizer)
    for path in (
        "tokenrail_deepseek_v32.tokenizer.DeepSeekTokenizer",
        "tokenrail_deepseek_v32.tokenizer:DeepSeekTokenizer",
    ):
        assert isinstance(
            load_tokenizer(family_folders["glm_moe_dsa"], custom_tokenizer=path), DeepSeekTokenizer
        )


@needs_shared
@pytest.mark.parametrize(
    "name", ["chat_template", *(f"other_templates/glm{v}" for v in ("4_7", "5_1", "5_2"))]
)
def test_glm_templates_render_as_in_transformers(name, family_folders, llms):
    oracle = transformers.AutoTokenizer.from_pretrained(family_folders["glm_moe_dsa"])
    template = (GLM_FACTS / f"{name}.jinja").read_text()
    for end in range(1, len(CONVERSATION) + 1):
        for options in (
            {},
            {"tools": TOOLS, "add_generation_prompt": True},
            {"clear_thinking": False, "enable_thinking": False},
        ):
            options = {"chat_template": template, "return_dict": False, **options}
            for tokenize in (False, True):
                found = llms["glm_moe_dsa"].tokenizer.apply_chat_template(
                    CONVERSATION[:end], tokenize=tokenize, **options
                )
                assert found == oracle.apply_chat_template(
                    CONVERSATION[:end], tokenize=tokenize, **options
                )


@needs_shared
def test_glm_takes_openai_messages(llms):
    messages = copy.deepcopy(CONVERSATION)
    messages[0]["role"], messages[2]["content"] = "developer", None
    messages[2]["tool_calls"][0]["function"]["arguments"] = '{"to": "Z\\u00fcrich", "seats": 2}'
    messages[3]["content"] = [{"type": "text", "text": messages[3]["content"]}]
    render = llms["glm_moe_dsa"].tokenizer.apply_chat_template
    assert render(messages, tokenize=False) == render(CONVERSATION, tokenize=False)
    with pytest.raises(RequestError, match="role 'critic'"):
        render([{"role": "critic", "content": "x"}])


@needs_shared
def test_deepseek_prompts(llms):
    render = llms["deepseek_v32"].tokenizer.apply_chat_template
    pairs = [
        (path, path.with_suffix(".txt")) for path in (DEEPSEEK_FACTS / "generated").glob("*.json")
    ]
    upstream = DEEPSEEK_FACTS / "upstream"
    pairs.append((upstream / "test_input.json", upstream / "test_output_vllm_parity.txt"))
    pairs.append(
        (upstream / "test_input_developer_tools.json", upstream / "test_output_developer_tools.txt")
    )
    assert len(pairs) == 10
    for given_path, expected in pairs:
        case = json.loads(given_path.read_text())
        options = {
            "thinking": case.get("thinking_mode") != "chat",
            "drop_thinking": case.get("drop_thinking", True),
        }
        assert (
            render(case["messages"], case.get("tools"), tokenize=False, **options)
            == expected.read_bytes().decode()
        )


@pytest.mark.parametrize("alias", [*FAMILIES, "default"])
@pytest.mark.parametrize(
    "choice",
    ["required", {"type": "function", "function": {"name": "find_train"}}],
    ids=["required", "named"],
)
def test_a_random_model_calls_known_tools(alias, choice, llms):
    options = {
        "chat_template_kwargs": {"enable_thinking": False},
        "max_tokens": 110,
        "n": 5,
        "seed": 0,
    }
    for output in llms[alias].chat(QUESTION, tools=TOOLS, tool_choice=choice, **options)[0].outputs:
        assert output.valid and output.tool_calls and output.text == ""
        assert output.finish_reason in ("tool_calls", "length")
        assert choice == "required" or [call.name for call in output.tool_calls] == ["find_train"]
        for call in output.tool_calls:
            jsonschema.validate(call.arguments, PARAMETERS[call.name])


@needs_shared
def test_auto_leaves_text_free_until_a_call_begins(llms):
    llm = llms["glm_moe_dsa"]
    options = {
        "tools": TOOLS,
        "chat_template_kwargs": {"enable_thinking": False},
        "max_tokens": 30,
        "seed": 0,
    }
    free = llm.chat(QUESTION, **options)[0].outputs[0]
    assert free.text and (free.tool_calls, free.valid) == ([], None)
    bias = {llm.tokenizer.added_tokens["<tool_call>"]: 100}
    called = list(llm.stream(QUESTION, logit_bias=bias, **options))
    assert called[-1].output.tool_calls and not any(piece.text for piece in called)


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.sampled_from(["42", "null", '"a"', "[1]"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)
CALLS = st.builds(
    ToolCall,
    st.sampled_from(list(PARAMETERS)),
    st.dictionaries(st.text("ab_é", min_size=1), JSON_VALUES, max_size=3),
)


@pytest.mark.parametrize(
    "syntax",
    [ToolSyntax(), GlmTokenizer.tool_syntax, DeepSeekTokenizer.tool_syntax],
    ids=["json", "glm", "dsml"],
)
@given(call=CALLS, count=st.integers(1, 2))
def test_a_rendered_call_parses_back(syntax, call, count):
    def has_own_types(arguments):
        return all(type(value) is type(call.arguments[key]) for key, value in arguments.items())

    text = "Well." + syntax.render([call] * count)
    assert syntax.parse(text, dict.fromkeys(PARAMETERS, has_own_types)) == ("Well.", [call] * count)
