"""A plugin's kind of model."""

import sys

import pytest

import tokenrail
from tests.models.test_judging import ASK, TOOLS, Person

MODEL = """
import math, tokenrail
class Mine(tokenrail.TextModel):
    def write(self, query):
        return eval(self.config.model)
@hookimpl
def register_models(register): register("mine", Mine)
"""


def test_what_a_plugins_model_may_return(add_plugin):
    add_plugin("mine", MODEL)
    llm = tokenrail.LLM("""mine:[('{"name": ', 0), ('"Ada"}', math.log(0.25))]""")
    assert llm.extract("Call Ada", Person)[0].fields["/name"].confidence == pytest.approx(0.25)
    llm = tokenrail.LLM("mine:[tokenrail.ToolCall('rest', {})]")
    assert llm.chat(ASK, tools=TOOLS, tool_choice="required")[0].outputs[0].valid
    for code, failure in {"None": TypeError, "1 / 0": ZeroDivisionError}.items():
        with pytest.raises(failure):
            tokenrail.LLM(f"mine:{code}").extract("Call Ada", Person)
    with pytest.raises(tokenrail.RequestError, match="cannot honour top_p"):
        llm.extract("Call Ada", Person, top_p=0.5)
    with pytest.raises(tokenrail.ConfigError, match="dtype is of no use to Mine"):
        tokenrail.LLM("mine:''", dtype="float16")


def test_the_example_plugins_model(example_plugins, tmp_path):
    (script := tmp_path / "guess.py").write_text(
        "import sys\n"
        """print('{"name": "%s"}' % ("Ada" if "not valid" in sys.stdin.read() else "Bob"))"""
    )
    llm = tokenrail.LLM(f"program:{sys.executable} -S {script}")
    ada, nobody = llm.extract(["Call Ada", "Call me"], Person)
    assert (ada.value, ada.fields["/name"].span) == (Person(name="Ada"), (5, 8))
    assert not nobody.valid and "does not stand in the source" in nobody.error
