"""What a call shows: its outputs when they are printed, and its progress."""

import asyncio
import inspect

import pytest

import tokenrail
from tokenrail import LLM, AsyncLLM, Output, Regex, Result, ToolCall
from tokenrail.api.one_call import Options
from tokenrail.types.sampling import SamplingOptions, SamplingParams


def test_an_output_prints_briefly():
    ids = list(range(5000))
    valid = Output('{"a": 1}', ids, "stop", True, {"a": 1})
    assert repr(Result(ids, [valid])) == "Result(outputs=[Output(value={'a': 1}, valid=True)])"
    assert repr(Output("{", ids, "length", False, error="cut")) == (
        "Output(text='{', valid=False, error='cut', finish_reason='length')"
    )
    assert "name='f'" in repr(Output("", ids, "tool_calls", True, tool_calls=[ToolCall("f", {})]))
    assert len(repr(Output("word " * 5000, ids, "stop"))) < 250


def test_progress_switches_the_bar(tiny, tiny_folder, capsys):
    def shown(call, *arguments, **options):
        result = call(["a", "b", "c"], *arguments, **options)
        asyncio.run(result) if inspect.iscoroutine(result) else None
        return capsys.readouterr().err

    assert "3/3" in shown(tiny.generate, max_tokens=2, progress=True)
    assert "3/3" in shown(tiny.extract, int, max_tokens=4, progress=True)
    assert shown(tiny.generate, max_tokens=2) == ""
    llm = AsyncLLM(tiny_folder, progress=True)
    assert "3/3" in shown(llm.classify, ["x", "y"])
    assert "/3" not in shown(llm.generate, max_tokens=2, progress=False)
    assert tokenrail.generate(tiny, "a", Regex("b"), progress=False) == "b"


def test_the_typed_options_are_the_real_ones():
    assert SamplingOptions.__annotations__.keys() == SamplingParams.model_fields.keys()
    real = {*inspect.signature(LLM).parameters, *inspect.signature(LLM.chat).parameters}
    positional = {"self", "model", "conversations", "constraint", "sampling", "n"}
    assert (
        Options.__annotations__.keys() == (real | SamplingParams.model_fields.keys()) - positional
    )


@pytest.mark.parametrize(
    "config", ["model: m\napi_key: sk-secret: [", "model: m\napi_key: [sk-secret]"]
)
def test_a_bad_config_does_not_show_its_key(config, tmp_path):
    (tmp_path / "config.yaml").write_text(config)
    with pytest.raises(tokenrail.ConfigError, match="line 2|api_key") as caught:
        LLM.from_config(tmp_path / "config.yaml")
    assert "secret" not in str(caught.value)
