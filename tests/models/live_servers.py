"""A real llama.cpp server and a real vLLM, on loopback. `make test-served` runs this file."""

import datetime
import json
import os
import re
import shutil
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch
import transformers

import tokenrail
from benchmarks import served
from benchmarks.engines import local_server
from benchmarks.in_vllm import ENVIRONMENT
from benchmarks.report import print_table
from tests.support import SMOL, needs_shared
from tests.weights.gguf_files import write_gguf
from tokenrail.errors import PromptTooLong

pytestmark = pytest.mark.timeout(3600)
# How many slot requests of each kind.
REQUESTS = int(os.environ.get("SLOT_REQUESTS", 4))
TEXTS = ['Zoë "Z" Müller, 34, flies to 北京 on 2 May 2031.', "No one.", "Ask Dr. O'Neil\\Bob\tnow"]
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


class Traveller(pydantic.BaseModel):
    name: tokenrail.Quote
    places: list[tokenrail.Quote] = pydantic.Field(max_length=2)
    age: int | None = pydantic.Field(ge=0, le=120)
    day: datetime.date | None
    kind: Literal["work", "play"]

    @pydantic.field_validator("name")
    @classmethod
    def _has_a_capital(cls, name):
        assert name[0].isupper(), "a name begins with a capital"
        return name


def llama_cpp(folder):
    program = shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))
    assert program, "Install llama.cpp, or name its server in LLAMA_SERVER."
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    file = write_gguf(model, folder / "smol.gguf")
    threads = str(torch.get_num_threads())
    # A build for any processor is several times as fast in float32 as in a narrower type.
    cache = ["-np", "2", "-c", "4096", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    return [program, "--model", file, "--alias", SMOL, "-t", threads, *cache]


def vllm(_, plugins=""):
    # With no plugins it is stock, whatever else its environment has.
    command = ["env", f"VLLM_PLUGINS={plugins}", *map("=".join, ENVIRONMENT.items())]
    command += [os.environ["VLLM_PYTHON"], "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--model", SMOL, "--enforce-eager", "--dtype", "float32", "--max-model-len", "2048"]
    return [*command, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]


def with_plugin(folder):
    return [*vllm(folder, "tokenrail"), "--additional-config", '{"tokenrail": {}}']


@pytest.fixture(scope="module", params=[llama_cpp, vllm, with_plugin])
def url(request, tmp_path_factory):
    command = request.param(tmp_path_factory.mktemp("served"))
    with local_server([*command, "--host", "127.0.0.1"]) as address:
        yield f"{address}/v1"


@pytest.fixture
def llm(url, caplog, request):
    # llama.cpp has two slots, and more texts at once would push each other out of their caches.
    at_once = 8 if "llama_cpp" in request.node.name else None
    yield tokenrail.LLM(SMOL, base_url=url, max_batch_size=at_once)
    # Stock vLLM has no lookaheads, and gets such a regex as a grammar. It must take all the rest.
    warnings = [each.getMessage() for each in caplog.get_records("call")]
    assert not [each for each in warnings if "rejected" in each and "rejected regex" not in each]


@pytest.mark.parametrize("server", [None, "openai"])
def test_no_record_that_breaks_its_class_or_quote_is_valid(url, server):
    llm = tokenrail.LLM(SMOL, base_url=url, model_kwargs={"server": server, "attempts": 2})
    outputs = llm.extract(TEXTS, Traveller, max_tokens=70)
    assert server or any(output.valid for output in outputs)
    for text, output in zip(TEXTS, outputs, strict=True):
        assert bool(output.error) != output.valid
        if output.valid:
            jsonschema.validate(json.loads(output.text), Traveller.model_json_schema())
            record = Traveller.model_validate_json(output.text)
            assert record == output.value and all(place in text for place in record.places)
            assert text[slice(*output.fields["/name"].span)] == record.name


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (tokenrail.Choice(["Berlin", "Paris"]), "Paris"),
        (tokenrail.Regex(r"(?!P)[A-Z][a-z]{2,6}é?"), r"(?!P)[A-Z][a-z]{2,6}é?"),
        (tokenrail.Grammar('start: "(" start ")" | "x"'), r"\(*x\)*"),
        (tokenrail.JsonSchema({"type": "integer", "minimum": 7, "maximum": 9}), "[789]"),
    ],
)
def test_each_kind_of_constraint(llm, constraint, pattern):
    options = {"constraint": constraint, "temperature": 0, "max_tokens": 30}
    (chat,), (raw,) = llm.chat(CAPITAL, **options), llm.generate("France's capital:", **options)
    assert chat.outputs[0].valid and re.fullmatch(pattern, chat.outputs[0].text)
    assert raw.outputs[0].valid


def test_streams_samples_and_logprobs(llm, tokenizer):
    pieces = list(llm.stream(CAPITAL, n=2, seed=0, max_tokens=6, logprobs=2))
    for index in range(2):
        own = [piece for piece in pieces if piece.index == index]
        output = own[-1].output
        assert len(own) > 2 and "".join(piece.text for piece in own) == output.text
        assert tokenizer.decode(output.token_ids).startswith(output.text)
        assert all(entry.top[0].token_id >= 0 for entry in output.logprobs)


def test_labels(llm):
    shares = llm.score("The capital of France is", [" Berlin", " Paris", " Rome"])
    assert shares[" Paris"] > 0.9
    (shares,) = llm.classify("The capital of France is", ["Berlin", "Paris"])
    assert shares["Paris"] > 0.9
    (output,) = llm.extract("Paris is in France.", Literal["geography", "cookery"])
    assert output.valid and 0 < output.fields[""].confidence <= 1


def test_a_required_call_is_valid_only_if_it_is_made(llm):
    parameters = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    tools = [{"type": "function", "function": {"name": "count", "parameters": parameters}}]
    (result,) = llm.chat(CAPITAL, tools=tools, tool_choice="count", temperature=0, max_tokens=30)
    made = [(call.name, call.arguments) for call in result.outputs[0].tool_calls]
    assert result.outputs[0].valid == (made in ([("count", {"n": 1})], [("count", {"n": 2})]))


def test_a_prompt_that_is_too_long(llm):
    with pytest.raises(PromptTooLong, match="holds 2048"):
        llm.generate("word " * 3000)


@needs_shared
def test_slots(llm, request, capsys):
    row = served.row(request.node.callspec.id, llm, REQUESTS)
    with capsys.disabled():
        print()
        print_table(served.HEADER, [row])
    assert row[-1] == 0 and float(row[1]) > 0
