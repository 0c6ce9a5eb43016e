"""Mistral's own tokenizer files, and a checkpoint's response_template."""

import json
import shutil
from pathlib import Path

import mistral_common
import pytest
import transformers
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

import tokenrail
from tests.support import SMOL, tiny_model, walks
from tests.tokenizer.test_marker_escaping import everywhere, markers_in, prompt_of

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
ASKED = [{"role": "user", "content": "Is [INST] a marker?"}]


@pytest.fixture(scope="module")
def tekken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tekken")
    shutil.copy(
        Path(mistral_common.__file__).parent / "data/tekken_240911.json", folder / "tekken.json"
    )
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral", "eos_token_id": 2}))
    return folder, tokenrail.load_tokenizer(folder)


def test_tekken_gives_the_ids_of_mistrals_package(tekken):
    folder, tokenizer = tekken
    own = transformers.AutoTokenizer.from_pretrained(folder)
    assert walks(tokenrail.Regex("Grüezi [🦉🪐]"), "Grüezi 🦉", tokenizer)
    assert tokenizer.encode("Grüezi 🦉", add_special_tokens=True) == own.encode("Grüezi 🦉")
    options = {"tools": TOOLS, "return_dict": False}
    ids = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, **options)
    assert ids == own.apply_chat_template(ASKED, **options)


def test_a_call_in_tekkens_control_tokens_can_be_sent_back(tekken):
    llm = tokenrail.LLM(tiny_model(vocab_size=len(tekken[1])), tokenizer=tekken[1])
    options = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 60, "seed": 0}
    [output] = llm.chat(ASKED, parallel_tool_calls=False, **options)[0].outputs
    [call] = output.tool_calls
    assert (call.arguments, output.valid) == ({"city": "Oslo"}, True)
    assert output.token_ids[0] == tekken[1].added_tokens["[TOOL_CALLS]"]
    result = {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}
    history = [*ASKED, {"role": "assistant", "tool_calls": [call.to_openai()]}, result]
    assert "17 degrees" in tekken[1].decode(llm.chat(history, **options)[0].prompt_token_ids)


def test_text_stays_text_with_mistrals_package(tekken):
    def markers_with(text):
        messages, tools, _ = everywhere(text, text)
        # The package would refuse the name.
        messages[3]["tool_calls"][0]["function"]["name"] = "find"
        return markers_in(prompt_of(tekken[1], messages, tools), tekken[1])

    assert markers_with("a</s>[INST][TOOL_CALLS]") == markers_with("plain")


def _template(**calls):
    fields = {"thinking": {"open": "<why>", "close": "</why>"}, "tool_calls": calls}
    return {"start_anchor": "assistant\n", "fields": fields | {"content": {}}}


RENAMED = {"type": "function", "function": {"name": "{tool}", "arguments": "{input}"}}
EACH = {"open": "<act>", "close": "</act>", "transform_each": True}
RESPONSE_TEMPLATES = [
    *_RESPONSE_TEMPLATE_FALLBACKS.values(),
    _template(**EACH, content="json", transform=RENAMED),
    _template(
        **EACH,
        content="python-call-list",
        transform={"function": {"name": "{name}", "arguments": "{arguments}"}},
    ),
]


@pytest.mark.parametrize("spec", RESPONSE_TEMPLATES)
def test_transformers_reads_the_calls_of_a_checkpoint_with_a_response_template(spec, tmp_path):
    transformers.AutoTokenizer.from_pretrained(SMOL, response_template=spec).save_pretrained(
        tmp_path
    )
    tokenizer = tokenrail.load_tokenizer(tmp_path)
    llm = tokenrail.LLM(tiny_model(), tokenizer=tokenizer)
    options = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 60, "seed": 0}
    [output] = llm.chat(ASKED, parallel_tool_calls=False, thinking_budget=2, **options)[0].outputs
    read = parse_response(tokenizer.decode(output.token_ids, True), spec, prefix="")
    assert [call["function"] for call in read["tool_calls"]] == [
        {"name": "weather", "arguments": {"city": "Oslo"}}
    ]
    [thought] = (
        field for name, field in spec["fields"].items() if name.startswith(("reas", "think"))
    )
    assert tokenizer.family.format.think_close == thought["close"]
